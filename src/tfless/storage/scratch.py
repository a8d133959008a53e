"""Temporary space for bytes that can only be had as a stream."""

from __future__ import annotations

import io
import tempfile
import threading
import weakref
from typing import Any

from tfless.errors import StorageError
from tfless.storage.source import Source


class Scratch(Source):
    """A file that only grows. It has no name, so it goes with this object or the process, however that ends.

    `name` is that of the file whose bytes it holds.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._size = 0
        self._lock = threading.Lock()
        try:
            self._file = tempfile.TemporaryFile(buffering=0, prefix="tfless-")  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from error
        weakref.finalize(self, self._file.close)

    @property
    def size(self) -> int:
        return self._size

    def append(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            with self._lock:
                self._file.seek(self._size)
                while rest:
                    rest = rest[self._file.write(rest) :]
                self._size += len(data)
        except OSError as error:
            raise self._failure(error) from error

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset + len(buffer))
        with self._lock:
            self._file.seek(offset)
            while buffer:
                buffer = buffer[self._file.readinto(buffer) :]

    def _failure(self, error: OSError) -> StorageError:
        reason = (
            f"it needs temporary space, which could not be written ({error.strerror}). Set TMPDIR to a "
            "folder with more room."
        )
        return StorageError(reason, path=self.name)


class ScanIO(io.RawIOBase):
    """A source as a file that is read once from start to end, which lets a remote one fetch ahead."""

    def __init__(self, source: Source) -> None:
        self._parts = source.scan(0, source.size)
        self._part = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._part = self._part or next(self._parts, self._part)
        count = min(len(buffer), len(self._part))
        buffer[:count] = self._part[:count]
        self._part = self._part[count:]
        return count
