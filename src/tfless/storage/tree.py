"""Paths that are plain text below a root: in a bucket, on a web server or inside an archive."""

from __future__ import annotations

from abc import abstractmethod
from typing import Self

from tfless.storage.location import Location


class TreePath(Location):
    """`path` has no `.` or `..`, and no path that is joined to it leads above the root."""

    path: str  # Empty for the root. It ends with a slash if it was spelled as a folder.

    @abstractmethod
    def _at(self, path: str) -> Self: ...

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return self._at(self.bare_path.rpartition("/")[0])

    @property
    def bare_path(self) -> str:
        return self.path.removesuffix("/")

    def named(self) -> Self:
        return self if self.name else self._at(self.bare_path)

    def __truediv__(self, relative: str) -> Self:
        return self._at(join(self.bare_path, relative))


def join(folder: str, relative: str) -> str:
    parts = folder.split("/") if folder else []
    given = relative.split("/")
    for part in given:
        if part == "..":
            del parts[-1:]
        elif part not in ("", "."):
            parts.append(part)
    if parts and given[-1] in ("", ".", ".."):
        parts.append("")  # It was spelled as a folder.
    return "/".join(parts)
