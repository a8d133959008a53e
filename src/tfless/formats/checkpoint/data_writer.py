"""Writing one data file of a V2 checkpoint: the tensors end to end, and an index entry for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tfless.formats.base import Job
from tfless.formats.checkpoint.entry_writer import build_entries
from tfless.formats.checkpoint.header import to_key
from tfless.formats.checkpoint.strings import encode_string_batches, encode_strings, encode_variants
from tfless.formats.stored_bytes import encoded_by, stored_bytes
from tfless.proto.variant import Variant
from tfless.storage.location import Location
from tfless.tensors.checksums import PendingChecks, Progress
from tfless.tensors.chunks import in_parts, is_many_strings
from tfless.tensors.crc import combine, crc32c
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Array


class Shard(NamedTuple):
    number: int
    names: Sequence[str]
    location: Location


class _Encoded(NamedTuple):
    """The bytes and the CRC of each part of a batch."""

    chunks: list[bytes | memoryview]
    crcs: list[int]


def write_shard(
    file: TensorFile, progress: Progress | None, shard: Shard
) -> tuple[dict[bytes, bytes], PendingChecks]:
    """Returns the entries by key, and the checks that reading `file` has left to settle."""
    number, names, location = shard
    job = Job(file, names, PendingChecks(), progress)
    sizes: list[int] = []
    crcs: list[int] = []
    # Not exclusive: the name is ours alone, and a cluster runs a task again when its worker dies.
    with location.create(exclusive=False) as sink:
        for parts, batch in encoded_by(_encode, job):
            sink.writelines(batch.chunks)
            name, region = parts[0]  # A part of a tensor has a batch to itself.
            if region is not None and sizes and name == names[len(sizes) - 1]:
                size = len(batch.chunks[0])
                sizes[-1] += size
                crcs[-1] = combine(crcs[-1], batch.crcs[0], size)
            else:
                sizes += map(len, batch.chunks)
                crcs += batch.crcs
    entries = build_entries(number, file.specs_of(names), sizes, crcs)
    return dict(zip(map(to_key, names), entries, strict=True)), job.checks


def _encode(file: TensorFile, parts: list[Part], checks: PendingChecks) -> _Encoded:
    name, _ = parts[0]
    if is_many_strings(file, name):
        pieces, crc = encode_string_batches(array.ravel().tolist() for array in in_parts(file, name, checks))
        return _Encoded([b"".join(pieces)], [crc])
    chunks, crcs = [], []
    for array in file.read(parts, checks):
        data: bytes | memoryview
        if array.dtype.hasobject:
            data, crc = _encode_objects(array)
        else:
            data = stored_bytes(array)
            crc = crc32c(data, 0)
        chunks.append(data)
        crcs.append(crc)
    return _Encoded(chunks, crcs)


def _encode_objects(array: Array) -> tuple[bytes, int]:
    items = array.ravel().tolist()
    pieces, crc = encode_variants(items) if items and type(items[0]) is Variant else encode_strings(items)
    return b"".join(pieces), crc
