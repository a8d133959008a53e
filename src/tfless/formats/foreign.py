"""Saying what a file seems to be when it is not what was wanted, and what to do about it."""

from __future__ import annotations

from tfless.storage.source import Source

_SIGNATURES = {
    b"version https://git-lfs.github.com/spec/": (
        "a Git LFS pointer, not the file itself. Run `git lfs pull` in the repository"
    ),
    b"/annex/objects/": "a git-annex pointer, not the file itself. Run `git annex get`",
    b"\x89HDF\r\n\x1a\n": (
        "an HDF5 file, such as Keras's .h5 weights. Read it with h5py, or load it in Keras and save a "
        "checkpoint"
    ),
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": "a PyTorch file. Read it with torch.load(path, weights_only=True)",
    b"\x93NUMPY": "a single NumPy array (.npy). Read it with numpy.load",
    b"HloModule ": (
        "HLO text, which leaves out large constants. Dump protos too: add --xla_dump_hlo_as_proto or "
        "--xla_dump_hlo_snapshots to XLA_FLAGS"
    ),
    b"GGUF": "a GGUF model. Read it with the gguf package",
    b"\x00\x05\x16\x07": "macOS metadata (a ._ file). Use the file of the same name without the ._",
    b"\x1f\x8b": "gzip-compressed. Unpack it first",
    b"BZh": "bzip2-compressed. Unpack it first",
    b"\xfd7zXZ\x00": "xz-compressed. Unpack it first",
    b"\x28\xb5\x2f\xfd": "zstd-compressed. Unpack it first",
    b"7z\xbc\xaf": "a 7-Zip archive. Unpack it first",
    b"Rar!": "a RAR archive. Unpack it first",
}
_MARKUP = (b"<!doctype html", b"<html", b"<head", b"<?xml")
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}".encode()


def identify(source: Source) -> str | None:
    """A full sentence about a recognised foreign or mangled file; None for anything else."""
    kind = _kind(source.head(4096), source)
    return kind and f"the file is {kind}."


def _kind(head: bytes, source: Source) -> str | None:
    if not head:
        return "empty. A copy, download or save probably failed; fetch it again"
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return kind
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(_MARKUP):
        return (
            "a saved HTML or XML page, such as a login, preview or error page. Download the file again from "
            "its raw link"
        )
    if head.startswith(b"PK\x03\x04"):
        return _zip_kind(head)
    if head[4:8] == b"TFL3":
        return "a TensorFlow Lite model. Read it with ai-edge-litert, or use the model it was converted from"
    if head[:1] == b"\x80" and head[1:2] in (b"\x02\x03\x04\x05") and source.read(source.size - 1, 1) == b".":
        return "a Python pickle, which tfless never loads"
    if b"brain.Event:" in head[:64]:
        return "a TensorBoard event log. The checkpoint is usually in the same folder"
    if head.count(_REPLACEMENT) > 2:
        return (
            "binary data mangled by being handled as UTF-8 text (bytes were replaced by EF BF BD). That "
            "cannot be undone; fetch the original in binary mode"
        )
    if len(head) >= 48 and not any(head) and not any(source.read(source.size - 48, 48)):
        return "zero-filled, as after an unfinished download or a crash. Fetch it again"
    return None


def _zip_kind(head: bytes) -> str:
    if b"data.pkl" in head[:512]:
        return "a PyTorch file. Read it with torch.load(path, weights_only=True)"
    if b"metadata.json" in head[:64] or b"config.json" in head[:64]:
        return "a Keras 3 .keras archive. Read its model.weights.h5 with h5py, or load it in Keras"
    return "a zip archive. Unpack it first"
