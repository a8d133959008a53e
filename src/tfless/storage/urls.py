"""Taking a URL apart, and keeping its secrets out of anything that is shown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from tfless.errors import InvalidArgumentError
from tfless.storage.tree import join

WEB = ("http", "https")
# File systems whose URLs start with a path, not with a host or bucket.
_HOSTLESS = ("memory", "zip", "tar", "dir", "reference", "libarchive")
_URL = re.compile(r"((?:[\w+.-]+::)*)([\w+.-]+)://(.*)", re.DOTALL)
# A V1 checkpoint's shard pattern has question marks, and so may the name of an object.
_WEB_TAIL = re.compile(r"((?:-\?{5}-of-|[^?#])*)([^#]*)")
_OBJECT_TAIL = re.compile(r"(.*?)((?:\?[\w.%-]+=|::[\w+.:-]+://).*|\Z)", re.DOTALL)
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[\w.%-]+=[^\s'\"]*")
_UNESCAPED = "/:@!$&'()*+,;=~"
_SHORTEST_SECRET = 4


class Url(NamedTuple):
    """`chain + protocol://user + host + path + tail`, of which `user` and `tail` may be secret."""

    chain: str  # fsspec's wrappers, such as "simplecache::".
    protocol: str
    user: str  # With its "@".
    host: str  # With its "/"; for an object store, the bucket.
    path: str  # Decoded.
    tail: str  # The query with its "?", or the rest of a chain with its "::".
    spellings: dict[str, str]  # How the path's parts were encoded, which a signature may depend on.

    @property
    def is_web(self) -> bool:
        return self.protocol in WEB and not self.chain

    def shown(self, path: str) -> str:
        """The URL of `path`, without secrets."""
        # Without a password it is no secret: Azure puts the container there, and SSH the user.
        user = "" if ":" in self.user or self.protocol in WEB else self.user
        rest = redact(self.tail) if self.tail.startswith("::") else ""
        path = self._encoded(path).replace("%3F" * 5, "?" * 5)
        return f"{self.chain}{self.protocol}://{user}{self.host}{path}{rest}"

    def full(self, path: str) -> str:
        """A signed query may open a whole folder, so it goes with every path on the same server."""
        query = self.tail if self.protocol in WEB or path == self.path else ""
        tail = "" if self.tail.startswith("::") else query
        return f"{self.protocol}://{self.user}{self.host}{self._encoded(path)}{tail}"

    def address(self, path: str) -> str:
        """What opens `path` again, secrets and all."""
        return self.chain + self.full(path) + self.tail * self.tail.startswith("::")

    def _encoded(self, path: str) -> str:
        if self.protocol not in WEB:
            return path
        parts = path.split("/")
        return "/".join(self.spellings.get(part) or _quote(part, "") for part in parts)


def parse_url(text: str) -> Url:
    found = _URL.fullmatch(text)
    assert found
    chain, protocol, rest = found[1], found[2].lower(), found[3]
    split = (_WEB_TAIL if protocol in WEB else _OBJECT_TAIL).match(rest)
    assert split
    path, tail = split.groups()
    user = host = ""
    if protocol not in _HOSTLESS:
        authority, _, path = path.partition("/")
        user, at, host = authority.rpartition("@")
        user, host = user + at, host + "/"
        if "@" in path + tail and not re.fullmatch(r"(?:\[.*\]|[^:]*)(?::\d+)?/", host):
            raise InvalidArgumentError(
                f"the {protocol} URL seems to hold a password with a / or ? in it. Pass credentials with "
                "--storage-option (storage_options=) instead."
            )
    if protocol not in WEB:
        return Url(chain, protocol, user, host, join("", path), tail, {})
    if host == "/":
        raise InvalidArgumentError(f"the {protocol} URL names no server.")
    parts = {part: _decode(part) for part in path.split("/")}
    spellings = {name: _quote(part, "%") for part, name in parts.items()}
    path = join("", "/".join(map(parts.__getitem__, path.split("/"))))
    return Url(chain, protocol, user, host, path, _quote(tail, "%?[]"), spellings)


def redact(text: str, *sources: object) -> str:
    """A library's message without the credentials or query of any URL, nor any text found in `sources`."""
    text = _QUERY.sub("", _USER.sub("", text))
    for secret in sorted(set(_texts(sources)), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
        yield repr(value)[1:-1]
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _decode(part: str) -> str:
    """An escaped slash stays escaped, or it would split the part."""
    return unquote(part, errors="surrogateescape").replace("/", "%2F")


def _quote(text: str, kept: str) -> str:
    return quote(text, _UNESCAPED + kept, errors="surrogateescape")
