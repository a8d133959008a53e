"""The `checkpoint` state file: a text CheckpointState that names a folder's latest checkpoint."""

from __future__ import annotations

import re

from tfless.errors import DataLossError
from tfless.formats.checkpoint.files import CheckpointFiles, at_prefix
from tfless.formats.foreign import identify
from tfless.proto.schema import Message
from tfless.storage.location import Location
from tfless.storage.source import Source

STATE_FILE = "checkpoint"
MAX_STATE_BYTES = 64 << 20
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]|[a-z][a-z0-9+.-]*://")


def is_state(source: Source) -> bool:
    return re.search(rb"(?m)^\W*(?:all_)?model_checkpoint_paths?\s*:", source.head()) is not None


def read_state(location: Location) -> Message:
    from tfless.proto.text import parse_text

    source = location.open()
    try:
        if found := identify(source):
            raise DataLossError(found, path=source.name)
        if source.size > MAX_STATE_BYTES:
            raise DataLossError("it is too large to be a checkpoint state file.", path=source.name)
        return parse_text("checkpoint", "CheckpointState", source.read(0, source.size), source.name)
    finally:
        source.close()


def state_text(name: str) -> bytes:
    """A state file that names the checkpoint beside it."""
    quoted = re.sub(rb"[^ !#-\[\]-~]", lambda byte: b"\\%03o" % byte[0][0], name.encode())
    return b'model_checkpoint_path: "%b"\nall_model_checkpoint_paths: "%b"\n' % (quoted, quoted)


def is_absolute(path: str) -> bool:
    """On any system, as the state file may be from another."""
    return _ABSOLUTE.match(path) is not None


def last_part(path: str) -> str:
    name = re.split(r"[/\\]", path)[-1]
    return "" if name == "." else name


def resolve_nearby(folder: Location, path: str) -> CheckpointFiles | None:
    """The checkpoint at a relative path from the state file, or else the one of that name beside it."""
    if not is_absolute(path):
        for spelling in dict.fromkeys((path.replace("\\", "/"), path)):
            inner, _, name = spelling.rpartition("/")
            if found := at_prefix(folder / inner if inner else folder, name):
                return found
    return at_prefix(folder, last_part(path))


def resolve_absolute(folder: Location, path: str) -> CheckpointFiles | None:
    inner, _, name = path.replace("\\", "/").rpartition("/")
    elsewhere = folder.absolute(f"{inner}/") if is_absolute(path) else None
    return None if elsewhere is None else at_prefix(elsewhere, name)
