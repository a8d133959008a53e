"""Weights as recipes: stored tensors, and the ways to rearrange them.

A rule builds a recipe without reading anything. The recipe then gives its shape (for matching), its array
(for `port`), and the stored tensors back from an array (for `port_back`). So each rule is written once.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tfless.errors import InvalidArgumentError
from tfless.tensors.pieces import Array, Shape

Arrays = Mapping[str, Array]
Shares = Iterator[tuple[str, Array]]  # Stored tensors by key. Those with the same key add up.


class Misfit(InvalidArgumentError):
    """A rule cannot make these weights fit this layer. The text says why."""


class Value(ABC):
    """An array that is yet to be read. Its methods are NumPy's."""

    step = ""  # What the report calls this step.

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    @abstractmethod
    def operands(self) -> Sequence[Value]: ...

    @abstractmethod
    def compute(self, stored: Arrays) -> Array:
        """The array, which may be a view of a stored one."""

    @abstractmethod
    def undo(self, array: Array) -> Shares:
        """What the stored tensors must hold for this value to be `array`."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Value:
        return self.transpose(*reversed(range(self.ndim)))

    def transpose(self, *axes: int) -> Value:
        if sorted(axes) != list(range(self.ndim)):
            raise Misfit(f"shape {list(self.shape)} does not have {len(axes)} axes")
        if axes == tuple(range(self.ndim)):
            return self
        if isinstance(self, Transposed):
            return self.value.transpose(*(self.axes[axis] for axis in axes))
        return Transposed(self, axes)

    def reshape(self, *shape: int) -> Value:
        size, known = math.prod(self.shape), math.prod(length for length in shape if length != -1)
        shape = tuple(size // max(known, 1) if length == -1 else length for length in shape)
        if math.prod(shape) != size:
            raise Misfit(f"shape {list(self.shape)} cannot become {list(shape)}")
        if isinstance(self, Reshaped):
            return self.value.reshape(*shape)
        return self if shape == self.shape else Reshaped(self, shape)

    def flip(self, *axes: int) -> Value:
        return Flipped(self, axes)

    def part(self, start: int, stop: int, axis: int = 0) -> Value:
        """The elements from `start` up to `stop` along one axis."""
        if not self.shape or not 0 <= start < stop <= self.shape[axis]:
            raise Misfit(f"shape {list(self.shape)} has no part {start}:{stop}")
        return Part(self, start, stop, axis % self.ndim)

    def split(self, count: int, axis: int = 0) -> list[Value]:
        """`count` equal parts."""
        if not self.shape or self.shape[axis] % count:
            raise Misfit(f"shape {list(self.shape)} does not split into {count} equal parts")
        size = self.shape[axis] // count
        return [self.part(index * size, (index + 1) * size, axis) for index in range(count)]

    def walk(self) -> Iterator[Value]:
        """Every value that this one is made from, and then itself."""
        for operand in self.operands:
            yield from operand.walk()
        yield self

    def stored_keys(self) -> list[str]:
        """The stored tensors that it is made from."""
        return list(dict.fromkeys(value.key for value in self.walk() if isinstance(value, Stored)))

    def describe(self) -> str:
        return ", ".join(dict.fromkeys(value.step for value in self.walk() if value.step))


def concatenate(values: Sequence[Value], axis: int = 0) -> Value:
    axis %= max(values[0].ndim, 1)
    others = {(value.ndim, value.shape[:axis], value.shape[axis + 1 :]) for value in values}
    if len(others) > 1 or not values[0].shape:
        raise Misfit(f"shapes {[list(value.shape) for value in values]} cannot be joined")
    return Joined(tuple(values), axis)


@dataclass(frozen=True)
class _Leaf(Value):
    size: Shape

    @property
    def shape(self) -> Shape:
        return self.size

    @property
    def operands(self) -> Sequence[Value]:
        return ()


@dataclass(frozen=True)
class Stored(_Leaf):
    key: str

    def compute(self, stored: Arrays) -> Array:
        return stored[self.key]

    def undo(self, array: Array) -> Shares:
        yield self.key, array


@dataclass(frozen=True)
class Constant(_Leaf):
    """Stands for a weight that the source does without, such as slim's gamma."""

    fill: float
    step = "not in the source, so neutral"

    def compute(self, stored: Arrays) -> Array:
        return np.full(self.size, self.fill, np.float32)

    def undo(self, array: Array) -> Shares:
        if np.any(array != self.fill):
            raise Misfit(
                f"the source has no such weight, so it must stay {self.fill:g}. Freeze it while fine-tuning"
            )
        yield from ()


@dataclass(frozen=True)
class _Step(Value):
    value: Value

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def operands(self) -> Sequence[Value]:
        return (self.value,)


@dataclass(frozen=True)
class Transposed(_Step):
    axes: tuple[int, ...]
    step = "transposed"

    @property
    def shape(self) -> Shape:
        before = self.value.shape
        return tuple(before[axis] for axis in self.axes)

    def compute(self, stored: Arrays) -> Array:
        return self.value.compute(stored).transpose(self.axes)

    def undo(self, array: Array) -> Shares:
        return self.value.undo(array.transpose(np.argsort(self.axes)))


@dataclass(frozen=True)
class Reshaped(_Step):
    size: Shape
    step = "reshaped"

    @property
    def shape(self) -> Shape:
        return self.size

    def compute(self, stored: Arrays) -> Array:
        return self.value.compute(stored).reshape(self.size)

    def undo(self, array: Array) -> Shares:
        return self.value.undo(array.reshape(self.value.shape))


@dataclass(frozen=True)
class Flipped(_Step):
    axes: tuple[int, ...]
    step = "flipped"

    def compute(self, stored: Arrays) -> Array:
        return np.flip(self.value.compute(stored), self.axes)

    def undo(self, array: Array) -> Shares:
        return self.value.undo(np.flip(array, self.axes))


@dataclass(frozen=True)
class Part(_Step):
    start: int
    stop: int
    axis: int
    step = "split"

    @property
    def shape(self) -> Shape:
        whole = self.value.shape
        return (*whole[: self.axis], self.stop - self.start, *whole[self.axis + 1 :])

    @property
    def _index(self) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(self.start, self.stop))

    def compute(self, stored: Arrays) -> Array:
        return self.value.compute(stored)[self._index]

    def undo(self, array: Array) -> Shares:
        # Adding -0.0 changes no bit of any number; adding 0.0 would lose the sign of a zero.
        whole = np.full(self.value.shape, -0.0, array.dtype)
        whole[self._index] = array
        return self.value.undo(whole)


@dataclass(frozen=True)
class Shifted(_Step):
    """A TF1 cell adds `forget_bias` as it runs. Other frameworks keep it in the bias."""

    offset: float
    step = "forget_bias added"

    def compute(self, stored: Arrays) -> Array:
        return self.value.compute(stored) + self.offset

    def undo(self, array: Array) -> Shares:
        return self.value.undo(array - self.offset)


@dataclass(frozen=True)
class SecondBias(_Step):
    """Zeros, where a layer adds two biases and the source has one. Going back, it is added to that one."""

    step = "zeros"

    def describe(self) -> str:
        return self.step

    def compute(self, stored: Arrays) -> Array:
        return np.zeros_like(self.value.compute(stored))

    def undo(self, array: Array) -> Shares:
        yield from self.value.undo(array)
        # Undoing a shift subtracts its offset, which the first bias has done already.
        for key, share in self.value.undo(np.zeros_like(array)):
            yield key, -share


@dataclass(frozen=True)
class Summed(_Step):
    """Two biases of the source, where the layer has one. Going back, the first takes it all."""

    other: Value
    step = "summed"

    @property
    def operands(self) -> Sequence[Value]:
        return self.value, self.other

    def compute(self, stored: Arrays) -> Array:
        total: Array = self.value.compute(stored) + self.other.compute(stored)
        return total

    def undo(self, array: Array) -> Shares:
        yield from self.value.undo(array)
        yield from self.other.undo(np.zeros_like(array))


@dataclass(frozen=True)
class IfZero(_Step):
    """`value`, provided that `lacking`, for which the layer has no place, is all zeros."""

    lacking: Value
    otherwise: str

    @property
    def operands(self) -> Sequence[Value]:
        return self.value, self.lacking

    def compute(self, stored: Arrays) -> Array:
        if np.any(self.lacking.compute(stored) != 0):
            raise Misfit(self.otherwise)
        return self.value.compute(stored)

    def undo(self, array: Array) -> Shares:
        yield from self.value.undo(array)
        yield from self.lacking.undo(np.zeros(self.lacking.shape, array.dtype))


@dataclass(frozen=True)
class Joined(Value):
    values: tuple[Value, ...]
    axis: int
    step = "joined"

    @property
    def shape(self) -> Shape:
        first = self.values[0].shape
        length = sum(value.shape[self.axis] for value in self.values)
        return (*first[: self.axis], length, *first[self.axis + 1 :])

    @property
    def operands(self) -> Sequence[Value]:
        return self.values

    def compute(self, stored: Arrays) -> Array:
        return np.concatenate([value.compute(stored) for value in self.values], self.axis)

    def undo(self, array: Array) -> Shares:
        ends = np.cumsum([value.shape[self.axis] for value in self.values])
        for value, part in zip(self.values, np.split(array, ends[:-1], self.axis), strict=True):
            yield from value.undo(part)


def as_permutation(value: Value) -> tuple[str, tuple[int, ...]] | None:
    """The key and the axes, if the value is one stored tensor with its axes in some order. Those stream."""
    if isinstance(value, Stored):
        return value.key, tuple(range(value.ndim))
    if isinstance(value, Transposed) and isinstance(value.value, Stored):
        return value.value.key, value.axes
    return None
