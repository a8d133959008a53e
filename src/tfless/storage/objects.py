"""Object stores, and every other file system that fsspec has a driver for.

Only calls that take a path literally are used: `cat`, `rm`, `copy` and `mv` expand `*`, `?` and `[`.
"""

from __future__ import annotations

import errno
import io
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

import fsspec

from tfless import errors
from tfless.errors import Error
from tfless.storage.remote import (
    GIVE_CREDENTIALS,
    REMOTE,
    Refused,
    RemoteFile,
    Result,
    Store,
    missing_package,
    unreachable,
)

_S3 = ("s3", "s3a")
_GCS = ("gs", "gcs")
# Parts of the names of the exceptions that botocore, aiohttp, requests and httpx raise. They share no base.
_NETWORK_ERRORS = ("Connect", "Timeout", "Transport", "Payload", "Proxy", "IncompleteRead", "ResponseStream")
# What drivers call the mark of a file's content; failing that, of the time when it was written.
_CONTENT_MARKS = ("ETag", "etag", "generation", "blob_id")
_TIME_MARKS = ("mtime", "last_modified", "modify", "created")
_cache_lock = threading.Lock()  # Dropping a cached listing is not thread-safe.


class ObjectStore(Store):
    def call(self, path: str, request: Callable[[Any, str], Result], fresh: bool = True) -> Result:
        """`request(filesystem, its name for the path)`; if `fresh`, without the driver's cached listings."""

        def perform() -> Result:
            # Only what the user typed picks the driver: a "::" in a name from a file stays part of a name.
            filesystem = self._filesystem()
            native = filesystem._strip_protocol(self.url.full(path))
            if fresh:  # They never expire, and outlive this call.
                with _cache_lock:
                    filesystem.invalidate_cache(native)
            return request(filesystem, native)

        return self.attempt(path, perform)

    def is_file(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if (listed := self._listings.get(folder)) is not None and f"{folder}/" not in self.refusals:
            return listed.get(name, False)
        return super().is_file(path)

    def is_dir(self, path: str) -> bool:
        if self._is_file.get(path):
            return False
        if self.listing(path):
            return True
        return f"{path}/" in self.refusals and self._holds_any(path, self.folder_signs)

    @contextmanager
    def create(self, path: str, exclusive: bool) -> Iterator[BinaryIO]:
        """The file appears whole at the end, or not at all."""
        is_conditional = exclusive and self.url.protocol in _S3 + _GCS
        self.forget()
        if exclusive and self.is_file(path):
            raise self._translate(FileExistsError()).about(path=self.url.shown(path))

        def start(filesystem: Any, native: str) -> Any:
            file = filesystem.open(native, "xb" if is_conditional else "wb", autocommit=False)
            with suppress(ValueError):
                filesystem.transaction.files.remove(file)  # The commit is ours to make.
            return file

        file = self.call(path, start)
        try:
            yield cast(BinaryIO, _Sink(lambda data: self.attempt(path, lambda: file.write(data))))
            self.attempt(path, file.close)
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
        self.forget()
        if self.is_file(path):
            self.call(path, lambda filesystem, native: filesystem.rm_file(native))
        else:
            for name in self.listing(path):
                self.remove(f"{path}/{name}")
        self.forget()

    def make_dir(self, path: str) -> None:
        # A bucket has no folders, and `makedirs` would create the bucket itself after a typing mistake.
        if path and self.url.protocol not in (*_S3, *_GCS, "abfs", "az", "hf"):
            self.call(path, lambda filesystem, native: filesystem.makedirs(native, exist_ok=True))

    def _filesystem(self) -> Any:
        """fsspec keeps one for each set of options and process; for each thread too, where that is needed."""
        options = dict(self.options)
        if self.url.protocol in _S3 and not self.url.chain:
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            given = options.get("config_kwargs", configured)
            options["config_kwargs"] = {"max_pool_connections": 2 * (REMOTE.threads or 1), **given}
        return fsspec.core.url_to_fs(self.url.address(self.url.path), **options)[0]

    def _open(self, path: str) -> ObjectFile:
        return ObjectFile(self, path)

    def _list(self, path: str) -> Mapping[str, bool]:
        def list_folder(filesystem: Any, native: str) -> dict[str, bool]:
            names: dict[str, bool] = {}
            for entry in filesystem.ls(native, detail=True):
                # A file lists as itself, and so does the empty object that stands for a folder.
                if (full := entry["name"].strip("/")) != native.strip("/"):
                    name = full.rpartition("/")[2]
                    names[name] = entry["type"] != "directory" and names.get(name, True)
                    if entry["type"] == "file":
                        file = cast(ObjectFile, self.file(f"{path}/{name}".lstrip("/")))
                        file.note(entry["size"], _mark(entry, _CONTENT_MARKS))
            return names

        return self.call(path, list_folder)

    def _translate(self, error: Exception) -> Error:
        kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
        status = _status(error)
        if isinstance(error, ImportError):
            return self._missing_driver(error)
        if isinstance(error, ValueError) and str(error).startswith("Protocol not known"):
            return errors.InvalidArgumentError("fsspec knows no file system of this kind. Is it misspelt?")
        if isinstance(error, FileNotFoundError | NotADirectoryError) or status == 404:
            return errors.MissingFileError("no such file, or no such bucket.")
        if isinstance(error, FileExistsError):
            return errors.AlreadyExistsError("a file of that name is in the way.")
        anonymous = "token=anon" if self.url.protocol in _GCS else "anon=true"
        advice = f"{GIVE_CREDENTIALS}, or {anonymous} for a public bucket."
        if "Credentials" in kinds:
            return errors.PermissionDeniedError(f"no usable credentials were found. {advice}")
        # gcsfs has no class for it.
        if isinstance(error, PermissionError) or status in (401, 403) or str(error).startswith("Forbidden"):
            return Refused(f"the store refused access ({self.detail(error)}). {advice}")
        if status >= 500 or status == 429 or any(part in kinds for part in _NETWORK_ERRORS):
            return unreachable(self.detail(error))
        if isinstance(error, NotImplementedError) or getattr(error, "errno", None) == errno.EROFS:
            return errors.UnimplementedError(f"this file system cannot do that ({self.detail(error)}).")
        if isinstance(error, TypeError | ValueError):
            return errors.InvalidArgumentError(
                f"the URL or a storage option is not valid for this store ({self.detail(error)})."
            )
        return errors.StorageError(f"the store failed: {self.detail(error)}.")

    def _missing_driver(self, error: ImportError) -> Error:
        package = (getattr(error.__cause__, "name", None) or error.name or "").partition(".")[0]
        if not package:
            return errors.MissingPackageError(f"{self.detail(error)}.")
        return missing_package(self.url.protocol, "'tfless[remote]'" if package == "s3fs" else package)


class ObjectFile(RemoteFile):
    """`cat_file` does not say which version of a file it read, so that takes a request of its own."""

    _store: ObjectStore
    _version: str | None = None

    def note(self, size: int | None, version: str | None) -> None:
        """Remember the file as it was first seen."""
        self.known_size = size if self.known_size is None else self.known_size
        self._version = self._version or version

    def pin(self) -> None:
        if self._spans and not self._version:  # A file that may never be read is not worth a request.
            self.version()

    def has_changed(self) -> bool:
        return self._version is not None and self.version() != (self.known_size, self._version)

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
        return version and (info["size"], version)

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
        end = offset + len(buffer)

        def fetch(filesystem: Any, native: str) -> bytes:
            # The default `cat_file` opens a buffered file, which would fetch megabytes more.
            is_default = type(filesystem).cat_file is fsspec.AbstractFileSystem.cat_file
            exact = {"cache_type": "none"} if is_default and not filesystem.async_impl else {}
            try:
                return cast(bytes, filesystem.cat_file(native, start=offset, end=end, **exact))
            except Exception as error:
                if _status(error) == 416:
                    return b""  # The range starts past the end, as any does in an empty file.
                raise

        data = memoryview(self._store.call(self._path, fetch, fresh=self.known_size is None))
        if len(data) > len(buffer) or (offset and len(data) == self.known_size):
            raise errors.StorageError(
                "the store ignores byte ranges. Download the file first.", path=self.name
            )
        buffer[: len(data)] = data
        if self.known_size is None and not offset and len(data) < len(buffer):
            self.known_size = len(data)
        return len(data)


class _Sink(io.RawIOBase):
    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write = write

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._write(data)
        return memoryview(data).nbytes


def _mark(info: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((str(info[key]) for key in keys if info.get(key)), None)


def _status(error: BaseException) -> int:
    """The HTTP status behind a driver's exception, or 0."""
    for cause in (error, error.__cause__):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore.
            return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
        for status in (getattr(response, "status_code", None), getattr(cause, "code", None)):
            if isinstance(status, int):  # huggingface_hub; gcsfs.
                return status
    return 0
