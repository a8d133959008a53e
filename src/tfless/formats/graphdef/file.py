"""Parsing a graph's file, and explaining why one does not parse."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tfless.errors import DataLossError, Error, TruncatedError
from tfless.formats.foreign import identify
from tfless.formats.graphdef.outline import Outline
from tfless.formats.graphdef.sniff import HEAD_BYTES, Kind, sniff, text_damage
from tfless.proto.deferred import DeferredTensors
from tfless.proto.schema import Message, message_class, parse
from tfless.proto.text import MAX_NESTING, parse_text, require_text_size
from tfless.proto.wire import Scanner
from tfless.storage.source import Source

# Ops that make or read a variable. A function traced from Python can read one that it does not make.
VARIABLE_OPS = frozenset(
    ("Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather", "ResourceGatherNd")
)


class GraphFile(NamedTuple):
    """A file's message. `meta_graphs` has at least one MetaGraphDef; a bare GraphDef is put in one."""

    kind: Kind
    message: Message
    meta_graphs: Sequence[Message]
    outline: DeferredTensors | None = None  # Where the large tensors are, if not in the message.
    skipped_fields: Collection[str] = ()  # Names in a text file that the schemas lack.

    def copy(self) -> GraphFile:
        """One whose messages can be edited without changing these."""
        message = type(self.message)()
        message.CopyFrom(self.message)
        return from_message(self.kind, message, self.outline)._replace(skipped_fields=self.skipped_fields)

    def main_graph(self) -> Message:
        """The MetaGraph meant for inference: tagged `serve`, else untagged as in a Hub module, else any."""

        def rank(meta: Message) -> tuple[bool, int]:
            tags = set(meta.meta_info_def.tags)
            return "serve" not in tags, len(tags)

        return min(self.meta_graphs, key=rank)


def read_graph_file(source: Source, *, in_place: bool) -> GraphFile:
    """With `in_place`, the large tensors of a binary file stay there."""
    (file,) = _read(source, in_place, in_parts=False)
    return file


def read_in_parts(source: Source) -> Iterator[GraphFile]:
    """As `read_graph_file` in place, but a binary GraphDef comes a few nodes at a time."""
    return _read(source, True, in_parts=True)


def _read(source: Source, in_place: bool, in_parts: bool) -> Iterator[GraphFile]:
    head = source.head(HEAD_BYTES)
    form = sniff(head)
    try:
        if form is None:
            raise DataLossError(
                "the file is not a GraphDef, MetaGraph or SavedModel, in binary or text form, or its first "
                "bytes are damaged."
            )
        if form.is_text:
            yield _parse_text(source, form.kind)
            return
        outline = Outline(source) if in_place else None
        for message in _parse_binary(source, form.kind, outline, in_parts and form.kind == "GraphDef"):
            yield from_message(form.kind, message, outline)
    except DataLossError as error:
        # A mangled file's lengths are wrong, so it may look cut off as well.
        if not (form and form.is_text) and (cause := identify(source) or text_damage(head)):
            raise DataLossError(cause, path=source.name) from None
        raise error.about(path=source.name) from None
    except Error as error:
        raise error.about(path=source.name) from None


def from_message(kind: Kind, message: Message, outline: DeferredTensors | None = None) -> GraphFile:
    if kind == "GraphDef":
        return GraphFile(kind, message, [_BareGraph(message)], outline)
    metas = list(message.meta_graphs) if kind == "SavedModel" else [message]
    if not metas or not all(meta.HasField("graph_def") for meta in metas):
        raise TruncatedError(f"the {kind} has no graph, so the file is probably truncated; fetch it again.")
    return GraphFile(kind, message, metas, outline)


def bodies(graph: Message) -> Iterator[tuple[Message | None, Sequence[Message]]]:
    """A GraphDef's top-level nodes, with None, and then each FunctionDef with its nodes."""
    yield None, graph.node
    for function in graph.library.function:
        yield function, function.node_def


class _BareGraph:
    """An empty MetaGraphDef around a GraphDef. A real one would need a copy of the graph."""

    def __init__(self, graph: Message) -> None:
        self.graph_def = graph
        self._empty = message_class("graph", "MetaGraphDef")()

    def __getattr__(self, name: str) -> object:
        return getattr(self._empty, name)


def _parse_text(source: Source, kind: Kind) -> GraphFile:
    require_text_size(source.size)
    skipped: set[str] = set()
    message = parse_text("graph", kind, source.read(0, source.size), skipped=skipped)
    if kind == "GraphDef" and message.node and not any(node.op for node in message.node):
        raise DataLossError("no node has an op, so this text is not a TensorFlow graph.")
    return from_message(kind, message)._replace(skipped_fields=skipped)


def _parse_binary(source: Source, kind: Kind, outline: Outline | None, in_parts: bool) -> Iterator[Message]:
    try:
        if outline is None:
            yield parse("graph", kind, source.read(0, source.size))
            return
        parts = outline.parts(message_class("graph", kind).DESCRIPTOR)
        for data in parts if in_parts else [b"".join(parts)]:
            yield parse("graph", kind, memoryview(data))
    except TruncatedError:
        raise
    except DataLossError as error:
        for _ in Scanner(source).fields():  # Raises if the last field is cut off.
            pass
        raise DataLossError(
            f"the file starts as a {kind} but is damaged further on, or nests messages deeper than the limit "
            f"of {MAX_NESTING}. Fetch it again, in binary mode."
        ) from error
