"""Following a path that a model's file gives. It is input, so it may not lead out of the model's folder."""

from __future__ import annotations

import posixpath

from tfless.errors import DataLossError
from tfless.storage.location import Location


def file_beside(main: Location, relative: str) -> Location:
    """The place that `relative` names, in the folder of `main` or below it."""
    path = posixpath.normpath(relative.replace("\\", "/"))
    # A colon makes a URL, a drive or a stream on Windows.
    is_plain = path.isprintable() and ":" not in path and path.partition("/")[0] not in ("", ".", "..")
    if is_plain:
        place = main.parent / path
        # A download cache links each of a model's files, the main one too, into one other folder.
        folders = main.parent.canonical(), posixpath.dirname(main.canonical())
        if place.canonical().startswith(tuple(folder.rstrip("/") + "/" for folder in folders)):
            return place
    if "://" in relative:
        from tfless.storage.urls import redact

        relative = redact(relative)
    raise DataLossError(
        f"it names the file {relative!r}, which is not in the model's folder, or is a link out of it. tfless "
        "does not follow such paths. Copy the file into the folder, and name it by a relative path.",
        path=str(main),
    )
