"""The errors for a path that leads to no model: what is there instead, and the path that would work."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, suppress

from tfless.errors import (
    DataLossError,
    EmptyFolderError,
    Error,
    ForeignFolderError,
    MissingFileError,
    UnimplementedError,
    did_you_mean,
)
from tfless.formats import foreign
from tfless.formats.table import FORMATS, titles
from tfless.locate.search import Match, Quest, is_model_folder, matches_in
from tfless.storage.location import Location
from tfless.storage.publish import leftovers

_MOST_SEARCHED_FOLDERS = 100
_MOST_LISTED = 20


def nothing_at(location: Location, quest: Quest, other: Match | None) -> Error:
    """`other` is the model that is there, of a kind that the command cannot use."""
    if other is not None:
        kind = ForeignFolderError if location.is_dir() else UnimplementedError
        if quest.wants_graph and other.format.is_variables:
            return kind(
                "this checkpoint has values but no graph, as there is no .meta file beside it. To freeze it, "
                "give the run's .meta, graph.pbtxt or SavedModel as the source, and this path as "
                "--checkpoint. A TF2 checkpoint never has a graph: load it into its model, and export a "
                "SavedModel.",
                path=str(location),
            )
        return kind(
            f"it is not a {quest.noun}. Its format is: {other.format.title}. `tfless ls` lists its tensors, "
            "and tfless.open reads them.",
            path=str(location),
        )
    location.require_access()
    if location.is_dir():
        return foreign_folder(location) or _empty_folder(location, quest)
    return _unknown_file(location, quest) if location.is_file() else _missing(location)


def foreign_folder(folder: Location) -> Error | None:
    """The error for a folder that holds another framework's model."""
    found = foreign.identify_folder(folder)
    return ForeignFolderError(found, path=str(folder)) if found else None


def _unknown_file(location: Location, quest: Quest) -> Error:
    with closing(location.open()) as source:
        kind = foreign.kind_of(source)
    if kind is not None and not kind.is_sound:
        return DataLossError(kind.sentence, path=str(location))
    advice = _format_hints(location) or _beside(location)
    if kind is not None:
        return UnimplementedError(kind.sentence + advice, path=str(location))
    if not advice and not quest.wants_graph:
        advice = " If it is a checkpoint's data, it needs its .index file, and its own full name."
    known = titles(quest.formats)
    return DataLossError(
        f"the file is not a {known}, or is damaged beyond recognition, as by being saved or transferred as "
        f"text.{advice}",
        path=str(location),
    )


def _missing(location: Location) -> Error:
    folder = location.parent
    if str(location).startswith(("http://", "https://")) and not folder.children():
        reason = "no such file or checkpoint. The server lists no folders, so give a file or a whole prefix."
    elif not folder.is_dir():
        reason = f"no such file or checkpoint; is there a folder {folder}?"
    elif location.name in folder.children():
        reason = "no such file; it is a broken link."
    else:
        models = [match.found for match in _models_in(folder)]
        parts = tuple(model.location.name + "." for model in models)
        names = [model.location.name for model in models]
        names += [name for name in folder.children() if not name.startswith(parts) and name not in names]
        advice = _format_hints(location) or did_you_mean(location.name, names) or _beside(location)
        reason = f"no such file, folder or checkpoint prefix.{advice}"
    return MissingFileError(reason, path=str(location))


def _empty_folder(folder: Location, quest: Quest) -> Error:
    reason = f"the folder holds no {quest.noun}."
    if left := leftovers(folder):
        reason += f" A write to it was interrupted, and left: {', '.join(left)}."
    elif below := list(_models_below(folder)):
        reason += " Folders below it do; give one of these:" + _listed(below)
    else:
        for name in folder.children()[:_MOST_LISTED]:
            if found := foreign.kind_at(folder / name):
                reason += f"\n  {name}: {found.sentence}"
    return EmptyFolderError(reason, path=str(folder))


def _format_hints(location: Location) -> str:
    hints = [row.module.hint(location) for row in FORMATS if hasattr(row.module, "hint")]
    return "".join(f" {hint}" for hint in hints if hint)


def _beside(location: Location) -> str:
    paths = [match.found.location for match in _models_in(location.parent)]
    return f" Beside it, tfless can open:{_listed(paths)}" if paths else ""


def _listed(paths: list[Location]) -> str:
    return "".join(f"\n  {path}" for path in paths[-_MOST_LISTED:])


def _models_in(folder: Location) -> list[Match]:
    with suppress(Error):  # Only a hint: a folder that cannot be read is passed over.
        return matches_in(folder, FORMATS)
    return []


def _models_below(top: Location) -> Iterator[Location]:
    folders = [top]
    for folder in folders:
        with suppress(Error):
            if folder is not top and (is_model_folder(folder) or _models_in(folder)):
                yield folder
                continue
            inner = (folder / name for name in folder.children()[:_MOST_SEARCHED_FOLDERS] if name[0] != ".")
            folders += [child for child in inner if child.is_dir()][: _MOST_SEARCHED_FOLDERS - len(folders)]
