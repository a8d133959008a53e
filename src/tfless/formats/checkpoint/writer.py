"""Writing V2 checkpoints. bundle.py describes the files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from tfless.dtypes import DType
from tfless.errors import AlreadyExistsError, DataLossError, Error, InvalidArgumentError
from tfless.formats.base import Job, WriteOptions, Writer
from tfless.formats.checkpoint import state
from tfless.formats.checkpoint.data_writer import Shard, write_shard
from tfless.formats.checkpoint.files import (
    V2_SUFFIX,
    at_prefix,
    data_file_name,
    in_folder,
    old_suffixes,
)
from tfless.formats.checkpoint.header import VERSION
from tfless.formats.checkpoint.keys import GRAPH_KEY, VARIABLE_SUFFIX
from tfless.formats.checkpoint.opening import open_checkpoint
from tfless.formats.checkpoint.partitioned import Partitioned, partitions_of
from tfless.formats.checkpoint.table_writer import build_table
from tfless.proto.schema import message_class
from tfless.storage.location import Location
from tfless.storage.publish import Publication
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Region

MAX_SHARDS = 99_999  # File names have five digits.


class BundleWriter(Writer):
    """What writing a checkpoint shares with writing a SavedModel's variables."""

    main_suffix = ".index"
    holds_quantized = True
    can_shard = True
    can_use_cluster = True
    _partitions: Mapping[str, Sequence[Region]] = {}

    def holds(self, dtype: DType) -> bool:
        return dtype.enum is not None and dtype != "resource"

    def accepts_name(self, name: str) -> bool:
        """The empty key is the header's, and keys that start with NUL are slices'."""
        return name >= "\1"

    def notes(self) -> list[str]:
        return self.tensors.restore_notes()

    def keep_slices_of(self, original: TensorFile, keys: Mapping[str, str]) -> None:
        """Write each tensor in the slices that `original` has for it, under its name in `keys`."""
        self._partitions = partitions_of(self.tensors, original, keys)

    def stage_bundle(self, job: Job, publication: Publication) -> None:
        """Write the data files, each as one task of the mapper, and then the index."""
        parents: Mapping[bytes, bytes] = {}
        if self._partitions:
            sliced = Partitioned(job.file, job.names, self._partitions)
            job, parents = job._replace(file=sliced, names=sliced.names), sliced.parents
        mapper = self.options.mapper
        jobs = job.shards(self.options.max_shard_size, MAX_SHARDS)
        shards = [
            Shard(number, part.names, publication.stage(data_file_name("", number, len(jobs))))
            for number, part in enumerate(jobs)
        ]
        header = message_class("checkpoint", "BundleHeaderProto")(
            num_shards=len(shards), version={"producer": VERSION}
        )
        entries = {b"": header.SerializeToString(), **parents}
        if mapper:
            written = mapper(partial(write_shard, job.file, None), shards)
        else:
            written = map(partial(write_shard, job.file), [part.progress for part in jobs], shards)
        for part, (shard_entries, checks) in zip(jobs, written, strict=True):
            entries |= shard_entries
            job.checks.merge(checks)
            if mapper and part.progress:
                part.progress(part.nbytes, part.nbytes)
        # A staged set with an index counts as whole after a crash, so its source must have passed by then.
        job.checks.settle(mapper)
        with publication.stage(".index").create() as sink:
            sink.write(build_table(entries))


class CheckpointWriter(BundleWriter):
    title = "V2 checkpoint"

    def __init__(self, target: Location, tensors: TensorFile, options: WriteOptions) -> None:
        super().__init__(target, tensors.restorable(), options)
        if suffix := V2_SUFFIX.search(target.name):
            raise InvalidArgumentError(
                f"give the checkpoint's prefix, without {suffix[0]}.", path=str(target)
            )
        _require_object_graph(self.tensors)
        self.keep_slices_of(*self.tensors.provenance())

    def notes(self) -> list[str]:
        notes = super().notes()
        meta = self.folder / f"{self.prefix}.meta"
        if meta.is_file() and not self._fits_old_graph():
            notes.append(
                f"{meta} is now stale: it is the graph of other tensors, and will not restore these. "
                "Delete it, or write under another prefix."
            )
        return notes

    def existing(self) -> list[str]:
        return old_suffixes(self.folder, self.prefix)

    def is_taken(self, existing: Sequence[str]) -> bool:
        return bool(existing) or self.target.is_file()

    def is_debris(self, suffix: str) -> bool:
        return suffix.startswith(".data-")

    def stage(self, job: Job, publication: Publication) -> None:
        self.stage_bundle(job, publication)

    def finish(self) -> list[str]:
        note = write_state_file(self.folder, self.prefix)
        return [note] if note else []

    def _fits_old_graph(self) -> bool:
        """Whether every tensor of the checkpoint that is replaced keeps its name, dtype and shape."""
        files, new = at_prefix(self.folder, self.prefix), self.tensors.specs()
        if files is None:
            return False
        try:
            with open_checkpoint(files) as old:
                return all(
                    name in new and (new[name].dtype, new[name].shape) == (spec.dtype, spec.shape)
                    for name, spec in old.specs().items()
                )
        except DataLossError:
            return False


def _require_object_graph(tensors: TensorFile) -> None:
    """None can be made from the keys: each spells one path to its variable, and a restore may take others."""
    if GRAPH_KEY not in tensors and any(name.endswith(VARIABLE_SUFFIX) for name in tensors):
        raise InvalidArgumentError(
            "these are a TF2 checkpoint's keys without its object graph, so TensorFlow would restore nothing "
            "from them. Convert the original checkpoint instead, and give these tensors to --values-from "
            f"(replace=). Or, to read them only by name, add --rename {VARIABLE_SUFFIX} ''.",
            path=tensors.path or None,
        )


def write_state_file(folder: Location, name: str) -> str | None:
    """Make the folder loadable, unless it has another checkpoint. Returns a note if that matters."""
    location = folder / state.STATE_FILE
    if location.is_file():
        try:
            path = state.read_state(location).model_checkpoint_path
        except Error:
            return None  # Some other file of that name.
        latest = state.resolve_nearby(folder, path) or state.resolve_absolute(folder, path)
        if latest is not None and latest.canonical() == (folder.canonical(), name):
            return None
        # Even if it names nothing that is here: a disk may be unmounted, or a download unfinished.
        return f"The folder's state file still names {latest or repr(path)}; open the new one by its prefix."
    if name.encode(errors="replace").decode() != name:
        return None  # A state file holds only UTF-8, and a lone checkpoint opens without one.
    if (folder.name, name) == ("variables", "variables"):  # A SavedModel has no state file.
        is_stale = (folder.parent / "fingerprint.pb").is_file()
        return (
            "The model's fingerprint.pb is now stale; delete it, or use --saved-model." if is_stale else None
        )
    if location.is_dir() or any(other.name != name for other in in_folder(folder)):
        return None
    with suppress(AlreadyExistsError), Publication(folder, state.STATE_FILE) as publication:
        with publication.stage().create() as sink:
            sink.write(state.state_text(name))
        publication.commit()
    return None
