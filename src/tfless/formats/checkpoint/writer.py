"""Writing V2 checkpoints. bundle.py describes the files."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

from tfless.dtypes import VARIANT, DType
from tfless.errors import Error
from tfless.formats.base import Job
from tfless.formats.checkpoint import state
from tfless.formats.checkpoint.files import base_name, data_file_name, in_folder, v2_files
from tfless.formats.checkpoint.header import VERSION, to_key
from tfless.formats.checkpoint.strings import encode_strings, encode_variants
from tfless.formats.checkpoint.table import mask
from tfless.formats.checkpoint.table_writer import build_table
from tfless.formats.stored_bytes import encoded, stored_bytes
from tfless.proto.schema import message_class
from tfless.proto.variant import Variant
from tfless.proto.wire import varint
from tfless.storage.location import Location
from tfless.storage.publish import Publication
from tfless.tensors.checksums import PendingChecks, Progress
from tfless.tensors.crc import combine, crc32c
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Array, Spec
from tfless.tensors.threads import Mapper

FORMAT = "V2 checkpoint"
MAX_SHARDS = 99_999  # File names have five digits.
_CRC_FIELD = struct.Struct("<BI").pack

Entry = tuple[bytes, bytes]
Shard = tuple[int, Sequence[str], Location]


def holds(dtype: DType) -> bool:
    return dtype.enum is not None and dtype != "resource"


def accepts_name(name: str) -> bool:
    """The empty key is the header's, and keys that start with NUL are slices'."""
    return name >= "\1"


def old_suffixes(folder: Location, name: str) -> list[str]:
    """The files of the checkpoint that is at this prefix now, V2 or V1, index first."""
    files = v2_files(folder, name)
    names = [f"{name}.index"] * files.tables[0].is_file() + files.data_file_names()
    for other in in_folder(folder):
        if base_name(other) == name and other.tables[0].name != f"{name}.index":
            names += [table.name for table in other.tables if table.is_file()]
    return [found.removeprefix(name) for found in names]


def plan_shards(job: Job, max_shard_size: int | None) -> list[list[str]]:
    """Tensors are never cut, as TensorFlow cannot join the slices of every dtype."""
    if max_shard_size is None:
        return [list(job.names)]
    shards: list[list[str]] = [[]]
    size = 0
    for name in job.names:
        nbytes = job.file.spec(name).nbytes
        if size and size + nbytes > max_shard_size and len(shards) < MAX_SHARDS:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += nbytes
    return shards


def stage(
    job: Job,
    publication: Publication,
    max_shard_size: int | None,
    mapper: Mapper | None,
    parents: Sequence[Entry] = (),
) -> None:
    """Write the data files, each as one task of `mapper`, and then the index.

    `parents` are the entries of partitioned tensors, whose slices are among the job's tensors.
    """
    planned = plan_shards(job, max_shard_size)
    shards = [
        (number, names, publication.stage(data_file_name("", number, len(planned))))
        for number, names in enumerate(planned)
    ]
    sizes = [sum(job.file.spec(name).nbytes for name in names) if job.progress else 0 for names in planned]
    done, total = 0, sum(sizes)

    def progress(within_shard: int, _: int) -> None:
        if job.progress:
            job.progress(done + within_shard, total)

    header = message_class("checkpoint", "BundleHeaderProto")(
        num_shards=len(shards), version={"producer": VERSION}
    )
    entries = [(b"", header.SerializeToString()), *parents]
    written = (mapper or map)(partial(_write_shard, job.file, None if mapper else progress), shards)
    for (shard_entries, checks), size in zip(written, sizes, strict=True):
        entries += shard_entries
        job.checks.merge(checks)
        done += size
        progress(0, 0)
    # A staged set with an index counts as whole after a crash, so its source must have passed by then.
    job.checks.settle(mapper)
    entries.sort()
    with publication.stage(".index").create() as sink:
        sink.write(build_table(entries))


def write_state_file(folder: Location, name: str) -> str | None:
    """Make the folder loadable, unless it has another checkpoint. Returns a note if that matters."""
    location = folder / state.STATE_FILE
    latest = None
    if location.is_file():
        try:
            path = state.read_state(location).model_checkpoint_path
        except Error:
            return None  # Some other file of that name.
        latest = state.resolve_nearby(folder, path) or state.resolve_absolute(folder, path)
    if latest is not None:
        is_ours = latest.canonical() == (folder.canonical(), name)
        return (
            None
            if is_ours
            else f"The folder's state file still names {latest}; open the new one by its prefix."
        )
    if name.encode(errors="replace").decode() != name:
        return None  # A state file holds only UTF-8, and a lone checkpoint opens without one.
    if (folder.name, name) == ("variables", "variables"):  # A SavedModel has no state file.
        is_stale = (folder.parent / "fingerprint.pb").is_file()
        return (
            "The model's fingerprint.pb is now stale; delete it, or use --saved-model." if is_stale else None
        )
    if location.is_dir() or any(other.name != name for other in in_folder(folder)):
        return None
    with Publication(folder, state.STATE_FILE) as publication:
        with publication.stage().create(exclusive=False) as sink:
            sink.write(state.state_text(name))
        publication.commit()
    return None


def _write_shard(
    file: TensorFile, progress: Progress | None, shard: Shard
) -> tuple[list[Entry], PendingChecks]:
    number, names, location = shard
    job = Job(file, names, PendingChecks(), progress)
    sums: dict[str, tuple[int, int]] = {}
    # Not exclusive: the name is ours alone, and a cluster runs a task again when its worker dies.
    with location.create(exclusive=False) as sink:
        for parts, chunks in encoded(job, _encode):
            for (name, region), (data, crc) in zip(parts, chunks, strict=True):
                if region is not None and name in sums:
                    size, before = sums[name]
                    sums[name] = size + len(data), combine(before, crc, len(data))
                else:
                    sums[name] = len(data), crc
            sink.writelines([data for data, _ in chunks])
    return list(_entries(file, number, sums)), job.checks


def _encode(array: Array) -> tuple[bytes | memoryview, int]:
    if not array.dtype.hasobject:
        data = stored_bytes(array)
        return data, crc32c(data, 0)
    items = array.ravel().tolist()
    parts, crc = encode_variants(items) if items and type(items[0]) is Variant else encode_strings(items)
    return b"".join(parts), crc


def _entries(file: TensorFile, shard: int, sums: dict[str, tuple[int, int]]) -> Iterator[Entry]:
    """BundleEntryProtos, put together from cached parts: building each message takes four times as long."""
    offset = 0
    for name, (size, crc) in sums.items():
        spec = file.spec(name)
        if spec.dtype is VARIANT and 0 in spec.shape:
            size = crc = 0  # An empty array looked like strings, whose 4 bytes stay in the file unused.
        before, after = _entry_parts(spec, shard, size)
        stored_crc = mask(crc)
        entry = before + (b"\x20" + varint(offset) if offset else b"") + after
        yield (to_key(name), entry + _CRC_FIELD(0x35, stored_crc) if stored_crc else entry)
        offset += sums[name][0]


@lru_cache(maxsize=1024)
def _entry_parts(spec: Spec, shard: int, size: int) -> tuple[bytes, bytes]:
    """The fields before the offset, and those between it and the CRC."""
    entry = message_class("checkpoint", "BundleEntryProto")
    shape = {"dim": [{"size": length} for length in spec.shape]}
    before = entry(dtype=spec.dtype.enum, shape=shape, shard_id=shard)
    before.shape.SetInParent()
    return before.SerializeToString(), entry(size=size).SerializeToString()
