"""Servers on loopback that count what they serve: a web server with faults on demand, and moto's S3.

`python servers.py FOLDER LATENCY RATE` serves a folder from a process of its own, for the benchmarks.
"""

import json
import os
import re
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote


class Request(NamedTuple):
    method: str
    path: str
    nbytes: int
    query: str = ""


class LoopbackServer(ThreadingHTTPServer):
    """Serves from a thread, for the length of a `with` block."""

    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


class WebServer(LoopbackServer):
    """Serves `folder`. Set the attributes to change how."""

    latency = 0.0
    rate = None  # Bytes a second, for each connection.
    ranges = True
    lengths = True  # Whether replies state their length.
    listings = False
    missing = 404  # Or "page", for an HTML page with status 200.
    query = None  # The query that every request must have.
    authorization = None
    fault = None  # fault(number, path) gives None, a status, "drop", "cut", "less", "shift" or "mislabel".

    def __init__(self, folder):
        super().__init__(_Handler)
        self.folder = Path(folder)
        self.versions = {}  # Other folders to serve, by query.
        self.log = []

    def sent(self, part=""):
        return sum(request.nbytes for request in self.log if part in request.path)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        server = self.server
        path, _, self.query = self.path.partition("?")
        if path == "/.counts":
            counts = json.dumps([len(server.log), server.sent()]).encode()
            server.log.clear()
            self.start(200, {"Content-Length": len(counts)})
            return self.wfile.write(counts)
        self.name = unquote(path)
        time.sleep(server.latency)
        fault = server.fault and server.fault(len(server.log), self.name)
        file = server.versions.get(self.query, server.folder) / self.name.lstrip("/")
        if fault == "drop":
            self.record(0)
            self.close_connection = True
        elif isinstance(fault, int):
            self.reply(fault)
        elif server.query not in (None, self.query):
            self.reply(403)
        elif server.authorization not in (None, self.headers["Authorization"]):
            self.reply(401)
        elif os.path.isfile(file) and not path.endswith("/"):
            self.send_file(file, fault)
        elif server.listings and file.is_dir() and not path.endswith("/"):
            self.reply(301, Location=f"{path}/")
        elif server.listings and file.is_dir():
            links = (f'<a href="{quote(it.name)}{"/" * it.is_dir()}">x</a>' for it in file.iterdir())
            self.reply(200, f'<!DOCTYPE html><a href="../">up</a>{"".join(links)}'.encode())
        elif server.missing == "page":
            self.reply(200, b"<!DOCTYPE html><p>Please log in.")
        else:
            self.reply(server.missing)

    def record(self, nbytes):
        self.server.log.append(Request("GET", self.name, nbytes, self.query))

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, status, body=b"", **headers):
        self.record(len(body))
        self.start(status, {"Content-Length": len(body), "Content-Type": "text/html", **headers})
        self.wfile.write(body)

    def send_file(self, file, fault):
        found = file.stat()
        size, status, headers = found.st_size, 200, {"ETag": f'"{found.st_mtime_ns}"'}
        start, stop = 0, size
        if self.server.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            start, stop, status = int(wanted[1]), min(int(wanted[2]) + 1, size), 206
            if start >= size:
                return self.reply(416, **{"Content-Range": f"bytes */{size}"})
            if fault == "shift" and start > 0:
                start -= 1
            if fault == "less":
                stop -= (stop - start) // 2
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
            if fault == "mislabel":
                start, stop = 0, size
        if self.server.lengths:
            headers["Content-Length"] = stop - start
        if fault == "cut" or not self.server.lengths:
            self.close_connection = True
        if fault == "cut":
            stop -= (stop - start + 1) // 2
        self.record(stop - start)
        self.start(status, headers)
        began = time.perf_counter()
        with file.open("rb") as stream:
            for at in range(start, stop, 1 << 20):
                count = min(1 << 20, stop - at)
                if self.server.rate:
                    time.sleep(max(0, began + (at + count - start) / self.server.rate - time.perf_counter()))
                self.connection.sendfile(stream, at, count)


@contextmanager
def dead_address():
    """A port of ours that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


# Keeps botocore away from this machine's credentials and from the cloud's metadata service.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
    "NO_PROXY": "*",
    "no_proxy": "*",
}


class S3Server:
    """moto's S3. `refuse(method, path)` says which requests get 403."""

    refuse = None

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            def log(self, *args):
                pass

        self._app = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True, request_handler=Quiet)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.options = {"endpoint_url": self.url, "key": "dummy-key", "secret": "dummy-secret"}
        self.log = []

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()

    sent = WebServer.sent

    def _serve(self, environ, start_response):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        if self.refuse and self.refuse(method, path):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            body = b"<Error><Code>AccessDenied</Code><Message>Access Denied for dummy-key</Message></Error>"
        else:
            body = b"".join(self._app(environ, start_response))
        self.log.append(Request(method, path, len(body), environ["QUERY_STRING"]))
        return [body]


if __name__ == "__main__":
    with WebServer(sys.argv[1]) as served, suppress(KeyboardInterrupt):
        served.latency, served.rate = map(float, sys.argv[2:])
        print(served.url, flush=True)
        sys.stdin.read()  # Until the parent closes the pipe or ends.
