"""A remote file's last few fetches: they answer reads again, and tell how far ahead to fetch next."""

from __future__ import annotations

from typing import NamedTuple

from tfless.storage.source import Tuning

_FIRST_READ_AHEAD = 16 << 10
_MOST_KEPT = 16


class _Fetch(NamedTuple):
    start: int
    end: int
    data: bytes


class Fetches:
    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._kept: tuple[_Fetch, ...] = ()  # Replaced whole, so that threads need no lock.

    def __bool__(self) -> bool:
        return bool(self._kept)

    def get(self, start: int, end: int) -> memoryview | None:
        for fetch in self._kept:
            if fetch.start <= start and end <= fetch.end:
                return memoryview(fetch.data)[start - fetch.start : end - fetch.start]
        return None

    def add(self, offset: int, data: bytes) -> None:
        kept = [*self._kept, _Fetch(offset, offset + len(data), data)][-_MOST_KEPT:]
        while sum(len(fetch.data) for fetch in kept) > self._tuning.task:
            del kept[0]
        self._kept = tuple(kept)

    def widened(self, offset: int, file_size: int | None) -> tuple[int, int]:
        """Where to start a fetch for a read at `offset`, and the least to fetch. A file's first is exact."""
        if not self._kept:
            return offset, 0
        start, ahead = offset, _FIRST_READ_AHEAD
        for fetch in self._kept:
            if fetch.start <= offset <= fetch.end + self._tuning.gap:
                start, ahead = min(offset, fetch.end), min(4 * len(fetch.data), self._tuning.request)
        if file_size is not None:  # Footers are read backwards.
            start = max(0, min(start, file_size - _FIRST_READ_AHEAD))
        return start, ahead
