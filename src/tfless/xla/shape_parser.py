"""XLA's text for shapes.

    shape  = "(" [shape {"," shape}] ")" | "b(" shape ")" | type "[" [size {"," size}] "]" [layout]
    size   = number | "<=" number | "?"
    layout = "{" [number {"," number}] [":" extras] "}"

Extras are optional but keep their order: D(..) T(..).. L(n) #(type) *(type) E(n) S(n) SC(..).. M(n).
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Generic, NoReturn, TypeVar

from tfless import dtypes
from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.xla.layout import Layout
from tfless.xla.shape_maker import Made, ShapeMaker
from tfless.xla.types import BY_TEXT, PrimitiveType

T = TypeVar("T")

_TOKEN = re.compile(r"/\*.*?(?:\*/|\Z)|//[^\n]*|(\w+|<=|\S)", re.DOTALL | re.ASCII)
_LEAF_TYPES = {text: member for text, member in BY_TEXT.items() if text not in ("tuple", "buffer")}


def parse_shape(shapes: ShapeMaker[Made], text: str) -> Made:
    if not isinstance(text, str):
        raise InvalidTypeError(f"expected a shape's text, such as 'f32[2,3]', not {type(text).__name__}")
    parser = _Parser(shapes, text)
    shape = parser.shape(0)
    if parser.next:
        parser.fail("the end")
    return shape


class _Parser(Generic[Made]):
    def __init__(self, shapes: ShapeMaker[Made], text: str) -> None:
        self._shapes = shapes
        self._text = text
        self._tokens = (match for match in _TOKEN.finditer(text) if match[1] or _is_unclosed(match[0]))
        self.next = ""
        self._take()

    def fail(self, expected: str) -> NoReturn:
        found = repr(self.next[:40]) if self.next else "the end"
        shown = self._text if len(self._text) <= 200 else self._text[:200] + "..."
        raise InvalidArgumentError(
            f"{shown!r} is not an XLA shape: expected {expected} at character {self._at + 1}, found {found}"
        )

    def shape(self, depth: int) -> Made:
        if self._accept("("):
            self._shapes.check_nesting(depth + 1)
            return self._shapes.tuple_of(self._until(")", lambda: self.shape(depth + 1)))
        if self._accept("b"):
            return self._shapes(PrimitiveType.BUFFER, tuple_shapes=(self._bracketed(self._leaf),))
        return self._leaf()

    def _leaf(self) -> Made:
        element_type = self._type()
        self._expect("[")
        if element_type not in dtypes.BY_XLA_ENUM:
            self._expect("]")
            return self._shapes(element_type)
        sizes = self._until("]", self._size)
        layout = self._layout() if self._accept("{") else Layout.default(len(sizes))
        return self._shapes(
            element_type, tuple(size for size, _ in sizes), tuple(flag for _, flag in sizes), layout
        )

    def _size(self) -> tuple[int | None, bool]:
        if self._accept("?"):
            return None, True
        dynamic = self._accept("<=")
        return self._number(), dynamic

    def _layout(self) -> Layout:
        order = () if self.next == ":" else self._list(self._number)
        if not self._accept(":"):
            self._expect("}")
            return Layout(order)
        if self._accept("D"):  # Sparse storage, which XLA drops too.
            self._bracketed(lambda: self._list(self._level_type))
        layout = Layout(
            order,
            self._groups(
                "T", lambda: self._until(")", lambda: None if self._accept("*") else self._number())
            ),
            self._extra("L", self._number, 1),
            self._extra("#", self._integer_type, None),
            self._extra("*", self._integer_type, None),
            self._extra("E", self._number, 0),
            self._extra("S", self._number, 0),
            self._groups("SC", self._split),
            self._extra("M", self._number, 0),
        )
        self._expect("}")
        return layout

    def _extra(self, name: str, item: Callable[[], T], default: T) -> T:
        return self._bracketed(item) if self._accept(name) else default

    def _groups(self, name: str, rest: Callable[[], T]) -> tuple[T, ...]:
        """`name(...)(...)`, where `rest` reads what follows each opening bracket."""
        groups: list[T] = []
        if self._accept(name):
            while not groups or self.next == "(":
                self._expect("(")
                groups.append(rest())
        return tuple(groups)

    def _split(self) -> tuple[int, tuple[int, ...]]:
        axis = self._number()
        self._expect(":")
        return axis, self._until(")", self._number)

    def _level_type(self) -> None:
        if not any(map(self._accept, "DCSH")):
            self.fail("D, C, S or H")
        self._accept("+")
        self._accept("~")

    def _type(self) -> PrimitiveType:
        if self.next not in _LEAF_TYPES:
            self.fail("an element type such as f32")
        return _LEAF_TYPES[self._take()]

    def _integer_type(self) -> PrimitiveType:
        if self.next not in dtypes.BY_XLA_NAME or not dtypes.BY_XLA_NAME[self.next].is_integer:
            self.fail("an integer type")
        return self._type()

    def _number(self) -> int:
        if not (
            self.next.isascii() and self.next.isdigit() and len(self.next) < 20 and int(self.next) < 1 << 63
        ):
            self.fail("a number from 0 to 2**63 - 1")
        return int(self._take())

    def _bracketed(self, item: Callable[[], T]) -> T:
        self._expect("(")
        value = item()
        self._expect(")")
        return value

    def _until(self, closing: str, item: Callable[[], T]) -> tuple[T, ...]:
        items = () if self.next == closing else self._list(item)
        self._expect(closing)
        return items

    def _list(self, item: Callable[[], T]) -> tuple[T, ...]:
        items = [item()]
        while self._accept(","):
            items.append(item())
        return tuple(items)

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            self.fail(repr(token))

    def _accept(self, token: str) -> bool:
        return self.next == token and bool(self._take())

    def _take(self) -> str:
        taken, match = self.next, next(self._tokens, None)
        self.next, self._at = (match[0], match.start()) if match else ("", len(self._text))
        return taken


def _is_unclosed(comment: str) -> bool:
    return comment.startswith("/*") and not comment.endswith("*/", 2)
