"""The value of one element of a variant tensor."""

from __future__ import annotations

from typing import Any

from tfless.proto.schema import Message, parse


class Variant:
    """An opaque TensorFlow value, such as an iterator's state. `data` is its VariantTensorDataProto."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data

    def to_proto(self) -> Message:
        return parse("tensor", "VariantTensorDataProto", self.data)

    @property
    def type_name(self) -> str:
        return str(self.to_proto().type_name)

    @property
    def metadata(self) -> bytes:
        return bytes(self.to_proto().metadata)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variant) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return Variant, (self.data,)

    def __repr__(self) -> str:
        return f"<Variant {self.type_name!r}, {len(self.data):,} bytes>"
