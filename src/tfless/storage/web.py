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
from typing import Any, NamedTuple
from urllib.parse import unquote

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from tfless import errors
from tfless.errors import Error
from tfless.storage import http_client
from tfless.storage.compressed import decompressed, is_compressed
from tfless.storage.http_client import ATTEMPTS, BROKEN
from tfless.storage.members import expansion_limit
from tfless.storage.remote import (
    CONTENT_RANGE,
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

MAX_LISTING_BYTES = 4 << 20
# How often a server that shows another version of an open file is asked again for the one that was opened.
_VERSION_ATTEMPTS = 32
_GZIP_CODINGS = {"gzip", "x-gzip"}
# Other values name no coding: uploaders put "utf-8" or "aws-chunked" there, and the bytes are as they were.
_CODINGS = _GZIP_CODINGS | {"deflate", "br", "zstd", "compress", "x-compress"}
_LINK = re.compile(r"""href=(["'])(.*?)\1""", re.IGNORECASE)
_PAGE = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html|head|pre>)", re.IGNORECASE)


class WebStore(Store):
    def is_dir(self, path: str) -> bool:
        if self._is_file.get(path):
            return False
        if self._has_likely_sign(path) or self.listing(path):
            return True
        return self._holds_any(path, self.folder_signs)

    def is_download(self, path: str) -> bool:
        """As a sharing link does, where the query picks the file: /f/abc/?dl=1."""
        if not self.url.query or path != self.url.path or self.is_dir(path.removesuffix("/")):
            return False
        return self._probe(path)

    def run(self, path: str, work: Callable[[], Awaitable[Result]]) -> Result:
        result: Result = self.attempt(path, lambda: sync(self._filesystem().loop, work))
        return result

    @asynccontextmanager
    async def get(
        self, path: str, wanted: range | None = None, *, decode: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A reply with status 200, 206 or 416."""
        async with http_client.get(self._filesystem(), self.url.full(path), wanted, decode=decode) as reply:
            if reply.status not in (200, 206, 416):
                await http_client.drain(reply)
                raise self._bad_status(reply)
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
            async with self.get(folder, decode=True) as reply:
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

    def _bad_status(self, reply: aiohttp.ClientResponse) -> Error:
        status = reply.status
        if status in (404, 410):
            return errors.MissingFileError(f"no such file (HTTP {status}).")
        if http_client.is_transient(status):
            wait = http_client.retry_after(reply)
            if wait:
                return errors.UnavailableError(
                    f"the server is busy (HTTP {status}), and asks for a wait of {wait:,.0f} s. Try later."
                )
            return unreachable(f"HTTP {status}")
        if self.url.query:
            advice = "A signed URL may have expired, or be for another file"
        elif status in (401, 403, 407):
            advice = GIVE_CREDENTIALS
        else:
            advice = "Check the URL"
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


class _Version(NamedTuple):
    etag: str | None
    last_modified: str | None


class WebFile(RemoteFile):
    """If the server ignores Range or compresses the file, it is downloaded once, to temporary space."""

    _store: WebStore

    def __init__(self, store: WebStore, path: str, size: int | None = None) -> None:
        super().__init__(store, path, size)
        self._version: _Version | None = None
        self._replicas: set[_Version] = set()  # What other servers at this address call that same version.
        self._is_replaced = False
        self._is_redirected_to_folder = False
        self._copy: Scratch | None = None
        self._copying = threading.Lock()

    def peek(self) -> bool:
        # Servers answer with a page for folders, and some for everything that they do not have.
        head = self._keep(0, PEEK_BYTES)
        if self._is_redirected_to_folder and head.startswith(b"<"):  # A bucket lists itself in XML.
            return False
        if not _PAGE.match(head):
            return True
        return self._path == self._store.url.path and not self._is_redirected_to_folder

    def version(self) -> Hashable | None:
        size = self.size
        return (size, self._version) if self._version else None

    def discard(self) -> None:
        super().discard()
        self._copy = None

    def _measure(self) -> int:
        self._fetch(0, memoryview(bytearray(1)))  # Not HEAD, which a URL signed for GET does not allow.
        assert self.known_size is not None
        return self.known_size

    def _fetch(self, offset: int, buffer: memoryview) -> int:
        copy = self._copy
        if copy is None:
            count = self._store.run(self._path, lambda: self._fill(offset, buffer))
            if count is not None:
                return count
            copy = self._whole_copy()
        buffer = buffer[: max(0, copy.size - offset)]
        if buffer:
            copy.read_into(offset, buffer)
        return len(buffer)

    async def _fill(self, offset: int, buffer: memoryview) -> int | None:
        """None if the server will not give the range. A reply that stops early is continued from there."""
        done = stalls = 0
        while done < len(buffer) and (self.known_size is None or offset + done < self.known_size):
            before = done
            async with self._get(range(offset + done, offset + len(buffer))) as reply:
                given = self._range_of(reply)
                if given is None or (given and given.start != offset + done):
                    return None
                stop = min(len(buffer), done + len(given))
                try:
                    while done < stop and (part := await reply.content.read(stop - done)):
                        buffer[done : done + len(part)] = part
                        done += len(part)
                except BROKEN:
                    pass
            # "Past the end" may speak of compressed bytes without saying so. The first byte settles the size.
            if not given and offset and await self._fill(0, memoryview(bytearray(1))) is None:
                return None
            stalls = stalls + 1 if done == before else 0
            if stalls == ATTEMPTS:
                raise unreachable("its replies stop early")
        return done

    def _whole_copy(self) -> Scratch:
        with self._copying:
            if self._copy is None:
                copy, is_gzipped = self._store.run(self._path, self._download)
                if is_gzipped:
                    copy = _gunzipped(copy)
                self._note_size(copy.size)
                self._copy = copy
            return self._copy

    async def _download(self) -> tuple[Scratch, bool]:
        """The bytes as they were sent, and whether the server says that they are gzipped."""
        for attempts_left in reversed(range(ATTEMPTS)):
            copy = Scratch(self.name)
            async with self._get(None) as reply:
                if reply.status != 200:
                    raise unreachable("it sends other bytes than were asked for")
                codings = _codings(reply)
                if len(codings) > 1 or not _GZIP_CODINGS.issuperset(codings):
                    raise errors.UnimplementedError(
                        f"the server sends it with Content-Encoding: {', '.join(codings)}, though it was "
                        "asked not to. Download it first, with curl --compressed."
                    )
                try:
                    async for part in reply.content.iter_any():
                        copy.append(part)
                except BROKEN:
                    if attempts_left:
                        continue
                    raise
                break
        return copy, bool(codings)

    @asynccontextmanager
    async def _get(self, wanted: range | None) -> AsyncIterator[aiohttp.ClientResponse]:
        """A reply from the version that was first seen: bytes of two versions must never be mixed.

        Servers behind one address may each have their own ETag for one file. A replaced file looks the same,
        except that its old ETag never comes back. So we ask until it does, and only then trust the others
        that were written in the same second.
        """
        others: set[_Version] = set()
        for _ in range(_VERSION_ATTEMPTS):
            if self._is_replaced:
                break
            async with self._store.get(self._path, wanted) as reply:
                version = _version_of(reply)
                self._version = self._version or version
                if version is None or self._is_first_version(version):
                    if version and version.last_modified:
                        self._replicas |= {it for it in others if it.last_modified == version.last_modified}
                    yield reply
                    return
                others.add(version)
                reply.close()  # A new connection may reach another server.
        self._is_replaced = True
        raise changed(self.name)

    def _is_first_version(self, version: _Version) -> bool:
        assert self._version
        if version.etag and self._version.etag:
            return version.etag == self._version.etag or version in self._replicas
        return version.last_modified == self._version.last_modified

    def _range_of(self, reply: aiohttp.ClientResponse) -> range | None:
        """Which bytes of the file a reply holds; None if it does not say, or not how many the file has."""
        self._is_redirected_to_folder = reply.url.path.endswith("/")
        if _codings(reply):
            return None  # The range is one of the compressed bytes.
        if reply.status == 200:
            if reply.content_length is None or "Content-Range" in reply.headers:
                return None
            self._note_size(reply.content_length)
            return range(reply.content_length)
        stated = CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        if not stated:
            return None
        size = int(stated["size"])
        if stated["first"] is not None or not size:
            self._note_size(size)
        if stated["first"] is None:
            return range(0)
        given = range(int(stated["first"]), int(stated["last"]) + 1)
        return given if reply.content_length in (None, len(given)) else None

    def _note_size(self, size: int) -> None:
        if self.known_size not in (None, size):
            raise changed(self.name)
        self.known_size = size


def _version_of(reply: aiohttp.ClientResponse) -> _Version | None:
    etag = reply.headers.get("ETag", "").removeprefix("W/")
    last_modified = reply.headers.get("Last-Modified")
    if reply.status == 416 or not (etag or last_modified):
        return None
    return _Version(etag or None, last_modified)


def _codings(reply: aiohttp.ClientResponse) -> list[str]:
    stated = ",".join(reply.headers.getall("Content-Encoding", [])).lower().split(",")
    return [name.strip() for name in stated if name.strip() in _CODINGS]


def _gunzipped(packed: Scratch) -> Scratch:
    if not is_compressed(packed.head(8)):
        raise errors.StorageError("the server says that it sends gzip, but it does not.", path=packed.name)
    limit = expansion_limit(packed.size)

    def refusal() -> Error:
        reason = f"the server's gzip stream expands past the limit of {limit:,} bytes. Download it first."
        return errors.ResourceExhaustedError(reason, path=packed.name)

    plain = Scratch(packed.name)
    for part in decompressed(packed, "server's gzip stream", limit, refusal):
        plain.append(part)
    return plain
