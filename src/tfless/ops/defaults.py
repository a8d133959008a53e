"""The default value in an attribute's spec: a subset of protobuf text. Bad text raises ValueError."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from tfless import dtypes
from tfless.ops.attrs import FIELD_OF_KIND, split_type
from tfless.ops.messages import AttrValue, from_text
from tfless.proto.schema import Message

QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""

_TOKEN = re.compile(rf"(?:\s|#[^\n]*)*+({QUOTED}|[\w.+-]+|.|$)", re.ASCII | re.DOTALL)
_BOOLS = {"true": True, "True": True, "1": True, "false": False, "False": False, "0": False}
_DATA_TYPES = {"DT_INVALID": 0} | {dtype.proto_name: number for number, dtype in dtypes.BY_ENUM.items()}


def parse_default(text: str, attr_type: str) -> Message:
    """The AttrValue that `text` spells for an attribute of this type."""
    kind, is_list = split_type(attr_type)
    is_in_brackets = text.startswith("[") and text.rstrip().endswith("]")
    if kind not in FIELD_OF_KIND or (is_list and not is_in_brackets):
        raise ValueError(text)
    field = FIELD_OF_KIND[kind]
    tokens = [token for token in _TOKEN.findall(text) if token]
    if is_list and tokens == ["[", "]"]:
        return AttrValue(list={})
    if kind not in _SCALARS:
        return from_text("op", "AttrValue", f"list {{ {field}: {text}\n}}" if is_list else f"{field}: {text}")
    if not is_list:
        (token,) = tokens
        return AttrValue(**{field: _SCALARS[kind](token)})
    items, after_each = tokens[1::2], tokens[2::2]
    commas = [","] * (len(items) - 1)
    if after_each != [*commas, "]"]:
        raise ValueError(text)
    return AttrValue(list={field: map(_SCALARS[kind], items)})


def parse_int(token: str) -> int:
    number = int(token)
    if not -(1 << 63) <= number < 1 << 63:
        raise ValueError(token)
    return number


def parse_string(quoted: str) -> bytes:
    from tfless.proto.text import unescape

    if not re.fullmatch(QUOTED, quoted, re.DOTALL):
        raise ValueError(f"{quoted} is not in quotes")
    return unescape(quoted[1:-1].encode(), long_hex=True)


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
    "string": parse_string,
    "int": lambda token: parse_int(_numeral(token)),
    "float": _float,
    "bool": _bool,
    "type": lambda token: _DATA_TYPES[token] if token in _DATA_TYPES else int(_numeral(token)),
}
