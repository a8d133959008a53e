"""From what the user typed to an open file of the right format, or to an error that says what is there."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import NamedTuple

from tfless.errors import DataLossError, EmptyFolderError, Error, MissingFileError, did_you_mean
from tfless.formats.checkpoint.files import V2_SUFFIX, CheckpointFiles, in_folder
from tfless.formats.checkpoint.find import (
    MODEL_FILES,
    find_checkpoint,
    is_saved_model,
    list_choices,
    open_checkpoint,
)
from tfless.formats.foreign import identify
from tfless.storage.location import Location
from tfless.storage.publish import is_leftover, leftovers
from tfless.storage.source import Source
from tfless.tensors.file import TensorFile
from tfless.tensors.stored import StoredFile

# The modules in `formats` that read one file, each with `recognise(source)`. Imported only when asked.
_FILE_FORMATS = ("safetensors", "npz", "hlo", "graphdef")
_CANDIDATE_SUFFIXES = (".safetensors", ".npz", ".pb", ".pbtxt", ".pb.gz", ".meta", "snapshot.txt")
_MOST_SEARCHED_FOLDERS = 100


class Options(NamedTuple):
    verify: bool = True
    constants: bool = False
    padding: bool = False


def open_location(location: Location, options: Options) -> TensorFile:
    files = None if options.constants else find_checkpoint(location)
    file = _open_found(files or _single_file(location, options), options)
    file.location = location
    return file


def _open_found(found: CheckpointFiles | Location, options: Options) -> TensorFile:
    if isinstance(found, CheckpointFiles):
        file: TensorFile = open_checkpoint(found, options.verify)
    else:
        file = _open_file(source := found.open(), options)
        source.pin()
    # By its files: by the time a copy is made, the folder's state file may name a later checkpoint.
    assert isinstance(file, StoredFile)
    file.reopen = partial(_open_found, found, options)
    return file


def require_checkpoint(location: Location) -> CheckpointFiles:
    """For the callers that, like TensorFlow, take nothing but a checkpoint."""
    if files := find_checkpoint(location):
        return files
    if location.is_dir():
        raise _empty_folder(location)
    if not location.is_file():
        raise _missing(location)
    source = location.open()
    if _format_of(source):
        raise DataLossError("the file is not a checkpoint, but tfless.open reads it.", path=source.name)
    raise _unknown(source)


def _open_file(source: Source, options: Options) -> TensorFile:
    match _format_of(source):
        case "safetensors":
            from tfless.formats.safetensors import SafetensorsFile

            return SafetensorsFile(source, options.verify)
        case "npz":
            from tfless.formats.npz import NpzFile

            return NpzFile(source, options.verify)
        case "hlo":
            from tfless.formats.hlo import open_dump

            return open_dump(source, verify=options.verify, padding=options.padding)
        case "graphdef":
            from tfless.formats.graphdef import open_constants

            return open_constants(source, verify=options.verify, force=options.constants)
    raise _unknown(source)


def _format_of(source: Source) -> str | None:
    return next(
        (name for name in _FILE_FORMATS if import_module(f"tfless.formats.{name}").recognise(source)), None
    )


def _single_file(location: Location, options: Options) -> Location:
    """The one file to open, when the path is not a checkpoint's."""
    folder = location.parent if location.name == "tfhub_module.pb" else location
    for name in MODEL_FILES:
        if (folder / name).is_file():
            return folder / name
    graph = location.parent / (V2_SUFFIX.sub("", location.name) + ".meta")
    if options.constants and graph.is_file():
        return graph
    if location.is_file():
        return location
    if not location.is_dir():
        raise _missing(location)
    found = list(files_in(location))
    if len(found) > 1:
        error = list_choices(location, "it holds several files that tfless reads", found)
        error.files = list(map(str, found))
        raise error
    if not found:
        raise _empty_folder(location)
    return found[0]


def files_in(folder: Location) -> Iterator[Location]:
    for name in folder.children():
        is_candidate = (
            name.endswith(_CANDIDATE_SUFFIXES) and not name.startswith("._") and not is_leftover(name)
        )
        if is_candidate and (folder / name).is_file() and _format_of((folder / name).open()):
            yield folder / name


def _unknown(source: Source) -> Error:
    reason = identify(source) or (
        "the file is not a checkpoint, SavedModel, graph, XLA dump, safetensors or npz file, or is damaged "
        "beyond recognition. For a checkpoint, give its folder or its .index file."
    )
    return DataLossError(reason, path=source.name)


def _missing(location: Location) -> Error:
    location.require_access()
    folder = location.parent
    if str(location).startswith(("http://", "https://")) and not folder.children():
        reason = "no such file or checkpoint. The server lists no folders, so give a file or a whole prefix."
        return MissingFileError(reason, path=str(location))
    if not folder.is_dir():
        return MissingFileError(
            f"no such file or checkpoint; is there a folder {folder}?", path=str(location)
        )
    names = {V2_SUFFIX.sub("", name) for name in folder.children()}
    hint = did_you_mean(location.name, names - {location.name})
    if location.name in names:
        hint = " Its .index and .data-* files are missing, or it is a broken link."
    return MissingFileError(f"no such file, folder or checkpoint prefix.{hint}", path=str(location))


def _empty_folder(folder: Location) -> Error:
    folder.require_access()
    reason = "the folder holds no checkpoint."
    if left := leftovers(folder):
        reason += f" A write to it was interrupted, and left: {', '.join(left)}."
    elif below := list(map(str, _checkpoints_below(folder))):
        reason += " Folders below it do; give one of these:" + "".join(f"\n  {path}" for path in below[:20])
    else:
        for name in folder.children()[:20]:
            if (folder / name).is_file() and (found := identify((folder / name).open())):
                reason += f"\n  {name}: {found}"
    return EmptyFolderError(reason, path=str(folder))


def _checkpoints_below(top: Location) -> Iterator[Location]:
    folders = [top]
    for folder in folders:
        try:
            if folder is not top and (is_saved_model(folder) or in_folder(folder)):
                yield folder
                continue
            inner = (folder / name for name in folder.children()[:_MOST_SEARCHED_FOLDERS] if name[0] != ".")
            folders += [child for child in inner if child.is_dir()][: _MOST_SEARCHED_FOLDERS - len(folders)]
        except Error:  # Only a hint: a folder that cannot be read is passed over.
            continue
