"""Reading files on this machine."""

from __future__ import annotations

import errno
import io
import mmap
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from tfless.errors import Error, InvalidArgumentError
from tfless.storage.location import from_os_error
from tfless.storage.source import Source, changed, truncated

# Across all open models. Where the process may have under 1,024 descriptors, both shrink in proportion.
MAX_OPEN_FILES = 128
# Each map holds a descriptor for as long as its arrays live. Past this many in a process, files are read.
MAX_MAPPED_FILES = 256
_USUAL_DESCRIPTORS = 1024
_LONGEST_READ = 1 << 30


# By descriptor, the files that hold a handle, oldest first.
_Holders = dict[int, "weakref.ref[LocalFile]"]
_holders: _Holders = {}


class LocalFile(Source):
    """Opened on first use. The handle may be dropped to make room; reopening checks it is the same file."""

    def __init__(self, path: str, name: str) -> None:
        self.name = name
        self._path = path
        self._handle: _Handle | None = None
        self._identity: tuple[int, ...] | None = None
        self._size = 0
        self._map: weakref.ref[mmap.mmap] | None = None

    @property
    def key(self) -> str:
        return self._path

    @property
    def size(self) -> int:
        return self._open().size if self._identity is None else self._size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        if end > self.size:  # Before taking the handle, which the error would keep open.
            raise truncated(self.name, self._size, end)
        handle = self._handle or self._open()
        try:
            while offset < end:
                count = handle.read_into(offset, buffer)
                if not count:
                    raise truncated(self.name, os.fstat(handle.descriptor).st_size, end)
                offset += count
                if offset < end:
                    buffer = buffer[count:]
        except OSError as error:
            raise from_os_error(error, self.name) from error

    def map(self) -> memoryview | None:
        mapped = self._map() if self._map else None
        if mapped is None:
            if len(_maps) >= _share(MAX_MAPPED_FILES):
                return None
            handle = self._handle or self._open()
            try:
                mapped = mmap.mmap(handle.descriptor, self.size, access=mmap.ACCESS_READ)
            except (OSError, ValueError):  # An empty file, or a file system without maps.
                return None
            self._map = weakref.ref(mapped)
            _maps.add(mapped)
        return memoryview(mapped)

    def has_changed(self) -> bool:
        handle = self._handle  # Without one, reopening makes the same check.
        try:
            return handle is not None and identity_of(os.fstat(handle.descriptor)) != handle.identity
        except OSError as error:
            raise from_os_error(error, self.name) from error

    def pin(self) -> None:
        if self._handle is None:
            with suppress(Error):
                self._open()

    def close(self) -> None:
        self._handle = None

    def __reduce__(self) -> tuple[object, ...]:
        return LocalFile, (self._path, self.name)

    def _open(self) -> _Handle:
        try:
            handle = _Handle(self._path, self.name)
        except OSError as error:
            raise from_os_error(error, self.name) from error
        if self._identity not in (None, handle.identity):
            raise changed(self.name)
        self._size, self._identity = handle.size, handle.identity
        self._handle = handle
        _holders[handle.descriptor] = weakref.ref(self)
        _close_all_but(_share(MAX_OPEN_FILES))
        return handle


class _Handle:
    """A descriptor that closes with its last reference, so never under a thread that is reading."""

    descriptor = -1

    def __init__(self, path: str, name: str) -> None:
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        flags = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
        try:
            self.descriptor = os.open(path, flags)
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            _close_all_but(0)  # The rest of the program has taken the others.
            self.descriptor = os.open(path, flags)
        found = os.fstat(self.descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise InvalidArgumentError("this is a folder, pipe or device, not a file.", path=name)
        self.identity = identity_of(found)
        self.size = found.st_size
        self._lock = None if hasattr(os, "preadv") else threading.Lock()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if len(buffer) > _LONGEST_READ:
            buffer = buffer[:_LONGEST_READ]
        if self._lock is None:
            return os.preadv(self.descriptor, [buffer], offset)
        with self._lock, io.FileIO(self.descriptor, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer) or 0

    # The defaults stay alive while the interpreter shuts down.
    def __del__(self, close: Callable[[int], None] = os.close, holders: _Holders = _holders) -> None:
        if self.descriptor >= 0:
            holders.pop(self.descriptor, None)
            close(self.descriptor)


_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _share(usual: int) -> int:
    """What a limit comes to under the process's own, which is 256 on macOS and may change at any time."""
    if sys.platform == "win32":
        return usual
    allowed = os.sysconf("SC_OPEN_MAX")
    if 0 < allowed < _USUAL_DESCRIPTORS:
        return max(1, usual * allowed // _USUAL_DESCRIPTORS)
    return usual


def _close_all_but(newest: int) -> None:
    if len(_holders) > newest:
        references = list(_holders.copy().values())
        for reference in references[: max(0, len(references) - newest)]:
            if file := reference():
                file.close()


def identity_of(found: os.stat_result) -> tuple[int, ...]:
    return found.st_size, found.st_mtime_ns, found.st_ino
