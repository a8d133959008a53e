"""Loopback stand-ins for Google Cloud Storage, Azure Blob Storage and the Hugging Face Hub.

Each answers the calls that its real driver makes, from a dict of objects.
"""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from servers import LoopbackServer

LONG_AGO = "Mon, 01 Jan 2024 00:00:00 GMT"
# Keeps the drivers away from this machine's credentials, from metadata services and from other protocols.
OFFLINE = {
    "NO_GCE_CHECK": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "NO_PROXY": "*",
    "no_proxy": "*",
}


class Call(NamedTuple):
    method: str
    target: str  # As it was sent.
    path: str
    query: dict
    headers: object
    body: bytes


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: dict | None = None


def as_json(value, status=200, **headers):
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json", **headers})


def part_of(data, wanted, headers=None):
    """The answer to a Range header."""
    headers = headers or {}
    if not wanted:
        return Reply(200, data, headers)
    first, last = map(int, re.findall(r"\d+", wanted))
    if first >= len(data):
        return Reply(416, b"", {"Content-Range": f"bytes */{len(data)}"})
    part = data[first : last + 1]
    return Reply(
        206, part, {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}", **headers}
    )


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Scripted(LoopbackServer):
    """`answer(call)` gives a Reply. So may `fault(call)`, which is asked first; its "drop" hangs up."""

    fault = None

    def __init__(self, answer=None):
        super().__init__(_Handler)
        self.answer = answer or self.answer
        self.calls = []
        self.objects = {}

    def below(self, prefix, delimiter="/"):
        """The keys and the further prefixes that a listing shows."""
        keys = sorted(key for key in self.objects if key.startswith(prefix))
        deeper = {key for key in keys if delimiter and delimiter in key[len(prefix) :]}
        prefixes = {key[: key.index(delimiter, len(prefix)) + 1] for key in deeper}
        return [key for key in keys if key not in deeper], sorted(prefixes)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def respond(self):
        target = self.requestline.split()[1]  # `self.path` has lost any second leading slash.
        url = urlsplit(f"//host{target}")
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        call = Call(self.command, target, unquote(url.path), dict(parse_qsl(url.query)), self.headers, body)
        self.server.calls.append(call)
        reply = (self.server.fault and self.server.fault(call)) or self.server.answer(call)
        if reply == "drop":
            self.close_connection = True
            return
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body), **(reply.headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond


class GcsServer(Scripted):
    root = "gs://bucket"

    def __init__(self):
        super().__init__()
        self.options = {"token": "anon", "endpoint_url": self.url, "project": "dummy"}
        self._uploads = []

    def answer(self, call):
        if call.path.startswith("/upload/"):
            is_new_only = call.query.get("ifGenerationMatch") == "0"
            self._uploads.append((json.loads(call.body)["name"], bytearray(), is_new_only))
            return Reply(200, b"", {"Location": f"{self.url}/session?upload_id={len(self._uploads) - 1}"})
        if call.path == "/session":
            return self._upload(call)
        _, is_ours, key = call.path.partition("/storage/v1/b/bucket/o")
        key = key.removeprefix("/")
        if is_ours and not key:
            keys, prefixes = self.below(call.query.get("prefix", ""), call.query.get("delimiter"))
            return as_json(
                {"kind": "storage#objects", "items": [*map(self._about, keys)], "prefixes": prefixes}
            )
        if key not in self.objects:
            return as_json({"error": {"code": 404, "message": "No such object"}}, 404)
        if call.method == "DELETE":
            del self.objects[key]
            return Reply(204)
        if call.query.get("alt") == "media":
            return part_of(self.objects[key], call.headers["Range"])
        return as_json(self._about(key))

    def _upload(self, call):
        if call.method == "DELETE":
            return Reply(499)
        key, data, is_new_only = self._uploads[int(call.query["upload_id"])]
        data += call.body
        if call.headers["Content-Range"].endswith("/*"):
            return Reply(308, b"", {"Range": f"bytes=0-{len(data) - 1}"})
        if is_new_only and key in self.objects:
            return as_json({"error": {"code": 412, "message": "Precondition Failed"}}, 412)
        self.objects[key] = bytes(data)
        return as_json(self._about(key))

    def _about(self, key):
        data = self.objects[key]
        return {"bucket": "bucket", "name": key, "size": str(len(data)), "etag": digest(data)}


class AzureServer(Scripted):
    root = "az://container"

    def __init__(self):
        super().__init__()
        key = base64.b64encode(b"dummy").decode()
        self.options = {"connection_string": f"AccountName=a;AccountKey={key};BlobEndpoint={self.url}/a;"}
        self._blocks = {}

    def answer(self, call):
        container, _, key = call.path.removeprefix("/a/").partition("/")
        if container != "container":
            return self._error(404, "ContainerNotFound")
        if call.query.get("comp") == "list":
            return self._listing(call.query.get("prefix", ""), call.query.get("delimiter"))
        if not key:
            return Reply(200, b"", {"ETag": '"1"', "Last-Modified": LONG_AGO})
        if call.method == "PUT":
            return self._put(call, key)
        if key not in self.objects:
            return self._error(404, "BlobNotFound")
        if call.method == "DELETE":
            del self.objects[key]
            return Reply(202)
        data = self.objects[key]
        headers = {"ETag": f'"{digest(data)}"', "Last-Modified": LONG_AGO, "x-ms-blob-type": "BlockBlob"}
        return part_of(data, call.headers["x-ms-range"], headers)

    def _put(self, call, key):
        if call.query.get("comp") == "block":
            self._blocks[call.query["blockid"].encode()] = call.body
        elif call.headers["If-None-Match"] == "*" and key in self.objects:
            return self._error(409, "BlobAlreadyExists")
        else:
            self.objects[key] = b"".join(map(self._blocks.pop, re.findall(rb"<Latest>(.*?)<", call.body)))
        return Reply(201)

    def _listing(self, prefix, delimiter):
        keys, prefixes = self.below(prefix, delimiter)
        rows = [f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in prefixes]
        rows += [
            f"<Blob><Name>{escape(key)}</Name><Properties><Etag>{digest(self.objects[key])}</Etag>"
            f"<Content-Length>{len(self.objects[key])}</Content-Length><BlobType>BlockBlob</BlobType>"
            "</Properties></Blob>"
            for key in keys
        ]
        page = (
            f'<EnumerationResults ContainerName="container"><Prefix>{escape(prefix)}</Prefix>'
            f"<Delimiter>/</Delimiter><Blobs>{''.join(rows)}</Blobs><NextMarker/></EnumerationResults>"
        )
        return Reply(200, page.encode(), {"Content-Type": "application/xml"})

    def _error(self, status, code):
        return Reply(status, b"", {"x-ms-error-code": code})


class HubServer(Scripted):
    """One repository, with the revisions main and refs/pr/1. Files come by a redirect, as large ones do."""

    root = "hf://owner/model"
    is_gated = False

    def __init__(self):
        super().__init__()
        self.options = {"endpoint": self.url, "token": "dummy-token"}

    def api_calls(self):
        return sum(call.path.startswith("/api/") for call in self.calls)

    def answer(self, call):
        if call.path.startswith("/content/"):
            return part_of(self.objects[call.path.removeprefix("/content/")], call.headers["Range"])
        found = re.fullmatch(r"(?:/api/models)?/owner/model(?:/(\w+)/(refs/pr/1|[^/]+)/?(.*))?", call.path)
        if not found:
            return self._error(401, "RepoNotFound")
        action, revision, path = found.groups()
        if revision not in (None, "main", "refs/pr/1"):
            return self._error(404, "RevisionNotFound")
        if action in (None, "revision"):
            return as_json({"id": "owner/model"})
        return getattr(self, f"_{action}")(call, path)

    def _tree(self, call, path):
        keys, prefixes = self.below(f"{path}/".lstrip("/"))
        rows = [{"type": "directory", "path": prefix.rstrip("/"), "oid": "0"} for prefix in prefixes]
        for key in keys:
            data = self.objects[key]
            rows.append({"type": "file", "path": key, "size": len(data), "oid": digest(data)})
        return as_json(rows) if rows or not path else self._error(404, "EntryNotFound")

    def _resolve(self, call, path):
        if self.is_gated or call.headers["Authorization"] != "Bearer dummy-token":
            return self._error(401, "GatedRepo")
        if path not in self.objects:
            return self._error(404, "EntryNotFound")
        return Reply(302, b"", {"Location": f"/content/{path}", "X-Linked-ETag": digest(self.objects[path])})

    def _preupload(self, call, _):
        files = json.loads(call.body)["files"]
        rows = [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]
        return as_json({"files": rows})

    def _commit(self, call, _):
        for change in map(json.loads, call.body.splitlines()):
            if change["key"] == "file":
                self.objects[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del self.objects[change["value"]["path"]]
        return as_json({"commitUrl": f"{self.url}/owner/model/commit/{'1' * 40}", "commitOid": "1" * 40})

    def _error(self, status, code):
        return as_json({"error": code}, status, **{"X-Error-Code": code})
