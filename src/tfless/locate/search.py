"""Asking each format what a path means, and searching a folder when none claims it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfless.formats.base import Found
from tfless.formats.choices import fits_pattern, list_choices, natural_order
from tfless.formats.table import FORMATS, Format
from tfless.storage.location import Location
from tfless.storage.publish import is_leftover

# Where no file has a known suffix, a folder this small is searched by content.
_MOST_SNIFFED_FILES = 100


class Quest(NamedTuple):
    """What a command can use."""

    formats: Sequence[Format]
    noun: str
    wants_graph: bool = False
    looks_below: bool = True  # Whether a folder may stand for the only model in a folder of its own.


TENSORS = Quest(FORMATS, "checkpoint or other model")
CONSTANTS = Quest([row for row in FORMATS if not row.is_variables], "graph", wants_graph=True)
GRAPH = Quest([row for row in FORMATS if row.has_graph], "saved_model.pb, .meta file or other graph", True)


class Match(NamedTuple):
    format: Format
    found: Found


def search(location: Location, quest: Quest) -> Match | None:
    """It never guesses among several models."""
    formats = _likeliest_first(quest.formats, location)
    for row in formats:
        finder = getattr(row.module, "find_graph", row.module.find) if quest.wants_graph else row.module.find
        if found := finder(location):
            return Match(row, found)
    if location.is_file():
        for row in formats:
            if hasattr(row.module, "find_beside") and (found := row.module.find_beside(location)):
                return Match(row, found)
        return None
    match = _only(location, matches_in(location, quest.formats))
    if match or not location.is_dir():
        return match
    inner = inner_model(location)
    if inner and (quest.looks_below or inner.name.isdecimal()):
        return search(inner, quest)
    return _only(location, _by_content(location, quest.formats))


def matches_in(location: Location, formats: Sequence[Format]) -> list[Match]:
    """Each model directly in a folder, or that a pattern fits."""
    is_folder = location.is_dir()
    folder = location if is_folder else location.parent
    names = _visible(folder) if is_folder or {"*", "?"} & set(location.name) else []
    if not is_folder:
        names = list(filter(fits_pattern(location.name), names))
    matches = []
    for row in formats:
        if hasattr(row.module, "find_all"):
            matches += [Match(row, found) for found in row.module.find_all(location)]
        else:
            matches += _among(folder, [name for name in names if name.lower().endswith(row.suffixes)], row)
    return _distinct(matches)


def inner_model(folder: Location) -> Location | None:
    """The highest of numbered versions, as TensorFlow Serving lays them out, or the only model below."""
    inner = [folder / name for name in _visible(folder)]
    models = [child for child in inner if is_model_folder(child, GRAPH.formats)]
    return latest_version(models)


def latest_version(models: Sequence[Location]) -> Location | None:
    """None if there are several, and they are not versions of one."""
    if len(models) < 2:
        return models[0] if models else None
    if len({model.parent.canonical() for model in models}) > 1:
        return None
    if all(model.name.isdecimal() and is_model_folder(model, GRAPH.formats) for model in models):
        return max(models, key=lambda model: int(model.name))
    return None


def is_model_folder(folder: Location, formats: Sequence[Format] = FORMATS) -> bool:
    return any((folder / mark).is_file() for row in formats for mark in row.folder_marks)


def _likeliest_first(formats: Sequence[Format], location: Location) -> Sequence[Format]:
    """So that opening a model imports few formats besides its own."""
    if len(formats) == 1:
        return formats
    name = location.name.lower()
    return sorted(
        formats, key=lambda row: (not row.is_variables, not name.endswith(row.suffixes), not row.folder_marks)
    )


def _visible(folder: Location) -> list[str]:
    return [name for name in folder.children() if not name.startswith("._") and not is_leftover(name)]


def _among(folder: Location, names: Sequence[str], row: Format) -> Iterator[Match]:
    for name in names:
        if (folder / name).is_file() and (found := row.module.find(folder / name)):
            yield Match(row, found)


def _by_content(folder: Location, formats: Sequence[Format]) -> list[Match]:
    names = _visible(folder)
    if len(names) > _MOST_SNIFFED_FILES:
        return []
    return _distinct([match for row in formats if row.suffixes for match in _among(folder, names, row)])


def _distinct(matches: list[Match]) -> list[Match]:
    """Without repeats, and without the files that are part of another model."""
    claimed = {str(file) for match in matches for file in match.found.others}
    by_file = {str(match.found.main): match for match in sorted(matches, key=lambda it: len(it.found.others))}
    kept = [match for file, match in by_file.items() if file not in claimed]
    if all(match.format.is_variables for match in kept):
        return matches  # In the order that they were saved.
    return sorted(kept, key=lambda match: natural_order(match.found.location.name))


def _only(location: Location, matches: list[Match]) -> Match | None:
    if len(matches) > 1:
        paths = [match.found.location for match in matches]
        error = list_choices(location, "it holds several files that tfless reads", paths)
        error.files = list(map(str, paths))
        raise error
    return matches[0] if matches else None
