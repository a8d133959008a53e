"""Model: one graph, with what was saved around it. Loading one runs nothing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any, get_args

from tfless import ops
from tfless.errors import DataLossError, InvalidArgumentError, InvalidTypeError, letting_go
from tfless.formats.graphdef.file import GraphFile, bodies, from_message, read_graph_file
from tfless.formats.graphdef.sniff import Kind, sniff
from tfless.formats.table import FOLDER_MARKS
from tfless.graph.nodes import Node, not_among
from tfless.graph.signatures import Signature, read_signature
from tfless.locate import find_graph
from tfless.proto.schema import Message, adopt, is_message, parse
from tfless.storage.location import Location
from tfless.storage.paths import PathLike, StorageOptions, as_location
from tfless.storage.source import BytesSource

# A larger file keeps its large constants on disk until they are asked for.
IN_MEMORY_BYTES = 16 << 20

# Where a SavedModel names its set-up op. It is no signature that can be called.
INIT_OP_SIGNATURE = "__saved_model_init_op"


class _Signatures(dict[str, Signature]):
    def __missing__(self, name: str) -> Signature:
        raise not_among("signature", name, self)


class Model:
    """A GraphDef, a MetaGraph, or one tag set of a SavedModel or Hub module.

    `producer` is the GraphDef version of the writer; `tensorflow_version` is its release, if recorded.
    `folder` is a SavedModel's. `meta_graph` is the message underneath, where a large constant may be only a
    reference to its place on disk; `to_message` gives one without those.
    """

    def __init__(self, file: GraphFile, meta_graph: Message, place: Location | None) -> None:
        self.file = file
        self.meta_graph = meta_graph
        self.place = place
        self.path = str(place) if place else None
        self.folder = place.parent if place and file.kind == "SavedModel" else None
        info, versions = meta_graph.meta_info_def, meta_graph.graph_def.versions
        self.tags = tuple(sorted(info.tags))
        self.tensorflow_version: str | None = info.tensorflow_version or None
        self.tensorflow_git_version: str | None = info.tensorflow_git_version or None
        self.producer: int = versions.producer
        self.min_consumer: int = versions.min_consumer
        self.has_objects: bool = file.kind == "SavedModel" and meta_graph.HasField("object_graph_def")
        self._op_defs: dict[str, Message | None] = {}

    def __repr__(self) -> str:
        if self.tags:
            return f"<Model {self.path!r}: {self.kind}, tags {list(self.tags)}>"
        return f"<Model {self.path!r}: {self.kind}>"

    def save(
        self,
        path: PathLike,
        *,
        overwrite: bool = False,
        text: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write the model, with every tag set of its file. Large constants stream from where they are.

        A SavedModel becomes a folder with its variables and assets, unless `path` ends in .pb or .pbtxt:
        that gets the graph's file alone. The form is text if `text`, or by default if the name says so.
        """
        from tfless.graph.saving import save_graph

        target = as_location(path, storage_options)
        save_graph(self.file, self.folder, target, overwrite=overwrite, text=text)

    def edited(self, edit: Callable[[Message], object]) -> Model:
        """A new Model. `edit` is given a copy of `meta_graph`, to change in place."""
        index = next(at for at, meta in enumerate(self.file.meta_graphs) if meta is self.meta_graph)
        file = self.file.copy()
        edit(file.meta_graphs[index])
        return Model(file, file.meta_graphs[index], self.place)

    def to_message(self) -> Message:
        """A copy of the file's GraphDef, MetaGraphDef or SavedModel, with every constant in it."""
        from tfless.proto.writing import MessageWriter

        data = bytearray()
        for chunk in MessageWriter(self.file.message, self.file.outline).chunks():
            data += chunk
        return parse("graph", self.file.kind, memoryview(data))

    @cached_property
    def kind(self) -> str:
        """One of "GraphDef", "MetaGraph", "TF1 SavedModel", "TF2 SavedModel" and "TF1 Hub module"."""
        if self.file.kind != "SavedModel":
            return self.file.kind.replace("MetaGraphDef", "MetaGraph")
        if self.has_objects:
            return "TF2 SavedModel"
        is_module = self.folder and (self.folder / "tfhub_module.pb").is_file()
        return "TF1 Hub module" if is_module else "TF1 SavedModel"

    @property
    def tag_sets(self) -> list[tuple[str, ...]]:
        """The tags of every graph in the file, this one's among them."""
        return [tuple(sorted(meta.meta_info_def.tags)) for meta in self.file.meta_graphs]

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        stored = self.meta_graph.signature_def
        return _Signatures((name, read_signature(stored[name])) for name in sorted(stored))

    @cached_property
    def nodes(self) -> list[Node]:
        """The top-level nodes and then those of each function, in the file's order."""
        nodes = []
        for function, protos in bodies(self.meta_graph.graph_def):
            name = function.signature.name if function else None
            nodes += [Node(self, proto, name) for proto in protos]
        return nodes

    @cached_property
    def functions(self) -> Mapping[str, Message]:
        """The library's FunctionDefs by name."""
        return {function.signature.name: function for function in self.meta_graph.graph_def.library.function}

    @cached_property
    def assets(self) -> list[str]:
        """The files that the graph expects in the model's `assets` folder."""
        return sorted({asset.filename for asset in self.asset_defs})

    @cached_property
    def asset_defs(self) -> list[Message]:
        """An AssetFileDef for each tensor that a loader feeds with the path of an asset."""
        stored = list(self.meta_graph.asset_file_def)
        if not stored and (collection := self.meta_graph.collection_def.get("saved_model_assets")):
            stored = [self.parse("AssetFileDef", item.value) for item in collection.any_list.value]
        return stored

    @cached_property
    def writer_ops(self) -> Mapping[str, Message]:
        """The OpDefs that the writer saved with the graph: its `stripped_op_list`."""
        return {op.name: op for op in self.meta_graph.meta_info_def.stripped_op_list.op}

    def op_def(self, op: str) -> Message | None:
        """What `op` means here: a function of the model, else the newest release's op, else the writer's."""
        if op not in self._op_defs:
            self._op_defs[op] = self._look_up(op)
        return self._op_defs[op]

    def is_custom(self, op: str) -> bool:
        """Whether `op` is neither in any known release nor one of the model's functions."""
        return op not in self.functions and not ops.releases_with(op)

    def deprecation_advice(self, op: str) -> str:
        """What TensorFlow says to use instead of `op`, if the writer or a release recorded that."""
        for op_def in (self.writer_ops.get(op), self.op_def(op)):
            if op_def is not None and op_def.deprecation.explanation:
                return str(op_def.deprecation.explanation)
        return ""

    def parse(self, name: str, data: bytes) -> Message:
        """Decode an item of one of the graph's collections."""
        try:
            return parse("graph", name, data)
        except DataLossError as error:
            raise error.about(path=self.path) from None

    def _look_up(self, op: str) -> Message | None:
        if op in self.functions:
            return self.functions[op].signature
        if found := ops.registry().get(op) or self.writer_ops.get(op):
            return found
        older = ops.releases_with(op)
        return ops.registry(older[-1])[op] if older else None


def load_all(path: Any, *, storage_options: StorageOptions = None) -> list[Model]:
    """A Model for each tag set. `path` is as for `load`."""
    file, place = _read(path, storage_options)
    return [Model(file, meta, place) for meta in file.meta_graphs]


def load(
    path: Any, tags: str | Collection[str] | None = None, *, storage_options: StorageOptions = None
) -> Model:
    """The graph at `path`. Of several, the one with `tags`; by default, the one meant for serving.

    In place of a path, this takes a GraphDef, MetaGraphDef or SavedModel (a message or its bytes), a
    `tf.Graph` or a Model.
    """
    if isinstance(path, Model) and tags is None:
        return path
    file, place = _read(path, storage_options)
    main = Model(file, file.main_graph(), place)
    if tags is None:
        return main
    wanted = _tag_set(tags)
    if wanted not in main.tag_sets:
        known = " and ".join(repr(",".join(tag_set)) for tag_set in main.tag_sets)
        raise InvalidArgumentError(
            f"no graph has the tags {','.join(wanted)!r}; the file has {known}", path=main.path
        )
    return Model(file, file.meta_graphs[main.tag_sets.index(wanted)], place)


def _tag_set(tags: object) -> tuple[str, ...]:
    names = tags.replace(",", " ").split() if isinstance(tags, str) else tags
    if isinstance(names, Collection) and all(isinstance(name, str) for name in names):
        return tuple(sorted(set(names)))
    raise InvalidTypeError(f"give tags as a string such as 'serve,gpu' or a list of strings, not {tags!r}")


@letting_go
def _read(path: Any, storage_options: StorageOptions) -> tuple[GraphFile, Location | None]:
    if isinstance(path, Model):
        return path.file, path.place
    if hasattr(path, "as_graph_def"):
        path = path.as_graph_def()
    if _is_content(path):
        return read_graph_file(BytesSource(bytes(path)), in_place=False), None
    for kind in get_args(Kind):
        if is_message(path, kind):
            return from_message(kind, adopt("graph", kind, path)), None
    given = as_location(path, storage_options, FOLDER_MARKS)
    place = find_graph(given)
    with closing(place.open()) as source:
        file = read_graph_file(source, in_place=source.size > IN_MEMORY_BYTES)
    return file._replace(given_path=given), place


def _is_content(given: object) -> bool:
    if isinstance(given, bytes):
        # It may also be a path, but that has no line feed: the tag of a node's name.
        return b"\n" in given or sniff(BytesSource(given)) is not None
    return isinstance(given, bytearray | memoryview)
