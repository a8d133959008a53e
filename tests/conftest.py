import json
from typing import NamedTuple

import pytest

from tfless.cli import main
from tfless.storage.local import LocalFile


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run the command in this process: `cli("ls", path)`."""

    def run(*args):
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def fetched(monkeypatch):
    """The sizes of this process's reads from data files."""
    sizes, read_into = [], LocalFile.read_into

    def counting(self, offset, buffer):
        sizes.extend([len(buffer)] * (".data-" in self.name))
        read_into(self, offset, buffer)

    monkeypatch.setattr(LocalFile, "read_into", counting)
    return sizes
