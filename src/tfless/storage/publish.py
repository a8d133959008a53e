"""Replacing a set of files so that no crash loses both the old and the new.

The new set is written and flushed under a temporary prefix. The old set moves to a backup prefix, main file
first; the new set moves in, main file last; the backup goes. So at every moment one of the two is whole under
some prefix, and the real prefix has a main file only when the others are the right ones.

An object store cannot rename, but each file appears whole or not at all. There the files are written under
their final names, main file last, and a set is never replaced.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

from tfless.errors import AlreadyExistsError, Error
from tfless.storage.location import Location

TEMPORARY_MARK = ".tfless-new-"
BACKUP_MARK = ".tfless-old-"
_TOKEN_BYTES = 4


def is_leftover(name: str) -> bool:
    return TEMPORARY_MARK in name or BACKUP_MARK in name


def leftovers(folder: Location, prefix: str | None = None) -> list[str]:
    """What interrupted writes to `prefix`, or to any prefix, have left in a folder."""
    if prefix is None:
        return list(filter(is_leftover, folder.children()))
    return [
        name for name in folder.children() if name.startswith((prefix + TEMPORARY_MARK, prefix + BACKUP_MARK))
    ]


def leftover_prefixes(folder: Location, prefix: str) -> list[str]:
    """The temporary and backup prefixes that those files have."""
    return sorted(
        {name[: len(prefix + BACKUP_MARK) + 2 * _TOKEN_BYTES] for name in leftovers(folder, prefix)}
    )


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
    """Files named `prefix + suffix`. Write each at `stage(suffix)`, the `main` one last, then `commit`.

    Leaving the `with` block without a commit removes what was staged. A suffix that starts with a slash is
    an entry of the folder `prefix`. A new file gets the permissions of the one that it replaces, or else
    those of `like`.
    """

    def __init__(self, folder: Location, prefix: str, main: str = "", like: Location | None = None) -> None:
        token = os.urandom(_TOKEN_BYTES).hex()
        self._folder = folder
        self._prefix = prefix
        self._main = main
        self._like = like
        self._temporary = prefix + TEMPORARY_MARK + token if folder.can_rename else prefix
        self._backup = prefix + BACKUP_MARK + token
        self._suffixes: list[str] = []
        self._has_entries = False

    def __enter__(self) -> Publication:
        self._folder.make_dir()
        return self

    def __exit__(self, *exception: object) -> None:
        for suffix in reversed(self._suffixes):
            with suppress(Error):
                staged = self._folder / (self._temporary + suffix)
                # Under its final name, a main file is an older one, or another writer's.
                if not self._folder.can_rename and suffix == self._main and staged.is_file():
                    return
                staged.remove()
        if self._has_entries:
            for folder in (self._folder / self._temporary, self._folder / self._backup):
                with suppress(Error):
                    if not folder.children():
                        folder.remove()

    def stage(self, suffix: str = "") -> Location:
        self._suffixes.append(suffix)
        staged = self._folder / (self._temporary + suffix)
        if not self._folder.can_rename:
            return staged
        if suffix.startswith("/"):
            self._has_entries = True
            (self._folder / self._temporary).make_dir()
        old = self._folder / (self._prefix + suffix)
        if self._like is not None and not old.is_file() and not old.is_dir():
            old = self._like
        return staged.like(old)

    @_uninterrupted()
    def commit(self, existing: Callable[[], Sequence[str]] = tuple) -> None:
        """`existing` gives the suffixes of the set to replace, main file first, or raises if it must stay.

        It is asked at the last moment, as a long write gives others time to get there.
        """
        if not self._folder.can_rename:
            self._suffixes = []
            return
        with self._folder.locked():
            old = list(existing())
            self._folder.sync_dir()
            if len(old) == 1 and old == self._suffixes and (self._folder / (self._prefix + old[0])).is_file():
                self._replace_one_file(old[0])
                return
            self._swap(old)
        for suffix in old:
            (self._folder / (self._backup + suffix)).remove()

    def _replace_one_file(self, suffix: str) -> None:
        """It needs no backup, as the rename is atomic."""
        staged = self._folder / (self._temporary + suffix)
        staged.rename(self._folder / (self._prefix + suffix), replace=True)
        self._suffixes = []
        self._folder.sync_dir()

    def _swap(self, old: Sequence[str]) -> None:
        if self._has_entries:
            (self._folder / self._backup).make_dir()
        moves = [(self._prefix + suffix, self._backup + suffix) for suffix in old]
        moves += [(self._temporary + suffix, self._prefix + suffix) for suffix in self._suffixes]
        staged, self._suffixes = self._suffixes, []
        done = []
        try:
            for source, target in moves:
                (self._folder / source).rename(self._folder / target)
                done.append((source, target))
                # A power cut must not reorder a main file's move with those of the others.
                if len(done) in (1, len(moves) - 1, len(moves)):
                    self._folder.sync_dir()
        except Error:
            # If undoing fails too, both sets stay where they are, as after a crash.
            for source, target in reversed(done):
                (self._folder / target).rename(self._folder / source)
            self._suffixes = staged
            raise


def publish_file(target: Location, write: Callable[[BinaryIO], object], *, overwrite: bool) -> None:
    """Write one file, which appears whole or not at all."""

    def existing() -> list[str]:
        if target.is_file() and not overwrite:
            raise refuse_existing(target)
        return [""] if target.is_file() else []

    existing()
    with Publication(target.parent, target.name) as publication:
        with publication.stage().create(exclusive=not overwrite) as sink:
            write(sink)
        publication.commit(existing)
