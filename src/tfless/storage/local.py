"""Files on this machine."""

from __future__ import annotations

import io
import mmap
import os
import stat
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from tfless.errors import Error, InvalidArgumentError
from tfless.storage.location import Location, from_os_error, os_errors
from tfless.storage.source import Source, changed, truncated

# Across all open checkpoints, and well under the usual limit of 1,024 descriptors a process.
MAX_OPEN_FILES = 128
_WRITE_BACK_BYTES = 8 << 20
# Each map holds a descriptor for as long as its arrays live. Past this many in a process, files are read.
MAX_MAPPED_FILES = 256


class LocalPath(Location):
    """Shown as it was typed, but fixed to the working directory of that moment."""

    def __init__(self, shown: str, path: str | None = None) -> None:
        self._shown = shown
        if path is None:
            path = shown if os.path.isabs(shown) else os.path.join(os.getcwd(), shown)
        self.path = path

    def __str__(self) -> str:
        return self._shown or os.curdir

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> LocalPath:
        if self.name in ("", os.curdir, os.pardir):
            return LocalPath(os.path.dirname(os.path.realpath(self.path)))
        return LocalPath(os.path.dirname(self._shown), os.path.dirname(self.path))

    def __truediv__(self, relative: str) -> LocalPath:
        # A drive or leading slash would discard this folder, and on Windows could name another host.
        relative = os.path.splitdrive(relative)[1].lstrip("/" + os.sep)
        return LocalPath(os.path.join(self._shown, relative), os.path.join(self.path, relative))

    def is_file(self) -> bool:
        return stat.S_ISREG(self._mode())

    def is_dir(self) -> bool:
        return stat.S_ISDIR(self._mode())

    def _mode(self) -> int:
        try:
            return os.stat(self.path).st_mode
        except PermissionError as error:
            raise from_os_error(error, str(self)) from error
        except (OSError, ValueError):
            return 0

    def children(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except (OSError, ValueError):
            return []

    def open(self) -> LocalFile:
        return LocalFile(self.path, str(self))

    def absolute(self, path: str) -> LocalPath | None:
        # On Windows, merely looking at //host/share connects to that host.
        is_share = path.replace("\\", "/").startswith(("//", "/??/"))
        return LocalPath(path) if os.path.isabs(path) and not is_share else None

    def canonical(self) -> str:
        return os.path.normcase(os.path.realpath(self.path)).replace(os.sep, "/")

    def stamp(self) -> Hashable:
        with os_errors(str(self)):
            found = os.stat(self.path)
        return self.path, _identity(found), found.st_ctime_ns

    @contextmanager
    def create(self, *, exclusive: bool = True) -> Iterator[BinaryIO]:
        with (
            os_errors(str(self)),
            io.BufferedWriter(_Sink(self.path, "x" if exclusive else "w"), 1 << 18) as file,
        ):
            yield file
            file.flush()
            os.fsync(file.fileno())

    def rename(self, target: Location) -> None:
        assert isinstance(target, LocalPath)
        with os_errors(str(target)):
            os.replace(self.path, target.path)

    def remove(self) -> None:
        with os_errors(str(self)), suppress(FileNotFoundError):
            if os.path.isdir(self.path) and not os.path.islink(self.path):
                import shutil

                shutil.rmtree(self.path)
            else:
                os.remove(self.path)

    def make_dir(self) -> None:
        with os_errors(str(self)):
            os.makedirs(self.path, exist_ok=True)

    def sync_dir(self) -> None:
        # Windows and some network file systems cannot open or flush a folder.
        with suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class _Sink(io.FileIO):
    """Starts the disk on what has been written so far, rather than leaving it all to the final flush."""

    _started = 0

    def write(self, data: Any) -> int:
        count = super().write(data)
        if hasattr(os, "posix_fadvise") and (waiting := self.tell() - self._started) >= _WRITE_BACK_BYTES:
            with suppress(OSError):
                # On dirty pages, this begins the write-back and evicts nothing.
                os.posix_fadvise(self.fileno(), self._started, waiting, os.POSIX_FADV_DONTNEED)
            self._started += waiting
        return count


class LocalFile(Source):
    """Opened on first use. The handle may be dropped to make room; reopening checks it is the same file."""

    def __init__(self, path: str, name: str) -> None:
        self.name = name
        self._path = path
        self._handle: _Handle | None = None
        self._identity: tuple[int, ...] | None = None
        self._map: weakref.ref[mmap.mmap] | None = None

    @property
    def key(self) -> str:
        return self._path

    @property
    def size(self) -> int:
        return self._identity[0] if self._identity else self._open().identity[0]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        handle = self._handle or self._open()
        end = offset + len(buffer)
        self.require(end)
        try:
            while offset < end:
                count = handle.read_into(offset, buffer)
                if not count:
                    raise truncated(self.name, os.fstat(handle.descriptor).st_size, end)
                offset += count
                buffer = buffer[count:]
        except OSError as error:
            raise from_os_error(error, self.name) from error

    def map(self) -> memoryview | None:
        mapped = self._map() if self._map else None
        if mapped is None:
            if len(_maps) >= MAX_MAPPED_FILES:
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
            return handle is not None and _identity(os.fstat(handle.descriptor)) != handle.identity
        except OSError as error:
            raise from_os_error(error, self.name) from error

    def pin(self) -> None:
        with suppress(Error):
            self._open()

    def close(self) -> None:
        _holders.pop(id(self), None)
        self._handle = None

    def __reduce__(self) -> tuple[object, ...]:
        return LocalFile, (self._path, self.name)

    def _open(self) -> _Handle:
        with os_errors(self.name):
            handle = _Handle(self._path, self.name)
        if self._identity not in (None, handle.identity):
            raise changed(self.name)
        self._identity = handle.identity
        self._handle = handle
        _holders[id(self)] = self
        if len(_holders) > MAX_OPEN_FILES:
            for reference in _holders.valuerefs()[:-MAX_OPEN_FILES]:
                if oldest := reference():
                    oldest.close()
        return handle


class _Handle:
    """A descriptor that closes with its last reference, so never under a thread that is reading."""

    descriptor = -1

    def __init__(self, path: str, name: str) -> None:
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        self.descriptor = os.open(
            path, os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
        )
        found = os.fstat(self.descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise InvalidArgumentError("this is a folder, pipe or device, not a file.", path=name)
        self.identity = _identity(found)
        self._lock = threading.Lock()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.descriptor, [buffer[: 1 << 30]], offset)
        with self._lock, io.FileIO(self.descriptor, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer[: 1 << 30]) or 0

    # The default keeps `os.close` alive while the interpreter shuts down.
    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


# The files that hold a handle, oldest first.
_holders: weakref.WeakValueDictionary[int, LocalFile] = weakref.WeakValueDictionary()
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _identity(found: os.stat_result) -> tuple[int, ...]:
    return found.st_size, found.st_mtime_ns, found.st_ino
