"""Replacing a set of files so that no crash loses both the old and the new.

The new set is written and flushed under a temporary prefix. The old set moves to a backup prefix, index
first; the new set moves in, index last; the backup goes. So at every moment one of the two is whole under
some prefix, and the real prefix has an index only when its data files are the right ones.

An object store cannot rename, but each file appears whole or not at all. There the files are written under
their final names, index last, and a set is never replaced.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tfless.errors import AlreadyExistsError, Error
from tfless.storage.location import Location

TEMPORARY_MARK = ".tfless-new-"
BACKUP_MARK = ".tfless-old-"


def is_leftover(name: str) -> bool:
    return TEMPORARY_MARK in name or BACKUP_MARK in name


def leftovers(folder: Location, prefix: str | None = None) -> list[str]:
    """What interrupted writes to `prefix`, or to any prefix, have left in a folder."""
    if prefix is None:
        return list(filter(is_leftover, folder.children()))
    return [
        name for name in folder.children() if name.startswith((prefix + TEMPORARY_MARK, prefix + BACKUP_MARK))
    ]


def refuse_existing(path: object) -> AlreadyExistsError:
    return AlreadyExistsError(
        "it exists already. Use --force (overwrite=True) to replace it.", path=str(path)
    )


def refuse_replacing(path: object) -> AlreadyExistsError:
    return AlreadyExistsError(
        "it exists already, and this store cannot replace several files safely, as it cannot rename. Write "
        "under a new name, or delete the old files first.",
        path=str(path),
    )


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the block ends."""
    import signal

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed = []
    signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed:
        raise KeyboardInterrupt


class Publication:
    """Files named `prefix + suffix`. Write each at `stage(suffix)`, the index last, then `commit`.

    Leaving the `with` block without a commit removes what was staged.
    """

    def __init__(self, folder: Location, prefix: str) -> None:
        token = os.urandom(4).hex()
        self._folder = folder
        self._prefix = prefix
        self._temporary = prefix + TEMPORARY_MARK + token if folder.can_rename else prefix
        self._backup = prefix + BACKUP_MARK + token
        self._suffixes: list[str] = []

    def __enter__(self) -> Publication:
        self._folder.make_dir()
        return self

    def __exit__(self, *exception: object) -> None:
        for suffix in reversed(self._suffixes):
            with suppress(Error):
                staged = self._folder / (self._temporary + suffix)
                # Under its final name, a single file is an older one, and an index is another writer's.
                if not self._folder.can_rename and suffix in ("", ".index") and staged.is_file():
                    return
                staged.remove()

    def stage(self, suffix: str = "") -> Location:
        self._suffixes.append(suffix)
        return self._folder / (self._temporary + suffix)

    @_uninterrupted()
    def commit(self, old_suffixes: Sequence[str] = ()) -> None:
        """`old_suffixes` are those of the set to replace, index first.

        A single file needs no backup, as its rename is atomic.
        """
        if not self._folder.can_rename:
            self._suffixes = []
            return
        moves = [(self._prefix + suffix, self._backup + suffix) for suffix in old_suffixes]
        moves += [(self._temporary + suffix, self._prefix + suffix) for suffix in self._suffixes]
        staged, self._suffixes = self._suffixes, []
        self._folder.sync_dir()
        done = []
        try:
            for source, target in moves:
                (self._folder / source).rename(self._folder / target)
                done.append((source, target))
                # A power cut must not reorder an index's move with those of its data files.
                if len(done) in (1, len(moves) - 1, len(moves)):
                    self._folder.sync_dir()
        except Error:
            # If undoing fails too, both sets stay where they are, as after a crash.
            for source, target in reversed(done):
                (self._folder / target).rename(self._folder / source)
            self._suffixes = staged
            raise
        for suffix in old_suffixes:
            (self._folder / (self._backup + suffix)).remove()
