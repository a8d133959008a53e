"""From any path that a person would give for a checkpoint to its files. It never guesses among several."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import translate

from tfless.errors import AmbiguousPathError, DataLossError, EmptyFolderError, Error, MissingFileError
from tfless.formats.checkpoint import state
from tfless.formats.checkpoint.bundle import Bundle
from tfless.formats.checkpoint.files import (
    V2_SUFFIX,
    CheckpointFiles,
    at_prefix,
    base_name,
    in_folder,
    v2_files,
)
from tfless.formats.checkpoint.table import Table
from tfless.formats.checkpoint.v1 import SliceTables
from tfless.formats.foreign import identify
from tfless.storage.location import Location
from tfless.storage.publish import BACKUP_MARK, leftovers

MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_MOST_LISTED = 20


def open_checkpoint(files: CheckpointFiles, verify: bool = True) -> Bundle | SliceTables:
    first = files.tables[0]
    if len(files.tables) > 1:
        return SliceTables(files, verify)
    try:
        table = Table(first.open())
    except MissingFileError:
        raise _no_index(files) from None
    if first.name != f"{files.name}.index":
        return SliceTables(files, verify, table)
    header = table.get(b"")
    if header is None:
        raise DataLossError("the table has no checkpoint header.", path=str(first))
    return (
        SliceTables(files, verify, table)
        if header.startswith(b"\n")
        else Bundle(files, table, header, verify)
    )


def find_checkpoint(location: Location) -> CheckpointFiles | None:
    """The checkpoint that a path means, or None if it has nothing to do with one."""
    folder, name = location.parent, location.name
    if name in ("", ".", ".."):
        return _in_folder(location)
    if suffix := V2_SUFFIX.search(name):
        prefix = name[: suffix.start()]
        if found := at_prefix(folder, prefix):
            return found
        if suffix[0].startswith(".data") and location.is_file():
            return v2_files(folder, prefix)
    if found := at_prefix(folder, name):
        return found
    if name in (*MODEL_FILES, "tfhub_module.pb", "fingerprint.pb", "keras_metadata.pb"):
        return _model_variables(folder)
    if location.is_dir():
        return _in_folder(location)
    if not location.is_file():
        return _by_partial_name(folder, name[: suffix.start()] if suffix else name)
    if suffix and suffix[0] == ".meta":
        return _by_partial_name(folder, prefix, steps=False)
    if name == state.STATE_FILE or state.is_state(location.open()):
        return _choose(folder, location, None) or _raise_empty(folder, "no checkpoint is beside this file.")
    return None


def is_saved_model(folder: Location) -> bool:
    return any((folder / name).is_file() for name in MODEL_FILES)


def list_choices(path: Location, what: str, choices: Sequence[object], why: str = "") -> AmbiguousPathError:
    lines = [f"  {choice}" for choice in choices[-_MOST_LISTED:]]
    if len(choices) > _MOST_LISTED:
        lines.insert(0, f"  ({len(choices) - _MOST_LISTED:,} more)")
    return AmbiguousPathError(f"{why}{what}. Give one of these instead:\n" + "\n".join(lines), path=str(path))


def _in_folder(folder: Location) -> CheckpointFiles | None:
    state_file = folder / state.STATE_FILE
    if not state_file.is_file():
        return _model_variables(folder) if is_saved_model(folder) else _choose(folder, None, None)
    return _choose(folder, state_file, None)


def _model_variables(model: Location) -> CheckpointFiles | None:
    folder = model / "variables"
    return at_prefix(folder, "variables") or _by_partial_name(folder, "variables", steps=False)


def _by_partial_name(folder: Location, name: str, steps: bool = True) -> CheckpointFiles | None:
    """A prefix without its step or shard suffix, a pattern, or a checkpoint that has lost its index."""
    if leftovers(folder, name):
        return v2_files(folder, name)
    candidates = in_folder(folder)
    fitting = [files for files in candidates if base_name(files) == name]
    if steps and not fitting:
        fits = re.compile(translate(name.replace("[", "[[]"))).match
        fitting = [
            files
            for files in candidates
            if fits(base := base_name(files))
            or fits(re.sub(r"-\d+\Z", "", base))
            or fits(files.tables[0].name)
        ]
    if len(fitting) < 2:
        return fitting[0] if fitting else None
    state_file = folder / state.STATE_FILE
    return _choose(folder, state_file if state_file.is_file() else None, fitting)


def _choose(
    folder: Location, state_file: Location | None, among: list[CheckpointFiles] | None
) -> CheckpointFiles | None:
    """The checkpoint that the state file names, or else the only one there is."""
    latest, older, why = "", set(), ""
    if state_file is not None:
        try:
            fields = state.read_state(state_file)
            latest = fields.model_checkpoint_path
            older = set(map(state.last_part, fields.all_model_checkpoint_paths))
            why = f"its state file names {latest!r}, which is not there, and "
        except DataLossError as error:
            why = f"its state file cannot be read ({error.reason.rstrip('.')}), and "
    named = state.resolve_nearby(folder, latest) if latest else None
    if named and (among is None or named.canonical() in (files.canonical() for files in among)):
        return named
    if among is not None:
        raise list_choices(folder, "several checkpoints fit the name", among)
    if is_saved_model(folder) and (variables := _model_variables(folder)):
        return variables
    candidates = in_folder(folder)
    for files in candidates:
        if latest and base_name(files) == state.last_part(latest):
            return files
    for leftover in leftovers(folder):
        prefix = leftover.partition(BACKUP_MARK)[0]
        if BACKUP_MARK in leftover and not at_prefix(folder, prefix):
            return v2_files(folder, prefix)
    if latest and (elsewhere := state.resolve_absolute(folder, latest)):
        if candidates:
            reason = "its state file points to another folder, but it holds a checkpoint itself"
            raise list_choices(folder, reason, [*candidates, elsewhere])
        return elsewhere
    if len(candidates) > 1:
        raise list_choices(folder, "it holds several checkpoints", candidates, why)
    if candidates and candidates[0].name in older:
        raise list_choices(folder, "only an older checkpoint is left", candidates, why)
    if why and not candidates and not is_saved_model(folder):
        _raise_empty(folder, f"{why}it holds no checkpoint. Copy the .index and .data-* files too.")
    return candidates[0] if candidates else None


def _raise_empty(folder: Location, reason: str) -> CheckpointFiles:
    raise EmptyFolderError(reason, path=str(folder))


def _no_index(files: CheckpointFiles) -> Error:
    if left := leftovers(files.folder, files.name):
        return MissingFileError(_interrupted(files, left), path=str(files))
    for name in files.data_file_names()[:1]:
        if found := identify((files.folder / name).open()):
            return DataLossError(found, path=str(files.folder / name))
    return MissingFileError(
        "the index is missing, and the data files mean nothing without it. Copy or download it into the "
        "same folder.",
        path=str(files.tables[0]),
    )


def _interrupted(files: CheckpointFiles, left: list[str]) -> str:
    """Name what an interrupted write left, and which of it is a whole checkpoint."""
    from tfless.tensors.damage import find_damage

    reason = f"a write to this checkpoint was interrupted, and left: {', '.join(left)}."
    for model in (files.folder / name for name in left if BACKUP_MARK in name):
        if is_saved_model(model):
            reason += f"\nThe old SavedModel is whole at {model}. Open that, or rename it to {files}."
    for prefix in (name.removesuffix(".index") for name in left if name.endswith(".index")):
        try:
            with open_checkpoint(v2_files(files.folder, prefix)) as checkpoint:
                is_whole = not find_damage(checkpoint, checksums=False).problems
        except Error:
            is_whole = False
        if is_whole:
            age = "old" if BACKUP_MARK in prefix else "new"
            reason += (
                f"\nThe {age} checkpoint is whole at {files.folder / prefix}. Open that, or put it back with:"
                f"\n  tfless convert --force '{files.folder / prefix}' '{files}'"
            )
    return reason
