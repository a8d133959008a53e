"""Saving: the destination's format, what it can hold, and putting the files in place safely."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from operator import attrgetter
from typing import Any

from tfless import locate
from tfless.dtypes import BY_NAME
from tfless.errors import InvalidArgumentError
from tfless.formats.base import Job, WriteOptions, Writer
from tfless.formats.table import format_to_write, roles_from_names, written_suffixes
from tfless.storage.location import Location
from tfless.storage.paths import PathLike, StorageOptions, as_location
from tfless.storage.publish import Publication, refuse_existing, refuse_replacing
from tfless.tensors.checksums import PendingChecks, Progress
from tfless.tensors.file import TensorFile
from tfless.tensors.quantization import with_scales
from tfless.tensors.threads import Mapper
from tfless.tensors.units import counted, some
from tfless.tensors.views import as_tensor_file

# A checkpoint's prefix can be anything, but whoever types one of these expects something else.
_FOREIGN_SUFFIX = re.compile(
    r"\.(?:pt|pth|bin|h5|hdf5?|keras|onnx|pb|pbtxt|pkl|pickle|joblib|npy|tflite|gguf|ggml|msgpack|mlmodel"
    r"|safe_?tensor|safe_tensors|sft|st|json|txt|csv|mat|zip|tar|t?gz|bz2|xz|zst)\Z",
    re.IGNORECASE,
)


@dataclass
class Saved:
    """What was written, or would be. `notes` has the rest in words, with anything else worth knowing."""

    path: str
    format: str
    names: list[str]
    nbytes: int
    left_out: list[str] = field(default_factory=list)  # Bookkeeping that the format cannot hold.
    flushed: dict[str, int] = field(default_factory=dict)  # How many values a cast turned to zero.
    notes: list[str] = field(default_factory=list)


def save(
    path: PathLike,
    tensors: Mapping[str, Any],
    *,
    overwrite: bool = False,
    max_shard_size: int | None = None,
    saved_model: PathLike | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    mapper: Mapper | None = None,
    storage_options: StorageOptions = None,
) -> Saved:
    """Write tensors in the format of the path's suffix, or else as a V2 checkpoint with that prefix.

    Args:
        path: The destination, a path or URL. Missing folders are created.
        tensors: Names to arrays, or a TensorFile, which is streamed.
        overwrite: Replace what is there. The old files go only once the new ones are whole.
        max_shard_size: Start a new data file before one would pass this many bytes.
        saved_model: Make `path` a copy of this SavedModel, with `tensors` as its variables.
        dry_run: Check everything that needs no values, and write nothing.
        progress: Called with the bytes done and the total.
        mapper: Runs the task of each V2 data file, on a cluster, say.
        storage_options: For a URL, the options of its fsspec file system.
    """
    target, file = as_location(path, storage_options), as_tensor_file(tensors, roles_from_names)
    model = None if saved_model is None else locate.resolve(saved_model, storage_options)
    writer = _writer_for(target, file, WriteOptions(max_shard_size, mapper, overwrite, model))
    writer.tensors = with_scales(writer.tensors, writer.holds)
    saved = _select(writer)
    old = _replaced(writer)
    if dry_run:
        return saved
    if not target.can_rename:
        for suffix in filter(writer.is_debris, old):
            (writer.folder / (writer.prefix + suffix)).remove()
    job = Job(writer.tensors, saved.names, PendingChecks(), progress)
    like = writer.folder / (writer.prefix + old[0]) if old and writer.prefix else None
    with Publication(writer.folder, writer.prefix, writer.main_suffix, like) as publication:
        writer.stage(job, publication)
        file.release()  # Windows cannot replace a source that is open.
        publication.commit(partial(_replaced, writer))
    saved.notes += writer.finish()
    record_flushed(saved, job.checks)
    return saved


def record_flushed(saved: Saved, checks: PendingChecks) -> None:
    saved.flushed = {name: count for name, count in checks.flushed.items() if count}
    if saved.flushed:
        values = counted(checks.flushed.total(), "value")
        saved.notes.append(f"The cast flushed {values} to zero, in {some(saved.flushed)}.")


def _writer_for(target: Location, file: TensorFile, options: WriteOptions) -> Writer:
    def refusal(reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(reason, path=str(target))

    size = options.max_shard_size
    if size is not None and not (isinstance(size, Real) and size >= 1):
        raise refusal("a shard size is a positive number of bytes.")
    name = target.name if options.saved_model is None else ""
    row = format_to_write(name)
    if options.saved_model is None and (name in ("", ".", "..") or target.is_dir()):
        raise refusal(f"it is a folder. Name the checkpoint or file in it, such as {target / 'model.ckpt'}.")
    if "" in row.written and (suffix := _FOREIGN_SUFFIX.search(name)):
        is_graph = suffix[0].lower() in (".pb", ".pbtxt")
        advice = "`tfless freeze` writes a graph." if is_graph else "PyTorch and JAX load .safetensors."
        raise refusal(
            f"tfless does not write {suffix[0]} files. Use {written_suffixes()}, or a checkpoint prefix "
            f"such as model.ckpt. {advice}"
        )
    writer: Writer = row.module.writer(target, file, options)
    if size is not None and not writer.can_shard:
        raise refusal(f"a shard size does not apply to the {writer.title}.")
    if options.mapper and not writer.can_use_cluster:
        raise refusal(
            f"a cluster writes only V2 checkpoints, a data file a task; the {writer.title} would have to "
            "pass through this process. Give a prefix and --max-shard-size, or leave out --scheduler."
        )
    return writer


def _replaced(writer: Writer) -> Sequence[str]:
    """The suffixes of the files that make way, or an error if they must stay."""
    old, target = writer.existing(), writer.target
    target.require_access()
    is_one_file = old == [writer.main_suffix] and writer.is_one_file
    if not target.can_rename and not is_one_file and not all(map(writer.is_debris, old)):
        raise refuse_replacing(target)
    if writer.is_taken(old) and not writer.options.overwrite:
        raise refuse_existing(target)
    return old


def _select(writer: Writer) -> Saved:
    """The tensors to write. Anything that the format cannot hold is an error, unless it is bookkeeping."""
    file = writer.tensors
    specs = file.specs()
    saved = Saved(str(writer.target), writer.title, list(specs), 0)
    dtypes = [BY_NAME[name] for name in set(map(attrgetter("dtype.name"), specs.values()))]
    if unfit := {dtype for dtype in dtypes if not writer.holds(dtype)}:
        saved.left_out = [name for name, spec in specs.items() if spec.dtype in unfit]
        _require_bookkeeping(writer, saved.left_out)
        saved.names = sorted(specs.keys() - set(saved.left_out))
        saved.notes.append(
            f"Left out bookkeeping that the {writer.title} cannot hold: {some(saved.left_out, 20)}."
        )
    for name in saved.names:
        if not (name.isascii() or _is_unicode(name)) or not writer.accepts_name(name):
            reason = f"the {writer.title} cannot hold the name {name!r}. Change it with --rename."
            raise InvalidArgumentError(reason, path=saved.path)
    if not writer.holds_quantized and any(dtype.is_quantized for dtype in dtypes):
        saved.notes.append("Quantized tensors are written as their plain integers.")
    # `format` only tells transformers which framework wrote the file.
    if not writer.holds_metadata and (lost := sorted(file.metadata.keys() - {"format"})):
        saved.notes.append(f"Left out metadata that the {writer.title} cannot hold: {some(lost, 20)}.")
    saved.notes += file.notes() + writer.notes()
    saved.nbytes = sum(map(attrgetter("nbytes"), file.specs_of(saved.names)))
    return saved


def _require_bookkeeping(writer: Writer, names: Sequence[str]) -> None:
    file = writer.tensors
    refused = [name for name in names if file.roles.of(name) != "bookkeeping"]
    if not refused:
        return
    dtype = file.spec(refused[0]).dtype
    alike = [name for name in refused if file.spec(name).dtype == dtype]
    cast = "cast with --cast float32, " if dtype.is_floating else ""
    raise InvalidArgumentError(
        f"the {writer.title} cannot hold {dtype.name}, the dtype of {some(alike)}. To go on, {cast}"
        "leave such tensors out with --exclude PATTERN, or write another format.",
        path=str(writer.target),
    )


def _is_unicode(name: str) -> bool:
    return re.search("[\ud800-\udfff]", name) is None
