"""Telling XLA's files apart, and from other protobufs, by their first bytes.

None has a magic number, and most start with field 1. But a module starts with two names and a computation,
and a literal with a shape, so a file is known by the fields that lead down to one of those.
"""

from __future__ import annotations

import re
import zlib
from enum import StrEnum
from typing import NamedTuple

from tfless.errors import DataLossError
from tfless.proto.wire import read_varint
from tfless.storage.source import Source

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


# The tags of the length-delimited fields 1, 2 and 3.
_1, _2, _3 = b"\x0a", b"\x12", b"\x1a"
# ShapeProto's element type, which is followed by one of its fields 3 to 6 unless it is the only one.
_SHAPE = re.compile(rb"\x10[\x01-\x3f](?:[\x18\x1a\x22\x2a\x30\x32]|\Z)")
_NAME = re.compile(rb"[^\x00-\x1f]+")
# With spaces, comments and the optional colon before a brace taken out.
_TEXT_STARTS = {
    Kind.UNOPTIMIZED: rb"hlo_module{name:|partitions{arguments{",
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
    if kind := _binary_kind(head):
        return Identity(kind, False, is_gzipped)
    text = re.sub(rb"\A\xef\xbb\xbf|#.*|\s+", b"", head).replace(b":{", b"{")
    for kind, start in _TEXT_STARTS.items():
        if re.match(start, text):
            return Identity(kind, True, is_gzipped)
    return None


def _binary_kind(head: bytes) -> Kind | None:
    def inside(*tags: bytes) -> bytes:
        data = head
        for tag in tags:
            data = _split(data, tag)[0]
        return data

    if _is_module(head):
        return Kind.MODULE
    # Tools also write snapshots that have no module, or only a result.
    if _is_module(inside(_1)) or _is_literal(inside(_2, _1)):
        return Kind.UNOPTIMIZED
    if _is_module(inside(_1, _1)) or _is_literal(inside(_2)) or _is_literal(inside(_3)):
        return Kind.SNAPSHOT
    if _is_literal(head):
        return Kind.LITERAL
    if _is_module(inside(b"", _1)):
        return Kind.FRAMED
    return None


def _split(data: bytes, tag: bytes) -> tuple[bytes, bytes]:
    """If `data` starts with that field, as much of its payload as is there, and what follows it."""
    if not data.startswith(tag):
        return b"", data
    try:
        size, start = read_varint(data, len(tag))
    except DataLossError:
        return b"", b""
    return data[start : start + size], data[start + size :]


def _is_module(data: bytes) -> bool:
    """Two names, then a computation that starts with its own name and an instruction.

    A TensorFlow node also starts with two names and a field 3, but that holds the name of an input.
    """
    name, data = _split(data, _1)
    entry_name, data = _split(data, _2)
    computation_name, rest = _split(_split(data, _3)[0], _1)
    instruction = _split(rest, _2)[0]
    names_fit = all(map(_NAME.fullmatch, (name, entry_name or name, computation_name)))
    return names_fit and _2.startswith(rest[:1]) and _1.startswith(instruction[:1])


def _is_literal(data: bytes) -> bool:
    return bool(_SHAPE.match(_split(data, _1)[0]))
