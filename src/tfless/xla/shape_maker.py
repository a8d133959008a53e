"""What the readers of shapes need of the Shape class, which itself calls them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

from tfless.xla.layout import Layout
from tfless.xla.types import PrimitiveType

Made = TypeVar("Made")


class ShapeMaker(Protocol[Made]):
    def __call__(
        self,
        element_type: PrimitiveType,
        dimensions: tuple[int | None, ...] = ...,
        dynamic_dimensions: tuple[bool, ...] = ...,
        layout: Layout | None = ...,
        tuple_shapes: tuple[Made, ...] = ...,
    ) -> Made: ...

    def array(self, element_type: Any, dimensions: Sequence[int], order: Any = ..., /) -> Made: ...

    def tuple_of(self, shapes: Iterable[Made], /) -> Made: ...

    def from_bytes(self, data: bytes, /) -> Made: ...

    def from_proto(self, message: Any, /) -> Made: ...

    def check_nesting(self, depth: int, /) -> None: ...
