"""Several files end to end, as one."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any

from tfless.storage.read_ahead import overlapped
from tfless.storage.source import Source, Window


class Joined(Source):
    """The first use asks each file for its size, so a missing one is named before any byte is misplaced."""

    def __init__(self, files: Sequence[Source], name: str) -> None:
        self.files = tuple(files)
        self.name = name
        if self.files:
            self.tuning = self.files[0].tuning
        self._known_starts: list[int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Joined, (self.files, self.name)

    @property
    def key(self) -> str:
        return "\0".join(["joined", *(file.key for file in self.files)])

    @property
    def size(self) -> int:
        return self._starts[-1]

    def windows(self, offset: int, size: int) -> list[Window]:
        """A range as stretches of the files that hold it."""
        end = offset + size
        self.require(end)
        starts = self._starts
        found = []
        while offset < end:
            number = bisect_right(starts, offset) - 1  # Past any empty files.
            length = min(end, starts[number + 1]) - offset
            found.append(Window(self.files[number], offset - starts[number], length))
            offset += length
        return found

    def window(self, offset: int, size: int) -> Window:
        """A range as one source. If it lies in one file, it has that file's name and can be mapped."""
        windows = self.windows(offset, size)
        return windows[0] if len(windows) == 1 else Window(self, offset, size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for window in self.windows(offset, len(buffer)):
            window.read_into(0, buffer[: window.size])
            buffer = buffer[window.size :]

    def scan(self, offset: int, size: int) -> Iterator[memoryview]:
        for window in self.windows(offset, size):
            yield from window.scan(0, window.size)

    def map(self) -> memoryview | None:
        return self.files[0].map() if len(self.files) == 1 else None

    def has_changed(self) -> bool:
        return any(overlapped(lambda file: file.has_changed(), list(self.files), self.tuning.threads))

    def pin(self) -> None:
        for file in self.files:
            file.pin()

    def close(self) -> None:
        for file in self.files:
            file.close()

    def discard(self) -> None:
        for file in self.files:
            file.discard()

    @property
    def _starts(self) -> list[int]:
        """Where each file starts, and then where the last one ends."""
        if self._known_starts is None:
            sizes = overlapped(attrgetter("size"), list(self.files), self.tuning.threads)
            self._known_starts = list(accumulate(sizes, initial=0))
        return self._known_starts
