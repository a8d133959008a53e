"""A folder behind the tests' web server, with an object store's latency and speed for each connection."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

LATENCY, RATE = 0.030, 50e6
fetch = build_opener(ProxyHandler({})).open


@contextmanager
def served(folder):
    """The folder's URL. The server has a process of its own, and so its own GIL."""
    command = [sys.executable, Path(__file__).parent.parent / "tests/servers.py", folder, LATENCY, RATE]
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield server.stdout.readline().decode().strip()


def traffic(url):
    """The requests and bytes served since the last call."""
    with fetch(f"{url}/.counts") as reply:
        return json.load(reply)
