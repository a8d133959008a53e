"""Telling from its first bytes which message a file holds. Names do not say: all three are saved as `.pb`.

A binary message carries no type, so each test looks for the one thing that only its message has there: a
node's name and op, or an op list. The head may stop anywhere, so payloads are clipped to it.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from tfless.errors import DataLossError
from tfless.proto.text import first_field
from tfless.proto.wire import BYTES, VARINT, read_varint

HEAD_BYTES = 16 << 10

Kind = Literal["GraphDef", "MetaGraphDef", "SavedModel"]

_TEXT_KINDS: dict[str | None, Kind] = {
    "node": "GraphDef",
    "library": "GraphDef",
    "versions": "GraphDef",
    "meta_info_def": "MetaGraphDef",
    "graph_def": "MetaGraphDef",
    "saved_model_schema_version": "SavedModel",
    "meta_graphs": "SavedModel",
}
_is_op_name = re.compile(rb"[A-Za-z_][\w>./-]*").fullmatch
_is_text = re.compile(rb"[^\x00-\x1f]*").fullmatch


class Form(NamedTuple):
    kind: Kind
    is_text: bool


def sniff(head: bytes) -> Form | None:
    if _is_graph(head):
        return Form("GraphDef", False)
    if _is_meta_graph(head):
        return Form("MetaGraphDef", False)
    if _is_saved_model(head):
        return Form("SavedModel", False)
    kind = _TEXT_KINDS.get(first_field(head))
    return Form(kind, True) if kind else None


def text_damage(head: bytes) -> str | None:
    """How a graph was changed by being handled as text, if undoing that change makes a graph of `head`."""
    again = "Fetch the original in binary mode"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        if sniff(head.decode("utf-16", "ignore").encode()):
            return "the file is a graph saved as UTF-16, as PowerShell's > does. Save it as UTF-8."
        return None
    if head.count(b"\n") == head.count(b"\r\n") > 1 and _is_binary(head.replace(b"\r\n", b"\n")):
        return (
            "the file is a binary graph mangled by being handled as text: every LF became CRLF, as Git's "
            f"autocrlf or an ASCII-mode transfer does. {again}."
        )
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return None
    # Lengths of 128 and over make real binary graphs invalid UTF-8.
    if not text.isascii() and _is_binary(text.encode("latin-1", "ignore")):
        return f"the file is a binary graph mangled by being re-encoded as UTF-8 text. {again}."
    return None


def _is_binary(head: bytes) -> bool:
    form = sniff(head)
    return form is not None and not form.is_text


def _fields(data: bytes) -> Iterator[tuple[int, bytes | None]]:
    """Each field's number and payload: None for a varint. What cannot be a field of ours has number 0."""
    position = 0
    try:
        while position < len(data):
            tag, position = read_varint(data, position)
            value, position = read_varint(data, position)
            if tag & 7 == BYTES:
                yield tag >> 3, data[position : position + value]
                position += value
            else:
                yield tag >> 3 if tag & 7 == VARINT else 0, None
    except DataLossError:
        return


def _starts_with(data: bytes, number: int, test: Callable[[bytes], object]) -> bool:
    found, payload = next(_fields(data), (0, None))
    return found == number and payload is not None and bool(test(payload))


def _is_op(data: bytes) -> bool:
    return _starts_with(data, 1, _is_op_name)


def _is_node(data: bytes) -> bool:
    # An XLA module also starts with two names, but goes on with messages and numbers where inputs would be.
    found = {}
    for number, payload in _fields(data):
        if payload is None or (number <= 4 and not _is_text(payload)):
            return False
        found[number] = payload
    return 1 in found and bool(_is_op_name(found.get(2, b"")))


def _is_graph(data: bytes) -> bool:
    def is_library(library: bytes) -> bool:
        return _starts_with(library, 1, lambda function: _starts_with(function, 1, _is_op))

    is_empty = re.fullmatch(rb"(?s)(\x12\x00)?\x22[\x02-\x08]\x08.{1,7}", data)  # Only `versions`.
    return _starts_with(data, 1, _is_node) or _starts_with(data, 2, is_library) or bool(is_empty)


def _is_meta_graph(data: bytes) -> bool:
    for number, payload in _fields(data):
        if payload is None or number not in (1, 2):
            return False
        if number == 2:
            return _is_graph(payload)
        if any(field == 2 and ops and _starts_with(ops, 1, _is_op) for field, ops in _fields(payload)):
            return True
    return False


def _is_saved_model(data: bytes) -> bool:
    return _starts_with(data.removeprefix(b"\x08\x01"), 2, _is_meta_graph)
