"""Where an HLO instruction came from."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from tfless.errors import InvalidArgumentError
from tfless.proto.schema import Message, adopt, message_class


@dataclass(frozen=True)
class OpMetadata:
    """The framework op and source line behind an instruction. An unset field is "" or 0, as in the proto."""

    op_type: str = ""
    op_name: str = ""
    source_file: str = ""
    source_line: int = 0
    source_end_line: int = 0
    source_column: int = 0
    source_end_column: int = 0
    stack_frame_id: int = 0
    deduplicated_name: str = ""
    scheduling_name: str = ""

    @classmethod
    def from_object(cls, value: object) -> OpMetadata:
        """Read `op_type`, `op_name`, `source_file` and `source_line` from any object. Never fails.

        The rules are those of XLA's original NumPy bridge: missing and None attributes stay unset, the first
        three go through `str()` and end at a NUL, and a line that is no int32 is dropped.
        """
        names = ("op_type", "op_name", "source_file")
        found = [_attribute(value, name) for name in names]
        op_type, op_name, source_file = ("" if text is None else safe_text(text, str) for text in found)
        return cls(op_type, op_name, source_file, _int32(_attribute(value, "source_line")))

    @classmethod
    def from_proto(cls, message: Message) -> OpMetadata:
        """Convert an OpMetadata message, ours or XLA's own. Profiling data is dropped."""
        message = adopt("xla", "OpMetadata", message)
        return cls(*(getattr(message, field.name) for field in fields(cls)))

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> OpMetadata:
        return cls.from_proto(data)

    def to_proto(self) -> Message:
        try:
            return message_class("xla", "OpMetadata")(**vars(self))
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"{self!r} does not fit its proto: {error}") from None

    def to_bytes(self) -> bytes:
        return bytes(self.to_proto().SerializeToString())


def safe_text(value: object, convert: Callable[[object], str]) -> str:
    """`str` or `repr` of a foreign object, up to the first NUL and fit for UTF-8. Never fails."""
    try:
        return convert(value).partition("\0")[0].encode(errors="backslashreplace").decode()
    except Exception:
        return f"<failed conversion of {id(value):#x}>"


def _attribute(value: object, name: str) -> object:
    try:
        return getattr(value, name)
    except Exception:
        return None


def _int32(value: Any) -> int:
    try:
        number = operator.index(value)
    except Exception:
        return 0
    return int(number) if -(1 << 31) <= number < 1 << 31 else 0
