"""From what the user typed to a model's files. Everything here is derived from the table of formats."""

from __future__ import annotations

from contextlib import suppress

from tfless.errors import DataLossError, EmptyFolderError, Error, UnimplementedError
from tfless.formats.base import Found, Options, Series
from tfless.formats.table import FOLDER_MARKS, FORMATS
from tfless.locate.archives import enter_archives, only_model_in
from tfless.locate.hints import foreign_folder, nothing_at
from tfless.locate.search import CONSTANTS, GRAPH, TENSORS, Match, Quest, is_model_folder, matches_in, search
from tfless.storage.location import Location
from tfless.storage.paths import PathLike, StorageOptions, as_location
from tfless.tensors.file import Description, TensorFile

__all__ = [
    "CONSTANTS",
    "GRAPH",
    "TENSORS",
    "Match",
    "describe",
    "find",
    "find_all",
    "find_graph",
    "find_series",
    "find_variables",
    "is_model_folder",
    "resolve",
]

# A training script takes an error for "start afresh", so an export below its folder must not answer.
_VARIABLES = Quest([row for row in FORMATS if row.is_variables], "checkpoint", looks_below=False)


def resolve(path: PathLike, storage_options: StorageOptions = None, *, quest: Quest = TENSORS) -> Location:
    """The place that a path leads to. An archive, or a folder in one, stands for the one model below it."""
    typed = as_location(path, storage_options, FOLDER_MARKS)
    place = enter_archives(typed)
    return typed if place is None else only_model_in(place, typed, quest)


def find(path: PathLike, storage_options: StorageOptions = None, *, quest: Quest = TENSORS) -> Match:
    """The one model that a path means, or an error that says what is there instead."""
    return _require(resolve(path, storage_options, quest=quest), quest)


def find_all(path: PathLike, storage_options: StorageOptions = None) -> list[Location]:
    """Every model that a pattern fits or a folder holds, each once, oldest first."""
    typed = as_location(path, storage_options, FOLDER_MARKS)
    place = _below_wrappers(enter_archives(typed) or typed)
    if not place.is_file():
        for formats in (_VARIABLES.formats, FORMATS):
            matches = matches_in(place, formats)
            if matches and (len(matches) > 1 or not place.is_dir()):
                return [match.found.location for match in matches]
            if matches:
                break
    return [find(typed).found.location]


def find_series(path: PathLike, storage_options: StorageOptions = None) -> Series | None:
    """The runs in a folder that holds several dumps of one format, and no other model."""
    typed = as_location(path, storage_options, FOLDER_MARKS)
    place = enter_archives(typed) or typed
    if not place.is_dir() or is_model_folder(place):
        return None
    place = _below_wrappers(place)
    rows = [row for row in FORMATS if row.has_series]
    matches = matches_in(place, rows)
    if len(matches) < 2 or matches_in(place, [row for row in FORMATS if row not in rows]):
        return None
    series: Series = matches[0].format.module.series([match.found for match in matches])
    return series if series.models else None


def find_graph(path: PathLike, storage_options: StorageOptions = None) -> Location:
    """The file that holds a TensorFlow graph."""
    match = find(path, storage_options, quest=GRAPH)
    if not hasattr(match.format.module, "find_graph"):
        raise UnimplementedError(
            f"this is a {match.format.title}, which holds no TensorFlow graph. `tfless graph` describes it, "
            "and `tfless ls` lists its tensors. To freeze, check or repair the model, first export it as a "
            "SavedModel, as Keras's model.export(folder) does.",
            path=str(match.found.location),
        )
    return match.found.main


def describe(path: PathLike, storage_options: StorageOptions = None) -> Description | None:
    """What `tfless graph` says of a model that is not a TensorFlow graph; None for one that is."""
    match = find(path, storage_options, quest=GRAPH)
    if hasattr(match.format.module, "find_graph"):
        return None
    file: TensorFile = match.format.module.open(match.found, Options())
    with file:
        return file.describe()


def find_variables(location: Location) -> Found:
    """For the callers that, like TensorFlow, take nothing but a checkpoint, and raise what it raises."""
    try:
        return _require(location, _VARIABLES).found
    except UnimplementedError as error:
        if location.is_dir():
            raise EmptyFolderError(error.reason, path=error.path) from None
        raise DataLossError(error.reason, path=error.path) from None


def _below_wrappers(place: Location) -> Location:
    """A zipped folder usually has one folder at its top."""
    while place.is_archived and len(names := place.children()) == 1 and (place / names[0]).is_dir():
        place = place / names[0]
    return place


def _require(location: Location, quest: Quest) -> Match:
    try:
        match = search(location, quest)
    except EmptyFolderError as error:  # Orbax, too, has a file called "checkpoint".
        raise foreign_folder(location) or error from None
    if match is None:
        raise nothing_at(location, quest, _other_model(location, quest))
    return match


def _other_model(location: Location, quest: Quest) -> Match | None:
    """What the path would have meant to a command that takes every format."""
    if quest is not TENSORS:
        with suppress(Error):
            in_folder = matches_in(location, FORMATS) if location.is_dir() else []
            match = in_folder[0] if len(in_folder) > 1 else search(location, TENSORS)
            return match if match and match.format not in quest.formats else None
    return None
