"""What RFC 9110 lets a server do: redirect, ask for a wait, compress, and give each replica its own ETag."""

import gzip
import itertools
import time
from email.utils import formatdate

import pytest

import tfless
from tfless import errors
from tfless.storage import members
from tfless.storage.paths import as_location

from store_servers import LONG_AGO, Reply, Scripted, part_of
from stored_cases import assert_same, weights

pytest.importorskip("fsspec", reason="needs tfless[remote]")
pytest.importorskip("aiohttp_retry", reason="needs tfless[remote]")

TENSORS = weights(rows=300)
NAME = "/w.safetensors"  # It has no checksum to catch wrong bytes.
SECRETS = {"Authorization": "Bearer s3cr3t", "Private-Token": "s3cr3t", "Cookie": "id=s3cr3t"}


@pytest.fixture
def data(tmp_path):
    tfless.save(tmp_path / "w.safetensors", TENSORS)
    return (tmp_path / "w.safetensors").read_bytes()


def serving(data, headers=dict, target=NAME):
    def answer(call):
        return part_of(data, call.headers["Range"], headers()) if call.target == target else Reply(404)

    return Scripted(answer)


def redirecting(location, **headers):
    return Scripted(
        lambda call: Reply(302 if call.path == NAME else 404, b"", {"Location": location, **headers})
    )


@pytest.mark.parametrize(
    ("user", "options"),
    [
        ("", {"headers": SECRETS | {"User-Agent": "mine"}}),
        ("", {"client_kwargs": {"headers": SECRETS | {"User-Agent": "mine"}}}),
        ("", {"cookies": {"id": "s3cr3t"}, "params": {"key": "s3cr3t"}}),
        ("", {"client_kwargs": {"cookies": {"id": "s3cr3t"}}}),
        ("me:s3cr3t@", {}),
    ],
)
def test_no_credential_follows_a_redirect_to_another_origin(data, user, options):
    with serving(data) as other, redirecting(other.url + NAME) as first:
        url = first.url.replace("//", f"//{user}") + NAME
        assert_same(tfless.load(url, storage_options=options), TENSORS)
    assert all({"Authorization", "Cookie"} & set(call.headers) for call in first.calls)
    for call in other.calls:
        assert set(call.headers) == {"Host", "Accept", "Accept-Encoding", "Range", "User-Agent"}
        assert (call.headers["User-Agent"] == "mine") == ("mine" in str(options))


@pytest.mark.parametrize("location", ["moved/w", "/moved/w", "{}/moved/w"])
def test_credentials_follow_a_redirect_within_the_origin(data, location):
    with serving(data, target="/moved/w") as server:
        server.fault = lambda call: (
            call.path == NAME and Reply(307, b"", {"Location": location.format(server.url)})
        )
        url = server.url.replace("//", "//me:pw@") + NAME
        assert_same(tfless.load(url, storage_options={"headers": {"X-Key": "k"}}), TENSORS)
    assert {(call.headers["X-Key"], call.headers["Authorization"]) for call in server.calls} == {
        ("k", "Basic bWU6cHc=")
    }


@pytest.mark.parametrize("target", ["/a%3Db//c%7E?name=UTF-8%27%27w&key=A%2FB&sig=x%7Ey+z", "//w?sig=1"])
def test_a_signed_url_is_sent_as_it_is_spelled(data, target):
    with serving(data, target=target) as other, redirecting(other.url + target) as first:
        assert_same(tfless.load(first.url + NAME), TENSORS)
        assert_same(tfless.load(other.url + target), TENSORS)


@pytest.mark.parametrize("target", ["/?id=1", "/f/abc/?dl=1"])
def test_a_sharing_link_may_end_with_a_slash(data, target):
    with serving(data, target=target) as server:
        assert_same(tfless.load(server.url + target), TENSORS)


@pytest.mark.parametrize(
    ("location", "expected"),
    [(NAME, "redirects more than 10 times"), ("file:///w", "not a valid"), ("http://[", "not a valid")],
)
def test_redirects_that_lead_nowhere(location, expected):
    with redirecting(location) as server, pytest.raises(tfless.Error, match=expected):
        tfless.open(server.url + NAME)


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_waited_for(data, monkeypatch, as_date):
    pauses = []

    async def pause(seconds):
        pauses.append(seconds)

    monkeypatch.setattr("aiohttp_retry.client.asyncio", type("asyncio", (), {"sleep": pause}))
    wait = formatdate(time.time() + 41, usegmt=True) if as_date else "40"
    with serving(data) as server:
        server.fault = lambda call: not pauses and Reply(429, b"", {"Retry-After": wait})
        assert_same(tfless.load(server.url + NAME), TENSORS)
    assert pauses == [pytest.approx(40, abs=10)]


def test_a_long_retry_after_is_reported_at_once():
    with Scripted(lambda call: Reply(503, b"", {"Retry-After": "3600"})) as server:
        with pytest.raises(errors.UnavailableError, match="a wait of 3,600 s"):
            tfless.open(server.url + NAME)
        assert len(server.calls) == 1


def test_gzip_as_a_content_encoding_is_undone(data):
    packed = gzip.compress(data)
    with serving(packed, lambda: {"Content-Encoding": "gzip"}) as server:
        assert_same(tfless.load(server.url + NAME), TENSORS)
        assert sum(call.path == NAME for call in server.calls) == 2
        # The first read may start past the end of the compressed bytes.
        assert len(packed) < len(data) - 100
        assert as_location(server.url + NAME).open().read(len(data) - 100, 100) == data[-100:]


def test_other_content_encodings(data, monkeypatch):
    def load(body, coding):
        with serving(body, lambda: {"Content-Encoding": coding}) as server:
            return tfless.load(server.url + NAME)

    assert_same(load(data, "aws-chunked"), TENSORS)
    with pytest.raises(errors.UnimplementedError, match="Content-Encoding: br"):
        load(data, "br")
    with pytest.raises(errors.TruncatedError):
        load(gzip.compress(data)[:-100], "gzip")
    monkeypatch.setattr(members, "FREE_EXPANSION_BYTES", 1000)
    with pytest.raises(errors.ResourceExhaustedError):
        load(gzip.compress(bytes(1 << 20)), "gzip")


@pytest.mark.parametrize("dated", [{}, {"Last-Modified": LONG_AGO}])
def test_replicas_may_differ_in_their_etags(data, dated):
    replicas = itertools.cycle("abc")
    with serving(data, lambda: {"ETag": f'"{next(replicas)}"', **dated}) as server:
        assert_same(dict(tfless.open(server.url + NAME)), TENSORS)


def test_a_new_etag_that_stays_is_a_change_even_with_the_old_date(data):
    headers = {"ETag": '"old"', "Last-Modified": LONG_AGO}
    with serving(data, lambda: headers) as server, tfless.open(server.url + NAME) as file:
        headers["ETag"] = '"new"'
        with pytest.raises(errors.DataLossError, match="changed after it was opened"):
            file["kernel"]


def test_a_replica_with_a_newer_file_is_not_read_from(data):
    def answer(call):
        body, date = next(versions)
        return part_of(body, call.headers["Range"], {"ETag": f'"{date}"', "Last-Modified": date})

    versions = itertools.cycle([(data, LONG_AGO), (bytes(len(data)), formatdate(usegmt=True))])
    with Scripted(answer) as server:
        source = as_location(server.url + NAME).open()
        assert b"".join(source.read(at, 100_000) for at in range(0, 600_000, 100_000)) == data[:600_000]
