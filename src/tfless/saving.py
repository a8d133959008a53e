"""Saving: the destination's format, what it can hold, and putting the files in place safely."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from types import ModuleType
from typing import Any

from tfless.errors import InvalidArgumentError
from tfless.formats import npz, safetensors
from tfless.formats.base import Job
from tfless.formats.checkpoint import saved_model as saved_models
from tfless.formats.checkpoint import writer as checkpoints
from tfless.formats.checkpoint.files import V2_SUFFIX
from tfless.formats.checkpoint.object_graph import GRAPH_KEY
from tfless.locate import resolve
from tfless.storage.location import Location
from tfless.storage.paths import PathLike, StorageOptions, as_location
from tfless.storage.publish import Publication, refuse_existing, refuse_replacing
from tfless.tensors.checksums import PendingChecks, Progress
from tfless.tensors.file import TensorFile
from tfless.tensors.roles import VARIABLE_SUFFIX
from tfless.tensors.threads import Mapper
from tfless.tensors.units import counted, some
from tfless.tensors.views import as_tensor_file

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
    """Write tensors as safetensors or npz, by the path's suffix, or else as a V2 checkpoint with that prefix.

    Args:
        path: The destination, a path or URL. Missing folders are created.
        tensors: Names to arrays, or a TensorFile, which is streamed.
        overwrite: Replace what is there. The old files go only once the new ones are whole.
        max_shard_size: Start a new V2 data file before one would pass this many bytes.
        saved_model: Make `path` a copy of this SavedModel, with `tensors` as its variables.
        dry_run: Check everything that needs no values, and write nothing.
        progress: Called with the bytes done and the total.
        mapper: Runs the task of each V2 data file, on a cluster, say.
        storage_options: For a URL, the options of its fsspec file system.
    """
    target, file = as_location(path, storage_options), as_tensor_file(tensors)
    model = None if saved_model is None else saved_models.model_folder(resolve(saved_model, storage_options))
    if model is None:
        writer = _writer_for(target)
    else:
        writer, target = checkpoints, target.named()
        saved_models.check_copy(model, file, target)
    is_size = isinstance(max_shard_size, Real) and max_shard_size >= 1
    if max_shard_size is not None and not (is_size and writer is checkpoints):
        raise InvalidArgumentError(
            "a shard size is a positive number of bytes, for a V2 checkpoint.", path=str(target)
        )
    if mapper and writer is not checkpoints:
        raise InvalidArgumentError(
            f"a cluster writes only V2 checkpoints, a data file a task; one {writer.FORMAT} would have to "
            "pass through this process. Give a prefix and --max-shard-size, or leave out --scheduler.",
            path=str(target),
        )
    saved = _select(file, writer, target)

    def replaced() -> list[str]:
        if model is not None:
            old, is_taken = [""] * target.is_dir(), bool(target.children())
        else:
            old = checkpoints.old_suffixes(target.parent, target.name) if writer is checkpoints else []
            is_taken = bool(old) or target.is_file()
        target.require_access()
        # Data files with no index are not a checkpoint: an interrupted upload left them.
        if not target.can_rename and any(not suffix.startswith(".data-") for suffix in old):
            raise refuse_replacing(target)
        if is_taken and not overwrite:
            raise refuse_existing(target)
        return old

    old = replaced()
    if dry_run:
        return saved
    for suffix in () if target.can_rename else old:
        (target.parent / (target.name + suffix)).remove()
    job = Job(file, saved.names, PendingChecks(), progress)
    with Publication(target.parent, target.name) as publication:
        if model is not None:
            saved.format = "SavedModel"
            saved_models.stage(job, model, publication, max_shard_size, mapper)
        elif writer is checkpoints:
            checkpoints.stage(job, publication, max_shard_size, mapper)
        else:
            with publication.stage().create(exclusive=not overwrite) as sink:
                writer.write(job, sink)
                job.checks.settle()
        file.release()  # Windows cannot replace a source that is open.
        # Asked again, as a long write gives others time to get there.
        publication.commit(replaced() if target.can_rename else ())
    if writer is checkpoints and model is None:
        saved.notes += filter(None, [checkpoints.write_state_file(target.parent, target.name)])
    record_flushed(saved, job.checks)
    return saved


def record_flushed(saved: Saved, checks: PendingChecks) -> None:
    saved.flushed = dict(+checks.flushed)
    if saved.flushed:
        values = counted(checks.flushed.total(), "value")
        saved.notes.append(f"The cast flushed {values} to zero, in {some(saved.flushed)}.")


def _writer_for(target: Location) -> ModuleType:
    name = target.name
    if name in ("", ".", "..") or target.is_dir():
        reason = f"it is a folder. Name the checkpoint or file in it, such as {target / 'model.ckpt'}."
    elif name.lower().endswith((".safetensors", ".npz")):
        return npz if name.lower().endswith(".npz") else safetensors
    elif suffix := V2_SUFFIX.search(name):
        reason = f"give the checkpoint's prefix, without {suffix[0]}."
    elif suffix := _FOREIGN_SUFFIX.search(name):
        reason = (
            f"tfless does not write {suffix[0]} files. Use .safetensors (which PyTorch and JAX load), .npz, "
            "or a checkpoint prefix such as model.ckpt."
        )
    else:
        return checkpoints
    raise InvalidArgumentError(reason, path=str(target))


def _select(file: TensorFile, writer: ModuleType, target: Location) -> Saved:
    """The tensors to write. Anything that the format cannot hold is an error, unless it is bookkeeping."""
    specs = file.specs()
    saved = Saved(str(target), writer.FORMAT, list(specs), 0)
    kinds = {spec.dtype for spec in specs.values()}
    if unfit := {dtype for dtype in kinds if not writer.holds(dtype)}:
        names = [name for name, spec in specs.items() if spec.dtype in unfit]
        saved.left_out = [name for name in names if file.roles.of(name) == "bookkeeping"]
        if refused := sorted(set(names) - set(saved.left_out)):
            dtype = specs[refused[0]].dtype
            alike = [name for name in refused if specs[name].dtype == dtype]
            cast = "cast with --cast float32, " if dtype.is_floating else ""
            raise InvalidArgumentError(
                f"the {writer.FORMAT} cannot hold {dtype.name}, the dtype of {some(alike)}. To go on, {cast}"
                "leave such tensors out with --exclude PATTERN, or write another format.",
                path=str(target),
            )
        saved.names = sorted(specs.keys() - set(saved.left_out))
        saved.notes.append(
            f"Left out bookkeeping that the {writer.FORMAT} cannot hold: {some(saved.left_out, 20)}."
        )
    for name in saved.names:
        if not (name.isascii() or _is_unicode(name)) or not writer.accepts_name(name):
            reason = f"the {writer.FORMAT} cannot hold the name {name!r}. Change it with --rename."
            raise InvalidArgumentError(reason, path=str(target))
    if writer is not checkpoints and any(dtype.is_quantized for dtype in kinds):
        saved.notes.append("Quantized tensors are written as their plain integers.")
    if (
        writer is checkpoints
        and GRAPH_KEY not in specs
        and any(name.endswith(VARIABLE_SUFFIX) for name in specs)
    ):
        saved.notes.append(
            "The keys are a TF2 checkpoint's, but the source has no object graph, so a TF2 restore would "
            "silently restore nothing. Edit the original checkpoint instead, with --values-from."
        )
    saved.notes += file.notes() + (file.restore_notes() if writer is checkpoints else [])
    saved.nbytes = sum(specs[name].nbytes for name in saved.names)
    return saved


def _is_unicode(name: str) -> bool:
    return re.search("[\ud800-\udfff]", name) is None
