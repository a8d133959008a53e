"""One GET, with its retries and redirects (RFC 9110, sections 10.2.3 and 15.4).

aiohttp would follow redirects itself, but it sends every header that it does not know for a credential to
the other server, and it spells the new URL afresh, which voids a signature.
"""

from __future__ import annotations

import string
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import quote, urljoin

import aiohttp
from aiohttp_retry import ExponentialRetry, RetryClient
from yarl import URL

from tfless.errors import InvalidArgumentError
from tfless.storage.remote import unreachable
from tfless.storage.urls import WEB

ATTEMPTS = 4
MAX_REDIRECTS = 10
MAX_RETRY_AFTER_SECONDS = 60
TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=30)
BROKEN = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, TimeoutError)
_REDIRECTS = (301, 302, 303, 307, 308)
# All that another server is given of the user's options: how to connect, and nothing of who is asking.
_CONNECTION_OPTIONS = ("proxy", "proxy_auth", "proxy_headers", "ssl", "verify_ssl", "ssl_context", "timeout")
_PUBLIC_HEADERS = ("user-agent", "accept", "accept-language")


@asynccontextmanager
async def get(
    filesystem: Any, address: str, wanted: range | None = None, *, decode: bool = False
) -> AsyncIterator[aiohttp.ClientResponse]:
    """The last reply, whatever its status.

    Args:
        filesystem: An HTTPFileSystem, for its session and options.
        address: The URL, which is sent as it is spelled.
        wanted: The bytes to ask for; by default, all.
        decode: Whether to undo a Content-Encoding.
    """
    session = await filesystem.set_session()
    options = _request_options(filesystem)
    follows_redirects = options.pop("allow_redirects", True)
    own_headers = {"Accept-Encoding": "identity"}
    if wanted:
        own_headers["Range"] = f"bytes={wanted.start}-{wanted.stop - 1}"
    first = url = URL(address, encoded=True)
    async with AsyncExitStack() as stack:
        guest = None
        for _ in range(MAX_REDIRECTS + 1):
            if _is_same_server(first, url):
                reply = await _send(session, _as_user_of(first, url), options, own_headers, decode)
            else:
                assert guest is not None
                reply = await _send(guest, url, _without_credentials(options, session), own_headers, decode)
            async with reply:
                location = reply.headers.get("Location")
                if reply.status not in _REDIRECTS or not location or not follows_redirects:
                    yield reply
                    return
                await drain(reply)
            if guest is None:
                guest = await stack.enter_async_context(_guest_session(session))
            guest.cookie_jar.update_cookies(reply.cookies, reply.url)  # They may be meant for a whole domain.
            url = _redirected(reply.url, location)
            options.pop("params", None)
    raise unreachable(f"it redirects more than {MAX_REDIRECTS} times")


async def drain(reply: aiohttp.ClientResponse) -> None:
    """Read a short body that is not wanted, so that the connection can be used again."""
    most = 64 << 10
    if (reply.content_length or 0) <= most:
        await reply.content.read(most)


def is_transient(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def retry_after(reply: aiohttp.ClientResponse) -> float:
    """The seconds that the server asks us to wait. It gives them, or a date by its own clock."""
    value = reply.headers.get("Retry-After", "")
    if value.isdecimal():
        return float(value)
    then = _timestamp(value)
    if then is None:
        return 0
    return max(0, then - (_timestamp(reply.headers.get("Date", "")) or time.time()))


def _timestamp(date: str) -> int | None:
    parts = parsedate_tz(date)
    try:
        return None if parts is None else mktime_tz(parts)
    except (ValueError, OverflowError):
        return None


class _Retry(ExponentialRetry):
    def __init__(self) -> None:
        super().__init__(
            ATTEMPTS,
            exceptions=set(BROKEN),
            retry_all_server_errors=False,
            evaluate_response_callback=self._is_final,
        )

    def get_timeout(self, attempt: int, response: aiohttp.ClientResponse | None = None) -> float:
        pause = super().get_timeout(attempt, response)
        if response is None:
            return pause
        response.release()
        return max(pause, retry_after(response))

    async def _is_final(self, reply: aiohttp.ClientResponse) -> bool:
        return not is_transient(reply.status) or retry_after(reply) > MAX_RETRY_AFTER_SECONDS


async def _send(
    session: aiohttp.ClientSession,
    url: URL,
    options: Mapping[str, Any],
    own_headers: Mapping[str, str],
    decode: bool,
) -> aiohttp.ClientResponse:
    headers = {**options.get("headers", {}), **own_headers}
    settings = {**options, "headers": headers, "allow_redirects": False, "auto_decompress": decode}
    return await RetryClient(session, retry_options=_Retry()).get(url, **settings)


def _request_options(filesystem: Any) -> dict[str, Any]:
    options = {"read_bufsize": 1 << 20, "timeout": TIMEOUT}
    for name in _CONNECTION_OPTIONS:
        if name in filesystem.client_kwargs:
            options[name] = filesystem.client_kwargs[name]
    return {**options, **filesystem.kwargs}


def _guest_session(session: aiohttp.ClientSession) -> aiohttp.ClientSession:
    """Shares the connections of `session`, but not its headers, cookies or password."""
    return aiohttp.ClientSession(
        connector=session.connector, connector_owner=False, trust_env=session.trust_env
    )


def _without_credentials(options: Mapping[str, Any], session: aiohttp.ClientSession) -> dict[str, Any]:
    kept = {name: options[name] for name in (*_CONNECTION_OPTIONS, "read_bufsize") if name in options}
    headers = {**session.headers, **options.get("headers", {})}
    kept["headers"] = {name: value for name, value in headers.items() if name.lower() in _PUBLIC_HEADERS}
    return kept


def _is_same_server(first: URL, url: URL) -> bool:
    """The same origin, or its own upgrade to HTTPS."""
    before, after = (first.scheme, first.port), (url.scheme, url.port)
    is_upgrade = (before, after) == (("http", 80), ("https", 443))
    return (first.raw_host or "").lower() == (url.raw_host or "").lower() and (before == after or is_upgrade)


def _as_user_of(first: URL, url: URL) -> URL:
    user, at, _ = first.raw_authority.rpartition("@")
    if "@" in url.raw_authority or not at:
        return url
    return URL(str(url).replace("://", f"://{user}@", 1), encoded=True)


def _redirected(url: URL, location: str) -> URL:
    """Only what no URL may hold is escaped: spaces, and bytes outside ASCII."""
    location = quote(location, safe=string.punctuation, errors="surrogateescape")
    try:
        target = URL(urljoin(str(url), location), encoded=True)
        if target.scheme in WEB and target.raw_host and target.port:
            return target
    except ValueError:
        pass
    raise InvalidArgumentError("the server redirects to something that is not a valid http or https URL.")
