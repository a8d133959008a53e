"""A place where a file or folder may be: the one path type, whatever the storage."""

from __future__ import annotations

import errno
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import BinaryIO

from tfless import errors
from tfless.storage.source import Source


class Location(ABC):
    """Like `pathlib.Path`, with no pattern matching: a path is only a path. `str()` is fit for messages."""

    can_rename = True  # Atomically. An object store can only copy and delete.
    is_archived = False

    @abstractmethod
    def __str__(self) -> str: ...

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Location: ...

    @abstractmethod
    def __truediv__(self, relative: str) -> Location:
        """A place below this one, in the same storage whatever `relative` says. It uses forward slashes."""

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def is_dir(self) -> bool: ...

    @abstractmethod
    def children(self) -> list[str]:
        """The sorted names in this folder; empty if it is none or cannot be listed."""

    @abstractmethod
    def open(self) -> Source:
        """The file's bytes. Nothing is touched until they are used."""

    @property
    def address(self) -> str:
        """The text that leads here again. Unlike `str()`, it has a URL's credentials and query."""
        return str(self)

    def named(self) -> Location:
        """The same place, spelled with its own name last rather than a slash or dot."""
        if self.name not in ("", ".", ".."):
            return self
        return self.parent / self.canonical().rpartition("/")[2]

    def require_access(self) -> None:  # noqa: B027
        """Raise if a store has refused a look at this place or prefix. Ask before concluding it is empty."""

    def absolute(self, path: str) -> Location | None:
        """Where an absolute path found in a file here leads; None if such a path must not be followed."""
        return None

    def canonical(self) -> str:
        """The same text for every spelling of one place, with forward slashes."""
        return str(self).rstrip("/")

    def stamp(self) -> Hashable | None:
        """A value that changes whenever the file does; None if there is no such thing."""
        return None

    def modified(self) -> int:
        """When the file was last written, in nanoseconds; 0 if that is unknown."""
        return 0

    def create(self, *, exclusive: bool = True) -> AbstractContextManager[BinaryIO]:
        """Write a file. When the block ends without an error, the bytes are on stable storage."""
        raise self._read_only()

    def like(self, other: Location) -> Location:
        """This place, where a file or folder will be made with the permissions that `other` has now."""
        return self

    def locked(self) -> AbstractContextManager[None]:
        """Keep other tfless processes from moving files in this folder, where the storage allows that."""
        return nullcontext()

    def require_listable(self) -> None:
        """Raise if `children` would hide what this folder holds."""
        self.require_access()

    def rename(self, target: Location, *, replace: bool = False) -> None:
        """Without `replace`, an AlreadyExistsError if `target` exists, however lately it appeared."""
        raise self._read_only()

    def remove(self) -> None:
        """Delete this file or folder, if it exists."""
        raise self._read_only()

    def make_dir(self) -> None:
        """Create this folder and its parents, if need be."""
        raise self._read_only()

    def sync_dir(self) -> None:  # noqa: B027
        """Put this folder's renames on stable storage."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {str(self)!r}>"

    def _read_only(self) -> errors.Error:
        return errors.InvalidArgumentError("this place cannot be written to", path=str(self))


@contextmanager
def os_errors(path: str) -> Iterator[None]:
    """Turn an OSError in the block into the matching tfless error about `path`."""
    try:
        yield
    except errors.Error:
        raise
    except OSError as error:
        raise from_os_error(error, path) from error


def from_os_error(error: OSError, path: str) -> errors.Error:
    reason = error.strerror or type(error).__name__
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return errors.MissingFileError("no such file.", path=path)
    if isinstance(error, PermissionError):
        return errors.PermissionDeniedError("permission denied. Check the owner and mode.", path=path)
    if isinstance(error, FileExistsError) or error.errno == errno.ENOTEMPTY:
        return errors.AlreadyExistsError("a file of that name is in the way.", path=path)
    if error.errno == errno.ENOSPC:
        reason += ". Free some space or choose another destination"
    failure = errors.StorageError(f"{reason}.", path=path)
    failure.errno = error.errno
    return failure
