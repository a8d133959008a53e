"""A graph's message without its large tensors, which stay in the file until they are wanted.

Only fields that are large are entered, so the cost is in proportion to the nodes and not to the bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from tfless.errors import ResourceExhaustedError
from tfless.proto.deferred import Chunk, DeferredTensors, is_reference, key_of, reference
from tfless.proto.schema import Message, parse
from tfless.proto.wire import BYTES, MAX_NESTING, Field, Scanner, bytes_header
from tfless.storage.source import Source, Window, changed

LARGE_FIELD_BYTES = 1 << 10
_FIELDS_A_PART = 2000
# A tensor of more fields, such as a list of strings, is quicker to parse than to walk.
FIELDS_WALKED = 16

_DTYPE, _SHAPE, _CONTENT = 1, 2, 4  # Fields of TensorProto.
# The messages on the way from a file's top to a node's tensor.
_ENTERED = frozenset(
    {"MetaGraphDef", "GraphDef", "FunctionDefLibrary", "FunctionDef", "NodeDef"}
    | {"AttrEntry", "AttrValue", "ListValue", "NameAttrList"}
)


class Outline(DeferredTensors):
    """Each large TensorProto becomes a reference, whose key is its range in the file."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def parts(self, message: Any) -> Iterator[bytearray]:
        """The outline of the source, a message with the descriptor `message`, in parts that each parse."""
        scanner = Scanner(self._source)
        fields = scanner.fields()
        start = 0
        while batch := list(islice(fields, _FIELDS_A_PART)):
            yield self._message(scanner, message, batch, start, 0)
            start = batch[-1].end

    def stored(self, tensor: Message) -> Window | None:
        """The whole of a TensorProto in the file; None if `tensor` is whole already."""
        return self._window(key_of(tensor)) if is_reference(tensor) else None

    def size(self, key: str) -> int:
        return self._window(key).size

    def chunks(self, key: str) -> Iterator[Chunk]:
        stored = self._window(key)
        yield from stored.scan(0, stored.size)
        if stored.has_changed():
            raise changed(stored.name)

    def close(self) -> None:
        self._source.close()

    def _window(self, key: str) -> Window:
        start, end = map(int, key.split("to"))
        return Window(self._source, start, end - start)

    def _message(
        self, scanner: Scanner, message: Any, fields: Iterable[Field], start: int, depth: int
    ) -> bytearray:
        if depth > MAX_NESTING:
            raise ResourceExhaustedError(f"messages nest deeper than the limit of {MAX_NESTING}")
        kept = bytearray()
        copied = previous_end = start  # Fields from `copied` on are yet to be copied, in one piece.
        for field in fields:
            if field.end - field.start >= LARGE_FIELD_BYTES:
                kept += scanner.read(copied, previous_end)
                payload = self._payload(scanner, message.fields_by_number.get(field.number), field, depth)
                kept += bytes_header(field.number, len(payload))
                kept += payload
                copied = field.end
            previous_end = field.end
        kept += scanner.read(copied, previous_end)
        return kept

    def _payload(self, scanner: Scanner, known: Any, field: Field, depth: int) -> bytes | bytearray:
        """What stands for a large field. `known` is its descriptor, if the schema has one."""
        message = known.message_type if known else None
        if message is not None and message.name == "TensorProto":
            return self._reference(scanner, field)
        if message is None or message.name not in _ENTERED:
            return scanner.read(field.start, field.end)
        fields: Iterable[Field] = scanner.fields(field.start, field.end)
        if message.name in ("AttrEntry", "AttrValue"):
            # A value that is given twice is merged, and references cannot be.
            fields = list(islice(fields, FIELDS_WALKED))
            if len({inner.number for inner in fields}) < len(fields) or fields[-1].end < field.end:
                return scanner.read(field.start, field.end)
        return self._message(scanner, message, fields, field.start, depth + 1)

    def _reference(self, scanner: Scanner, tensor: Field) -> bytes:
        """The dtype and shape may be anywhere among the fields, and in several of them."""
        header = bytearray()
        previous_end = tensor.start
        for field in islice(scanner.fields(tensor.start, tensor.end), FIELDS_WALKED):
            if field.number == _DTYPE or (field.number == _SHAPE and field.wire_type == BYTES):
                header += scanner.read(previous_end, field.end)
            previous_end = field.end
        if previous_end < tensor.end:
            whole = parse("tensor", "TensorProto", scanner.read(tensor.start, tensor.end))
            shape = whole.tensor_shape if whole.HasField("tensor_shape") else None
            header[:] = type(whole)(dtype=whole.dtype, tensor_shape=shape).SerializeToString()
        content = reference(f"{tensor.start}to{tensor.end}")
        return bytes(header) + bytes_header(_CONTENT, len(content)) + content
