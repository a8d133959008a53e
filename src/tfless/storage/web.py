"""HTTP and HTTPS, through the aiohttp session of fsspec's HTTPFileSystem, so that its options apply.

Its own methods will not do: `cat_file` takes any reply for the range that was asked for, and `info` calls
every failure a missing file.
"""

from __future__ import annotations

import html
import re
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import unquote

import aiohttp
import yarl
from aiohttp_retry import ExponentialRetry, RetryClient
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from tfless import errors
from tfless.errors import Error
from tfless.storage.remote import (
    GIVE_CREDENTIALS,
    PEEK_BYTES,
    Refused,
    RemoteFile,
    Result,
    Store,
    unreachable,
)
from tfless.storage.scratch import Scratch
from tfless.storage.source import changed

ATTEMPTS = 4
MAX_LISTING_BYTES = 4 << 20
TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=30)
_BROKEN = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, TimeoutError)
_RETRY = ExponentialRetry(ATTEMPTS, statuses={408, 429}, exceptions=set(_BROKEN))
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(\d+)|\*)/(\d+)")
_LINK = re.compile(r"""href=(["'])(.*?)\1""", re.IGNORECASE)
_PAGE = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html|head|pre>)", re.IGNORECASE)


class WebStore(Store):
    def is_dir(self, path: str) -> bool:
        if self._is_file.get(path):
            return False
        if self._has_likely_sign(path) or self.listing(path):
            return True
        return self._holds_any(path, self.folder_signs)

    def run(self, path: str, work: Callable[[], Awaitable[Result]]) -> Result:
        result: Result = self.attempt(path, lambda: sync(self._filesystem().loop, work))
        return result

    @asynccontextmanager
    async def get(self, path: str, wanted: range | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        """A reply with status 200, 206 or 416."""
        filesystem = self._filesystem()
        options = {"read_bufsize": 1 << 20} | filesystem.kwargs | {"auto_decompress": False}
        if "timeout" not in filesystem.client_kwargs:
            options.setdefault("timeout", TIMEOUT)
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if wanted:
            headers["Range"] = f"bytes={wanted.start}-{wanted.stop - 1}"
        client = RetryClient(await filesystem.set_session(), retry_options=_RETRY)
        async with client.get(
            yarl.URL(self.url.full(path), encoded=True), headers=headers, **options
        ) as reply:
            if reply.status not in (200, 206, 416):
                if (reply.content_length or 0) <= PEEK_BYTES:
                    await reply.content.read(PEEK_BYTES)  # So that the connection can be used again.
                raise self._bad_status(reply.status).about(path=self.url.shown(path))
            yield reply

    def _filesystem(self) -> Any:
        return HTTPFileSystem(**self.options)  # fsspec keeps one for each set of options in each process.

    def _open(self, path: str) -> WebFile:
        return WebFile(self, path)

    def _is_plainly_dir(self, path: str) -> bool:
        return self._has_likely_sign(path)

    def _list(self, path: str) -> Mapping[str, bool]:
        """The links on the folder's page that lead straight into the folder."""
        folder = f"{path}/".lstrip("/")

        async def fetch() -> bytes:
            page = b""
            async with self.get(folder) as reply:
                while reply.content_type == "text/html" and len(page) < MAX_LISTING_BYTES:
                    if not (part := await reply.content.readany()):
                        break
                    page += part
            return page

        names = {}
        for _, link in _LINK.findall(self.run(folder, fetch).decode(errors="replace")):
            inner = unquote(html.unescape(link).partition("?")[0]).removeprefix(f"/{folder}")
            name = inner.removeprefix("./").removesuffix("/")
            if name not in ("", ".", "..") and "/" not in name and not link.startswith("#"):
                names[name] = not inner.endswith("/")
        return names

    def _bad_status(self, status: int) -> Error:
        if status in (404, 410):
            return errors.MissingFileError(f"no such file (HTTP {status}).")
        if status >= 500 or status in _RETRY.statuses:
            return unreachable(f"HTTP {status}")
        advice = (
            "A signed URL may have expired, or be for another file" if self.url.tail else GIVE_CREDENTIALS
        )
        return Refused(f"the server refused access (HTTP {status}). {advice}.")

    def _translate(self, error: Exception) -> Error:
        if isinstance(error, aiohttp.InvalidURL):
            return errors.InvalidArgumentError("the URL, or one that it redirects to, is not valid.")
        if isinstance(error, aiohttp.ClientResponseError):  # Its text quotes the request.
            return unreachable(f"a reply that makes no sense: {type(error).__name__}")
        if isinstance(error, aiohttp.ClientError | OSError):
            return unreachable(self.detail(error))
        return errors.InvalidArgumentError(
            f"the URL or a storage option does not suit HTTP ({self.detail(error)}). An option that is meant "
            "for another store goes under its protocol, as in s3.anon=true."
        )


class WebFile(RemoteFile):
    """If the server ignores Range, the file is downloaded once, to temporary space."""

    _store: WebStore

    def __init__(self, store: WebStore, path: str, size: int | None = None) -> None:
        super().__init__(store, path, size)
        self._version: str | None = None
        self._is_redirected_to_folder = False
        self._copy: Scratch | None = None
        self._copying = threading.Lock()

    def peek(self) -> bool:
        # Servers answer with a page for folders, and some for everything that they do not have.
        if not _PAGE.match(self._keep(0, PEEK_BYTES)):
            return True
        return self._path == self._store.url.path and not self._is_redirected_to_folder

    def version(self) -> Hashable | None:
        size = self.size
        return self._version and (size, self._version)

    def discard(self) -> None:
        super().discard()
        self._copy = None

    def _measure(self) -> int:
        self._fetch(0, memoryview(bytearray(1)))  # Not HEAD, which a URL signed for GET does not allow.
        assert self.known_size is not None
        return self.known_size

    def _fetch(self, offset: int, buffer: memoryview) -> int:
        if not (copy := self._copy):
            count = self._store.run(self._path, lambda: self._fill(offset, buffer))
            if count is not None:
                return count
            with self._copying:
                copy = self._copy = self._copy or self._store.run(self._path, self._download)
        buffer = buffer[: max(0, copy.size - offset)]
        if buffer:
            copy.read_into(offset, buffer)
        return len(buffer)

    async def _fill(self, offset: int, buffer: memoryview) -> int | None:
        """None if the server will not give the range. A reply that stops early is continued from there."""
        done = stalls = 0
        while done < len(buffer) and (self.known_size is None or offset + done < self.known_size):
            before = done
            async with self._store.get(self._path, range(offset + done, offset + len(buffer))) as reply:
                given = self._range_of(reply)
                if given is None or (given and given.start != offset + done):
                    return None
                stop = min(len(buffer), done + len(given))
                try:
                    while done < stop and (part := await reply.content.read(stop - done)):
                        buffer[done : done + len(part)] = part
                        done += len(part)
                except _BROKEN:
                    pass
            stalls = stalls + 1 if done == before else 0
            if stalls == ATTEMPTS:
                raise unreachable("its replies stop early").about(path=self.name)
        return done

    async def _download(self) -> Scratch:
        for attempts_left in reversed(range(ATTEMPTS)):
            copy = Scratch(self.name)
            async with self._store.get(self._path) as reply:
                try:
                    async for part in reply.content.iter_any():
                        copy.append(part)
                except _BROKEN:
                    if attempts_left:
                        continue
                    raise
                if reply.status != 200:
                    raise unreachable("it sends other bytes than were asked for").about(path=self.name)
                self._note(reply, copy.size)
                break
        return copy

    def _range_of(self, reply: aiohttp.ClientResponse) -> range | None:
        """Which bytes of the file a reply holds; None if it does not say, or not how many the file has."""
        self._is_redirected_to_folder = reply.url.path.endswith("/")
        if reply.status == 200:
            if reply.content_length is None or "Content-Range" in reply.headers:
                return None
            self._note(reply, reply.content_length)
            return range(reply.content_length)
        found = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        if not found:
            return None
        self._note(reply, int(found[3]))
        given = range(int(found[1]), int(found[2]) + 1) if found[1] else range(0)
        return given if not given or reply.content_length in (None, len(given)) else None

    def _note(self, reply: aiohttp.ClientResponse, size: int) -> None:
        """Bytes of two versions of a file must never be mixed."""
        version = reply.headers.get("ETag", "").removeprefix("W/") or reply.headers.get("Last-Modified")
        version = None if reply.status == 416 else version
        if self.known_size not in (None, size) or (version and self._version not in (None, version)):
            raise changed(self.name)
        self.known_size, self._version = size, version or self._version
