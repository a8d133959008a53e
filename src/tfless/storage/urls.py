"""Taking a URL apart, and keeping its secrets out of anything that is shown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from tfless.errors import InvalidArgumentError
from tfless.storage.tree import join

WEB = ("http", "https")
S3 = ("s3", "s3a")
GCS = ("gs", "gcs")
AZURE = ("az", "abfs", "abfss")
BUCKETS = S3 + GCS + AZURE
HUB = "hf"
# In `a//b`, a web server or bucket has a folder with an empty name. In a path, this stands for that name.
EMPTY_NAME = "\0"
# File systems whose URLs start with a path, not with a host or bucket.
_HOSTLESS = ("memory", "zip", "tar", "dir", "reference", "libarchive")
_URL = re.compile(r"((?:[\w+.-]+::)*)([\w+.-]+)://(.*)", re.DOTALL)
# A V1 checkpoint's shard pattern has question marks, and so may the name of an object.
_WEB_TAIL = re.compile(r"((?:-\?{5}-of-|[^?#])*)([^#]*)")
_OBJECT_TAIL = re.compile(r"(.*?)((?:\?[\w.%-]+=|::[\w+.:-]+://).*|\Z)", re.DOTALL)
# A bucket's key may look like a query. Only a version, or what has no slash after it, is taken for one.
_BUCKET_TAIL = re.compile(
    r"(.*?)(\?(?:versionId|versionid|generation)=.*|\?[\w.%-]+=[^/]*\Z|::[\w+.:-]+://.*|\Z)", re.DOTALL
)
_REPOSITORY = re.compile(
    r"(?:(?:models|datasets|spaces|buckets)/)?[^/]+/[^/@]+(?:@(?:refs/(?:pr|convert)/)?[^/]+)?(?=/|\Z)"
)
_HOST = re.compile(r"(?:\[.*\]|[^:]*)(?::\d+)?/")
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[\w.%-]+=[^\s'\"]*")
_UNESCAPED = "/:@!$&'()*+,;=~"
_SHORTEST_SECRET = 4


class Url(NamedTuple):
    """`chain + protocol://user + host + path + tail`, of which `user` and `tail` may be secret."""

    chain: str  # fsspec's wrappers, such as "simplecache::".
    protocol: str
    user: str  # With its "@".
    host: str  # With its "/"; for an object store, the bucket; for the Hub, the repository and revision.
    path: str  # Decoded.
    tail: str  # The query with its "?", or the rest of a chain with its "::".
    spellings: dict[str, str]  # How the path's parts were encoded, which a signature may depend on.

    @property
    def is_web(self) -> bool:
        return self.protocol in WEB and not self.chain

    @property
    def query(self) -> str:
        return self.tail if self.tail.startswith("?") else ""

    @property
    def chained(self) -> str:
        """The rest of a chain, as in zip://inner::s3://bucket/outer.zip."""
        return self.tail if self.tail.startswith("::") else ""

    @property
    def names_version(self) -> bool:
        """In a bucket, a query picks one version of one object."""
        return self.protocol in BUCKETS and bool(self.query)

    def shown(self, path: str) -> str:
        """The URL of `path`, without secrets."""
        # Without a password it is no secret: Azure puts the container there, and SSH the user.
        user = "" if ":" in self.user or self.protocol in WEB else self.user
        path = self._encoded(path).replace("%3F" * 5, "?" * 5)
        return f"{self.chain}{self.protocol}://{user}{self.host}{path}{redact(self.chained)}"

    def full(self, path: str) -> str:
        """A signed query may open a whole folder, and a version must not be lost: both go with any path."""
        keeps_query = self.protocol in WEB or self.names_version or path == self.path
        query = self.query if keeps_query else ""
        return f"{self.protocol}://{self.user}{self.host}{self._encoded(path)}{query}"

    def address(self, path: str) -> str:
        """What opens `path` again, secrets and all."""
        return self.chain + self.full(path) + self.chained

    def _encoded(self, path: str) -> str:
        parts = ["" if part == EMPTY_NAME else part for part in path.split("/")]
        if self.protocol in WEB:
            parts = [self.spellings.get(part) or _quote(part, "") for part in parts]
        return "/".join(parts)


def parse_url(text: str) -> Url:
    found = _URL.fullmatch(text)
    assert found
    chain, protocol = found[1], found[2].lower()
    path, tail = _split_tail(protocol, found[3])
    user = host = ""
    if protocol == HUB and (repository := _REPOSITORY.match(path)):
        host, path = f"{repository[0]}/", path[repository.end() :]
    elif protocol not in _HOSTLESS:
        authority, _, path = path.partition("/")
        user, at, host = authority.rpartition("@")
        user, host = user + at, host + "/"
        if "@" in path + tail and not _HOST.fullmatch(host):
            raise InvalidArgumentError(
                f"the {protocol} URL seems to hold a password with a / or ? in it. Pass credentials with "
                "--storage-option (storage_options=) instead."
            )
    if protocol in BUCKETS:
        return Url(chain, protocol, user, host, _literal_path(path.split("/")), tail, {})
    if protocol not in WEB:
        return Url(chain, protocol, user, host, join("", path), tail, {})
    if host == "/":
        raise InvalidArgumentError(f"the {protocol} URL names no server.")
    parts = path.split("/")
    spellings = {_decode(part): _quote(part, "%") for part in parts}
    path = _literal_path([_decode(part) for part in parts])
    return Url(chain, protocol, user, host, path, _quote(tail, "%?[]"), spellings)


def _split_tail(protocol: str, rest: str) -> tuple[str, str]:
    if protocol in WEB:
        split = _WEB_TAIL.match(rest)
    elif protocol in BUCKETS:
        split = _BUCKET_TAIL.match(rest)
    else:
        split = _OBJECT_TAIL.match(rest)
    assert split
    return split[1], split[2]


def _literal_path(parts: list[str]) -> str:
    """Empty names are kept, but not at the end, where slashes only say that it is a folder."""
    last_named = max((index for index, part in enumerate(parts) if part), default=0)
    inner = [part or EMPTY_NAME for part in parts[:last_named]]
    return join("", "/".join(inner + parts[last_named:]))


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
    elif isinstance(value, Mapping):
        yield from _texts(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)


def _decode(part: str) -> str:
    """An escaped slash stays escaped, or it would split the part."""
    return unquote(part, errors="surrogateescape").replace("/", "%2F")


def _quote(text: str, kept: str) -> str:
    return quote(text, _UNESCAPED + kept, errors="surrogateescape")
