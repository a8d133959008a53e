"""Reading bytes straight into a result, and checksumming them while they are in the processor's cache."""

from __future__ import annotations

import numpy as np

from tfless.errors import Error
from tfless.storage.source import Source
from tfless.tensors.checksums import mismatch
from tfless.tensors.crc import CrcFunction, combine, crc32c
from tfless.tensors.memory import allocate
from tfless.tensors.pieces import Array, SimplePiece
from tfless.tensors.readable import Readable
from tfless.tensors.threads import gather, thread_count

_CACHED_BYTES = 512 << 10
# Waking a thread for less than this takes longer than reading it.
_LEAST_SHARE = 384 << 10


def byte_view(array: Array) -> memoryview:
    """The bytes of a C-contiguous array."""
    try:
        return array.data.cast("B")
    except (TypeError, ValueError):  # It is empty, or of an ml_dtypes type, which exports no buffer.
        return array.reshape(-1).view(np.uint8).data


def fill(source: Source, offset: int, data: memoryview, checksum: CrcFunction | None) -> int:
    """Fill `data` from `offset`. Returns its CRC, or 0 without a `checksum`."""
    request = max(source.tuning.request, _CACHED_BYTES)
    crc = 0
    for start in range(0, len(data), request):
        part = data[start : start + request]
        source.read_into(offset + start, part)
        if checksum:
            crc = checksum(part, crc)
    return crc


def read_direct(
    file: Readable, name: str, piece: SimplePiece, *, is_shared: bool, is_transient: bool = False
) -> Array:
    """One whole tensor, verified. If `is_shared`, a large one is divided between threads."""
    source, offset, expected, spec = piece
    size = spec.nbytes
    checksum = crc32c if expected is not None and file.verifies else None
    try:
        if size <= _CACHED_BYTES:
            array = allocate(spec.dtype, spec.shape, size, is_transient)
            data = byte_view(array)
            source.read_into(offset, data)
            crc = checksum(data, 0) if checksum else 0
        else:
            source.require(offset + size)  # Before anything is allocated for a false claim.
            array = allocate(spec.dtype, spec.shape, size, is_transient)
            filler = _fill_together if is_shared and size >= 2 * _LEAST_SHARE else fill
            crc = filler(source, offset, byte_view(array), checksum)
        if checksum and crc != expected:
            raise mismatch(source, offset, size)
    except Error as error:
        raise file.explain(error.about(tensor=name)) from None
    return array


def _fill_together(source: Source, offset: int, data: memoryview, checksum: CrcFunction | None) -> int:
    size = len(data)
    threads = min(thread_count(), size // _LEAST_SHARE)
    rounds = -(-size // (threads * source.tuning.task))
    share = -(-size // (threads * rounds << 12)) << 12  # Whole pages.
    starts = range(0, size, share)

    def fill_share(start: int) -> int:
        return fill(source, offset + start, data[start : start + share], checksum)

    crc = 0
    for start, share_crc in zip(starts, gather(fill_share, starts, threads), strict=True):
        crc = combine(crc, share_crc, min(share, size - start))
    return crc
