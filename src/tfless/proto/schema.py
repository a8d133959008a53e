"""Message classes for the schemas in `schemas/`.

`scripts/compile_schemas.py` compiles each `NAME.proto` there to `NAME.desc`. The descriptors load into a
private pool, under our own package name, so they work with any protobuf release and beside TensorFlow's.
"""

from __future__ import annotations

import os
import threading
from functools import cache
from typing import Any

from tfless.errors import DataLossError, InvalidTypeError

# Generated at run time, so their fields are unknown to a type checker.
Message = Any

_lock = threading.Lock()


@cache
def message_class(schema: str, name: str) -> Any:
    """The class of message `name` in `schemas/<schema>.proto`."""
    from google.protobuf import message_factory

    with _lock:
        return message_factory.GetMessageClass(_load(schema).message_types_by_name[name])


def parse(schema: str, name: str, data: bytes | memoryview) -> Message:
    """Decode a binary message, or raise DataLossError."""
    try:
        return message_class(schema, name).FromString(data)
    except Exception as error:
        from google.protobuf.message import DecodeError

        if isinstance(error, DecodeError | UnicodeDecodeError):
            raise DataLossError(f"the bytes are not a valid {name} message") from error
        raise


def adopt(schema: str, name: str, message: object) -> Message:
    """Our class's version of a message, given as ours, as TensorFlow's or XLA's own, or as bytes."""
    if isinstance(message, message_class(schema, name)):
        return message
    if isinstance(message, bytes | bytearray | memoryview):
        return parse(schema, name, bytes(message))
    if is_message(message, name):
        return parse(schema, name, message.SerializeToString())  # type: ignore[attr-defined]
    raise InvalidTypeError(f"expected a {name} message, not {type(message).__name__}")


def is_message(value: object, name: str) -> bool:
    """Whether `value` is a message called `name`, from any package."""
    return getattr(getattr(value, "DESCRIPTOR", None), "name", None) == name and not isinstance(value, type)


@cache
def _pool() -> Any:
    from google.protobuf import descriptor_pool

    return descriptor_pool.DescriptorPool()


@cache
def _load(schema: str) -> Any:
    from tfless.proto.wire import Scanner
    from tfless.storage.source import BytesSource

    with open(os.path.join(os.path.dirname(__file__), "schemas", f"{schema}.desc"), "rb") as file:
        descriptor = file.read()
    for field in Scanner(BytesSource(descriptor)).fields():
        if field.number == 3:  # FileDescriptorProto.dependency
            _load(descriptor[field.start : field.end].decode().removesuffix(".proto"))
    return _pool().AddSerializedFile(descriptor)
