"""A graph's message without its large tensors, which stay in the file until they are wanted.

Only fields that are large are entered, so the cost is in proportion to the nodes and not to the bytes.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from tfless.errors import ResourceExhaustedError
from tfless.proto.schema import Message, parse
from tfless.proto.text import MAX_NESTING
from tfless.proto.wire import BYTES, Field, Scanner, bytes_header, varint
from tfless.storage.source import Source, Window

LARGE_FIELD_BYTES = 1 << 10
_FIELDS_A_PART = 2000

_DTYPE, _SHAPE, _CONTENT = 1, 2, 4  # Fields of TensorProto.
_RANGE = struct.Struct("<QQ")
_MARK = os.urandom(12)  # Random, so that no file can make its own content pass for a reference.


def is_reference(tensor: Message) -> bool:
    """Whether a TensorProto's values were left in the file."""
    return bool(tensor.tensor_content.startswith(_MARK))


class Outline:
    """Each large TensorProto keeps its dtype and shape; its `tensor_content` says where the rest is."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def read(self, message: Any) -> Iterator[bytearray]:
        """The outline of the source, a message with the descriptor `message`, in parts that each parse."""
        scanner = Scanner(self._source)
        fields, start = scanner.fields(), 0
        while batch := list(islice(fields, _FIELDS_A_PART)):
            yield self._message(scanner, message, batch, start, 0)
            start = batch[-1].end

    def stored(self, tensor: Message) -> Window | None:
        """The whole of a TensorProto in the file; None if `tensor` is whole already."""
        if not is_reference(tensor):
            return None
        return Window(self._source, *_RANGE.unpack_from(tensor.tensor_content, len(_MARK)))

    def whole(self, tensor: Message) -> Message:
        """A TensorProto with its values. No handle is kept open afterwards."""
        if stored := self.stored(tensor):
            with closing(self._source):
                return parse("tensor", "TensorProto", stored.read(0, stored.size))
        return tensor

    def _message(
        self, scanner: Scanner, message: Any, fields: Iterable[Field], start: int, depth: int
    ) -> bytearray:
        if depth > MAX_NESTING:
            raise ResourceExhaustedError(f"messages nest deeper than the limit of {MAX_NESTING}")
        kept = bytearray()
        pending = previous = start  # Small fields from `pending` on are copied in one piece.
        for field in fields:
            if field.end - field.start >= LARGE_FIELD_BYTES:
                kept += scanner.read(pending, previous)
                pending = field.end
                if known := message.fields_by_number.get(field.number):
                    payload = self._payload(scanner, known.message_type, field, depth)
                    kept += bytes_header(field.number, len(payload))
                    kept += payload
            previous = field.end
        kept += scanner.read(pending, previous)
        return kept

    def _payload(self, scanner: Scanner, message: Any, field: Field, depth: int) -> bytes | bytearray:
        if message is None or message.name in ("OpList", "SavedObjectGraph"):
            return scanner.read(field.start, field.end)
        if message.name == "TensorProto":
            return self._reference(scanner, field)
        return self._message(scanner, message, scanner.fields(field.start, field.end), field.start, depth + 1)

    def _reference(self, scanner: Scanner, tensor: Field) -> bytes:
        kept = {}
        for field in scanner.fields(tensor.start, tensor.end):
            if field.number == _DTYPE:
                kept[_DTYPE] = varint(_DTYPE << 3) + varint(field.value)
            elif field.number == _SHAPE and field.wire_type == BYTES:
                shape = scanner.read(field.start, field.end)
                kept[_SHAPE] = bytes_header(_SHAPE, len(shape)) + shape
            if len(kept) == 2:
                break
        reference = _MARK + _RANGE.pack(tensor.start, tensor.end - tensor.start)
        return b"".join(kept.values()) + bytes_header(_CONTENT, len(reference)) + reference
