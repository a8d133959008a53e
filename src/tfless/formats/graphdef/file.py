"""Parsing a graph's file, and explaining why one does not parse."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tfless.errors import DataLossError, Error, TruncatedError
from tfless.formats.foreign import identify
from tfless.formats.graphdef.outline import Outline
from tfless.formats.graphdef.sniff import Kind, sniff
from tfless.proto.deferred import DeferredTensors
from tfless.proto.schema import Message, message_class, parse
from tfless.proto.wire import MAX_NESTING, Scanner
from tfless.storage.location import Location
from tfless.storage.source import Source

# Ops that make or read a variable. A function traced from Python can read one that it does not make.
VARIABLE_OPS = frozenset(
    ("Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather", "ResourceGatherNd")
)

_AS_TEXT = "Use binary mode: handling a graph as text, as an editor or Git's autocrlf does, also causes this."


class GraphFile(NamedTuple):
    """A file's message. `meta_graphs` has at least one MetaGraphDef; a bare GraphDef is put in one."""

    kind: Kind
    message: Message
    meta_graphs: Sequence[Message]
    outline: DeferredTensors | None = None  # Where the large tensors are, if not in the message.
    skipped_fields: Collection[str] = ()  # Names in a text file that the schemas lack.
    given_path: Location | None = None  # What led to the file. A run's folder means its latest step.

    def copy(self) -> GraphFile:
        """One whose messages can be edited without changing these."""
        message = type(self.message)()
        message.CopyFrom(self.message)
        return self._replace(message=message, meta_graphs=from_message(self.kind, message).meta_graphs)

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
    form = sniff(source)
    try:
        if form is None:
            raise DataLossError(
                "the file is not a GraphDef, MetaGraph or SavedModel, in binary or text form, or its first "
                "bytes are damaged, as by being saved or transferred as text."
            )
        if form.is_text:
            yield _parse_text(source, form.kind)
            return
        outline = Outline(source) if in_place else None
        for message in _parse_binary(source, form.kind, outline, in_parts and form.kind == "GraphDef"):
            yield from_message(form.kind, message, outline)
    except DataLossError as error:
        is_text = form is not None and form.is_text
        if not is_text and (cause := identify(source)):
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
    from tfless.proto.text import parse_text, require_text_size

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
        if not in_parts:
            yield parse("graph", kind, b"".join(parts))
            return
        for data in parts:
            yield parse("graph", kind, memoryview(data))
    except DataLossError as error:
        cut = error if isinstance(error, TruncatedError) else _truncation(source)
        if cut is not None:
            raise TruncatedError(f"{cut.reason} {_AS_TEXT}") from None
        raise DataLossError(
            f"the file starts as a {kind} but is damaged further on, or nests messages deeper than the limit "
            f"of {MAX_NESTING}. Fetch it again. {_AS_TEXT}"
        ) from error


def _truncation(source: Source) -> TruncatedError | None:
    try:
        for _ in Scanner(source).fields():
            pass
    except DataLossError as error:
        return error if isinstance(error, TruncatedError) else None
    return None
