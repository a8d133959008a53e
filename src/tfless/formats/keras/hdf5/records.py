"""Reading an HDF5 file's structure: cheaply for the many small records, and within a budget for the rest."""

from __future__ import annotations

from collections.abc import Iterable

from tfless.errors import ResourceExhaustedError
from tfless.formats.keras.hdf5.contents import damaged
from tfless.storage.block_cache import BlockCache
from tfless.storage.source import Source

# Structure that is read again and again, or spelled into long paths, may come to this many times the file.
MAX_STRUCTURE_REUSE = 8
RECORD_BYTES = 328  # A full SNOD, the longest of the small records.
_LOCAL_PAGE_BITS = 14
_KEPT_PAGES = 64  # Few, so that their memory is used again while it is warm.


class Records(dict[int, bytes]):
    """`self[address >> self.shift]` has RECORD_BYTES from `address & self.mask` on, if the file does.

    That is spelled out at each use, since a call for each record would double the time of a listing.
    """

    def __init__(self, source: Source) -> None:
        self.is_remote = source.tuning.threads is not None
        self.shift = 0 if self.is_remote else _LOCAL_PAGE_BITS
        self.mask = (1 << self.shift) - 1
        self.end = source.size
        self._cache = BlockCache(source)
        self._pages = self._cache if self.is_remote else source
        self._budget = MAX_STRUCTURE_REUSE * source.size

    def __missing__(self, number: int) -> bytes:
        start = number << self.shift
        if start >= self.end:
            raise damaged("an address points past its end")
        if len(self) >= _KEPT_PAGES:
            self.clear()
        page = self[number] = self._pages.read(start, min(self.mask + RECORD_BYTES, self.end - start))
        return page

    def read(self, address: int, size: int) -> bytes:
        if address + size > self.end:
            raise damaged("an address points past its end")
        self.spend(size)
        if not 0 < size <= RECORD_BYTES:
            return self._pages.read(address, size)
        start = address & self.mask
        return self[address >> self.shift][start : start + size]

    def spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise ResourceExhaustedError(
                f"its groups and names come to more than {MAX_STRUCTURE_REUSE} times the file's size, which "
                "is the limit. It is probably damaged."
            )

    def prefetch(self, addresses: Iterable[int]) -> None:
        self._cache.prefetch((address, RECORD_BYTES) for address in addresses)

    def release(self) -> None:
        self.clear()
        self._cache.discard()
