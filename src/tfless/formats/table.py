"""Every format, a row each. Opening, folder searches, saving and help texts derive from this table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from tfless.tensors.pieces import Spec
from tfless.tensors.roles import Roles


class Format(NamedTuple):
    """`base.py` says what the module gives. It is imported on first use."""

    module_name: str
    title: str
    # Formats are known by content. These choose the files that a folder search looks at, and who looks first.
    suffixes: tuple[str, ...] = ()
    written: tuple[str, ...] = ()  # The destinations that it takes. The empty suffix takes all that are left.
    folder_marks: tuple[str, ...] = ()  # Files that make a folder one model, whatever is below it.
    may_be_zip: bool = False  # So that such a file is not taken for an archive of models.
    has_graph: bool = False  # Whether `tfless graph` describes it.
    has_series: bool = False  # Whether a folder of them records the runs of a program.
    is_variables: bool = False  # It outranks the graph beside it, unless constants are asked for.

    @property
    def module(self) -> ModuleType:
        return _imported(self.module_name)


FORMATS = (
    Format("checkpoint.format", "checkpoint", written=("",), folder_marks=("checkpoint",), is_variables=True),
    Format("safetensors", "safetensors file", (".safetensors",)),
    Format(
        "safetensors_shards",
        "sharded safetensors model",
        (".safetensors.index.json",),
        written=(".safetensors", ".safetensors.index.json"),
    ),
    Format("npz", "npz file", (".npz",), written=(".npz",), may_be_zip=True),
    Format(
        "keras",
        "Keras file",
        (".keras", ".h5", ".hdf5", ".weights.json", ".h5.index.json"),
        written=(".keras", ".h5", ".hdf5"),
        may_be_zip=True,
        has_graph=True,
    ),
    Format("tflite", "TensorFlow Lite model", (".tflite", ".lite"), has_graph=True),
    Format("tfjs", "TF.js model", (".json",), has_graph=True),
    Format("hlo", "XLA dump", (".pb", ".pbtxt", ".pb.gz", "snapshot.txt"), has_series=True),
    Format(
        "graphdef.format",
        "GraphDef, MetaGraph or SavedModel",
        (".pb", ".pbtxt", ".meta"),
        folder_marks=("saved_model.pb", "saved_model.pbtxt"),
        has_graph=True,
    ),
)
FOLDER_MARKS = tuple(mark for row in FORMATS for mark in row.folder_marks)


def format_to_write(name: str) -> Format:
    """The format with the longest suffix that fits."""
    fitting = {suffix: row for row in FORMATS for suffix in row.written if name.lower().endswith(suffix)}
    return fitting[max(fitting, key=len)]


def roles_from_names(specs: Mapping[str, Spec]) -> Roles:
    """A dict of arrays has no format, so its names are judged as a checkpoint's."""
    roles: Roles = _imported("checkpoint.name_roles").roles_from_names(specs)
    return roles


def titles(formats: Iterable[Format] = FORMATS) -> str:
    return ", ".join(row.title for row in formats)


def written_suffixes() -> str:
    """For help texts. One that only lengthens another is left out."""
    return ", ".join(suffix for row in FORMATS for suffix in row.written if suffix.count(".") == 1)


@cache
def _imported(name: str) -> ModuleType:
    return import_module(f"tfless.formats.{name}")
