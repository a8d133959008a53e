"""A file as byte ranges. Formats read through this and never open files themselves."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfless.errors import DataLossError, TruncatedError


class Tuning(NamedTuple):
    """How to shape reads for one kind of storage. Sizes are in bytes."""

    gap: int  # Unwanted bytes that are cheaper to read through than to skip.
    request: int  # The size of one read.
    task: int  # The most that one thread takes on at a time.
    threads: int | None  # None: one a core.


# A request is small enough to be checksummed while it is still in the processor's cache.
LOCAL = Tuning(gap=4 << 10, request=256 << 10, task=8 << 20, threads=None)


class Source(ABC):
    """Random access to one file. Safe to share between threads: there is no position."""

    name: str  # Fit for messages: holds no credentials.
    tuning = LOCAL

    @property
    def key(self) -> str:
        """Tells two files apart where their names do not, and is the same in every process."""
        return self.name

    @property
    @abstractmethod
    def size(self) -> int:
        """The length in bytes. The first use raises MissingFileError if there is no such file."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill a flat byte buffer completely, or raise TruncatedError."""

    def read(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes. The range is checked against the file before anything is allocated."""
        self.require(offset + size)
        buffer = io.BytesIO(bytes(size))  # Unlike a bytearray, it becomes bytes without a copy.
        self.read_into(offset, buffer.getbuffer())
        return buffer.getvalue()

    def scan(self, offset: int, size: int) -> Iterator[memoryview]:
        """A range in consecutive parts. Each is valid only until the next is asked for."""
        self.require(offset + size)
        length = min(size, self.tuning.request)
        # A large allocation starts 16 bytes into a page; tensors/memory.py says why to keep clear of that.
        buffer = memoryview(bytearray(48 + length))[48:]
        for start in range(0, size, self.tuning.request):
            part = buffer[: size - start]
            self.read_into(offset + start, part)
            yield part

    def head(self, size: int = 1024) -> bytes:
        """The first `size` bytes, or all of a shorter file."""
        return self.read(0, min(size, self.size))

    def require(self, end: int) -> None:
        """Raise TruncatedError unless the file reaches `end`."""
        if end > self.size:
            raise truncated(self.name, self.size, end)

    def map(self) -> memoryview | None:
        """The whole file as read-only memory that outlives `close`, or None where that needs a copy."""
        return None

    def has_changed(self) -> bool:
        """Whether the file was written over in place since it was opened, where reads would not notice."""
        return False

    def pin(self) -> None:  # noqa: B027
        """Hold on to the file as it is now, if that is cheap, in case it is replaced before it is read."""

    def close(self) -> None:  # noqa: B027
        """Release handles. A later read may open them again."""

    def discard(self) -> None:  # noqa: B027
        """Release what is costly to get again, too: bytes that were downloaded or unpacked."""


class BytesSource(Source):
    """Bytes already in memory: a decompressed block, say."""

    def __init__(self, data: bytes | bytearray | memoryview, name: str = "") -> None:
        self._data = memoryview(data).cast("B")
        self.name = name

    @property
    def size(self) -> int:
        return len(self._data)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset + len(buffer))
        buffer[:] = self._data[offset : offset + len(buffer)]

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset + size)
        return self._data[offset : offset + size].tobytes()

    def scan(self, offset: int, size: int) -> Iterator[memoryview]:
        self.require(offset + size)
        yield self._data[offset : offset + size]

    def map(self) -> memoryview:
        return self._data.toreadonly()


class Window(Source):
    """A stretch of another source, addressed from its own start."""

    def __init__(self, source: Source, offset: int, size: int, name: str | None = None) -> None:
        self._source = source
        self.offset = offset
        self._size = size
        self.name = name or source.name
        self.tuning = source.tuning

    @property
    def key(self) -> str:
        return f"{self._source.key}@{self.offset}"

    @property
    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset + len(buffer))
        self._source.read_into(self.offset + offset, buffer)

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset + size)
        return self._source.read(self.offset + offset, size)

    def scan(self, offset: int, size: int) -> Iterator[memoryview]:
        self.require(offset + size)
        return self._source.scan(self.offset + offset, size)

    def map(self) -> memoryview | None:
        self._source.require(self.offset + self._size)
        whole = self._source.map()
        return None if whole is None else whole[self.offset : self.offset + self._size]

    def has_changed(self) -> bool:
        return self._source.has_changed()


class SourceIO(io.RawIOBase):
    """A source as a seekable file, for libraries that want one. Use one a thread."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset
        if whence == io.SEEK_CUR:
            position += self._position
        elif whence == io.SEEK_END:
            position += self._source.size
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        """Through `Source.read`, which allocates no more than the file has and may read ahead."""
        left = max(0, self._source.size - self._position)
        size = left if size is None or size < 0 else min(size, left)
        data = self._source.read(self._position, size) if size else b""
        self._position += size
        return data

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer).cast("B")[: max(0, self._source.size - self._position)]
        if len(wanted):
            self._source.read_into(self._position, wanted)
        self._position += len(wanted)
        return len(wanted)


class ScanIO(io.RawIOBase):
    """A source as a file that is read once from start to end, which lets a remote one fetch ahead."""

    def __init__(self, source: Source) -> None:
        self._parts = source.scan(0, source.size)
        self._part = memoryview(b"")
        self._position = 0

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._part:
            self._part = next(self._parts, memoryview(b""))
        count = min(len(buffer), len(self._part))
        buffer[:count] = self._part[:count]
        self._part = self._part[count:]
        self._position += count
        return count


def changed(name: str) -> DataLossError:
    return DataLossError("the file changed after it was opened. Open it again.", path=name)


def truncated(name: str, size: int, needed: int) -> TruncatedError:
    return TruncatedError(
        f"the file is truncated: it has {size:,} bytes and needs {needed:,}, so {needed - size:,} bytes are "
        "missing. A copy, download or save probably stopped early; fetch the file again.",
        path=name,
    )
