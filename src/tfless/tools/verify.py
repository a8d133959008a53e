"""Checking every byte of a file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tfless.api import Openable, opened
from tfless.errors import DataLossError, Error, InvalidTypeError
from tfless.storage.paths import as_location
from tfless.storage.publish import leftovers
from tfless.tensors.checksums import Progress
from tfless.tensors.damage import find_damage
from tfless.tensors.stored import StoredFile
from tfless.tensors.threads import Mapper


class Verification(NamedTuple):
    """Each problem is a `tfless.Error` with `.path`, `.tensor` and `.reason`."""

    path: str
    format: str
    tensors: int
    nbytes: int
    has_checksums: bool  # Without them, only the structure was checked.
    problems: list[Error]
    leftovers: list[str]  # Files beside it from an interrupted write.

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(
    path: Openable, *, progress: Progress | None = None, mapper: Mapper | None = None, **options: Any
) -> Verification:
    """Check every checksum, in bounded memory, and report all damage. A path that leads nowhere raises."""
    location = None if isinstance(path, Mapping) else as_location(path, options.get("storage_options"))
    options["padding"] = True  # A dynamic size that XLA never recorded is not damage.
    try:
        with opened(location or path, **options) as file:
            if not isinstance(file, StoredFile):
                raise InvalidTypeError(
                    "only a stored file can be verified, not a view or a dict.", path=file.path
                )
            tensors, nbytes, problems = find_damage(file, mapper=mapper, progress=progress)
    except DataLossError as error:
        return Verification(error.path or str(location), "file", 0, 0, False, [error], [])
    left = leftovers(location if location.is_dir() else location.parent) if location else []
    return Verification(file.path, file.format, tensors, nbytes, file.has_checksums, problems, left)
