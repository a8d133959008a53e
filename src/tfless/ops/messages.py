"""The protobuf classes that this package builds. TensorFlow's own are accepted wherever these are."""

from __future__ import annotations

from tfless.errors import Error, InvalidArgumentError, TruncatedError
from tfless.proto.schema import Message, message_class

AttrValue = message_class("op", "AttrValue")
NodeDef = message_class("op", "NodeDef")
OpDef = message_class("op", "OpDef")
OpList = message_class("op", "OpList")
TensorProto = message_class("tensor", "TensorProto")
TensorShapeProto = message_class("tensor", "TensorShapeProto")


def from_text(schema: str, name: str, text: str | bytes) -> Message:
    """A message from protobuf text that came as an argument, where a fault is a mistake and not damage."""
    from tfless.proto.text import parse_text

    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    try:
        # A fault on a last line that has no line end would be taken for a cut.
        return parse_text(schema, name, data + b"\n", strict=True)
    except Error as error:
        reason = "a bracket is left open" if isinstance(error, TruncatedError) else error.reason
        raise InvalidArgumentError(f"not the text of a {name}: {reason}") from None
