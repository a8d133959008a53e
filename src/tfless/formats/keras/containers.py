"""What a Keras model's HDF5 files come in: a zip, a folder, or shards with an index.

model.keras, or a folder   config.json, metadata.json, model.weights.h5, and perhaps assets/
model.weights.json         {"weight_map": {group: file, or a list of files}}
tf_model.h5.index.json     {"weight_map": {variable: file}}, from transformers
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from tfless.errors import DataLossError, Error, ResourceExhaustedError, UnimplementedError
from tfless.formats.base import Found
from tfless.formats.beside import file_beside
from tfless.storage.location import Location
from tfless.storage.members import MAX_MEMBERS, MAX_NAME_LENGTH, ZipReader
from tfless.storage.source import Source
from tfless.storage.zip import Zip, unpacked

CONFIG, METADATA, WEIGHTS, PICKLED = "config.json", "metadata.json", "model.weights.h5", "model.weights.npz"
MEMBERS = (CONFIG, METADATA, WEIGHTS, PICKLED)
MAX_CONFIG_BYTES = 256 << 20


def is_archive(source: Source, name: str) -> bool:
    head = source.head(256)
    if not head.startswith(b"PK\x03\x04"):
        return False
    # Keras writes its metadata first, so even a zip that has lost its directory is known.
    starts_with_metadata = head.startswith(METADATA.encode(), 30) and b'"keras_version"' in head
    if starts_with_metadata or name.lower().endswith(".keras"):
        return True
    try:
        names = {member.name for member in Zip(source).members}
    except DataLossError:
        return False
    return CONFIG in names and not names.isdisjoint((WEIGHTS, PICKLED))


def find_folder(folder: Location) -> Found | None:
    """A model saved with `zipped=False`, or an unpacked `.keras`. Other libraries have a config.json too."""
    weights, config, metadata = folder / WEIGHTS, folder / CONFIG, folder / METADATA
    if not config.is_file():
        return None
    if not weights.is_file():
        if (folder / PICKLED).is_file():
            raise pickled_weights(str(folder))
        return None
    with closing(config.open()) as source:
        if b'"class_name"' not in source.head(4096) and _is_json(source):  # Else ours, and damaged.
            return None
    return Found(weights, (config, metadata) if metadata.is_file() else (config,))


def _is_json(source: Source) -> bool:
    try:
        read_json(source, CONFIG)
    except DataLossError:
        return False
    return True


def find_shards(index: Location, source: Source) -> Found | None:
    head = source.head(4096)
    is_named = index.name.endswith((".weights.json", ".h5.index.json"))
    if not head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return None
    if not is_named and not (b'"weight_map"' in head and b'.h5"' in head):
        return None
    names = sorted({name for files in read_index(source).values() for name in files})
    return Found(index, tuple(file_beside(index, name) for name in names))


def read_index(source: Source) -> dict[str, list[str]]:
    """The files of each group or variable."""
    try:
        homes = read_json(source, "the index of the shards").get("weight_map")
    except Error as error:
        raise error.about(path=source.name) from None
    if isinstance(homes, dict) and homes:
        index = {name: files if isinstance(files, list) else [files] for name, files in homes.items()}
        if all(isinstance(file, str) for files in index.values() for file in files):
            return index
    raise DataLossError("the index of the shards has no valid weight_map. Fetch it again.", path=source.name)


def require_config_size(size: int, title: str) -> None:
    if size > MAX_CONFIG_BYTES:
        raise ResourceExhaustedError(f"{title} has {size:,} bytes, past the limit of {MAX_CONFIG_BYTES:,}.")


def read_json(source: Source, title: str) -> dict[str, Any]:
    require_config_size(source.size, title)
    return parse_json(source.read(0, source.size), title)


def parse_json(text: bytes | str, title: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text, object_hook=_without_tuple_mark)
    except (ValueError, RecursionError) as error:
        raise DataLossError(f"{title} is not valid JSON ({error}). Fetch the file again.") from None
    if not isinstance(parsed, dict):
        raise DataLossError(f"{title} is not a JSON object. Fetch the file again.")
    return parsed


def _without_tuple_mark(value: dict[str, Any]) -> Any:
    """Keras wraps tuples and shapes in some files, and writes plain lists in others."""
    if value.get("class_name") not in ("__tuple__", "TensorShape"):
        return value
    config = value.get("config")
    return config.get("value") if isinstance(config, dict) else value.get("items")


def pickled_weights(path: str) -> UnimplementedError:
    return UnimplementedError(
        f"its weights are in {PICKLED} as pickled Python objects, which tfless never loads, as they can run "
        "code. Save the model again with Keras's defaults.",
        path=path,
    )


class Package(ABC):
    """The members of a `.keras` archive or folder."""

    weights: Source
    crc: int | None = None  # Of all of `weights`, where opening them has not checked it already.

    @abstractmethod
    def document(self, name: str) -> dict[str, Any]:
        """A JSON member; empty if there is none."""

    @abstractmethod
    def others(self) -> Iterator[tuple[str, Iterable[bytes | memoryview]]]:
        """The name and the checked content of every member but the weights."""


class Archive(Package):
    def __init__(self, source: Source) -> None:
        reader = ZipReader(source)
        self._zip = reader.zip
        # Zipping the folder by hand puts its name before each member's.
        homes = [name.removesuffix(WEIGHTS) for name in reader.members if f"/{name}".endswith(f"/{WEIGHTS}")]
        if PICKLED in reader.members and not homes:
            raise pickled_weights(source.name)
        if "" not in homes and len(homes) != 1:
            reason = f"the zip has no {WEIGHTS} of its own, so it is not a Keras model, or it is damaged."
            raise DataLossError(reason, path=source.name)
        home = min(homes)
        self._members = {
            name.removeprefix(home): member.entry
            for name, member in reader.members.items()
            if name.startswith(home)
        }
        member = reader.members[home + WEIGHTS]
        self.weights = reader.content(member, source.name)
        self.crc = None if member.is_packed else member.entry.crc

    def document(self, name: str) -> dict[str, Any]:
        if name not in self._members:
            return {}
        require_config_size(self._members[name].size, name)
        return parse_json(self._zip.read(self._members[name]), name)

    def others(self) -> Iterator[tuple[str, Iterable[bytes | memoryview]]]:
        for name, member in self._members.items():
            if name != WEIGHTS:
                yield name, unpacked(member, self._zip.stored(member))


class Directory(Package):
    def __init__(self, main: Location, weights: Source, documents: dict[str, Source]) -> None:
        self.weights = weights
        self._main = main
        self._documents = documents

    def document(self, name: str) -> dict[str, Any]:
        return read_json(self._documents[name], name) if name in self._documents else {}

    def others(self) -> Iterator[tuple[str, Iterable[bytes | memoryview]]]:
        for name, source in self._documents.items():
            yield name, source.scan(0, source.size)
        paths = ["assets"]
        for path in paths:
            if len(paths) > MAX_MEMBERS or len(path) > MAX_NAME_LENGTH:
                reason = "its assets are too many, or nest too deeply; is a link circular?"
                raise ResourceExhaustedError(reason, path=str(self._main.parent))
            if (self._main.parent / path).is_file():
                with closing(file_beside(self._main, path).open()) as source:
                    yield path, source.scan(0, source.size)
            else:
                paths += [f"{path}/{name}" for name in (self._main.parent / path).children()]
