"""Telling XLA's files apart, and from other protobufs, without parsing them.

None has a magic number. But a module has a name and computations, and a literal a shape, so a file is known
by the fields that lead down to one of those, in whatever order they come.
"""

from __future__ import annotations

import re
import zlib
from enum import StrEnum
from itertools import chain, islice
from typing import NamedTuple

from tfless.errors import DataLossError
from tfless.proto.wire import BYTES, VARINT, Field, Scanner
from tfless.storage.source import BytesSource, Source

_HEAD_BYTES = 8 << 10


class Kind(StrEnum):
    """The message that a file holds."""

    MODULE = "HloModuleProto"
    UNOPTIMIZED = "HloUnoptimizedSnapshot"  # An HloProto reads as one that has no arguments.
    FRAMED = "HloUnoptimizedSnapshot, followed by its arguments"
    SNAPSHOT = "HloSnapshot"
    LITERAL = "LiteralProto"


class Identity(NamedTuple):
    kind: Kind
    is_text: bool
    is_gzipped: bool


_ELEMENT_TYPE, _MOST_ELEMENT_TYPES = 2, 64  # In a ShapeProto, which has no field 1.
_INNER_MESSAGES = (4, 5)  # Its tuple's shapes, and its layout.
_MOST_PARTS = 8
_NAME = re.compile(rb"[^\x00-\x1f]+")
# With spaces, comments and the optional colon before a brace taken out.
_TEXT_STARTS = {
    Kind.UNOPTIMIZED: rb"hlo_module{|partitions{arguments{",
    Kind.SNAPSHOT: rb"hlo{hlo_module{|(?:arguments|result){shape{element_type:",
    Kind.LITERAL: rb"shape{element_type:",
    Kind.MODULE: rb'name:"[^"]*"entry_computation_name:',
}


def identify_dump(source: Source) -> Identity | None:
    head = source.head(_HEAD_BYTES)
    is_gzipped = head.startswith(b"\x1f\x8b")
    if is_gzipped:
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
        except zlib.error:
            return None
    binary = BytesSource(head) if is_gzipped else source
    if kind := _binary_kind(Scanner(binary, _HEAD_BYTES)):
        return Identity(kind, False, is_gzipped)
    text = re.sub(rb"\A\xef\xbb\xbf|#.*|\s+", b"", head).replace(b":{", b"{")
    for kind, start in _TEXT_STARTS.items():
        if re.match(start, text):
            return Identity(kind, True, is_gzipped)
    return None


def _binary_kind(scanner: Scanner) -> Kind | None:
    whole = scanner.whole()
    if _is_module(scanner, [whole]):
        return Kind.MODULE
    firsts: list[Field] = []  # Parts of one message, here. In a graph, they are its thousands of nodes.
    for field in scanner.glimpse(whole):
        kind = None
        if field.number == 1 and field.wire_type == BYTES:
            firsts.append(field)
            kind = _kind_by_first_field(scanner, firsts)
        elif field.number in (2, 3) and field.wire_type == BYTES:
            kind = _kind_by_values(scanner, field)
        if kind or len(firsts) == _MOST_PARTS:
            return kind
    try:
        length, start = scanner.varint(0)
    except DataLossError:
        return None
    framed = Field(0, BYTES, start, min(start + length, whole.end), 0)
    return Kind.FRAMED if _is_module(scanner, _first_fields(scanner, [framed])) else None


def _kind_by_first_field(scanner: Scanner, parts: list[Field]) -> Kind | None:
    if _is_module(scanner, parts):
        return Kind.UNOPTIMIZED
    if _is_module(scanner, _first_fields(scanner, parts)):
        return Kind.SNAPSHOT
    return Kind.LITERAL if _is_shape(scanner, parts[-1]) else None


def _kind_by_values(scanner: Scanner, field: Field) -> Kind | None:
    """Tools also write snapshots that have no module."""
    inner = _first_fields(scanner, [field])
    if any(_is_shape(scanner, part) for part in inner):  # An argument or the result.
        return Kind.SNAPSHOT
    if field.number == 2 and any(_is_shape(scanner, part) for part in _first_fields(scanner, inner)):
        return Kind.UNOPTIMIZED
    return None


def _first_fields(scanner: Scanner, parts: list[Field]) -> list[Field]:
    found = (field for part in parts for field in scanner.glimpse_of(part, 1))
    return list(islice(found, _MOST_PARTS))


def _is_module(scanner: Scanner, parts: list[Field]) -> bool:
    """A name, and a computation with a name of its own.

    A TensorFlow node also has two names and a field 3, but that holds the name of an input.
    """
    has_name = has_computation = False
    for field in chain.from_iterable(map(scanner.glimpse, parts)):
        if field.number in (1, 2) and not _is_name(scanner, field):
            return False
        has_name = has_name or field.number == 1
        if field.number == 3 and not has_computation:
            has_computation = any(_is_name(scanner, it) for it in scanner.glimpse_of(field, 1))
        if has_name and has_computation:
            return True
    return False


def _is_name(scanner: Scanner, field: Field) -> bool:
    return field.wire_type == BYTES and _NAME.fullmatch(scanner.head_of(field)) is not None


def _is_shape(scanner: Scanner, shape: Field) -> bool:
    has_type, end = False, shape.start
    for field in scanner.glimpse(shape):
        if field.number == 1:
            return False
        is_filled = field.start < field.end < scanner.source.size
        if field.number in _INNER_MESSAGES and is_filled and not any(scanner.glimpse(field)):
            return False
        if field.number == _ELEMENT_TYPE:
            has_type = field.wire_type == VARINT and 0 < field.value < _MOST_ELEMENT_TYPES
        end = field.end
    return has_type and shape.end in (end, scanner.source.size)
