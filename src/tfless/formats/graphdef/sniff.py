"""Telling which message a file holds. Names do not say: all three are saved as `.pb`.

A binary message carries no type, so each test looks for the one thing that only its message has there: a
node's name and op, or an op list. Fields may come in any order, and the file may be cut off anywhere.
"""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from tfless.proto.wire import BYTES, VARINT, Field, Scanner
from tfless.storage.source import Source

_HEAD_BYTES = 16 << 10

Kind = Literal["GraphDef", "MetaGraphDef", "SavedModel"]

_TEXT_FIELDS: dict[Kind, str] = {
    "GraphDef": "node library versions version debug_info",
    "MetaGraphDef": (
        "meta_info_def graph_def saver_def collection_def signature_def asset_file_def object_graph_def"
    ),
    "SavedModel": "saved_model_schema_version meta_graphs",
}
_OP_NAME = re.compile(rb"[A-Za-z_][\w>./-]*")
_TEXT = re.compile(rb"[^\x00-\x1f]*")

_NAME = 1  # Of a NodeDef and of an OpDef.
_OP, _DEVICE, _LAST_OF_NODE = 2, 4, 7
_NODE, _LIBRARY, _VERSIONS = 1, 2, 4
_FUNCTION, _SIGNATURE = 1, 1
_META_INFO, _GRAPH = 1, 2
_OP_LIST, _OP_DEF = 2, 1
_META_GRAPHS = 2


class Form(NamedTuple):
    kind: Kind
    is_text: bool


def sniff(source: Source) -> Form | None:
    scanner = Scanner(source, _HEAD_BYTES)
    whole = scanner.whole()
    if _is_graph(scanner, whole):
        return Form("GraphDef", False)
    if _is_meta_graph(scanner, whole):
        return Form("MetaGraphDef", False)
    if any(_is_meta_graph(scanner, meta) for meta in scanner.glimpse_of(whole, _META_GRAPHS)):
        return Form("SavedModel", False)
    return _text_form(source)


def _text_form(source: Source) -> Form | None:
    from tfless.proto.text import first_field  # A binary file need not wait for its patterns to compile.

    first = first_field(source.head(_HEAD_BYTES))
    for kind, names in _TEXT_FIELDS.items():
        if first in names.split():
            return Form(kind, True)
    return None


def _has_op(scanner: Scanner, message: Field, *path: int) -> bool:
    """Whether these fields lead to an OpDef."""
    names = scanner.glimpse_of(message, *path, _NAME)
    return any(_OP_NAME.fullmatch(scanner.head_of(name)) for name in names)


def _is_node(scanner: Scanner, node: Field) -> bool:
    # An XLA module also has two names, but goes on with messages and numbers where inputs would be.
    has_name = has_op = False
    for field in scanner.glimpse(node):
        if field.number > _LAST_OF_NODE:
            continue
        if field.wire_type != BYTES:
            return False
        if field.number <= _DEVICE and not _TEXT.fullmatch(scanner.head_of(field)):
            return False
        has_name = has_name or field.number == _NAME
        has_op = has_op or (field.number == _OP and _OP_NAME.fullmatch(scanner.head_of(field)) is not None)
    return has_name and has_op


def _is_graph(scanner: Scanner, graph: Field) -> bool:
    has_versions = has_library = False
    end = graph.start
    for field in scanner.glimpse(graph):
        end = field.end
        if field.number == _NODE:
            return field.wire_type == BYTES and _is_node(scanner, field)
        if field.number == _LIBRARY and field.start < field.end:
            if _has_op(scanner, field, _FUNCTION, _SIGNATURE):
                return True
            has_library = True
        elif field.number == _VERSIONS and field.wire_type == BYTES:
            has_versions = any(it.number == 1 and it.wire_type == VARINT for it in scanner.glimpse(field))
    return has_versions and not has_library and end == graph.end  # A graph with no nodes.


def _is_meta_graph(scanner: Scanner, meta: Field) -> bool:
    for field in scanner.glimpse(meta):
        if field.number in (_META_INFO, _GRAPH) and field.wire_type != BYTES:
            return False
        if field.number == _GRAPH and _is_graph(scanner, field):
            return True
        if field.number == _META_INFO and _has_op(scanner, field, _OP_LIST, _OP_DEF):
            return True
    return False
