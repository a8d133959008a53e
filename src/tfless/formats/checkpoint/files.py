"""Which files make up a checkpoint, and which checkpoints a folder holds."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from tfless.errors import DataLossError, PermissionDeniedError
from tfless.formats.base import Found
from tfless.formats.checkpoint.table import is_table, starts_like_table
from tfless.formats.choices import natural_order
from tfless.storage.location import Location
from tfless.storage.publish import is_leftover

# The suffixes of a V2 checkpoint's files, with the graph that a TF1 Saver puts beside them.
V2_SUFFIX = re.compile(r"\.(?:index|meta|data-[\d?]{5,}-of-[\d?]{5,}|data-?\*)\Z")
_V2_DATA = re.compile(r"(.*)\.data-\d{5,}-of-\d{5,}", re.DOTALL)
_V1_SHARD = re.compile(r"(.*)-(?:\d{5}|\?{5})-of-(\d{5})", re.DOTALL)
# A V1 file can have any name, so it is found by its content; these are not worth opening.
_NEVER_V1 = re.compile(
    r"\.(?:meta|json|txt|md|py|pb|pbtxt|csv|tsv|jpe?g|png|gz|safetensors|npz|h5|keras|tflite|bin)\Z|tfevents"
)
MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
MAX_SNIFFED_FILES = 1000
_PROBED_SHARDS = 16  # A pattern can claim 99,999. If these are all lost, a listing finds the others.


class CheckpointFiles(NamedTuple):
    """`name` is the prefix's last part; it is empty for a checkpoint saved to "folder/"."""

    folder: Location
    name: str
    tables: tuple[Location, ...]  # A V2 index, or the V1 files.

    def __str__(self) -> str:
        return str(self.folder / self.name)

    @classmethod
    def of(cls, found: Found) -> CheckpointFiles:
        assert found.name is not None
        return cls(found.main.parent, found.name, (found.main, *found.others))

    def as_found(self) -> Found:
        return Found(self.tables[0], self.tables[1:], self.name)

    @property
    def is_v2(self) -> bool:
        return self.tables[0].name == f"{self.name}.index"

    def canonical(self) -> tuple[str, str]:
        return self.folder.canonical(), self.name

    def data_file(self, number: int, count: int) -> Location:
        return self.folder / data_file_name(self.name, number, count)

    def data_file_names(self) -> list[str]:
        """The data files that are there, of whatever shard count."""
        return [child for child in self.folder.children() if _data_prefix(child) == self.name]


def data_file_name(prefix: str, number: int, count: int) -> str:
    return f"{prefix}.data-{number:05d}-of-{count:05d}"


def v2_files(folder: Location, name: str) -> CheckpointFiles:
    return CheckpointFiles(folder, name, (folder / f"{name}.index",))


def at_prefix(folder: Location, name: str) -> CheckpointFiles | None:
    """The checkpoint with exactly this prefix, V1 file name or V1 shard pattern. It needs no listing."""
    if (folder / f"{name}.index").is_file():
        return v2_files(folder, name)
    return v1_files(folder, name)


def v1_files(folder: Location, name: str) -> CheckpointFiles | None:
    if name and (shard := _V1_SHARD.fullmatch(name)) and not _V2_DATA.fullmatch(name):
        base, count = shard[1], int(shard[2])
        named = (
            islice(_v1_shards(folder, base, count), _PROBED_SHARDS) if "?????" in name else [folder / name]
        )
        if not count or not any(map(is_table_like, named)):
            return None
        return CheckpointFiles(folder, f"{base}-?????-of-{count:05d}", tuple(_v1_shards(folder, base, count)))
    return CheckpointFiles(folder, name, (folder / name,)) if name and is_table_like(folder / name) else None


def in_folder(folder: Location) -> list[CheckpointFiles]:
    """Every checkpoint directly in a folder, those that have lost their index too."""
    names = [name for name in folder.children() if not name.startswith("._") and not is_leftover(name)]
    with_data = {prefix for name in names if (prefix := _data_prefix(name)) is not None}
    found = {prefix: v2_files(folder, prefix) for prefix in with_data}
    rest = (name for name in names if _data_prefix(name) is None and not _NEVER_V1.search(name))
    likeliest_first = sorted(rest, key=lambda name: "ckpt" not in name and ".index" not in name)
    for name in likeliest_first[:MAX_SNIFFED_FILES]:
        prefix = name.removesuffix(".index")
        shard = _V1_SHARD.fullmatch(name)
        key = f"{shard[1]}-?????-of-{shard[2]}" if shard else prefix
        with suppress(PermissionDeniedError):  # An unreadable neighbour; naming the file itself will say why.
            if key not in found and is_table_like(folder / name) and (files := at_prefix(folder, prefix)):
                found[key] = files
    return [found[key] for key in sorted(found, key=natural_order)]


def is_saved_model(folder: Location) -> bool:
    return any((folder / name).is_file() for name in MODEL_FILES)


def model_file(model: Location) -> Location:
    """A SavedModel's graph."""
    return next(model / name for name in MODEL_FILES if (model / name).is_file())


def base_name(files: CheckpointFiles) -> str:
    """The name that was given to the Saver: without a V1 shard suffix."""
    return re.sub(r"-\?{5}-of-\d{5}\Z", "", files.name)


def old_suffixes(folder: Location, name: str) -> list[str]:
    """The files of the checkpoint that is at this prefix now, V2 or V1, index first."""
    files = v2_files(folder, name)
    names = [f"{name}.index"] if files.tables[0].is_file() else []
    names += files.data_file_names()
    for other in in_folder(folder):
        if base_name(other) == name and not other.is_v2:
            names += [table.name for table in other.tables if table.is_file()]
    return [found.removeprefix(name) for found in names]


def _v1_shards(folder: Location, base: str, count: int) -> Iterator[Location]:
    return (folder / f"{base}-{number:05d}-of-{count:05d}" for number in range(count))


def is_table_like(location: Location) -> bool:
    """Whether this is a table, or what is left of one."""
    if not location.is_file():
        return False
    source = location.open()
    try:
        return is_table(source) or starts_like_table(source)
    except DataLossError:
        return False
    finally:
        source.close()


def _data_prefix(name: str) -> str | None:
    data = _V2_DATA.fullmatch(name)
    return data[1] if data else None
