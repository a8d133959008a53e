"""TensorFlow's `tf.train` functions for reading checkpoints. docs/drop-in.md lists the differences."""

from __future__ import annotations

import os
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from tfless.dtypes import DType
from tfless.errors import DataLossError, InvalidArgumentError, not_offered
from tfless.formats.checkpoint import state
from tfless.formats.checkpoint.files import CheckpointFiles, at_prefix, in_folder
from tfless.formats.checkpoint.header import to_name
from tfless.formats.checkpoint.opening import open_checkpoint
from tfless.locate import find_variables, resolve
from tfless.proto.schema import Message
from tfless.storage.location import Location
from tfless.storage.paths import PathLike, StorageOptions
from tfless.tensors.pieces import Spec

__all__ = [
    "CheckpointReader",
    "NewCheckpointReader",
    "checkpoint_exists",
    "get_checkpoint_state",
    "latest_checkpoint",
    "list_variables",
    "load_checkpoint",
    "load_variable",
]


class CheckpointReader:
    """TensorFlow's reader, for any path to a checkpoint that `tfless.open` takes."""

    def __init__(
        self, filepattern: PathLike | CheckpointFiles, *, storage_options: StorageOptions = None
    ) -> None:
        files = (
            filepattern if isinstance(filepattern, CheckpointFiles) else _find(filepattern, storage_options)
        )
        self._file = open_checkpoint(files)

    def has_tensor(self, tensor_str: str | bytes) -> bool:
        return _text(tensor_str) in self._file

    def get_tensor(self, tensor_str: str | bytes) -> Any:
        """An array; for a scalar, a NumPy scalar or bytes."""
        array = self._file[to_name(tensor_str) if isinstance(tensor_str, bytes) else tensor_str]
        return array if array.ndim else array[()]

    # The methods of TensorFlow's C++ wrapper, which some loaders call.
    _HasTensor = has_tensor
    CheckpointReader_GetTensor = get_tensor

    def _GetVariableToDataTypeMap(self) -> dict[str, int]:
        return {name: spec.dtype.as_datatype_enum for name, spec in self._file.specs().items()}

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        return {name: [*spec.shape] for name, spec in self._file.specs().items()}

    def get_variable_to_dtype_map(self) -> dict[str, DType]:
        return {name: spec.dtype for name, spec in self._file.specs().items()}

    def debug_string(self) -> bytes:
        return b"".join(_debug_line(*entry) for entry in self._file.debug_entries())


def NewCheckpointReader(filepattern: PathLike, *, storage_options: StorageOptions = None) -> CheckpointReader:
    return CheckpointReader(filepattern, storage_options=storage_options)


def load_checkpoint(
    ckpt_dir_or_file: PathLike, *, storage_options: StorageOptions = None
) -> CheckpointReader:
    """A reader for a checkpoint, or for the latest one in a folder."""
    return CheckpointReader(_find_latest(ckpt_dir_or_file, storage_options))


def list_variables(
    ckpt_dir_or_file: PathLike, *, storage_options: StorageOptions = None
) -> list[tuple[str, list[int]]]:
    """The name and shape of each tensor, sorted by name."""
    with open_checkpoint(_find_latest(ckpt_dir_or_file, storage_options)) as file:
        return [(name, [*spec.shape]) for name, spec in file.specs().items()]


def load_variable(ckpt_dir_or_file: PathLike, name: str, *, storage_options: StorageOptions = None) -> Any:
    """One tensor. A trailing ":0" in the name is dropped."""
    files = _find_latest(ckpt_dir_or_file, storage_options)
    # Opening V2 reads two blocks. Opening V1 reads every name, so a loop over the names would be quadratic.
    # And an archive would be unpacked for each.
    is_slow = not files.is_v2 or files.folder.is_archived
    stamps = [table.stamp() if table.is_file() else None for table in files.tables] if is_slow else []
    if stamps and None not in stamps:
        reader = _recent_reader(_Unchanged(files, tuple(stamps)))
    else:
        reader = CheckpointReader(files)
    try:
        return reader.get_tensor(name.removesuffix(":0") if isinstance(name, str) else name)
    finally:
        reader._file.release()


def checkpoint_exists(checkpoint_prefix: PathLike, *, storage_options: StorageOptions = None) -> bool:
    """Whether there is a V2 checkpoint with this prefix, or a V1 one of this name. A folder is neither."""
    location = _folder(checkpoint_prefix, storage_options)
    exists = at_prefix(location.parent, location.name) is not None
    location.require_access()
    return exists


def get_checkpoint_state(
    checkpoint_dir: PathLike, latest_filename: str | None = None, *, storage_options: StorageOptions = None
) -> Message | None:
    """The folder's CheckpointState with usable paths, or None if it has no readable state file."""
    folder = _folder(checkpoint_dir, storage_options)
    found = _read_state(folder, latest_filename)
    if found is not None:
        latest = found.model_checkpoint_path
        has_moved = _has_moved(folder, latest)
        paths = found.all_model_checkpoint_paths
        try:
            found.model_checkpoint_path = _usable_path(folder, latest, has_moved)
            paths[:] = [_usable_path(folder, path, has_moved) for path in paths]
        except ValueError:
            reason = "a CheckpointState holds only UTF-8 paths. Use latest_checkpoint, or rename the folder."
            raise InvalidArgumentError(reason, path=str(folder)) from None
    return found


def latest_checkpoint(
    checkpoint_dir: PathLike, latest_filename: str | None = None, *, storage_options: StorageOptions = None
) -> str | None:
    """The prefix that the folder's state file names, or None if there is no state file or no such prefix."""
    folder = _folder(checkpoint_dir, storage_options)
    found = _read_state(folder, latest_filename)
    if found is None:
        return None
    path = found.model_checkpoint_path
    has_moved = _has_moved(folder, path)
    exists = state.resolve_nearby(folder, path) or (not has_moved and state.resolve_absolute(folder, path))
    return _usable_path(folder, path, has_moved) if exists else None


def __getattr__(name: str) -> object:
    raise not_offered(__name__, name, __all__)


def _folder(path: PathLike, storage_options: StorageOptions) -> Location:
    # Scripts pass os.path.dirname(prefix), which is empty for the working directory.
    return resolve(os.curdir if path == "" else path, storage_options)


def _find(path: PathLike, storage_options: StorageOptions) -> CheckpointFiles:
    return CheckpointFiles.of(find_variables(resolve(path, storage_options)))


def _find_latest(path: PathLike, storage_options: StorageOptions) -> CheckpointFiles:
    location = resolve(path, storage_options)
    # Where a folder and a prefix share a name, TensorFlow's functions take the folder.
    if (location / state.STATE_FILE).is_file():
        location = location / ""
    return CheckpointFiles.of(find_variables(location))


def _read_state(folder: Location, name: str | None) -> Message | None:
    location = (name and folder.absolute(name)) or folder / (name or state.STATE_FILE)
    try:
        found = state.read_state(location) if location.is_file() else None
    except DataLossError:
        return None
    location.require_access()  # Taking a refusal for "no checkpoint yet" would restart a training run.
    if found is not None and not found.model_checkpoint_path:
        raise InvalidArgumentError("the state file has no model_checkpoint_path.", path=str(location))
    return found


def _has_moved(folder: Location, latest: str) -> bool:
    """Whether the state file's absolute paths are those of the folder that this one was copied from."""
    if not state.is_absolute(latest):
        return False
    original = folder.absolute(latest)
    if original is not None and original.parent.canonical() == folder.canonical():
        return False
    return bool(state.resolve_nearby(folder, latest) or in_folder(folder))


def _usable_path(folder: Location, path: str, has_moved: bool) -> str:
    if state.is_absolute(path):
        return (folder / state.last_part(path)).address if has_moved else path
    files = state.resolve_nearby(folder, path)
    return (files.folder / files.name if files else folder / path).address


class _Unchanged:
    """A checkpoint's files as a cache key, equal for as long as they do not change."""

    def __init__(self, files: CheckpointFiles, stamps: Hashable) -> None:
        self.files = files
        self._stamps = stamps

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Unchanged) and self._stamps == other._stamps

    def __hash__(self) -> int:
        return hash(self._stamps)


@lru_cache(maxsize=2)
def _recent_reader(key: _Unchanged) -> CheckpointReader:
    return CheckpointReader(key.files)


def _text(name: str | bytes) -> str:
    return to_name(name) if isinstance(name, bytes) else name


def _debug_line(key: bytes, spec: Spec, slices: int) -> bytes:
    count = f", {slices} slices" if slices > 1 else ""
    return key + f" ({spec.dtype.proto_name}) [{','.join(map(str, spec.shape))}]{count}\n".encode()
