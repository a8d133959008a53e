"""Writing a message as binary or text, with its deferred tensors streamed into place."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import BinaryIO

from tfless.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from tfless.proto.deferred import MARK, Chunk, DeferredTensors, Split, split
from tfless.proto.schema import Message
from tfless.proto.tensor import MAX_PROTO_BYTES
from tfless.storage.location import Location
from tfless.storage.publish import publish_file

TEXT_SUFFIXES = (".pbtxt", ".txt", ".txtpb", ".prototxt", ".textproto")

_REFERENCE_LINE = re.compile(rf'^( *)tensor_content: "{MARK.decode()}(\w+)"\n', re.MULTILINE)
_ESCAPED_AT_ONCE = 1 << 20


def wants_text(target: Location, text: bool | None) -> bool:
    """What the caller asked for, or else what the name says."""
    if text is None:
        return target.name.lower().endswith(TEXT_SUFFIXES)
    return text


class MessageWriter:
    """Making one writes nothing, and refuses a message that the form cannot hold."""

    def __init__(self, message: Message, deferred: DeferredTensors | None = None, text: bool = False) -> None:
        self._message = message
        self._deferred = deferred
        self._is_text = text
        self._split = split(message, deferred)
        self.binary_size = self._split.size
        require_loadable(self.binary_size)
        if text:
            _require_named_fields(message)

    def chunks(self) -> Iterator[Chunk]:
        """Each is valid until the next is asked for."""
        try:
            if self._is_text:
                yield from self._text()
            else:
                yield from self._binary(self._split)
        finally:
            if self._deferred is not None:
                self._deferred.close()

    def write(self, sink: BinaryIO) -> None:
        size = 0
        for chunk in self.chunks():
            size += len(chunk)
            require_loadable(size)  # The length of text is not known beforehand.
            sink.write(chunk)

    def save(self, target: Location, overwrite: bool) -> None:
        """Write one file. Whatever is there stays until the new file is whole."""
        if target.name in ("", ".", "..") or target.is_dir():
            reason = f"it is a folder. Name the file in it, such as {target / 'graph.pb'}."
            raise InvalidArgumentError(reason, path=str(target))
        target.require_access()
        publish_file(target, self.write, overwrite=overwrite)

    def _binary(self, pieces: Split) -> Iterator[Chunk]:
        for part in pieces.parts:
            if isinstance(part, str):
                assert self._deferred is not None
                yield from self._deferred.chunks(part)
            else:
                yield part

    def _text(self) -> Iterator[Chunk]:
        from google.protobuf.text_format import MessageToString

        text = MessageToString(self._message)
        copied = 0
        for line in _REFERENCE_LINE.finditer(text):
            assert self._deferred is not None
            indent, key = line.groups()
            yield text[copied : line.start()].encode()
            yield from _values_as_text(self._deferred.read(key), indent)
            copied = line.end()
        yield text[copied:].encode()


def _values_as_text(tensor: Message, indent: str) -> Iterator[bytes]:
    """The fields of a TensorProto that its reference lacks."""
    from google.protobuf.text_format import MessageToString

    _require_named_fields(tensor)
    content = tensor.tensor_content
    for name in ("dtype", "tensor_shape", "tensor_content"):
        tensor.ClearField(name)
    yield MessageToString(tensor, indent=len(indent)).encode()
    if not content:
        return
    # Protobuf's own escaping takes a byte at a time. Python's escapes are the text format's too.
    yield f'{indent}tensor_content: "'.encode()
    for start in range(0, len(content), _ESCAPED_AT_ONCE):
        characters = content[start : start + _ESCAPED_AT_ONCE].decode("latin-1")
        yield characters.encode("unicode_escape").replace(b'"', b'\\"')
    yield b'"\n'


def require_loadable(size: int) -> None:
    if size > MAX_PROTO_BYTES:
        raise ResourceExhaustedError(
            f"the graph would take at least {size:,} bytes, and nothing can load a protobuf file of 2 GiB "
            "or more. Keep the weights in a checkpoint or SavedModel."
        )


def _require_named_fields(message: Message) -> None:
    named = type(message)()
    named.CopyFrom(message)
    named.DiscardUnknownFields()
    if named.ByteSize() != message.ByteSize():
        raise UnimplementedError(
            "the graph has fields that tfless has no name for, which text would lose. Save it in binary form."
        )
