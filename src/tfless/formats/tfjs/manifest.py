"""The JSON file: a model with a `weightsManifest`, or only that.

The manifest is a list of groups, each {"paths": [...], "weights": [{"name", "shape", "dtype"}, ...]}.
A weight with a "quantization" is stored as its "dtype": float16, or uint8 or uint16 with a "scale"
and a "min".
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import DataLossError, Error, ResourceExhaustedError, UnimplementedError
from tfless.formats.beside import file_beside
from tfless.storage.location import Location
from tfless.storage.source import Source
from tfless.tensors.pieces import Spec, make_spec

MAX_JSON_BYTES = 100_000_000
MAX_SHARDS = 20_000

_PLAIN_TYPES = ("float32", "int32", "bool", "complex64", "string")
_STORED_TYPES = {"float32": ("uint8", "uint16", "float16"), "int32": ("uint8", "uint16")}


class Encoding(NamedTuple):
    """A value is `stored * scale + minimum`, or for float16 just `stored`."""

    dtype: DType
    scale: float = 1.0
    minimum: float = 0.0


class Weight(NamedTuple):
    name: str
    spec: Spec  # The size of strings is not known until they are read.
    encoding: Encoding | None
    is_optimizer_state: bool


class Group(NamedTuple):
    shards: list[Location]
    weights: list[Weight]


class Model(NamedTuple):
    document: dict[str, Any]
    groups: list[Group]


def read_model(source: Source, location: Location) -> Model:
    try:
        document = _parse(source)
        if isinstance(document, list):
            document = {"weightsManifest": document}
        if member(document, "weightsManifest", list, required=False) is None:
            raise UnimplementedError(
                "the model has no weightsManifest, so it was saved without weights. If they are listed in "
                "another JSON file, give that one."
            )
        return Model(document, _groups(document["weightsManifest"], location))
    except Error as error:
        raise error.about(path=source.name) from None


def member(parent: object, key: str, kind: Any, *, required: bool = True) -> Any:
    """A JSON object's value, if it is of that kind."""
    value = parent.get(key) if isinstance(parent, dict) else None
    if isinstance(value, kind) and not isinstance(value, bool):
        return value
    if required:
        raise _damaged(f"{key!r} is missing or has the wrong type")
    return None


def _parse(source: Source) -> Any:
    if source.size > MAX_JSON_BYTES:
        raise ResourceExhaustedError(
            f"{source.size:,} bytes of JSON are past the limit of {MAX_JSON_BYTES:,}."
        )
    try:
        return json.loads(source.read(0, source.size))
    except (ValueError, RecursionError) as error:
        raise DataLossError(f"the JSON is cut short or damaged ({error}). Fetch the file again.") from None


def _groups(manifest: list[Any], location: Location) -> list[Group]:
    paths = [member(group, "paths", list) for group in manifest]
    if (count := sum(map(len, paths))) > MAX_SHARDS:
        raise ResourceExhaustedError(f"{count:,} shards are past the limit of {MAX_SHARDS:,}.")
    groups = []
    seen = set()
    for group, own_paths in zip(manifest, paths, strict=True):
        shards = []
        for path in own_paths:
            if not isinstance(path, str):
                raise _damaged("a shard's path is not a string")
            shards.append(shard := file_beside(location, path))
            if str(shard) in seen:
                raise _damaged(f"it lists the shard {path!r} twice")
            seen.add(str(shard))
        groups.append(Group(shards, [_weight(entry) for entry in member(group, "weights", list)]))
    return groups


def _weight(entry: object) -> Weight:
    """No weight after an unreadable one can be found, so a fault here is the whole model's."""
    name = member(entry, "name", str)
    try:
        dtype, shape = member(entry, "dtype", str), member(entry, "shape", list)
        if dtype not in _PLAIN_TYPES:
            raise UnimplementedError(f"its dtype {dtype!r} is not one that TF.js reads.")
        if any(type(length) is not int for length in shape):
            raise _damaged("the shape is not a list of whole numbers")
        spec = make_spec(dtypes.BY_NAME[dtype], shape)
        assert isinstance(entry, dict)
        encoding = _encoding(entry["quantization"], dtype) if "quantization" in entry else None
    except Error as error:
        raise error.about(tensor=name) from None
    return Weight(name, spec, encoding, entry.get("group") == "optimizer")


def _encoding(quantization: object, dtype: str) -> Encoding:
    stored = member(quantization, "dtype", str)
    if stored not in _STORED_TYPES.get(dtype, ()):
        raise UnimplementedError(f"it is {dtype} quantized as {stored!r}, which TF.js does not read either.")
    if stored == "float16":
        return Encoding(dtypes.BY_NAME[stored])
    try:
        scale, minimum = (float(member(quantization, key, int | float)) for key in ("scale", "min"))
    except OverflowError:
        raise _damaged("the quantization's range is impossible") from None
    return Encoding(dtypes.BY_NAME[stored], scale, minimum)


def _damaged(finding: str) -> DataLossError:
    return DataLossError(f"the weights manifest is damaged: {finding}.")
