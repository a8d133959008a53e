"""How an array lies in memory."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.proto.schema import Message
from tfless.xla.types import PrimitiveType

# In a proto, this stands for the `?` of an unbounded dimension and for the `*` of a tile.
INT64_MIN = -(1 << 63)


@dataclass(frozen=True)
class Layout:
    """The order of an array's axes, fastest first, and what XLA adds for devices, under LayoutProto's names.

    Only `minor_to_major` affects the order of a literal's data. A tile's `*` is None.
    """

    minor_to_major: tuple[int, ...]
    tiles: tuple[tuple[int | None, ...], ...] = ()
    tail_padding_alignment_in_elements: int = 1
    index_primitive_type: PrimitiveType | None = None
    pointer_primitive_type: PrimitiveType | None = None
    element_size_in_bits: int = 0
    memory_space: int = 0
    split_configs: tuple[tuple[int, tuple[int, ...]], ...] = ()
    dynamic_shape_metadata_prefix_bytes: int = 0

    def __post_init__(self) -> None:
        order = integers(self.minor_to_major, "minor_to_major")
        object.__setattr__(self, "minor_to_major", order)
        if sorted(order) != list(range(len(order))):
            raise InvalidArgumentError(f"minor_to_major {order} is not a permutation of the axes")
        if self.tiles != ():
            tiles = tuple(optional_integers(tile, "a tile") for tile in sequence(self.tiles, "tiles"))
            object.__setattr__(self, "tiles", tiles)
        numbers = (
            self.tail_padding_alignment_in_elements,
            self.element_size_in_bits,
            self.memory_space,
            self.dynamic_shape_metadata_prefix_bytes,
        )
        integers(numbers, "a layout's alignment, element size, memory space and prefix size")
        if self.tail_padding_alignment_in_elements < 1:
            raise InvalidArgumentError("a layout's tail padding alignment must be at least 1")

    @classmethod
    def default(cls, rank: int) -> Layout:
        """C order: the last axis varies fastest."""
        return cls(tuple(reversed(range(rank))))

    @classmethod
    def from_proto(cls, message: Message) -> Layout:
        index, pointer = message.index_primitive_type, message.pointer_primitive_type
        return cls(
            tuple(message.minor_to_major),
            tuple(from_proto_sizes(tile.dimensions) for tile in message.tiles),
            message.tail_padding_alignment_in_elements or 1,  # Old releases lack the field.
            PrimitiveType(index) if index else None,
            PrimitiveType(pointer) if pointer else None,
            message.element_size_in_bits,
            message.memory_space,
            tuple((split.dimension, tuple(split.split_indices)) for split in message.split_configs),
            message.dynamic_shape_metadata_prefix_bytes,
        )

    def proto_fields(self) -> dict[str, Any]:
        """The keyword arguments that build this LayoutProto."""
        return vars(self) | {
            "tiles": [{"dimensions": to_proto_sizes(tile)} for tile in self.tiles],
            "split_configs": [{"dimension": axis, "split_indices": at} for axis, at in self.split_configs],
        }

    def __str__(self) -> str:
        tiles = "".join(f"({_commas('*' if size is None else size for size in tile)})" for tile in self.tiles)
        splits = "".join(f"({axis}:{_commas(indices)})" for axis, indices in self.split_configs)
        tail = self.tail_padding_alignment_in_elements
        extras = (
            tiles and f"T{tiles}",
            tail != 1 and f"L({tail})",
            self.index_primitive_type and f"#({self.index_primitive_type.text})",
            self.pointer_primitive_type and f"*({self.pointer_primitive_type.text})",
            self.element_size_in_bits and f"E({self.element_size_in_bits})",
            self.memory_space and f"S({self.memory_space})",
            splits and f"SC{splits}",
            self.dynamic_shape_metadata_prefix_bytes and f"M({self.dynamic_shape_metadata_prefix_bytes})",
        )
        suffix = "".join(str(extra) for extra in extras if extra)
        return "{" + _commas(self.minor_to_major) + (suffix and f":{suffix}") + "}"


def integers(values: Iterable[Any], what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise InvalidTypeError(f"{what} must be a sequence of integers, not {values!r}") from None


def optional_integers(values: Iterable[Any], what: str) -> tuple[int | None, ...]:
    try:
        return tuple([None if value is None else operator.index(value) for value in values])
    except TypeError:
        raise InvalidTypeError(f"{what} must be a sequence of integers, not {values!r}") from None


def sequence(values: Iterable[Any], what: str) -> tuple[Any, ...]:
    if not isinstance(values, Iterable):
        raise InvalidTypeError(f"{what} must be a sequence, not {values!r}")
    return tuple(values)


def from_proto_sizes(sizes: Iterable[int]) -> tuple[int | None, ...]:
    return tuple(None if size == INT64_MIN else size for size in sizes)


def to_proto_sizes(sizes: Iterable[int | None]) -> list[int]:
    return [INT64_MIN if size is None else size for size in sizes]


def _commas(values: Iterable[object]) -> str:
    return ",".join(map(str, values))
