"""Tensors that are computed from others. Each states its Spec in advance, so it lists and streams as any."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfless.errors import Error, InvalidArgumentError
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Array, Region, Spec
from tfless.tensors.regions import take


class Input(NamedTuple):
    file: TensorFile
    name: str


class Derived(NamedTuple):
    """`compute` takes an array for each input, which it must not change, and may return a view of one.

    With `regions`, a part of the result is computed from a part of each input, so a large tensor streams.
    Without, it is computed whole.
    """

    spec: Spec
    inputs: Sequence[Input]
    compute: Callable[..., Array]
    regions: Callable[[Region], Sequence[Region | None]] | None = None


class DerivedFile(TensorFile):
    """Reads on demand from the files of its inputs, which must stay open."""

    format = "view"

    def __init__(self, path: str, tensors: Mapping[str, Derived]) -> None:
        super().__init__(path)
        self._tensors = tensors
        self._files = {source.file for tensor in tensors.values() for source in tensor.inputs}
        for file in self._files:
            if file.tuning.threads:
                self.tuning = file.tuning

    def is_splittable(self, name: str) -> bool:
        tensor = self._tensors[name]
        if tensor.regions is None:
            return False
        return all(source.file.is_splittable(source.name) for source in tensor.inputs)

    def release(self) -> None:
        for file in self._files:
            file.release()

    def _names(self) -> Iterable[str]:
        return self._tensors

    def _find(self, name: str) -> Spec | None:
        tensor = self._tensors.get(name)
        return tensor.spec if tensor else None

    def _read(self, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]:
        wanted: dict[TensorFile, list[Part]] = defaultdict(list)
        for name, region in parts:
            if name not in self._tensors:
                raise self._not_found(name)
            tensor = self._tensors[name]
            regions = tensor.regions(region) if tensor.regions and region else [None] * len(tensor.inputs)
            for source, source_region in zip(tensor.inputs, regions, strict=True):
                wanted[source.file].append((source.name, source_region))
        arrays = {file: iter(file.read(it, None if threaded else checks)) for file, it in wanted.items()}
        results = []
        for name, region in parts:
            inputs = [next(arrays[source.file]) for source in self._tensors[name].inputs]
            result = self._compute(name, region, inputs)
            results.append(np.require(result, requirements=["C", "W"]) if threaded else result)
        return results

    def _compute(self, name: str, region: Region | None, inputs: list[Array]) -> Array:
        tensor = self._tensors[name]
        try:
            result = np.asarray(tensor.compute(*inputs))
        except Error as error:
            raise error.about(path=self.path, tensor=name) from None
        shape = tuple(map(len, region)) if tensor.regions and region else tensor.spec.shape
        if result.shape != shape or result.dtype != tensor.spec.dtype.numpy:
            raise InvalidArgumentError(
                f"it was computed as {result.dtype} {list(result.shape)}, but stated to be "
                f"{tensor.spec.dtype.name} {list(shape)}.",
                path=self.path,
                tensor=name,
            )
        return take(result, region) if region and not tensor.regions else result
