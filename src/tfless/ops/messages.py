"""The protobuf classes that this package builds. TensorFlow's own are accepted wherever these are."""

from __future__ import annotations

from tfless.errors import InvalidArgumentError
from tfless.proto.schema import Message, message_class

AttrValue = message_class("op", "AttrValue")
NodeDef = message_class("op", "NodeDef")
OpDef = message_class("op", "OpDef")
OpList = message_class("op", "OpList")
TensorProto = message_class("tensor", "TensorProto")
TensorShapeProto = message_class("tensor", "TensorShapeProto")


def parse_text(text: str | bytes, message: Message) -> Message:
    """Fill `message` from protobuf text, and return it."""
    from google.protobuf import text_format

    try:
        return text_format.Parse(text, message)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"not the text of a {message.DESCRIPTOR.name}: {error}") from error
