"""The default value in an attribute's spec: a subset of protobuf text. Bad text raises ValueError."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from tfless import dtypes
from tfless.ops.attrs import FIELD_OF_KIND, split_type
from tfless.ops.messages import AttrValue, parse_text
from tfless.proto.schema import Message

QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""

_TOKEN = re.compile(rf"(?:\s|#[^\n]*)*+({QUOTED}|[\w.+-]+|.|$)", re.ASCII | re.DOTALL)
_ESCAPE = re.compile(rb"\\([0-7]{1,3}|[xX][\da-fA-F]+|u[\da-fA-F]{4}|U[\da-fA-F]{8}|.)", re.DOTALL)
_LETTER_ESCAPES = dict(zip(b"abfnrtv\\?'\"", b"\a\b\f\n\r\t\v\\?'\"", strict=True))
_BOOLS = {"true": True, "True": True, "1": True, "false": False, "False": False, "0": False}
_DATA_TYPES = {"DT_INVALID": 0} | {dtype.proto_name: number for number, dtype in dtypes.BY_ENUM.items()}


def parse_default(text: str, attr_type: str) -> Message:
    """The AttrValue that `text` spells for an attribute of this type."""
    kind, is_list = split_type(attr_type)
    if kind not in FIELD_OF_KIND or (is_list and text.rstrip()[:1] + text.rstrip()[-1:] != "[]"):
        raise ValueError(text)
    field = FIELD_OF_KIND[kind]
    tokens = [token for token in _TOKEN.findall(text) if token]
    if is_list and tokens == ["[", "]"]:
        return AttrValue(list={})
    if kind not in _SCALARS:
        return parse_text(f"list {{ {field}: {text}\n}}" if is_list else f"{field}: {text}", AttrValue())
    if not is_list:
        (token,) = tokens
        return AttrValue(**{field: _SCALARS[kind](token)})
    if tokens[2::2] != [","] * (len(tokens) // 2 - 1) + ["]"] or len(tokens) % 2 == 0:
        raise ValueError(text)
    return AttrValue(list={field: map(_SCALARS[kind], tokens[1::2])})


def parse_int(token: str) -> int:
    number = int(token)
    if not -(1 << 63) <= number < 1 << 63:
        raise ValueError(token)
    return number


def unescape(quoted: str) -> bytes:
    """The bytes of a string literal with C's escapes."""
    if not re.fullmatch(QUOTED, quoted, re.DOTALL):
        raise ValueError(f"{quoted} is not in quotes")
    return _ESCAPE.sub(_escaped_bytes, quoted[1:-1].encode())


def _escaped_bytes(match: re.Match[bytes]) -> bytes:
    code = match[1]
    if code[0] in _LETTER_ESCAPES:
        return bytes([_LETTER_ESCAPES[code[0]]])
    try:
        if code[0] in b"uU":
            return chr(int(code[1:], 16)).encode()
        return bytes([int(code[1:], 16) if code[0] in b"xX" else int(code, 8)])
    except (ValueError, OverflowError):
        raise ValueError(f"\\{code.decode(errors='replace')} is not a valid escape") from None


def _numeral(token: str) -> str:
    """Rule out what Python reads as a number and TensorFlow does not."""
    if re.match(r"-?00|.*_", token) or not token.isascii():
        raise ValueError(token)
    return token


def _float(token: str) -> float:
    is_hex = re.fullmatch(r"[+-]?0[xX][\da-fA-F]{1,28}", token)
    return float.fromhex(token) if is_hex else float(_numeral(token))


def _bool(token: str) -> bool:
    if token not in _BOOLS:
        raise ValueError(token)
    return _BOOLS[token]


_SCALARS: dict[str, Callable[[str], Any]] = {
    "string": unescape,
    "int": lambda token: parse_int(_numeral(token)),
    "float": _float,
    "bool": _bool,
    "type": lambda token: _DATA_TYPES[token] if token in _DATA_TYPES else int(_numeral(token)),
}
