"""From the path that a user gives to a Location."""

from __future__ import annotations

import os

from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.storage.local import LocalPath
from tfless.storage.location import Location

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes] | Location


def as_location(path: PathLike) -> Location:
    if isinstance(path, Location):
        return path
    try:
        text = os.fsdecode(path)
    except TypeError:
        hint = " Did latest_checkpoint find no checkpoint?" if path is None else ""
        raise InvalidTypeError(f"a path is a str, bytes or Path, not {type(path).__name__}.{hint}") from None
    if not text or "\0" in text:
        raise InvalidArgumentError(f"{text!r} is not a path")
    # The shell leaves `--flag=~/x` alone, and so does Python.
    return LocalPath(text if os.path.lexists(text) else os.path.expanduser(text))
