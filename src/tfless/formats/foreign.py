"""What tfless can name but not read: other frameworks' files, and what a failed download leaves."""

from __future__ import annotations

import re
from contextlib import closing, suppress
from typing import NamedTuple

from tfless.errors import Error
from tfless.storage.location import Location
from tfless.storage.source import Source


class Kind(NamedTuple):
    text: str
    is_sound: bool = True  # A good file of another kind, rather than a spoilt one.
    is_model: bool = False

    @property
    def sentence(self) -> str:
        return f"the file is {self.text}."


def _model(text: str) -> Kind:
    return Kind(text, is_model=True)


def _spoilt(text: str) -> Kind:
    return Kind(text, is_sound=False)


_PYTORCH = _model("a PyTorch file. Read it with torch.load(path, weights_only=True)")
_ORBAX = "an Orbax checkpoint, which JAX programs write. Read it with orbax.checkpoint"
_ORBAX_FILES = ("_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt", "_sharding")
_STARTS = {
    b"version https://git-lfs.github.com/spec/": _spoilt(
        "a Git LFS pointer, not the file itself. Run `git lfs pull` in the repository"
    ),
    b"/annex/objects/": _spoilt("a git-annex pointer, not the file itself. Run `git annex get`"),
    b"\x00\x05\x16\x07": _spoilt("macOS metadata (a ._ file). Use the file of the same name without the ._"),
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": _PYTORCH,
    b"\x93NUMPY": Kind("a single NumPy array (.npy). Read it with numpy.load"),
    b"HloModule ": Kind(
        "HLO text, which leaves out large constants. Dump protos too: add --xla_dump_hlo_as_proto or "
        "--xla_dump_hlo_snapshots to XLA_FLAGS"
    ),
    b"GGUF": _model("a GGUF model. Read it with the gguf package"),
    b"\x0c\xdb\x3a\x2a": _model(f"the manifest of {_ORBAX}"),
    b"\x1f\x8b": Kind("gzip-compressed. Unpack it first"),
    b"BZh": Kind("bzip2-compressed. Unpack it first"),
    b"\xfd7zXZ\x00": Kind("xz-compressed. Unpack it first"),
    b"\x28\xb5\x2f\xfd": Kind("zstd-compressed. Unpack it first"),
    b"7z\xbc\xaf": Kind("a 7-Zip archive. Unpack it first"),
    b"Rar!": Kind("a RAR archive. Unpack it first"),
}
_MARKUP = (b"<!doctype html", b"<html", b"<head", b"<?xml")
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}".encode()
# A map, whose first key is a short name.
_MSGPACK = re.compile(rb"(?s)(?:[\x81-\x8f]|\xde..)([\xa1-\xbf])([\w./-]+)")
# An IR version, then the producer's name.
_ONNX = re.compile(rb"(?s)\x08[\x03-\x0f]\x12.(?:pytorch|\w*onnx)")
_MOST_SNIFFED_FILES = 20
_MOST_JSON_BYTES = 1 << 20


def identify(source: Source) -> str | None:
    """A full sentence about a recognised foreign or mangled file; None for anything else."""
    kind = kind_of(source)
    return kind.sentence if kind else None


def identify_folder(folder: Location) -> str | None:
    """The same, for a folder that holds another framework's model."""
    if _is_orbax(folder, depth=2):
        return f"the folder holds {_ORBAX}."
    for name in folder.children()[:_MOST_SNIFFED_FILES]:
        kind = kind_at(folder / name)
        if kind and kind.is_model:
            return f"the folder holds no model that tfless reads. {name} is {kind.text}."
    return None


def kind_at(location: Location) -> Kind | None:
    with suppress(Error):  # Only a hint: a file that cannot be read is passed over.
        if location.is_file():
            with closing(location.open()) as source:
                return kind_of(source)
    return None


def kind_of(source: Source) -> Kind | None:
    head = source.head(4096)
    if not head:
        return _spoilt("empty. A copy, download or save probably failed; fetch it again")
    for start, kind in _STARTS.items():
        if head.startswith(start):
            return kind
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(_MARKUP):
        return _spoilt(
            "a saved HTML or XML page, such as a login, preview or error page. Download the file again from "
            "its raw link"
        )
    if head.startswith(b"PK\x03\x04"):
        return _PYTORCH if b"data.pkl" in head[:512] else Kind("a zip archive that holds no model")
    if head[:1] == b"\x80" and head[1:2] in (b"\x02\x03\x04\x05") and source.read(source.size - 1, 1) == b".":
        return Kind("a Python pickle, which tfless never loads")
    if (key := _MSGPACK.match(head)) and len(key[2]) == key[1][0] - 0xA0:
        return _model("a Flax msgpack checkpoint. Read it with flax.serialization.msgpack_restore")
    if _ONNX.match(head):
        return _model("an ONNX model. Read it with onnx.load")
    if b"brain.Event:" in head[:64]:
        return Kind("a TensorBoard event log. The checkpoint is usually in the same folder")
    if _is_json(source):
        return Kind("JSON that describes no weights that tfless reads")
    if head.count(_REPLACEMENT) > 2:
        return _spoilt(
            "binary data mangled by being handled as UTF-8 text (bytes were replaced by EF BF BD). That "
            "cannot be undone; fetch the original in binary mode"
        )
    if len(head) >= 48 and not any(head) and not any(source.read(source.size - 48, 48)):
        return _spoilt("zero-filled, as after an unfinished download or a crash. Fetch it again")
    return None


def _is_json(source: Source) -> bool:
    """Under any other name, it is more likely a server's error that was saved in place of a model."""
    if not source.name.endswith(".json") or source.size > _MOST_JSON_BYTES:
        return False
    import json

    try:
        json.loads(source.read(0, source.size))
    except (ValueError, RecursionError):
        return False
    return True


def _is_orbax(folder: Location, depth: int) -> bool:
    """Its manager keeps a folder for each step, and in that a folder for each item."""
    names = folder.children()
    if any(name in names for name in _ORBAX_FILES):
        return True
    steps = [name for name in names if name[-1].isdigit() or name == "default"]
    return depth > 0 and bool(steps) and _is_orbax(folder / steps[-1], depth - 1)
