"""A copy of a SavedModel, with other values in its variables or with another graph.

A new folder is written beside its place and renamed. In a folder that exists, only the model's own entries
are replaced, and whatever else people keep there stays.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from typing import BinaryIO

from tfless.errors import InvalidArgumentError
from tfless.formats.checkpoint import state
from tfless.formats.checkpoint.files import MODEL_FILES, is_saved_model, old_suffixes
from tfless.storage.location import Location
from tfless.storage.publish import Publication, is_leftover, leftovers, refuse_existing, refuse_replacing

MAX_FOLDER_DEPTH = 16
_FINGERPRINT = "fingerprint.pb"  # It hashes the graph and the values, so no copy keeps it.
_OWN_FILES = (*MODEL_FILES, "keras_metadata.pb", "tfhub_module.pb", _FINGERPRINT)
_OWN_FOLDERS = ("variables", "assets", "assets.extra", "debug")


class ModelCopy:
    """The entries of `target` that a copy of `model` replaces, and how to stage them."""

    def __init__(self, model: Location | None, target: Location) -> None:
        self.model = model
        self.target = target = target.named()
        if model is not None:
            _require_apart(model, target)
        names = [name for name in target.children() if not is_leftover(name)]
        if target.is_file() or (names and not is_saved_model(target) and not leftovers(target, "")):
            reason = "it exists and is not a SavedModel, so it is never replaced."
            raise InvalidArgumentError(reason, path=str(target))
        self._is_inside = target.can_rename and target.is_dir()
        self.folder, self.prefix = (target, "") if self._is_inside else (target.parent, target.name)

    def existing(self) -> list[str]:
        if not self._is_inside:
            return [""] if self.target.children() else []
        names = self.target.children()
        return [f"/{name}" for name in (*_OWN_FILES, *_OWN_FOLDERS) if name in names]

    def stage(
        self,
        publication: Publication,
        graph_name: str,
        write_graph: Callable[[BinaryIO], None],
        write_variables: Callable[[Location], None] | None = None,
    ) -> None:
        """`write_variables` fills the folder that it is given. Without it, the model's are copied."""
        whole = None if self._is_inside else publication.stage()

        def place(name: str) -> Location:
            return publication.stage(f"/{name}") if whole is None else whole / name

        if whole is not None:
            whole.make_dir()
        there = self.target.children()
        for name in _OWN_FOLDERS:
            if write_variables and name == "variables":
                staged = place(name)
                staged.make_dir()
                write_variables(staged)
                self._fill(name, staged)
            elif (self.target / name).is_dir() or (self.model and (self.model / name).is_dir()):
                self._fill(name, place(name))
        if self.model is not None:
            for name in self.model.children():
                is_done = name in (*_OWN_FOLDERS, *MODEL_FILES, _FINGERPRINT) or is_leftover(name)
                if not is_done and (name in _OWN_FILES or name not in there):
                    _copy(self.model / name, place(name), self.target / name)
        with place(graph_name).create() as sink:
            write_graph(sink)
        if whole is not None:
            whole.sync_dir()

    def _fill(self, name: str, staged: Location) -> None:
        """Add what a folder lacks from the model's, and then from the one that it replaces."""
        for root in (self.model, self.target if self._is_inside else None):
            if root is None or not (root / name).is_dir():
                continue
            skipped = staged.children()
            if name == "variables" and (skipped or root is self.target):
                skipped += _checkpoint_files(root / name)
            _copy_folder(root / name, staged, self.target / name, skipped)
        staged.make_dir()


def copy_with_graph(
    model: Location | None, target: Location, name: str, write: Callable[[BinaryIO], None], *, overwrite: bool
) -> None:
    """Copy a SavedModel, with the graph file `name` that `write` gives. Without `model`, write only that."""
    copy = ModelCopy(model, target)

    def replaced() -> Sequence[str]:
        old = copy.existing()
        if old and not target.can_rename:
            raise refuse_replacing(target)
        if old and not overwrite:
            raise refuse_existing(target)
        return old

    replaced()
    with Publication(copy.folder, copy.prefix) as publication:
        copy.stage(publication, name, write)
        publication.commit(replaced)


def _require_apart(model: Location, target: Location) -> None:
    model.require_listable()
    if not model.children():
        reason = "the folder cannot be listed, so a copy could lack files. Download the model first."
        raise InvalidArgumentError(reason, path=str(model))
    source, destination = model.canonical() + "/", target.canonical() + "/"
    is_recovery = is_leftover(model.named().name)
    if source != destination and (
        destination.startswith(source) or (source.startswith(destination) and not is_recovery)
    ):
        raise InvalidArgumentError("the copy and its source cannot be inside one another.", path=str(target))


def _checkpoint_files(variables: Location) -> list[str]:
    return ["variables" + suffix for suffix in old_suffixes(variables, "variables")] + [state.STATE_FILE]


def _copy(source: Location, target: Location, replaced: Location, depth: int = 0) -> None:
    """`replaced` is the file or folder whose permissions the copy takes."""
    if source.is_dir():
        _copy_folder(source, target, replaced, depth=depth + 1)
        return
    with target.create() as sink:
        pour(source, sink)


def _copy_folder(
    source: Location, target: Location, replaced: Location, skipped: Collection[str] = (), depth: int = 0
) -> None:
    if depth > MAX_FOLDER_DEPTH:
        raise InvalidArgumentError("its folders nest too deeply; is a link circular?", path=str(source))
    source.require_listable()
    target.make_dir()
    for name in source.children():
        if name in skipped and (source / name).is_dir() and (target / name).is_dir():
            inner = target / name
            _copy_folder(source / name, inner, replaced / name, inner.children(), depth + 1)
        elif name not in skipped and not is_leftover(name):
            _copy(source / name, (target / name).like(replaced / name), replaced / name, depth)
    target.sync_dir()


def pour(file: Location, sink: BinaryIO) -> None:
    with closing(file.open()) as source:
        for part in source.scan(0, source.size):
            sink.write(part)
