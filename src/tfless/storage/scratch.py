"""Temporary space for bytes that can only be had as a stream."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from tfless.errors import StorageError
from tfless.storage.source import Source

_LARGEST_READ = 1 << 30


class Scratch(Source):
    """A file that only grows. It has no name, so it goes with this object or the process, however that ends.

    `name` is that of the file whose bytes it holds. After a fork, both processes may read it, as no read uses
    the position that they share. Only the one that made it may append.
    """

    def __init__(self, name: str) -> None:
        import tempfile

        self.name = name
        self._size = 0
        self._process = os.getpid()
        self._lock = threading.Lock()
        with self._failures():
            self._file = tempfile.TemporaryFile(buffering=0, prefix="tfless-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @property
    def size(self) -> int:
        return self._size

    @property
    def is_inherited(self) -> bool:
        return self._process != os.getpid()

    def append(self, data: bytes | memoryview) -> None:
        assert not self.is_inherited
        rest = memoryview(data)
        if isinstance(data, bytes) and data == bytes(len(data)):
            rest = rest[-1:]  # Zeros become a hole, which takes neither time nor room.
        with self._failures(), self._lock:
            self._file.seek(self._size + len(data) - len(rest))
            while rest:
                rest = rest[self._file.write(rest) :]
            self._size += len(data)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset + len(buffer))
        with self._failures():
            while buffer:
                count = self._read_some(offset, buffer[:_LARGEST_READ])
                if not count:
                    raise OSError(0, "it was cut short")
                offset += count
                buffer = buffer[count:]

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._lock:  # Windows, which has no fork.
            self._file.seek(offset)
            return self._file.readinto(buffer) or 0

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = (
                f"it needs temporary space, which could not be written ({error.strerror}). Set TMPDIR to a "
                "folder with more room."
            )
            raise StorageError(reason, path=self.name) from error
