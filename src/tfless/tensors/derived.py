"""Tensors that are computed from others. Each states its Spec in advance, so it lists and streams as any."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from tfless.errors import Error, InvalidArgumentError
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Array, Region, Spec
from tfless.tensors.regions import take


class Input(NamedTuple):
    file: TensorFile
    name: str


class Bulk(ABC):
    """An element-wise computation that takes all the tensors of a read at once, so small ones stay cheap."""

    @abstractmethod
    def compute(
        self, names: Sequence[str], read: Callable[[int], list[Array]], checks: PendingChecks
    ) -> list[Array]:
        """A new array for each name. `read(n)` fetches the nth input of each, which must not be changed."""


class Derived(NamedTuple):
    """`compute` takes an array for each input, which it must not change, and may return a view of one.

    With `regions`, a part of the result is computed from a part of each input, so a large tensor streams.
    Without, it is computed whole. With no `compute`, the tensor is its only input.
    """

    spec: Spec
    inputs: Sequence[Input]
    compute: Callable[..., Array] | Bulk | None = None
    regions: Callable[[Region], Sequence[Region | None]] | None = None
    transposes: bool = False

    @property
    def is_elementwise(self) -> bool:
        """Whether each element is known to come from the same place in each input."""
        return self.compute is None or isinstance(self.compute, Bulk)

    def input_region(self, position: int, region: Region) -> Region | None:
        if self.is_elementwise:
            return region
        if self.regions is None:
            return None
        return self.regions(region)[position]


def borrowed(file: TensorFile, name: str) -> Derived:
    """Another file's tensor, as it is."""
    return Derived(file.spec(name), (Input(file, name),))


def same_regions(count: int, region: Region) -> list[Region]:
    """`regions` for an element-wise function of `count` inputs, once that is bound."""
    return [region] * count


class DerivedFile(TensorFile):
    """Reads on demand from the files of its inputs, which must stay open."""

    format = "view"

    def __init__(self, path: str, tensors: Mapping[str, Derived]) -> None:
        super().__init__(path)
        self.tensors = tensors
        for file in self._files:
            if (file.tuning.threads or 0) > (self.tuning.threads or 0):
                self.tuning = file.tuning

    def is_splittable(self, name: str) -> bool:
        tensor = self.tensors[name]
        if tensor.regions is None and not tensor.is_elementwise:
            return False
        return all(source.file.is_splittable(source.name) for source in tensor.inputs)

    def is_transposed(self, name: str) -> bool:
        tensor = self.tensors[name]
        return tensor.transposes or any(source.file.is_transposed(source.name) for source in tensor.inputs)

    def origin(self, name: str) -> str:
        source = self.laid_out_as(name)
        return source.file.origin(source.name) if source else ""

    def laid_out_as(self, name: str) -> Input | None:
        """The input whose elements are in the same places as this tensor's, if there is one."""
        tensor = self.tensors[name]
        return tensor.inputs[0] if tensor.is_elementwise else None

    def release(self) -> None:
        for file in self._files:
            file.release()

    @cached_property
    def _files(self) -> set[TensorFile]:
        return {source.file for tensor in self.tensors.values() for source in tensor.inputs}

    def _names(self) -> Iterable[str]:
        return self.tensors

    def _find(self, name: str) -> Spec | None:
        tensor = self.tensors.get(name)
        return tensor.spec if tensor else None

    def _all_specs(self) -> Mapping[str, Spec]:
        return {name: self.tensors[name].spec for name in self.names}

    def _read(self, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]:
        try:
            tensors = [self.tensors[name] for name, _ in parts]
        except KeyError as missing:
            raise self._not_found(missing.args[0]) from None
        inputs = _Inputs(tensors, parts, None if threaded else checks)
        results = list(inputs.first)
        groups: dict[Bulk, list[int]] = defaultdict(list)
        others = []
        for index, tensor in enumerate(tensors):
            if tensor.compute is None:
                continue
            if callable(tensor.compute):
                others.append(index)
            else:
                groups[tensor.compute].append(index)
        for bulk, indexes in groups.items():
            names = [parts[index][0] for index in indexes]
            arrays = bulk.compute(names, partial(inputs.at, indexes), checks)
            for index, array in zip(indexes, arrays, strict=True):
                # A user's array must not keep the memory of its whole batch alive.
                results[index] = array.copy() if threaded and array.base is not None else array
        for index, arrays in zip(others, inputs.all_of(others), strict=True):
            result = self._compute(*parts[index], arrays)
            results[index] = np.require(result, requirements=["C", "W"]) if threaded else result
        return results

    def _compute(self, name: str, region: Region | None, inputs: list[Array]) -> Array:
        tensor = self.tensors[name]
        assert callable(tensor.compute)
        try:
            result = np.asarray(tensor.compute(*inputs))
        except Error as error:
            raise error.about(path=self.path, tensor=name) from None
        shape = tuple(map(len, region)) if tensor.regions and region else tensor.spec.shape
        if result.shape != shape or result.dtype.newbyteorder("=") != tensor.spec.dtype.numpy:
            raise InvalidArgumentError(
                f"it was computed as {result.dtype} {list(result.shape)}, but stated to be "
                f"{tensor.spec.dtype.name} {list(shape)}.",
                path=self.path,
                tensor=name,
            )
        return take(result, region) if region and not tensor.regions else result


class _Inputs:
    """The inputs of one read. Each file is asked once for many, so that it can merge its requests."""

    def __init__(
        self, tensors: Sequence[Derived], parts: Sequence[Part], checks: PendingChecks | None
    ) -> None:
        self._tensors = tensors
        self._parts = parts
        self._checks = checks
        self.first = self._fetch(range(len(tensors)), repeat(0))

    def at(self, indexes: Sequence[int], position: int) -> list[Array]:
        """One input of each of these parts."""
        if position == 0:
            return [self.first[index] for index in indexes]
        return self._fetch(indexes, repeat(position))

    def all_of(self, indexes: Sequence[int]) -> list[list[Array]]:
        """Every input of each of these parts."""
        positions = {index: range(len(self._tensors[index].inputs)) for index in indexes}
        wanted = [(index, at) for index in indexes for at in positions[index][1:]]
        later = iter(self._fetch([index for index, _ in wanted], [at for _, at in wanted]))
        return [[next(later) if at else self.first[index] for at in positions[index]] for index in indexes]

    def _fetch(self, indexes: Sequence[int], positions: Iterable[int]) -> list[Array]:
        """An array for each part's index and input's position; None where a tensor has no inputs."""
        places: dict[TensorFile, list[int]] = defaultdict(list)
        parts: list[Any] = [None] * len(indexes)
        for place, (index, position) in enumerate(zip(indexes, positions, strict=False)):
            tensor = self._tensors[index]
            if not tensor.inputs:
                continue
            file, name = tensor.inputs[position]
            region = self._parts[index][1]
            places[file].append(place)
            parts[place] = (name, tensor.input_region(position, region) if region else None)
        results: list[Any] = [None] * len(indexes)
        for file, own in places.items():
            arrays = file.read([parts[place] for place in own], self._checks)
            for place, array in zip(own, arrays, strict=True):
                results[place] = array
        return results
