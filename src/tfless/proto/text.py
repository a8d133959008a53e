"""The protobuf text format.

Protobuf's own Python parser reads about 1 MB a second and recurses. This one rewrites the text as wire
bytes, a whole `name: value` at a step, and leaves building the message to protobuf's compiled decoder.
"""

from __future__ import annotations

import codecs
import math
import re
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from tfless.errors import DataLossError, Error, ResourceExhaustedError, TruncatedError
from tfless.proto.schema import Message, message_class, parse
from tfless.proto.wire import BYTES, FIXED32, FIXED64, MAX_NESTING, VARINT, varint

MAX_TEXT_BYTES = 1 << 30

_SPACE = rb"\s*+(?:\#[^\n]*+\s*+)*+"
_STRING = rb""""(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+'"""
_STEP = re.compile(
    rb"(?: (?P<name> \w++ | \[[\w./-]++\]) %(_)b (?: : %(_)b | (?=[{<\[]) ) )?"  # No name inside a list.
    rb"(?: (?P<bracket> [{}<>\[\]]) | (?P<token> [\w.+-]++ | (?:(?:%(string)b) %(_)b)++) | . ) %(_)b"
    rb"(?: (?P<separator> [,;]) %(_)b )?" % {b"_": _SPACE, b"string": _STRING},
    re.VERBOSE,
)
_LEADING_SPACE = re.compile(b"(?:%b)?%b" % (codecs.BOM_UTF8, _SPACE))
_CLOSER = {b"{": b"}", b"<": b">", b"[": b"]"}
_MEMO_TOKEN_BYTES, _MEMO_ENTRIES = 64, 4096


def parse_text(
    schema: str,
    name: str,
    data: bytes,
    path: str | None = None,
    *,
    strict: bool = False,
    skipped: set[str] | None = None,
) -> Message:
    """Decode a text message; errors give the line.

    A field that the schema lacks is left out and its name added to `skipped`, and of two values for one field
    the last counts. `strict` refuses both, and stray or missing commas, which suits text that a person typed.
    """
    require_text_size(len(data), path)
    try:
        descriptor = message_class(schema, name).DESCRIPTOR
        wire = _to_wire(data, descriptor, strict, set() if skipped is None else skipped)
        return parse(schema, name, memoryview(wire))
    except Error as error:
        raise error.about(path=path) from None


def require_text_size(size: int, path: str | None = None) -> None:
    """Refuse a text message past the limit. Call this before reading one."""
    if size > MAX_TEXT_BYTES:
        raise ResourceExhaustedError(
            f"{size:,} bytes of protobuf text is past the limit of {MAX_TEXT_BYTES:,}; "
            "save the file in binary form",
            path=path,
        )


def first_field(head: bytes) -> str | None:
    """The name of the field that a text message starts with, or None if `head` does not start like one."""
    step = _STEP.match(head, _start(head))
    return step["name"].decode() if step and step["name"] else None


def _start(data: bytes) -> int:
    return _LEADING_SPACE.match(data).end()  # type: ignore[union-attr]


class _Field(NamedTuple):
    tag: bytes
    encode: Callable[[bytes], bytes] | None  # For a scalar.
    message: Any  # The descriptor of a message field's type.
    is_repeated: bool
    memo: dict[bytes, bytes]  # Short tokens, encoded with the tag. Most of a graph is a few of them.


def _to_wire(data: bytes, message: Any, strict: bool, skipped: set[str]) -> bytearray:
    fields, wire = _fields(message), bytearray()
    given: set[tuple[int, bytes]] = set()  # With `strict`, the depth and tag of each single field so far.
    closer = listed = None  # What ends the innermost bracket; the name of the list that it is, if it is one.
    # What to go back to at each closing bracket. Plain tuples, as this is the hot loop of a large file.
    stack: list[tuple[Any, ...]] = []
    previous = None
    for step in _STEP.finditer(data, _start(data)):
        name, bracket, token, _ = step.groups()
        try:
            if strict:
                _check_separator(previous, step, listed is not None)
                previous = step
            if bracket is not None and bracket == closer and name is None:
                inner = wire
                if strict:
                    given = {(depth, tag) for depth, tag in given if depth < len(stack)}
                message, fields, wire, closer, listed, tag = stack.pop()
                if tag:
                    wire += tag + varint(len(inner))
                    wire += inner
                continue
            if (name is None) == (listed is None):
                raise ValueError
            name = name or listed or b""
            field = fields.get(name)
            if field is None and b"type_url" in fields and bracket in (b"{", b"<"):
                field = _expanded_any(message, name, wire)
            if field is None and message is not None:
                skipped.add(name.decode())
            elif field is not None and not field.encode and field.message is None:
                skipped.add(name.decode())  # An Any of a type that we lack.
            if strict and not (field and field.is_repeated):
                if field is None or bracket == b"[" or (len(stack), field.tag) in given:
                    raise ValueError
                given.add((len(stack), field.tag))
            if token is not None:
                if field is not None:
                    wire += field.memo.get(token) or _scalar(field, token)
            elif bracket not in _CLOSER or (field is not None and field.encode and bracket != b"["):
                raise ValueError
            elif len(stack) == MAX_NESTING:
                raise ResourceExhaustedError(
                    f"line {_line(data, step)}: messages nest deeper than the limit of {MAX_NESTING}"
                )
            elif bracket == b"[":
                stack.append((message, fields, wire, closer, listed, None))
                closer, listed = b"]", name
            else:
                stack.append((message, fields, wire, closer, listed, field and field.tag))
                message = field and field.message
                fields, wire, closer, listed = _fields(message), bytearray(), _CLOSER[bracket], None
        except (ValueError, KeyError, OverflowError, struct.error):
            raise _syntax_error(data, step) from None
    if stack:
        raise _cut_off(data)
    return wire


def _check_separator(previous: re.Match[bytes] | None, step: re.Match[bytes], is_in_list: bool) -> None:
    """None follows an opening bracket, and in a list, commas go between the items and nowhere else."""
    if previous is None:
        return
    is_first = previous["bracket"] in _CLOSER
    if is_in_list or is_first:
        is_between_items = not is_first and step["bracket"] != b"]"
        if previous["separator"] != (b"," if is_between_items else None):
            raise ValueError


def _scalar(field: _Field, token: bytes) -> bytes:
    if field.encode is None:
        raise ValueError
    encoded = field.tag + field.encode(token)
    if len(token) <= _MEMO_TOKEN_BYTES:
        if len(field.memo) == _MEMO_ENTRIES:
            field.memo.clear()
        field.memo[token] = encoded
    return encoded


def _expanded_any(any_type: Any, name: Any, wire: bytearray) -> _Field | None:
    """`[host/package.Name] { ... }` inside an Any stands for its `type_url` and `value`."""
    if not name.startswith(b"["):
        return None
    url, fields = name[1:-1], _fields(any_type)
    wire += fields[b"type_url"].tag + varint(len(url)) + url
    message = any_type.file.message_types_by_name.get(url.rpartition(b".")[2].decode())
    return _Field(fields[b"value"].tag, None, message, False, {})


@cache
def _fields(message: Any) -> dict[bytes | None, _Field]:
    fields: dict[bytes | None, _Field] = {}
    if message is None:
        return fields
    for field in message.fields:
        wire_type, encode = _encoding(field)
        # Protobuf 7 has only the first of these, and releases before 6 only the second.
        is_repeated = (
            field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED
        )
        fields[field.name.encode()] = _Field(
            varint(field.number << 3 | wire_type), encode, field.message_type, is_repeated, {}
        )
    return fields


def _encoding(field: Any) -> tuple[int, Callable[[bytes], bytes] | None]:
    if field.enum_type:
        names = {value.name.encode(): value.number for value in field.enum_type.values}
        return VARINT, lambda token: varint(names[token] if token in names else _integer("<i", token))
    return {
        field.TYPE_MESSAGE: (BYTES, None),
        field.TYPE_BYTES: (BYTES, _string),
        field.TYPE_STRING: (BYTES, _string),
        field.TYPE_BOOL: (VARINT, _BOOLS.__getitem__),
        field.TYPE_FLOAT: (FIXED32, partial(_float, "<f")),
        field.TYPE_DOUBLE: (FIXED64, partial(_float, "<d")),
        field.TYPE_INT32: (VARINT, lambda token: varint(_integer("<i", token))),
        field.TYPE_INT64: (VARINT, lambda token: varint(_integer("<q", token))),
        field.TYPE_SINT64: (
            VARINT,
            lambda token: varint((value := _integer("<q", token)) << 1 ^ value >> 63),
        ),
        field.TYPE_UINT32: (VARINT, lambda token: varint(_integer("<I", token))),
        field.TYPE_UINT64: (VARINT, lambda token: varint(_integer("<Q", token))),
        field.TYPE_FIXED32: (FIXED32, lambda token: struct.pack("<I", _integer("<I", token))),
        field.TYPE_FIXED64: (FIXED64, lambda token: struct.pack("<Q", _integer("<Q", token))),
    }[field.type]


_BOOLS = dict.fromkeys(b"true True t 1".split(), b"\1") | dict.fromkeys(b"false False f 0".split(), b"\0")


def _integer(layout: str, token: bytes) -> int:
    digits = token.lstrip(b"-")
    value = int(token, 8 if digits.startswith(b"0") and digits.isdigit() else 0)
    struct.pack(layout, value)  # Raises if it is out of range.
    return value


def _float(layout: str, token: bytes) -> bytes:
    value = float(token[:-1] if token[-1] in b"fF" and not token.lower().endswith(b"inf") else token)
    try:
        return struct.pack(layout, value)
    except OverflowError:
        return struct.pack(layout, math.copysign(math.inf, value))


_STRING_PART = re.compile(b"(%b)%b" % (_STRING, _SPACE))
_PYTHON_ESCAPES = re.compile(rb"""(?:[^\\]++|\\[0-3abfnrtv'"\\])*+""")
_ESCAPE = rb"(?s)\\([0-7]{1,3}|[xX][0-9a-fA-F]%b|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_LETTER_ESCAPES = dict(zip(b"abfnrtv'\"\\?", b"\a\b\f\n\r\t\v'\"\\?", strict=True))


def _string(token: bytes) -> bytes:
    if token[0] not in b"\"'":
        raise ValueError
    value = b"".join(unescape(part[1:-1]) for part in _STRING_PART.findall(token))
    return varint(len(value)) + value


def unescape(text: bytes, *, long_hex: bool = False) -> bytes:
    """Undo C's escapes, or raise ValueError. A hex escape has two digits at most, unless `long_hex`."""
    if b"\\" not in text:
        return text
    if _PYTHON_ESCAPES.fullmatch(text):
        return text.decode("unicode_escape").encode("latin-1")
    return re.sub(_ESCAPE % (b"+" if long_hex else b"{1,2}"), _escaped, text)


def _escaped(escape: re.Match[bytes]) -> bytes:
    code = escape[1]
    if code[0] in _LETTER_ESCAPES:
        return bytes([_LETTER_ESCAPES[code[0]]])
    try:
        if code[0] in b"uU":
            return chr(int(code[1:], 16)).encode()
        return bytes([int(code[1:], 16) if code[0] in b"xX" else int(code, 8)])
    except (ValueError, OverflowError):
        raise ValueError(f"\\{code.decode(errors='replace')} is not a valid escape") from None


def _line(data: bytes, step: re.Match[bytes]) -> int:
    return data.count(b"\n", 0, step.start()) + 1


def _syntax_error(data: bytes, step: re.Match[bytes]) -> DataLossError:
    if step.start() > data.rfind(b"\n") >= 0 and step["bracket"] is None:
        return _cut_off(data)
    found = data[step.start() : step.start() + 60].splitlines()[0].decode(errors="replace")
    return DataLossError(f"line {_line(data, step)}: this is not valid protobuf text here: {found!r}")


def _cut_off(data: bytes) -> TruncatedError:
    lines = data.removesuffix(b"\n").count(b"\n") + 1
    return TruncatedError(
        f"the file is truncated: the text stops in the middle of a message, at line {lines}. "
        "A copy, download or save probably stopped early; fetch the file again."
    )
