"""Naming what an interrupted write left, and which of it is whole."""

from __future__ import annotations

from collections.abc import Callable

from tfless.errors import Error, MissingFileError
from tfless.storage.location import Location
from tfless.storage.publish import BACKUP_MARK, leftover_prefixes, leftovers
from tfless.tensors.damage import find_damage
from tfless.tensors.stored import StoredFile


def interrupted_write(
    folder: Location, prefix: str, suffix: str, open_set: Callable[[str], StoredFile]
) -> Error | None:
    """The error for `prefix + suffix`, if a write to it was cut short. `open_set` opens another prefix."""
    left = leftovers(folder, prefix)
    if not left:
        return None
    target = folder / (prefix + suffix)
    reason = f"a write to it was interrupted, and left: {', '.join(left)}."
    for other in leftover_prefixes(folder, prefix):
        try:
            with open_set(other) as file:
                is_whole = not find_damage(file, checksums=False).problems
        except Error:
            is_whole = False
        if is_whole:
            age = "old" if BACKUP_MARK in other else "new"
            path = folder / (other + suffix)
            model = " --saved-model" if path.is_dir() else ""
            reason += (
                f"\nThe {age} model is whole at {path}. Open that, or put it back with:"
                f"\n  tfless convert{model} --force '{path}' '{target}'"
            )
    return MissingFileError(reason, path=str(target))
