"""Paths on this machine: looking at them, and writing to them."""

from __future__ import annotations

import errno
import io
import os
import stat
import sys
import time
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, BinaryIO

from tfless.storage.local import LocalFile, identity_of
from tfless.storage.location import Location, from_os_error, os_errors

_IS_WINDOWS = os.name == "nt"
_WRITE_BACK_BYTES = 8 << 20
_LOCK_WAIT_SECONDS = 5
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EACCES)


class LocalPath(Location):
    """Shown as it was typed, but fixed to the working directory of that moment."""

    _parent: LocalPath | None = None
    _permissions: os.stat_result | None = None

    def __init__(self, shown: str, path: str | None = None) -> None:
        self._shown = shown
        if path is None:
            path = shown if os.path.isabs(shown) else os.path.join(os.getcwd(), shown)
        self.path = path
        self._name = os.path.basename(path) if _IS_WINDOWS else path.rpartition("/")[2]

    def __str__(self) -> str:
        return self._shown or os.curdir

    @property
    def name(self) -> str:
        return self._name

    @property
    def parent(self) -> LocalPath:
        if self._parent is None:
            if self._name in ("", os.curdir, os.pardir):
                self._parent = LocalPath(os.path.dirname(os.path.realpath(self.path)))
            else:
                self._parent = LocalPath(os.path.dirname(self._shown), os.path.dirname(self.path))
        return self._parent

    def named(self) -> Location:
        if not self.name and os.path.basename(self._shown[:-1]) not in ("", os.curdir, os.pardir):
            return LocalPath(self._shown[:-1], self.path[:-1])
        return super().named()

    def __truediv__(self, relative: str) -> LocalPath:
        # A drive or leading slash would discard this folder, and on Windows could name another host.
        relative = os.path.splitdrive(relative)[1].lstrip("/\\") if _IS_WINDOWS else relative.lstrip("/")
        child = LocalPath(_joined(self._shown, relative), _joined(self.path, relative))
        if child._name == relative and relative not in ("", os.curdir, os.pardir) and self._name:
            child._parent = self
        return child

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
        return self.path, identity_of(found), found.st_ctime_ns

    def modified(self) -> int:
        with os_errors(str(self)):
            return os.stat(self.path).st_mtime_ns

    def like(self, other: Location) -> LocalPath:
        assert isinstance(other, LocalPath)
        place = LocalPath(self._shown, self.path)
        with suppress(OSError):
            place._permissions = os.stat(other.path)
        return place

    def require_listable(self) -> None:
        with os_errors(str(self)):
            os.scandir(self.path).close()

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            if sys.platform != "win32":
                with suppress(OSError):  # Some network file systems have no locks.
                    descriptor = os.open(self.path, os.O_RDONLY)
                    stack.callback(os.close, descriptor)
                    _lock(descriptor)
            yield

    @contextmanager
    def create(self, *, exclusive: bool = True) -> Iterator[BinaryIO]:
        with os_errors(str(self)):
            sink = _Sink(self.path, "x" if exclusive else "w", opener=self._open_new)
            with io.BufferedWriter(sink, 1 << 18) as file:
                yield file
                file.flush()
                _flush(file.fileno())
            self._give_permissions()

    def _open_new(self, path: str, flags: int) -> int:
        """What is to have another file's permissions is private until it has them."""
        return os.open(path, flags, 0o600 if self._permissions else 0o666)

    def _give_permissions(self, at_least: int = 0) -> None:
        old = self._permissions
        if old is None or sys.platform == "win32":
            return
        for owner in (-1, old.st_uid):
            with suppress(OSError):  # Only root can give a file away.
                os.chown(self.path, owner, old.st_gid)
        with suppress(OSError):  # FAT has no modes.
            os.chmod(self.path, stat.S_IMODE(old.st_mode) | at_least)

    def rename(self, target: Location, *, replace: bool = False) -> None:
        assert isinstance(target, LocalPath)
        with os_errors(str(target)):
            if replace:
                os.replace(self.path, target.path)
            else:
                _rename_exclusively(self.path, target.path)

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
        self._give_permissions(at_least=stat.S_IRWXU)

    def sync_dir(self) -> None:
        # Windows and some network file systems cannot open or flush a folder.
        with suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                _flush(descriptor)
            finally:
                os.close(descriptor)


def _joined(folder: str, relative: str) -> str:
    """As `os.path.join`, which would be a fifth of the time that opening a small checkpoint takes."""
    if _IS_WINDOWS:
        return os.path.join(folder, relative)
    return f"{folder}/{relative}" if folder and folder[-1] != "/" else folder + relative


def _flush(descriptor: int) -> None:
    """On macOS, `fsync` leaves the bytes in the drive's cache."""
    if sys.platform != "win32":
        import fcntl

        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
            with suppress(OSError):  # Network file systems refuse it.
                fcntl.fcntl(descriptor, full_sync)
                return
    os.fsync(descriptor)


def _lock(descriptor: int) -> None:
    """Another writer holds the lock for a few renames. Whoever holds it longer is some other program."""
    import fcntl

    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.005)


def _rename_exclusively(source: str, target: str) -> None:
    # Windows never renames over anything, and no system renames over a folder that holds something.
    if sys.platform == "win32" or os.path.isdir(source) or os.path.islink(source):
        os.rename(source, target)
        return
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        if os.path.lexists(target):
            raise FileExistsError from None
        os.rename(source, target)
        return
    try:
        os.remove(source)
    except OSError:
        os.remove(target)
        raise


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
