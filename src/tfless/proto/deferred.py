"""Messages whose large tensors stay on disk until they are wanted.

Such a TensorProto keeps its dtype and shape, and its `tensor_content` holds a reference: a mark and a key.
The message can be copied and edited like any other. `split` then finds the references in its bytes, so that
a writer can stream each tensor into its place.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from tfless.proto.schema import Message, parse
from tfless.proto.wire import Scanner, bytes_header
from tfless.storage.source import BytesSource

# Random, so that no file can make its own content pass for a reference. The text format leaves it as it is.
MARK = os.urandom(12).hex().encode()

Chunk = bytes | memoryview


def reference(key: str) -> bytes:
    """The `tensor_content` that stands for the tensor with this key, which is letters and digits."""
    return MARK + key.encode()


def is_reference(tensor: Message) -> bool:
    """Whether a TensorProto's values are elsewhere."""
    return bool(tensor.tensor_content.startswith(MARK))


def key_of(tensor: Message) -> str:
    return str(tensor.tensor_content.removeprefix(MARK).decode())


class DeferredTensors(ABC):
    """Where a message's references lead. Each key stands for a whole serialized TensorProto."""

    @abstractmethod
    def size(self, key: str) -> int: ...

    @abstractmethod
    def chunks(self, key: str) -> Iterator[Chunk]:
        """Its bytes. Each chunk is valid until the next is asked for; trust none before the last."""

    @abstractmethod
    def close(self) -> None:
        """Let go of file handles. They are opened again when needed."""

    def read(self, key: str) -> Message:
        data = bytearray()
        for chunk in self.chunks(key):
            data += chunk
        return parse("tensor", "TensorProto", memoryview(data))

    def whole(self, tensor: Message) -> Message:
        """A TensorProto with its values. No handle is kept open afterwards."""
        if not is_reference(tensor):
            return tensor
        with closing(self):
            return self.read(key_of(tensor))


class Split(NamedTuple):
    """A message's bytes, with a key in place of each deferred tensor. `size` counts those tensors."""

    parts: list[Chunk | str]
    size: int


def split(message: Message, deferred: DeferredTensors | None) -> Split:
    data = message.SerializeToString(deterministic=True)
    if deferred is None or MARK not in data:
        return Split([data], len(data))
    return _Splitter(data, deferred).message(0, len(data))


class _Splitter:
    """Enters only the fields that hold a mark, and states the length that each will have when filled."""

    def __init__(self, data: bytes, deferred: DeferredTensors) -> None:
        self._data = memoryview(data)
        self._scanner = Scanner(BytesSource(data))
        self._deferred = deferred
        self._marks = []
        position = data.find(MARK)
        while position >= 0:
            self._marks.append(position)
            position = data.find(MARK, position + len(MARK))
        self._marks.append(len(data))  # So that there is always a next one.

    def message(self, start: int, end: int) -> Split:
        parts: list[Chunk | str] = []
        size = 0
        copied = field_start = start
        mark = self._next_mark(start)
        for field in self._scanner.fields(start, end):
            if field.start == mark:  # This field is `tensor_content`, so the message is the tensor.
                key = bytes(self._data[mark + len(MARK) : field.end]).decode()
                return Split([key], self._deferred.size(key))
            if field.end > mark:
                inner = self.message(field.start, field.end)
                header = bytes_header(field.number, inner.size)
                parts += [self._data[copied:field_start], header, *inner.parts]
                size += field_start - copied + len(header) + inner.size
                copied = field.end
                mark = self._next_mark(copied)
                if mark >= end:
                    break
            field_start = field.end
        parts.append(self._data[copied:end])
        return Split(parts, size + end - copied)

    def _next_mark(self, position: int) -> int:
        return self._marks[bisect_left(self._marks, position)]
