"""Writing tensors in the slices that TensorFlow restores them by.

It can neither cut nor join float16, float8, string and some integer tensors, so it must find those in just
the slices that it asks for. TF1's partitioned variables and TF2's ShardedVariable ask for theirs. TF2's
MaxShardSizePolicy cuts tensors to fit its files, but they are asked for as they were before that.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from tfless.errors import Error, InvalidArgumentError
from tfless.formats.checkpoint.bundle import Bundle
from tfless.formats.checkpoint.header import to_key, to_name
from tfless.formats.checkpoint.slices import slice_key
from tfless.proto.schema import message_class
from tfless.tensors.checksums import PendingChecks, require_damage
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Array, Region, Spec, make_spec

_JOINED_BY_TENSORFLOW = (
    *("float32", "float64", "bfloat16", "complex64", "complex128", "bool"),
    *("int4", "uint4", "int8", "uint8", "int16", "int32", "int64", "qint8", "quint8", "qint32"),
)


def partitions_of(
    tensors: TensorFile, original: TensorFile, keys: Mapping[str, str]
) -> dict[str, Sequence[Region]]:
    """The slices to write, for each tensor that has kept its shape. `keys` names them in `original`."""
    stored = {}
    for name, key in keys.items():
        slices = original.stored_slices(key)
        if slices and tensors.spec(name).shape == original.spec(key).shape:
            stored[name] = slices
    if not stored or not isinstance(original, Bundle) or not (variables := _variable_names(original)):
        return stored
    partitions = {}
    for name, slices in stored.items():
        key, dtype = keys[name], tensors.spec(name).dtype
        spec, pieces = original.layout(key)
        if len({piece.source for piece in pieces}) == 1:  # A policy cuts only where a file is full.
            partitions[name] = slices
        elif variables.get(key, "") in ("ShardedVariable", key, ""):  # Its name, now and in older releases.
            is_recast = dtype is not spec.dtype and dtype.name not in _JOINED_BY_TENSORFLOW
            if is_recast and not _are_even_rows(slices, spec):
                raise InvalidArgumentError(
                    f"TensorFlow restores {dtype.name} only from the very slices that it asks for, and the "
                    "file does not show whether these are this ShardedVariable's shards or cuts of them. "
                    "Cast to bfloat16, or save it again without MaxShardSizePolicy, from one task.",
                    path=original.path,
                    tensor=key,
                )
            partitions[name] = slices
    return partitions


def _variable_names(bundle: Bundle) -> dict[str, str]:
    """By key. Empty unless TF2 saved it."""
    try:
        graph = bundle.object_graph()
    except Error as error:
        require_damage(error)
        return {}
    return {variable.key: variable.name for variable in graph.variables().values()} if graph else {}


def _are_even_rows(slices: Sequence[Region], spec: Spec) -> bool:
    """As ParameterServerStrategy shards a variable."""
    rows = [len(region[0]) for region in slices]
    return sum(rows) == spec.shape[0] and max(rows) - min(rows) <= 1


class Partitioned(TensorFile):
    """`file`, with each slice as a tensor named by its key. `parents` are the entries that list them."""

    def __init__(
        self, file: TensorFile, names: Sequence[str], partitions: Mapping[str, Sequence[Region]]
    ) -> None:
        super().__init__(file.path)
        self.tuning = file.tuning
        self.parents: dict[bytes, bytes] = {}
        self._file = file
        self._parts: dict[str, Part] = {name: (name, None) for name in names if name not in partitions}
        for name, regions in partitions.items():
            dtype, shape, _ = file.spec(name)
            entry = message_class("checkpoint", "BundleEntryProto")(
                dtype=dtype.enum, shape={"dim": [{"size": size} for size in shape]}
            )
            for region in regions:
                extents = [(axis.start, len(axis)) for axis in region]
                entry.slices.add(extent=[{"start": start, "length": length} for start, length in extents])
                self._parts[to_name(slice_key(to_key(name), extents))] = name, region
            self.parents[to_key(name)] = entry.SerializeToString()

    def is_splittable(self, name: str) -> bool:
        return self._file.is_splittable(self._parts[name][0])

    def _names(self) -> Iterable[str]:
        return self._parts

    def _find(self, name: str) -> Spec | None:
        whole, region = self._parts[name]
        spec = self._file.spec(whole)
        if region is None:
            return spec
        shape = tuple(map(len, region))
        return make_spec(spec.dtype, shape, spec.nbytes * math.prod(shape) // max(math.prod(spec.shape), 1))

    def _read(self, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]:
        wanted = []
        for name, region in parts:
            whole, outer = self._parts[name]
            if outer and region:
                region = tuple(axis[at.start : at.stop] for axis, at in zip(outer, region, strict=True))
            wanted.append((whole, region or outer))
        return self._file.read(wanted, None if threaded else checks)
