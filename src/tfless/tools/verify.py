"""Checking every byte of a file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tfless.api import Openable, opened
from tfless.errors import DataLossError, Error, InvalidTypeError, MissingPackageError, StorageError
from tfless.formats.base import Options
from tfless.storage.paths import StorageOptions, as_location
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
    path: Openable,
    *,
    progress: Progress | None = None,
    mapper: Mapper | None = None,
    verify: bool = True,
    constants: bool = False,
    padding: bool = False,
    dequantize: bool = False,
    storage_options: StorageOptions = None,
) -> Verification:
    """Check every checksum, in bounded memory, and report all damage. A path that leads nowhere raises.

    The last five arguments are those of `open`. Of them, `constants` and `storage_options` matter here.
    """
    location = None if isinstance(path, Mapping) else as_location(path, storage_options)
    # A dynamic size that a dump never recorded is not damage.
    options = Options(constants=constants, padding=True)
    try:
        with opened(location or path, options) as file:
            if not isinstance(file, StoredFile):
                reason = "only a stored file can be verified, not a view or a dict."
                raise InvalidTypeError(reason, path=file.path)
            tensors, nbytes, problems = find_damage(file, mapper=mapper, progress=progress)
    except DataLossError as error:
        return Verification(error.path or str(location), "file", 0, 0, False, [error], [])
    for problem in problems:
        if isinstance(problem, StorageError | MissingPackageError):  # It says nothing of the file.
            raise problem
    left = leftovers(location if location.is_dir() else location.parent) if location else []
    return Verification(file.path, file.format, tensors, nbytes, file.has_checksums, problems, left)
