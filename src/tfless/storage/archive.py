"""An archive as a folder: `models.zip/bert/model.ckpt` is a path like any other."""

from __future__ import annotations

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any, Self

from tfless.errors import DataLossError, Error, MissingFileError, ResourceExhaustedError
from tfless.storage.location import Location
from tfless.storage.members import Reader, TarReader, ZipReader
from tfless.storage.source import LOCAL, Source
from tfless.storage.tree import TreePath
from tfless.storage.zip import starts_like_zip

# Whoever opens an archive that is in use, here or after unpickling, shares what has been unpacked.
_in_use: weakref.WeakValueDictionary[Hashable, Archive] = weakref.WeakValueDictionary()


def enter(location: Location) -> ArchivePath:
    """The root folder of the zip or tar archive at `location`."""
    version = location.stamp() or os.urandom(8)  # Without a stamp, no two openings are known to be alike.
    return ArchivePath(_shared(location, (str(location), version)), "")


def _shared(location: Location, identity: Hashable) -> Archive:
    return _in_use.setdefault(identity, Archive(location, identity))


class Archive:
    """Nothing is read before it is needed, and nothing is unpacked twice unless it was discarded."""

    def __init__(self, location: Location, identity: Hashable) -> None:
        self.location = location
        self.identity = identity
        self.source = location.open()
        self._lock = threading.RLock()
        self._reader: Reader | None = None
        self._contents: dict[str, Source | Error] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.location, self.identity)

    @property
    def reader(self) -> Reader:
        with self._lock:
            if self._reader is None:
                try:
                    is_zip = starts_like_zip(self.source.head())
                    self._reader = ZipReader(self.source) if is_zip else TarReader(self.source)
                except Error:
                    self.source.close()
                    raise
            return self._reader

    @cached_property
    def files(self) -> dict[str, bool]:
        """Each member's path, and whether it is read from temporary space."""
        return {
            path: member.is_packed or self.reader.is_unpacked for path, member in self.reader.members.items()
        }

    @cached_property
    def folders(self) -> dict[str, set[str]]:
        folders: dict[str, set[str]] = defaultdict(set, {"": set()})
        for path in self.files:
            is_known = False
            while not is_known:
                path, _, name = path.rpartition("/")
                is_known = path in folders
                folders[path].add(name)
        return dict(folders)

    def content(self, path: str, name: str) -> Source:
        found = self._contents.get(path)
        if found is None:
            with self._lock:
                if path not in self._contents:
                    self._contents[path] = self._unpack(path, name)
                found = self._contents[path]
        if isinstance(found, Error):
            raise type(found)(found.reason, path=found.path)
        return found

    def discard(self) -> None:
        with self._lock:
            self._reader, self._contents = None, {}
        self.source.discard()

    def _unpack(self, path: str, name: str) -> Source | Error:
        if path not in self.reader.members:
            return MissingFileError("the archive has no such file.", path=name)
        try:
            return self.reader.content(self.reader.members[path], name)
        except (DataLossError, ResourceExhaustedError) as error:
            # Kept, or each of the member's tensors would cost another pass. A copy holds no frames.
            return type(error)(error.reason, path=name)


class ArchivePath(TreePath):
    is_archived = True

    def __init__(self, archive: Archive, path: str) -> None:
        self._archive = archive
        self.path = path

    def _at(self, path: str) -> Self:
        return type(self)(self._archive, path)

    def __str__(self) -> str:
        return str(self._outside())

    @property
    def address(self) -> str:
        return self._outside().address

    def is_file(self) -> bool:
        return self.path in self._archive.files

    def is_dir(self) -> bool:
        return self.bare_path in self._archive.folders

    def children(self) -> list[str]:
        return sorted(self._archive.folders.get(self.bare_path, ()))

    def open(self) -> Source:
        return _MemberFile(self._archive, self.path, str(self))

    def canonical(self) -> str:
        return f"{self._archive.location.canonical()}/{self.path}".rstrip("/")

    def stamp(self) -> Hashable:
        return self._archive.identity, self.path

    def _outside(self) -> Location:
        return self._archive.location / self.path if self.path else self._archive.location


class _MemberFile(Source):
    def __init__(self, archive: Archive, path: str, name: str) -> None:
        self.name = name
        self.tuning = LOCAL if archive.files.get(path) else archive.source.tuning
        self._archive = archive
        self._path = path

    @property
    def key(self) -> str:
        return f"{self._archive.source.key}/{self._path}"

    @property
    def size(self) -> int:
        return self._content().size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._content().read_into(offset, buffer)

    def read(self, offset: int, size: int) -> bytes:
        return self._content().read(offset, size)

    def scan(self, offset: int, size: int) -> Iterator[memoryview]:
        return self._content().scan(offset, size)

    def map(self) -> memoryview | None:
        return self._content().map()

    def has_changed(self) -> bool:
        return self._content().has_changed()

    def close(self) -> None:
        self._archive.source.close()

    def discard(self) -> None:
        self._archive.discard()

    def _content(self) -> Source:
        return self._archive.content(self._path, self.name)
