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

# A part this long is still in a cache for its checksum. Shorter ones lose more to waiting for the GIL.
_CACHED_BYTES = 2 << 20
# Waking a thread for less than this takes longer than reading it.
_LEAST_SHARE = 384 << 10
_PAGE = 4096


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


def read_direct(file: Readable, name: str, piece: SimplePiece, is_transient: bool = False) -> Array:
    """One whole tensor, verified, on this thread."""
    source, offset, expected, (dtype, shape, size) = piece
    checksum = crc32c if expected is not None and file.verifies else None
    try:
        if size > _CACHED_BYTES:
            source.require(offset + size)  # Before anything is allocated for a false claim.
            array = allocate(dtype, shape, size, is_transient)
            crc = fill(source, offset, byte_view(array), checksum)
        else:
            array = allocate(dtype, shape, size, is_transient)
            data = byte_view(array)
            source.read_into(offset, data)
            crc = checksum(data, 0) if checksum else 0
        if checksum and crc != expected:
            raise mismatch(source, offset, size)
    except Error as error:
        raise file.explain(error.about(tensor=name)) from None
    return array


def read_alone(file: Readable, name: str, piece: SimplePiece) -> Array:
    """The same for a tensor that is all that was asked for, so a large one has every thread."""
    size = piece[3].nbytes
    if size < 2 * _LEAST_SHARE:
        return read_direct(file, name, piece)
    threads = min(thread_count(), size // _LEAST_SHARE)
    rounds = -(-size // (threads * file.tuning.task))
    shared = SharedRead(file, name, piece, threads * rounds)
    gather(shared.fill, shared.starts, threads)
    return shared.verified()


class SharedRead:
    """A whole tensor in `count` shares. Any thread may `fill` the share at one of the `starts`."""

    def __init__(self, file: Readable, name: str, piece: SimplePiece, count: int) -> None:
        self._file = file
        self._name = name
        self._source, self._offset, self._expected, (dtype, shape, size) = piece
        self._checksum = crc32c if self._expected is not None and file.verifies else None
        try:
            self._source.require(self._offset + size)
            self._array = allocate(dtype, shape, size, is_transient=False)
        except Error as error:
            raise self._explained(error) from None
        self._data = byte_view(self._array)
        self._crcs: dict[int, int] = {}
        self.starts = range(0, size, -(-size // (count * _PAGE)) * _PAGE)

    def fill(self, start: int) -> None:
        try:
            self._crcs[start] = fill(self._source, self._offset + start, self._share(start), self._checksum)
        except Error as error:
            raise self._explained(error) from None

    def verified(self) -> Array:
        """Once every share has been filled."""
        if self._checksum:
            crc = 0
            for start in self.starts:
                crc = combine(crc, self._crcs[start], len(self._share(start)))
            if crc != self._expected:
                raise self._explained(mismatch(self._source, self._offset, len(self._data)))
        return self._array

    def _share(self, start: int) -> memoryview:
        return self._data[start : start + self.starts.step]

    def _explained(self, error: Error) -> Error:
        return self._file.explain(error.about(tensor=self._name))
