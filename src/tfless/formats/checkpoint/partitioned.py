"""Writing tensors in the slices that a TF1 graph restores them by.

TensorFlow cannot cut a slice out of a whole float16, string or unsigned tensor.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from tfless.formats.checkpoint.header import to_key, to_name
from tfless.formats.checkpoint.slices import slice_key
from tfless.proto.schema import message_class
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Array, Region, Spec, make_spec


def partitions_of(
    tensors: TensorFile, original: TensorFile, keys: Mapping[str, str]
) -> dict[str, Sequence[Region]]:
    """The slices that `original` has for each tensor that has kept its shape; `keys` names them there."""
    partitions = {}
    for name, key in keys.items():
        slices = original.stored_slices(key)
        if slices and tensors.spec(name).shape == original.spec(key).shape:
            partitions[name] = slices
    return partitions


class Partitioned(TensorFile):
    """`file`, with each slice as a tensor named by its key. `parents` are the entries that list them."""

    def __init__(
        self, file: TensorFile, names: Sequence[str], partitions: Mapping[str, Sequence[Region]]
    ) -> None:
        super().__init__(file.path)
        self.tuning = file.tuning
        self.parents: list[tuple[bytes, bytes]] = []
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
            self.parents.append((to_key(name), entry.SerializeToString()))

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
