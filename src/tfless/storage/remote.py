"""Files behind a URL, where each request costs a round trip. web.py and objects.py make the requests.

A Store lives for one call, or as long as the file that the call opened. It remembers what it has seen, so
the many questions asked in finding a checkpoint cost a request only once.
"""

from __future__ import annotations

import hashlib
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, Self, TypeVar

from tfless import errors
from tfless.errors import Error, MissingFileError, PermissionDeniedError
from tfless.storage.fetches import Fetches
from tfless.storage.read_ahead import in_threads
from tfless.storage.source import Source, Tuning, changed
from tfless.storage.tree import TreePath
from tfless.storage.urls import Url, redact

Result = TypeVar("Result")

# At 30 ms and 50 MB/s a connection, a round trip costs as much as 1.5 MB.
REMOTE = Tuning(gap=512 << 10, request=4 << 20, task=16 << 20, threads=16)
# Asking whether a file exists fetches this much of it: all of most indexes and state files.
PEEK_BYTES = 64 << 10
_SCAN_THREADS = 8
_LIKELY_SIGNS = 2  # So many are looked for before a listing is.

CONTENT_RANGE = re.compile(r"bytes (?:(?P<first>\d{1,20})-(?P<last>\d{1,20})|\*)/(?P<size>\d{1,20})")
GIVE_CREDENTIALS = "Give credentials with --storage-option (storage_options=)"


class Refused(PermissionDeniedError):
    """Access to one path was refused. Without the right to list, a store says so of missing files too."""


class MissingStore(MissingFileError):
    """Not one file but the whole store is missing, so it is no use to look for another."""


class Store(ABC):
    """One server or bucket, with the options for reaching it. Paths are below its root."""

    def __init__(self, url: Url, options: Mapping[str, Any], token: str | None = None) -> None:
        self.url = url
        self.options = options
        self.token = token or os.urandom(8).hex()  # The same in every process that it is sent to.
        self.folder_signs: tuple[str, ...] = ()  # Files that show a path to be a folder, the likeliest first.
        self.refusals: dict[str, Error] = {}
        self._files: dict[str, RemoteFile] = {}
        self._is_file: dict[str, bool] = {}
        self._listings: dict[str, Mapping[str, bool]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.options, self.token), {"folder_signs": self.folder_signs}

    def file(self, path: str) -> RemoteFile:
        files = self._files
        if path not in files:
            files.setdefault(path, self._open(path))  # Of two threads' files, one is kept.
        return files[path]

    def is_file(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if path not in self._is_file and not self._is_file.get(folder):
            # What was typed without a suffix is nearly always a folder, and finding that out is not wasted.
            if path == self.url.path and "." not in name and self._is_plainly_dir(path):
                self._is_file[path] = False
            else:
                self._is_file[path] = self._probe(path)
        return self._is_file.get(path, False)

    def is_download(self, path: str) -> bool:
        """Whether a path that is spelled as a folder gives a file all the same."""
        return False

    def require_access(self, place: RemotePath) -> None:
        for path, refusal in self.refusals.items():
            if path.startswith(place.bare_path):
                raise PermissionDeniedError(refusal.reason, path=str(place))

    def listing(self, path: str) -> Mapping[str, bool]:
        """Each name in a folder, and whether it is a file."""
        if path not in self._listings:
            self._listings[path] = self._or_absent(f"{path}/", lambda: self._list(path)) or {}
        return self._listings[path]

    def forget(self) -> None:
        """After a write, nothing that was seen can be relied on."""
        self._files, self._is_file, self._listings = {}, {}, {}

    def attempt(self, path: str, request: Callable[[], Result]) -> Result:
        """Call the library, and put its failure in our words."""
        try:
            return request()
        except Error as error:
            error.about(path=self.url.shown(path))
            raise
        except Exception as error:
            failure = self._translate(error).about(path=self.url.shown(path))
        raise failure  # Outside the handler: the library's exception holds the URL and must not be chained.

    def detail(self, error: BaseException) -> str:
        """What the library said, without secrets."""
        name_and_password = self.url.user.removesuffix("@").split(":")
        said = redact(str(error), name_and_password, self.url.tail.removeprefix("?"), self.options)
        return " ".join(said.split())[:300].rstrip(".") or type(error).__name__

    def create(self, path: str, exclusive: bool) -> AbstractContextManager[BinaryIO]:
        raise self.read_only(path)

    def remove(self, path: str) -> None:
        raise self.read_only(path)

    def make_dir(self, path: str) -> None:
        raise self.read_only(path)

    def read_only(self, path: str) -> Error:
        reason = "this kind of URL cannot be written to. Write to a local path or an object store."
        return errors.InvalidArgumentError(reason, path=self.url.shown(path))

    def _probe(self, path: str) -> bool:
        return bool(self._or_absent(path, self.file(path).peek))

    def _or_absent(self, path: str, look: Callable[[], Result]) -> Result | None:
        try:
            return look()
        except MissingStore:
            raise
        except MissingFileError:
            return None
        except Refused as error:
            self.refusals.setdefault(path, error)
            return None

    def _is_plainly_dir(self, path: str) -> bool:
        return self.is_dir(path)

    def _has_likely_sign(self, path: str) -> bool:
        return self._holds_any(path, self.folder_signs[:_LIKELY_SIGNS])

    def _holds_any(self, path: str, names: Iterable[str]) -> bool:
        return any(self.is_file(f"{path}/{name}".lstrip("/")) for name in names)

    @abstractmethod
    def is_dir(self, path: str) -> bool: ...

    @abstractmethod
    def _open(self, path: str) -> RemoteFile: ...

    @abstractmethod
    def _list(self, path: str) -> Mapping[str, bool]: ...

    @abstractmethod
    def _translate(self, error: Exception) -> Error: ...


class RemotePath(TreePath):
    can_rename = False

    def __init__(self, store: Store, path: str) -> None:
        self.store = store
        self.path = path

    def _at(self, path: str) -> Self:
        return type(self)(self.store, path)

    def __str__(self) -> str:
        return self.store.url.shown(self.path)

    @property
    def address(self) -> str:
        return self.store.url.address(self.path)

    def is_file(self) -> bool:
        return self.store.is_file(self.path) if self.name else self.store.is_download(self.path)

    def is_dir(self) -> bool:
        return self.store.is_dir(self.bare_path)

    def children(self) -> list[str]:
        return sorted(self.store.listing(self.bare_path))

    def require_access(self) -> None:
        self.store.require_access(self)

    def open(self) -> Source:
        return self.store.file(self.path)

    def stamp(self) -> Hashable | None:
        version = self.store.file(self.path).version()
        return (self.address, version) if version else None

    def canonical(self) -> str:
        """Places that differ only in their query are not the same, but the query may be secret."""
        text = super().canonical()
        if not self.store.url.query:
            return text
        return f"{hashlib.sha256(os.fsencode(self.store.url.query)).hexdigest()[:16]}+{text}"

    def create(self, *, exclusive: bool = True) -> AbstractContextManager[BinaryIO]:
        return self.store.create(self.path, exclusive)

    def remove(self) -> None:
        self.store.remove(self.bare_path)

    def make_dir(self) -> None:
        self.store.make_dir(self.bare_path)


class RemoteFile(Source):
    """`read_into`, which tensors come through, fetches exactly its range.

    `read`, which formats parse through, fetches further ahead the longer it is asked for neighbouring bytes.
    """

    tuning = REMOTE

    def __init__(self, store: Store, path: str, size: int | None = None) -> None:
        self.name = store.url.shown(path)
        self.known_size = size
        self._store = store
        self._path = path
        self._kept = Fetches(self.tuning)
        self._measuring = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self._path, self.known_size)

    @property
    def key(self) -> str:
        return f"{self._store.token}/{self._path}"

    @property
    def size(self) -> int:
        if self.known_size is None:
            with self._measuring:
                if self.known_size is None:
                    self.known_size = self._measure()
        return self.known_size

    def peek(self) -> bool:
        """Whether this is a file, found out by fetching its start."""
        self._keep(0, PEEK_BYTES)
        return True

    def read_into(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        if self.known_size is not None or not buffer:
            self.require(end)
        if (kept := self._kept.get(offset, end)) is not None:
            buffer[:] = kept
        elif buffer and self._fetch(offset, buffer) < len(buffer):
            raise self._ends_before(end)

    def read(self, offset: int, size: int) -> bytes:
        end = offset + size
        if size > self.tuning.request or not size:
            return super().read(offset, size)
        if self.known_size is not None:
            self.require(end)
        if (kept := self._kept.get(offset, end)) is not None:
            return bytes(kept)
        start, ahead = self._kept.widened(offset, self.known_size)
        data = self._keep(start, max(end - start, ahead))
        if start + len(data) < end:
            raise self._ends_before(end)
        return data[offset - start : end - start]

    def scan(self, offset: int, size: int) -> Iterator[memoryview]:
        step = self.tuning.request
        if size <= self.tuning.task:  # One task among others, which keep the connections busy.
            yield from super().scan(offset, size)
            return
        end = offset + size
        self.require(end)

        def fetch(start: int) -> memoryview:
            return memoryview(Source.read(self, start, min(step, end - start)))

        yield from in_threads(fetch, range(offset, end, step), _SCAN_THREADS, wait=False)

    def discard(self) -> None:
        self._kept = Fetches(self.tuning)

    @abstractmethod
    def version(self) -> Hashable | None: ...

    @abstractmethod
    def _measure(self) -> int: ...

    @abstractmethod
    def _fetch(self, offset: int, buffer: memoryview) -> int:
        """Fill a buffer that is not empty, and give the count, which is less only at the end of the file."""

    def _ends_before(self, end: int) -> Error:
        self.require(end)
        return changed(self.name)

    def _keep(self, offset: int, most: int) -> bytes:
        if self.known_size is not None:
            most = min(most, self.known_size - offset)
        buffer = memoryview(bytearray(most))
        count = self._fetch(offset, buffer) if most else 0
        data = bytes(buffer[:count])
        self._kept.add(offset, data)
        return data


def unreachable(detail: str) -> Error:
    return errors.UnavailableError(
        f"the server could not be reached, or kept failing ({detail}). Check the address and the network, "
        "then try again."
    )


def missing_package(protocol: str, packages: str) -> Error:
    return errors.MissingPackageError(f"{protocol}:// URLs need more packages. Run: pip install {packages}")
