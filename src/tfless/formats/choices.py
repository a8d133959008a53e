"""Choosing among the names in a folder, and asking the user to where that would be a guess."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from fnmatch import translate

from tfless.errors import AmbiguousPathError
from tfless.storage.location import Location

_MOST_LISTED = 20


def list_choices(path: Location, what: str, choices: Sequence[object]) -> AmbiguousPathError:
    lines = [f"  {choice}" for choice in choices[-_MOST_LISTED:]]
    if len(choices) > _MOST_LISTED:
        lines.insert(0, f"  ({len(choices) - _MOST_LISTED:,} more)")
    return AmbiguousPathError(f"{what}. Give one of these instead:\n" + "\n".join(lines), path=str(path))


def fits_pattern(pattern: str) -> Callable[[str], object]:
    """A test of names, in which only `*` and `?` are special."""
    return re.compile(translate(pattern.replace("[", "[[]"))).match


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts step 9 before step 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]
