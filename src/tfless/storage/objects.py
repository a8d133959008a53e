"""Object stores, and every other file system that fsspec has a driver for.

Only calls that take a path literally are used: `cat`, `rm`, `copy` and `mv` expand `*`, `?` and `[`.
"""

from __future__ import annotations

import io
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

import fsspec

from tfless import errors
from tfless.errors import Error
from tfless.storage.driver_errors import status_of, translate
from tfless.storage.remote import REMOTE, RemoteFile, RemotePath, Result, Store
from tfless.storage.urls import AZURE, BUCKETS, EMPTY_NAME, HUB, S3

# What drivers call the mark of a file's content; failing that, of the time when it was written.
_CONTENT_MARKS = ("ETag", "etag", "generation", "blob_id")
_TIME_MARKS = ("mtime", "last_modified", "modify", "created")
_ONE_VERSION = (
    "The version in the URL's query belongs to one object, so it cannot open a folder or a model of several "
    "files. Copy the wanted version of each file to a new folder."
)
_cache_lock = threading.Lock()  # Dropping a cached listing is not thread-safe.


class ObjectStore(Store):
    commits_on_close = False  # Whether the driver refuses to keep closing and committing apart.

    def call(self, path: str, request: Callable[[Any, str], Result], fresh: bool = True) -> Result:
        """`request(filesystem, its name for the path)`; if `fresh`, without the driver's cached listings."""

        def perform() -> Result:
            self._require_reachable(path)
            # Only what the user typed picks the driver: a "::" in a name from a file stays part of a name.
            filesystem = self._filesystem()
            native = filesystem._strip_protocol(self.url.full(path))
            if fresh:  # They never expire, and outlive this call.
                with _cache_lock:
                    filesystem.invalidate_cache(native)
                    if path and self.url.protocol in AZURE:  # adlfs clears only the listing that it is given.
                        filesystem.invalidate_cache(filesystem._parent(native))
            return request(filesystem, native)

        return self.attempt(path, perform)

    def is_file(self, path: str) -> bool:
        if self.url.names_version:
            return self._may_have_version(path) and super().is_file(path)
        folder, _, name = path.rpartition("/")
        listed = self._listings.get(folder)
        if listed is not None and f"{folder}/" not in self.refusals:
            return listed.get(name, False)
        return super().is_file(path)

    def require_access(self, place: RemotePath) -> None:
        super().require_access(place)
        if self.url.names_version and not any(self._is_file.values()):
            reason = f"no object has this name and version. {_ONE_VERSION}"
            raise errors.MissingFileError(reason, path=self.url.shown(self.url.path))

    def is_dir(self, path: str) -> bool:
        if self._is_file.get(path):
            return False
        if self.listing(path):
            return True
        return f"{path}/" in self.refusals and self._holds_any(path, self.folder_signs)

    @contextmanager
    def create(self, path: str, exclusive: bool) -> Iterator[BinaryIO]:
        """The file appears whole at the end, or not at all."""
        self._require_writable(path)
        mode = "xb" if exclusive and self.url.protocol in BUCKETS else "wb"
        self.forget()
        if exclusive and self.is_file(path):
            raise self._translate(FileExistsError()).about(path=self.url.shown(path))

        def start(filesystem: Any, native: str) -> Any:
            file = filesystem.open(native, mode, autocommit=self.commits_on_close)
            if not self.commits_on_close:
                with suppress(ValueError):
                    filesystem.transaction.files.remove(file)  # The commit is ours to make.
            return file

        file = self.call(path, start)
        try:
            yield cast(BinaryIO, _Sink(lambda data: self.attempt(path, lambda: file.write(data))))
            self.attempt(path, file.close)
            if not self.commits_on_close:
                self.attempt(path, file.commit)
        except BaseException:
            with suppress(Exception):
                file.discard()
            with suppress(AttributeError):
                file.closed = True  # Or its finaliser would upload what is buffered.
            raise
        finally:
            self.forget()

    def remove(self, path: str) -> None:
        self._require_writable(path)
        self.forget()
        if self.is_file(path):
            self.call(path, lambda filesystem, native: filesystem.rm_file(native))
        else:
            for name in self.listing(path):
                self.remove(f"{path}/{name}")
        self.forget()

    def make_dir(self, path: str) -> None:
        # A bucket has no folders, and `makedirs` would create the bucket itself after a typing mistake.
        if path and self.url.protocol not in (*BUCKETS, HUB):
            self.call(path, lambda filesystem, native: filesystem.makedirs(native, exist_ok=True))

    def _may_have_version(self, path: str) -> bool:
        """Whether `path` is what the user typed, or an archive on the way there."""
        return f"{self.url.path}/".startswith(f"{path}/")

    def _require_reachable(self, path: str) -> None:
        if self.url.names_version and not self._may_have_version(path):
            raise errors.InvalidArgumentError(_ONE_VERSION, path=self.url.shown(path))
        if self.url.protocol in AZURE and "#" in path:
            reason = "adlfs would drop the # and the rest of the name. Use a name without one."
            raise errors.InvalidArgumentError(reason, path=self.url.shown(path))

    def _require_writable(self, path: str) -> None:
        if self.url.names_version:
            reason = "a version of an object cannot be written to. Give the URL without its query."
            raise errors.InvalidArgumentError(reason, path=self.url.shown(path))

    def _filesystem(self) -> Any:
        """fsspec keeps one for each set of options and process; for each thread too, where that is needed."""
        url = self.url
        if url.chain or url.chained:
            return fsspec.core.url_to_fs(url.address(url.path), **self.options)[0]
        driver = fsspec.get_filesystem_class(url.protocol)  # `url_to_fs` would take a key's "::" for a chain.
        options = {**driver._get_kwargs_from_urls(url.full(url.path)), **self.options}
        if url.names_version:
            options["version_aware"] = True  # Or the driver drops the version, and reads the latest.
        if url.protocol in S3:
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            given = options.get("config_kwargs", configured)
            options["config_kwargs"] = {"max_pool_connections": 2 * (REMOTE.threads or 1), **given}
        return driver(**options)

    def _open(self, path: str) -> ObjectFile:
        return ObjectFile(self, path)

    def _list(self, path: str) -> Mapping[str, bool]:
        if self.url.names_version:
            return {}  # A listing is of the latest versions.
        names: dict[str, bool] = {}
        for name, entry in self._entries(path):
            names[name] = entry["type"] != "directory" and names.get(name, True)
            if entry["type"] == "file":
                file = cast(ObjectFile, self.file(f"{path}/{name}".lstrip("/")))
                file.note(entry["size"], _mark(entry, _CONTENT_MARKS))
        return names

    def _entries(self, path: str) -> list[tuple[str, Mapping[str, Any]]]:
        """The name of each thing in a folder, and what the driver says of it."""
        named_folder = path.rstrip(f"/{EMPTY_NAME}")
        empty_names = path[len(named_folder) :].count(EMPTY_NAME)

        def list_folder(filesystem: Any, native: str) -> list[tuple[str, Mapping[str, Any]]]:
            entries = []
            for entry in filesystem.ls(native, detail=True):
                full = entry["name"].strip("/")
                # A file lists as itself, and so does the empty object that stands for a folder.
                if full != native.strip("/"):
                    entries.append((full.rpartition("/")[2], entry))
            return entries

        def search_folder(filesystem: Any, native: str) -> list[tuple[str, Mapping[str, Any]]]:
            """`ls` drops a path's last slashes, and would list the folder above."""
            start = native.rstrip("/") + "/" * (1 + empty_names)
            entries: list[tuple[str, Mapping[str, Any]]] = []
            for full, entry in filesystem.find(native, prefix="/" * empty_names, detail=True).items():
                name, is_deeper, _ = full[len(start) :].partition("/")
                if name and full.startswith(start):
                    entries.append((name, {"type": "directory"} if is_deeper else entry))
            return entries

        return self.call(named_folder, search_folder if empty_names else list_folder)

    def _translate(self, error: Exception) -> Error:
        # S3 calls a version that another object has, or none, a bad request.
        if self.url.names_version and status_of(error) == 400 and "version id" in str(error).lower():
            return errors.MissingFileError("the object has no such version.")
        return translate(error, self.url.protocol, self.detail(error))


class ObjectFile(RemoteFile):
    """`cat_file` does not say which version of a file it read, so that takes a request of its own."""

    _store: ObjectStore

    def __init__(self, store: ObjectStore, path: str, size: int | None = None) -> None:
        super().__init__(store, path, size)
        self._version: str | None = None
        self._is_cached = False
        self._caching = threading.Lock()

    def note(self, size: int | None, version: str | None) -> None:
        """Remember the file as it was first seen."""
        if self.known_size is None:
            self.known_size = size
        self._version = self._version or version

    def pin(self) -> None:
        if self._kept and not self._version:  # A file that may never be read is not worth a request.
            self.version()

    def has_changed(self) -> bool:
        if self._version is None or self._store.url.names_version:
            return False
        return self.version() != (self.known_size, self._version)

    def peek(self) -> bool:
        try:
            return super().peek()
        except (errors.MissingFileError, errors.PermissionDeniedError, errors.UnavailableError):
            raise
        except errors.StorageError:  # As some drivers answer for a folder.
            if self._info()["type"] == "directory":
                return False
            raise

    def version(self) -> Hashable | None:
        info = self._info()
        version = _mark(info, _CONTENT_MARKS + _TIME_MARKS)
        return (info["size"], version) if version else None

    def _info(self) -> Any:
        info = self._store.call(self._path, lambda filesystem, native: filesystem.info(native))
        if info["type"] != "directory":
            self.note(info["size"], _mark(info, _CONTENT_MARKS + _TIME_MARKS))
        return info

    def _measure(self) -> int:
        info = self._info()
        if info["type"] == "directory":
            raise errors.MissingFileError("this is a folder, not a file.", path=self.name)
        return int(info["size"])

    def _fetch(self, offset: int, buffer: memoryview) -> int:
        if self._store.url.chain and not self._is_cached:
            # A cache downloads the file at its first read, and would show other threads what it has so far.
            with self._caching:
                if not self._is_cached:
                    self._fetch_range(0, 1)
                    self._is_cached = True
        data = self._fetch_range(offset, offset + len(buffer))
        if len(data) > len(buffer) or (offset and len(data) == self.known_size):
            raise errors.StorageError(
                "the store ignores byte ranges. Download the file first.", path=self.name
            )
        buffer[: len(data)] = data
        if self.known_size is None and not offset and len(data) < len(buffer):
            self.known_size = len(data)
        return len(data)

    def _fetch_range(self, start: int, end: int) -> bytes:
        def fetch(filesystem: Any, native: str) -> bytes:
            # The default `cat_file` opens a buffered file, which would fetch megabytes more.
            is_default = type(filesystem).cat_file is fsspec.AbstractFileSystem.cat_file
            exact = {"cache_type": "none"} if is_default and not filesystem.async_impl else {}
            try:
                return cast(bytes, filesystem.cat_file(native, start=start, end=end, **exact))
            except Exception as error:
                if status_of(error) == 416:
                    return b""  # The range starts past the end, as any does in an empty file.
                raise

        return self._store.call(self._path, fetch, fresh=self.known_size is None)


class _Sink(io.RawIOBase):
    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write = write

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._write(data)
        return memoryview(data).nbytes


def _mark(info: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    for key in keys:
        if info.get(key):
            return str(info[key]).strip('"')  # Azure quotes an ETag in a header, but not in a listing.
    return None
