"""LazyTensor: NumPy's basic indexing on a tensor that stays in its file."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from tfless.errors import InvalidArgumentError, InvalidIndexError, InvalidTypeError
from tfless.tensors.pieces import Array, Part, Region, Spec

_ITERATION_BYTES = 1 << 20


class Tensors(Protocol):
    """What a lazy tensor needs of its TensorFile."""

    path: str

    def __getitem__(self, name: str) -> Array: ...

    def spec(self, name: str) -> Spec: ...

    def read(self, parts: Sequence[Part]) -> list[Array]: ...

    def is_splittable(self, name: str) -> bool: ...


class LazyTensor:
    """`lazy[index]` equals `array[index]`, and takes memory in proportion to that result."""

    def __init__(self, file: Tensors, name: str) -> None:
        self.file: Any = file  # A TensorFile, which cannot be named here without an import circle.
        self.name = name
        self._dtype, self.shape, self.nbytes = file.spec(name)
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    def __getitem__(self, index: Any) -> Any:
        region, finish = self._parse(index if isinstance(index, tuple) else (index,))
        result = self.file.read([(self.name, region)])[0][finish]
        return result.copy() if isinstance(result, np.ndarray) and not result.flags.c_contiguous else result

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("a scalar has no length.", path=self.file.path, tensor=self.name)
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        rows = max(1, len(self))
        if self.file.is_splittable(self.name):
            rows = max(1, _ITERATION_BYTES * rows // max(1, self.nbytes))
        for first in range(0, len(self), rows):
            yield from self[first : first + rows]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError(
                "reading a tensor makes a copy.", path=self.file.path, tensor=self.name
            )
        return np.asarray(self.file[self.name], dtype)

    def __repr__(self) -> str:
        return f"<LazyTensor {self.name!r} {self._dtype.name} {list(self.shape)}>"

    def _parse(self, index: tuple[Any, ...]) -> tuple[Region, tuple[Any, ...]]:
        """The region to read, and the index that drops, adds and reverses axes afterwards."""
        given = sum(item is not None and item is not ... for item in index)
        if given > self.ndim:
            raise self._refuse(f"{given} indices are too many for the shape {list(self.shape)}.")
        if sum(item is ... for item in index) > 1:
            raise self._refuse("an index can have only one ellipsis.")
        region: list[range] = []
        finish: list[Any] = []
        for item in index:
            if item is ...:
                region += map(range, self.shape[len(region) : len(region) + self.ndim - given])
            if item is ... or item is None:
                finish.append(item)
                continue
            chosen = self._choose(item, len(region))
            if isinstance(chosen, int):
                region.append(range(chosen, chosen + 1))
                finish.append(0)
            else:
                region.append(chosen if chosen.step > 0 else chosen[::-1])
                finish.append(slice(None, None, 1 if chosen.step > 0 else -1))
        return (*region, *map(range, self.shape[len(region) :])), tuple(finish)

    def _choose(self, item: Any, axis: int) -> int | range:
        try:
            if isinstance(item, bool | np.bool_):
                raise TypeError
            return range(self.shape[axis])[item if isinstance(item, slice) else operator.index(item)]
        except IndexError:
            raise self._refuse(f"index {item} is outside axis {axis} of shape {list(self.shape)}.") from None
        except ValueError:
            raise _StepError(
                "a slice's step cannot be zero.", path=self.file.path, tensor=self.name
            ) from None
        except TypeError:
            raise self._refuse(
                "a lazy tensor takes only integers, slices of integers, ... and None. "
                "Read a slice first, then index that array."
            ) from None

    def _refuse(self, reason: str) -> InvalidIndexError:
        return InvalidIndexError(reason, path=self.file.path, tensor=self.name)


class _StepError(InvalidIndexError, ValueError):
    """A ValueError too, as from NumPy."""
