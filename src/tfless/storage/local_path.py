"""Paths on this machine: looking at them, and writing to them."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from tfless.storage.local import LocalFile, identity_of
from tfless.storage.location import Location, from_os_error, os_errors

_WRITE_BACK_BYTES = 8 << 20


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
        return self.path, identity_of(found), found.st_ctime_ns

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
