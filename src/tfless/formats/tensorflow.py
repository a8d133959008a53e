"""TensorFlow's layouts: from any path that a person would give to its checkpoint, graph or SavedModel."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from tfless.errors import DataLossError, EmptyFolderError, MissingFileError, UnimplementedError
from tfless.formats.checkpoint import state
from tfless.formats.checkpoint.files import (
    V2_SUFFIX,
    CheckpointFiles,
    at_prefix,
    base_name,
    in_folder,
    is_saved_model,
    is_table_like,
    model_file,
    v1_files,
    v2_files,
)
from tfless.formats.choices import fits_pattern, list_choices
from tfless.storage.location import Location
from tfless.storage.publish import BACKUP_MARK, leftovers

# Each of these stands for the SavedModel that it is a file of.
_MODEL_PARTS = (
    "saved_model.pb",
    "saved_model.pbtxt",
    "tfhub_module.pb",
    "fingerprint.pb",
    "keras_metadata.pb",
)
_STEP = re.compile(r"-(\d+)\Z")


def find_checkpoint(location: Location) -> CheckpointFiles | None:
    """The checkpoint that a path means, or None if it has nothing to do with one."""
    name = location.name
    if name in ("", ".", ".."):
        return _in_folder(location)
    folder = location.parent
    suffix = V2_SUFFIX.search(name)
    prefix = name[: suffix.start()] if suffix else name
    if suffix and (found := at_prefix(folder, prefix)):
        return found
    if name in _MODEL_PARTS:
        return _model_variables(folder)
    if location.is_file():
        return _of_file(location, prefix, suffix[0] if suffix else "")
    if found := at_prefix(folder, name):
        return found
    return _in_folder(location) if location.is_dir() else _by_partial_name(folder, prefix)


def find_checkpoints(location: Location) -> list[CheckpointFiles]:
    """Those in a folder, or that a pattern fits, oldest first."""
    if not location.is_dir():
        folder, found = location.parent, _fitting(location.parent, V2_SUFFIX.sub("", location.name))
    elif is_saved_model(location) and not (location / state.STATE_FILE).is_file():
        variables = _model_variables(location)
        return [variables] if variables else []
    else:
        folder, found = location, in_folder(location)
    # Names such as "best" or "loss-0.31" do not tell the order, but a state file does.
    saved = _read_state(folder / state.STATE_FILE).saved if len(found) > 1 else []
    listed = iter(sorted((it for it in found if it.name in saved), key=lambda it: saved.index(it.name)))
    return [next(listed) if files.name in saved else files for files in found]


def find_graph(location: Location) -> Location | None:
    """The graph that belongs with a SavedModel's or a checkpoint's path. None for any other path."""
    if model := model_folder(location):
        return model_file(model)
    if location.is_dir():
        if (location / "saved_model.cpb").is_file():
            reason = "saved_model.cpb, the chunked form of a graph over 2 GB, is not supported."
            raise UnimplementedError(reason, path=str(location))
        # A training folder has a graph for each step. One with no state file is left to the folder search.
        files = None
        if (location / state.STATE_FILE).is_file():
            with suppress(EmptyFolderError):
                files = _choose(location, location / state.STATE_FILE)
        return _meta_of(files) if files else None
    meta = location.parent / f"{V2_SUFFIX.sub('', location.name)}.meta"
    if meta.is_file():
        return meta
    files = find_checkpoint(location)
    if files is None:
        return None
    if model := model_folder(files.tables[0]):
        return model_file(model)
    if found := _meta_of(files):
        return found
    raise MissingFileError(
        f"this checkpoint holds only weights: there is no {base_name(files)}.meta with its graph. "
        "Use `tfless ls` to list its tensors.",
        path=str(files),
    )


def model_folder(location: Location) -> Location | None:
    """The SavedModel that a path names, or is a part of."""
    name = location.named().name
    if name in _MODEL_PARTS or (name == "variables" and not is_saved_model(location)):
        folder = location.named().parent
        if folder.name == "variables" and not is_saved_model(folder):
            folder = folder.parent
    elif V2_SUFFIX.sub("", name).startswith("variables") and location.parent.name == "variables":
        folder = location.parent.parent
    else:
        folder = location
    return folder if is_saved_model(folder) else None


def hint(location: Location) -> str:
    """What a path lacks to be a checkpoint."""
    folder, prefix = location.parent, V2_SUFFIX.sub("", location.name)
    if location.is_file():
        for files in in_folder(folder):
            if files.is_v2 and not files.data_file_names():
                return (
                    f"{files.tables[0]} has no data file. If this is it, rename it to "
                    f"{files.data_file(0, 1).name}."
                )
    elif (folder / f"{prefix}.meta").is_file():
        return (
            f"Only {prefix}.meta is there, which is the graph. The weights are in {prefix}.index and "
            f"{prefix}.data-*; copy or download those too."
        )
    return ""


def _meta_of(files: CheckpointFiles) -> Location | None:
    """Its own, or else the one graph of its run: many scripts write only the first step's."""
    meta = files.folder / f"{base_name(files)}.meta"
    if meta.is_file():
        return meta
    run = _STEP.sub("", base_name(files))
    metas = [name for name in files.folder.children() if name.endswith(".meta")]
    of_run = [name for name in metas if _STEP.sub("", name.removesuffix(".meta")) == run]
    return files.folder / of_run[0] if len(of_run) == 1 else None


def _of_file(location: Location, prefix: str, suffix: str) -> CheckpointFiles | None:
    folder = location.parent
    if suffix.startswith(".data"):
        return v2_files(folder, prefix)
    if suffix == ".meta":
        return _by_exact_name(folder, prefix)
    if is_table_like(location):
        # As in TensorFlow, V2 wins where there are both. But some servers answer every path.
        newer = v2_files(folder, location.name)
        return newer if is_table_like(newer.tables[0]) else v1_files(folder, location.name)
    with closing(location.open()) as source:
        if location.name != state.STATE_FILE and not state.is_state(source):
            return None
    if found := at_prefix(folder, location.name) or _choose(folder, location):
        return found
    raise EmptyFolderError("no checkpoint is beside this file.", path=str(folder))


def _in_folder(folder: Location) -> CheckpointFiles | None:
    state_file = folder / state.STATE_FILE
    if state_file.is_file():
        return _choose(folder, state_file)
    return _model_variables(folder) if is_saved_model(folder) else _choose(folder, None)


def _model_variables(model: Location) -> CheckpointFiles | None:
    folder = model / "variables"
    return at_prefix(folder, "variables") or _by_exact_name(folder, "variables")


def _by_exact_name(folder: Location, name: str) -> CheckpointFiles | None:
    """A V1 checkpoint without its shard suffix, or a V2 one that has lost its index."""
    if leftovers(folder, name):
        return v2_files(folder, name)
    return _one_of(folder, name, [files for files in in_folder(folder) if base_name(files) == name])


def _by_partial_name(folder: Location, name: str) -> CheckpointFiles | None:
    """The same, or a prefix without its step, or a pattern."""
    return _by_exact_name(folder, name) or _one_of(folder, name, _fitting(folder, name))


def _fitting(folder: Location, pattern: str) -> list[CheckpointFiles]:
    return [
        files
        for files in in_folder(folder)
        if _fits(base_name(files), pattern) or fits_pattern(pattern)(files.tables[0].name)
    ]


def _fits(name: str, pattern: str) -> bool:
    fits = fits_pattern(pattern)
    return bool(fits(name) or fits(_STEP.sub("", name)))


def _one_of(folder: Location, pattern: str, fitting: list[CheckpointFiles]) -> CheckpointFiles | None:
    if not fitting:
        return None
    recorded = _read_state(folder / state.STATE_FILE)
    named = state.resolve_nearby(folder, recorded.latest) if recorded.latest else None
    if named and named.canonical() in [files.canonical() for files in fitting]:
        return named
    if len(fitting) > 1:
        raise list_choices(folder, "several checkpoints fit the name", fitting)
    if not named and _fits(state.last_part(recorded.latest), pattern):
        _refuse_other_step(folder, recorded, fitting[0])
    return fitting[0]


def _choose(folder: Location, state_file: Location | None) -> CheckpointFiles | None:
    """The checkpoint that the state file names, or else the only one there is."""
    recorded = _read_state(state_file)
    latest = recorded.latest
    if latest and (named := state.resolve_nearby(folder, latest)):
        return named
    if is_saved_model(folder) and (variables := _model_variables(folder)):
        return variables
    candidates = in_folder(folder)
    for files in candidates:
        if latest and base_name(files) == state.last_part(latest):
            return files
    if interrupted := _interrupted_prefix(folder):
        return interrupted
    if latest and (elsewhere := state.resolve_absolute(folder, latest)):
        if candidates:
            reason = "its state file points to another folder, but it holds a checkpoint itself"
            raise list_choices(folder, reason, [*candidates, elsewhere])
        return elsewhere
    if len(candidates) > 1:
        raise list_choices(folder, f"{recorded.trouble}it holds several checkpoints", candidates)
    if candidates:
        _refuse_other_step(folder, recorded, candidates[0])
        return candidates[0]
    if recorded.trouble and not is_saved_model(folder):
        reason = f"{recorded.trouble}it holds no checkpoint. Copy the .index and .data-* files too."
        raise EmptyFolderError(reason, path=str(folder))
    return None


def _interrupted_prefix(folder: Location) -> CheckpointFiles | None:
    """The checkpoint whose replacement was cut short. Opening it says what is left."""
    for leftover in leftovers(folder):
        prefix, is_backup, rest = leftover.partition(BACKUP_MARK)
        is_ours = rest.endswith(".index") or (folder / leftover).is_dir() or is_table_like(folder / leftover)
        if is_backup and is_ours and not at_prefix(folder, prefix):
            return v2_files(folder, prefix)
    return None


def _refuse_other_step(folder: Location, recorded: _Recorded, left: CheckpointFiles) -> None:
    """A checkpoint that was renamed may stand in for the one that the state file names. No other may."""
    wanted, name = state.last_part(recorded.latest), base_name(left)
    if not recorded.latest or name == wanted:
        return
    step, wanted_step = _STEP.search(name), _STEP.search(wanted)
    is_other_step = (
        left.name in recorded.saved
        or re.sub(r"\d+", "0", name) == re.sub(r"\d+", "0", wanted)
        or _STEP.sub("", name) == wanted
        or bool(step and wanted_step and int(step[1]) != int(wanted_step[1]))
    )
    if is_other_step:
        raise list_choices(folder, f"{recorded.trouble}only another step of the run is left", [left])


class _Recorded(NamedTuple):
    """What a state file says."""

    latest: str = ""
    saved: Sequence[str] = ()  # Names, oldest first.
    trouble: str = ""  # The start of a sentence, for when `latest` cannot be opened.


def _read_state(state_file: Location | None) -> _Recorded:
    if state_file is None or not state_file.is_file():
        return _Recorded()
    try:
        fields = state.read_state(state_file)
    except DataLossError as error:
        return _Recorded(trouble=f"its state file cannot be read ({error.reason.rstrip('.')}), and ")
    latest = fields.model_checkpoint_path
    saved = list(map(state.last_part, fields.all_model_checkpoint_paths))
    return _Recorded(latest, saved, f"its state file names {latest!r}, which is not there, and ")
