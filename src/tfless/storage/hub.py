"""The Hugging Face Hub. Its API has a tight rate limit, so it is asked about folders, never about reads."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import cached_property
from importlib import import_module
from typing import Any

from tfless import errors
from tfless.errors import Error
from tfless.storage.driver_errors import is_kind, status_of
from tfless.storage.objects import ObjectFile, ObjectStore
from tfless.storage.remote import CONTENT_RANGE, MissingStore
from tfless.storage.source import changed

_LOG_IN = "log in with `hf auth login` or the HF_TOKEN variable."


class HubStore(ObjectStore):
    """One revision of one repository."""

    commits_on_close = True

    def is_file(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return self.listing(folder).get(name, False)

    def _list(self, path: str) -> Mapping[str, bool]:
        folder, _, name = path.rpartition("/")
        above = self._listings.get(folder)
        if path and above is not None and above.get(name, True):
            return {}  # It is a file, or nothing.
        return super()._list(path)

    def _open(self, path: str) -> HubFile:
        return HubFile(self, path)

    def _translate(self, error: Exception) -> Error:
        repository = self.url.host.rstrip("/")
        if is_kind(error, "GatedRepoError"):
            return errors.PermissionDeniedError(
                f"the repository {repository} is gated. Accept its terms on its page, and {_LOG_IN}"
            )
        if is_kind(error, "RevisionNotFoundError"):
            return MissingStore(f"the repository has no such branch, tag or commit: {repository}.")
        if is_kind(error, "RepositoryNotFoundError", "BucketNotFoundError"):
            return MissingStore(
                f"there is no repository {repository}, or it is private. Check its name, or {_LOG_IN}"
            )
        if status_of(error) in (401, 403):
            return errors.PermissionDeniedError(
                f"the Hub refused access ({self.detail(error)}). Check the token's rights, or {_LOG_IN}"
            )
        return super()._translate(error)


class HubFile(ObjectFile):
    """Read past HfFileSystem, which does not say which version it read. Each reply's ETag does."""

    _etag: str | None = None

    def pin(self) -> None:
        """The first read does that."""

    def has_changed(self) -> bool:
        return False  # A read would have raised.

    def version(self) -> Hashable | None:
        size = self.size
        return (size, self._version) if self._version else None

    @cached_property
    def _link(self) -> tuple[str, dict[str, str]]:
        """Where the bytes are, and the headers to send there."""

        def find(filesystem: Any, native: str) -> tuple[str, dict[str, str]]:
            utils = import_module("huggingface_hub.utils")
            return filesystem.url(native), utils.build_hf_headers(token=filesystem.token)

        return self._store.call(self._path, find, fresh=False)

    def _fetch_range(self, start: int, end: int) -> bytes:
        if start >= self.size:
            return b""
        reply = self._store.attempt(self._path, lambda: self._get(start, end))
        # A large file is a redirect to a content network, and the redirect has the Hub's own mark.
        marks = [step.headers.get("X-Linked-ETag") for step in reply.history] + [reply.headers.get("ETag")]
        etag = next(filter(None, marks), "").removeprefix("W/")
        self._etag = self._etag or etag
        stated = CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        if (etag and etag != self._etag) or (stated and int(stated["size"]) != self.size):
            raise changed(self.name)
        if reply.status_code == 200 and len(reply.content) == self.size:  # A small file may come whole.
            return bytes(reply.content[start:end])
        if not stated or stated["first"] != str(start):
            raise errors.StorageError("the Hub sent other bytes than were asked for.", path=self.name)
        return bytes(reply.content)

    def _get(self, start: int, end: int) -> Any:
        utils = import_module("huggingface_hub.utils")
        timeout = import_module("huggingface_hub.constants").HF_HUB_DOWNLOAD_TIMEOUT
        url, headers = self._link
        headers = {**headers, "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        reply = utils.http_backoff("GET", url, headers=headers, timeout=timeout)
        if reply.status_code == 416:
            raise changed(self.name)
        utils.hf_raise_for_status(reply)
        return reply
