"""From the path or URL that a user gives to a Location."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.storage.local_path import LocalPath
from tfless.storage.location import Location

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes] | Location
StorageOptions = Mapping[str, Any] | None

# Two letters at least, as C://x is a Windows path.
_URL_START = r"\s*(?:[\w+.-]+::)*[A-Za-z][\w+.-]+://"
_FLATTENED_URL = r"(https?|s3|gs|gcs|hf|abfs|az|s?ftp):[/\\]"


def as_location(
    path: PathLike, storage_options: StorageOptions = None, folder_signs: Sequence[str] = ()
) -> Location:
    """The options mean nothing for a local path.

    Args:
        path: A Location is given back.
        storage_options: For fsspec's file system.
        folder_signs: Names of files that show a path to be a folder where a server lists none, the most
            likely first. Each may cost a request.
    """
    if isinstance(path, str) or not isinstance(path, Location):  # The second test is the slower.
        location = _parse(path, storage_options)
    else:
        location = path
    if folder_signs and not isinstance(location, LocalPath):
        from tfless.storage.remote import RemotePath

        if isinstance(location, RemotePath):
            location.store.folder_signs = tuple(folder_signs)
    return location


def _parse(path: str | bytes | os.PathLike[Any], storage_options: StorageOptions) -> Location:
    try:
        text = os.fsdecode(path)
    except TypeError:
        hint = " Did latest_checkpoint find no checkpoint?" if path is None else ""
        raise InvalidTypeError(f"a path is a str, bytes or Path, not {type(path).__name__}.{hint}") from None
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise InvalidTypeError(f"storage_options is a dict, not {type(storage_options).__name__}.")
    if not text or "\0" in text:
        raise InvalidArgumentError(f"{text.partition('?')[0]!r} is not a path")
    if "://" in text and re.match(_URL_START, text):
        return _from_url(text.strip(), storage_options or {})
    if "://" in text and re.match(rf"\s*['\"<]+{_URL_START}", text):  # cmd.exe passes single quotes on.
        raise InvalidArgumentError("the URL is in quotes or brackets. Give it without them.")
    if ":" in text and (url := re.match(_FLATTENED_URL, text)) and not os.path.lexists(url[0]):
        raise InvalidArgumentError(
            f"a URL starts with {url[1]}://, and pathlib drops one of the slashes. Give it as a str."
        )
    # The shell leaves `--flag=~/x` alone, and so does Python.
    if text.startswith("~") and not os.path.lexists(text):
        text = os.path.expanduser(text)
    return LocalPath(text)


def _from_url(text: str, options: Mapping[str, Any]) -> Location:
    if text.lower().startswith("file://"):
        from urllib.request import url2pathname

        return _parse(url2pathname(text[len("file://") :].removeprefix("localhost")), None)
    from tfless.storage.remote import RemotePath, Store, missing_package
    from tfless.storage.urls import HUB, parse_url

    url = parse_url(text)
    store: type[Store]
    try:
        import fsspec

        if url.is_web:
            from tfless.storage.web import WebStore as store
        elif url.protocol == HUB and not url.chain:
            from tfless.storage.hub import HubStore as store
        else:
            from tfless.storage.objects import ObjectStore as store
    except ImportError as error:
        raise missing_package(url.protocol, "'tfless[remote]'") from error
    if "::" not in url.chain + url.tail:  # For a chain, fsspec shares the options out itself.
        options = _options_for(url.protocol, options, fsspec.available_protocols())
    # The file system is looked up for each request, so it must come from fsspec's cache of instances.
    options = {key: value for key, value in options.items() if key != "skip_instance_cache"}
    return RemotePath(store(url, options), url.path)


def _options_for(protocol: str, options: Mapping[str, Any], protocols: list[str]) -> dict[str, Any]:
    """A call may reach two stores, so options can be put under a protocol: `{"s3": {"anon": True}}`."""
    scoped = {key: value for key, value in options.items() if key in protocols and isinstance(value, Mapping)}
    shared = {key: value for key, value in options.items() if key not in scoped}
    return {**shared, **scoped.get(protocol, {})}
