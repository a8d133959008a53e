"""Reading V2 checkpoints ("tensor bundles").

`P.index` is a table: a BundleHeaderProto under the empty key, then a BundleEntryProto for each tensor,
which points into one of the files `P.data-00000-of-0000N`. A partitioned tensor's entry lists slices
instead, and each slice has an entry of its own under a binary key.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, TypeVar

from tfless import dtypes
from tfless.errors import DataLossError, Error, UnimplementedError
from tfless.formats.checkpoint.bundle_index import Index, read_entry, read_header
from tfless.formats.checkpoint.diagnosis import Diagnosis, Stored
from tfless.formats.checkpoint.entries import usual_head
from tfless.formats.checkpoint.files import CheckpointFiles
from tfless.formats.checkpoint.header import read_spec, to_key
from tfless.formats.checkpoint.keys import GRAPH_KEY
from tfless.formats.checkpoint.object_graph import ObjectGraph
from tfless.formats.checkpoint.sliced import SlicedFile
from tfless.formats.checkpoint.slices import Slice, read_slice
from tfless.formats.checkpoint.string_regions import KEPT_FROM_BYTES
from tfless.formats.checkpoint.strings import StringDecoder, VariantDecoder
from tfless.formats.checkpoint.table import Table, unmask
from tfless.proto.schema import Message
from tfless.storage.source import Source
from tfless.tensors.checksums import require_damage
from tfless.tensors.file import Followup, Label
from tfless.tensors.pieces import BIG_ENDIAN_HOST, Piece, SimplePiece, Spec, make_spec
from tfless.tensors.roles import Roles
from tfless.tensors.stored import PINNED_FILES

if TYPE_CHECKING:
    from tfless.tensors.layers import Layer

Result = TypeVar("Result")

_WORTH_COLUMNS = 16  # Fewer tensors are quicker to look up one by one.


class Bundle(SlicedFile):
    format = "V2 checkpoint"
    has_checksums = True
    _graph_damage: Error | None = None

    def __init__(self, files: CheckpointFiles, table: Table, header: bytes, verify: bool) -> None:
        super().__init__(str(files), table.source, verify)
        self.files = files
        self._index = Index(table)
        self._kept_pieces: dict[str, Sequence[Piece]] = {}  # Those that are costly to find again.
        self._shards: dict[int, Source] = {}
        self._shards_by_name: dict[str | None, Source] = {}
        try:
            self._shard_count, self._big_endian = read_header(header)
        except Error as error:
            raise error.about(path=table.source.name) from None
        for shard in range(min(self._shard_count, PINNED_FILES)):
            self._shard(shard).pin()

    # The index.

    def _names(self) -> Iterable[str]:
        return self._index.entries()

    def survey(self) -> tuple[Iterable[str], list[Error]]:
        entries, problems = self._index.survey()
        return sorted(entries) if problems else self.names, problems

    def _find(self, name: str) -> Spec | None:
        try:
            entry = self._index.entry(name)
            return None if entry is None else self._spec(name, entry)
        except Error as error:
            raise error.about(path=self._index.source.name, tensor=name) from None

    def _all_specs(self) -> dict[str, Spec]:
        heads = self._index.heads()
        return {name: head.spec if (head := heads[name]) else self.spec(name) for name in self.names}

    def _spec(self, name: str, entry: bytes) -> Spec:
        if head := usual_head(entry):
            return head.spec
        fields = read_entry(entry)
        spec = read_spec(fields.dtype, fields.shape, fields.size)
        if spec.dtype.is_object and fields.slices:
            return spec._replace(nbytes=sum(piece.size for piece in self._pieces(name, spec)))
        return spec

    # The data.

    def simple_piece(self, name: str) -> SimplePiece | None:
        try:
            (heads, offsets, crcs), row = self._index.row(name)
            if (head := heads[row]) is None or self._big_endian != BIG_ENDIAN_HOST:
                return None
            return self._shards.get(head.shard) or self._shard(head.shard), offsets[row], crcs[row], head.spec
        except Error as error:
            require_damage(error.about(tensor=name))
            return None

    def simple_pieces(self, names: Sequence[str]) -> Iterable[SimplePiece | None]:
        columns = self._index.columns_of(names) if len(names) >= _WORTH_COLUMNS else None
        if columns is None or self._big_endian != BIG_ENDIAN_HOST:
            return super().simple_pieces(names)
        numbers = {head.shard for head in columns.heads if head}
        if not all(0 <= number < self._shard_count for number in numbers):
            return super().simple_pieces(names)
        shards = {number: self._shard(number) for number in numbers}
        return (
            (shards[head.shard], offset, crc, head.spec) if head else None
            for head, offset, crc in zip(*columns, strict=True)
        )

    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        if known := self._kept_pieces.get(name):
            return known
        try:
            fields = self._index.fields(name)
            pieces = self._join(name, spec) if fields.slices else [self._piece(spec, fields)]
        except Error as error:
            raise error.about(path=self._index.source.name) from None
        if fields.slices or (spec.dtype.is_object and spec.nbytes > KEPT_FROM_BYTES):
            self._kept_pieces[name] = pieces
        return pieces

    def _partitioned_names(self) -> Iterator[str]:
        entries, _ = self._index.survey()
        if not self._index.slice_entries():
            return
        for name, entry in entries.items():
            with suppress(DataLossError):
                if not usual_head(entry) and read_entry(entry).slices:
                    yield name

    def _stated_spec(self, name: str) -> Spec:
        fields = self._index.fields(name)
        return read_spec(fields.dtype, fields.shape, 0)

    def _slices(self, name: str) -> list[Slice]:
        fields = self._index.fields(name)
        key, shape = to_key(name), tuple(dim.size for dim in fields.shape.dim)
        return [read_slice(key, shape, proto) for proto in fields.slices]

    def _slice_pieces(self, name: str, spec: Spec, slices: Sequence[Slice]) -> list[Piece]:
        pieces = []
        for part in slices:
            entry = self._index.slice_entry(part.key)
            if entry is None:
                raise DataLossError(f"the index lists its slice {part} but has no entry for it.")
            stored = read_entry(entry)
            if (stored.dtype, tuple(dim.size for dim in stored.shape.dim)) != (spec.dtype.enum, part.shape):
                raise DataLossError(f"its slice {part} is stored with another dtype or shape.")
            piece = self._piece(make_spec(spec.dtype, part.shape, stored.size), stored)
            pieces.append(piece._replace(start=part.start, shape=part.shape))
        return pieces

    def _piece(self, spec: Spec, fields: Message) -> Piece:
        offset, size, crc = fields.offset, fields.size, unmask(fields.crc32c)
        if offset < 0 or size < 0 or (size != spec.nbytes and not spec.dtype.is_object):
            raise DataLossError(
                f"the index gives it {size:,} bytes at offset {offset:,}, but {spec.dtype.name} of shape "
                f"{list(spec.shape)} takes {spec.nbytes:,}."
            )
        shard = self._shard(fields.shard_id)
        offset = offset if size else 0  # An empty tensor's offset may be past the end.
        if spec.dtype is dtypes.STRING:
            return Piece(shard, offset, size, decoder=StringDecoder(crc, self._big_endian))
        if spec.dtype is not dtypes.VARIANT:
            return Piece(shard, offset, size, crc, big_endian=self._big_endian)
        if self._big_endian:
            raise UnimplementedError("a variant saved on a big-endian machine cannot be read.")
        return Piece(shard, offset, size, decoder=VariantDecoder(crc))

    def _shard(self, number: int) -> Source:
        if number not in self._shards:
            if not 0 <= number < self._shard_count:
                raise DataLossError(f"the index puts it in data file {number} of {self._shard_count}.")
            opened = self.files.data_file(number, self._shard_count).open()
            shard = self._shards_by_name.setdefault(opened.name, opened)
            self.sources.append(self._shards.setdefault(number, shard))
        return self._shards[number]

    def _identifying_sources(self) -> Sequence[Source]:
        return [self._index.source]

    def explain(self, error: Error) -> Error:
        shard = self._shards_by_name.get(error.path)
        return super().explain(error) if shard is None else self._diagnosis.explain(error, shard)

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self.files, self._stored_ranges())

    def _stored_ranges(self) -> Iterator[Stored]:
        entries, _ = self._index.survey()
        for entry in chain(entries.values(), self._index.slice_entries().values()):
            try:
                fields = read_entry(entry)
                shard = self._shard(fields.shard_id)
            except Error:
                continue
            if fields.size > 0 and fields.offset >= 0:
                is_raw = fields.dtype not in (dtypes.STRING.enum, dtypes.VARIANT.enum)
                yield Stored(shard, fields.offset, fields.size, unmask(fields.crc32c) if is_raw else None)

    def debug_entries(self) -> Iterator[tuple[bytes, Spec, int]]:
        """Every stored tensor and slice by raw key, as TensorFlow's `debug_string` has them."""
        named = [(to_key(name), entry) for name, entry in self._index.entries().items()]
        for key, entry in chain(self._index.slice_entries().items(), named):
            fields = read_entry(entry)
            if not fields.slices:
                yield key, read_spec(fields.dtype, fields.shape, fields.size), 1

    # The object graph.

    @property
    def index_names(self) -> Collection[str]:
        return (GRAPH_KEY,) if GRAPH_KEY in self else ()

    def object_graph(self) -> ObjectGraph | None:
        """None if the checkpoint is name-based."""
        return self._from_graph(ObjectGraph) if GRAPH_KEY in self else None

    def _from_graph(self, work: Callable[[bytes, Sequence[str]], Result]) -> Result:
        """`work` takes the object graph's bytes and the keys."""
        spec, pieces = self.layout(GRAPH_KEY)
        piece = pieces[0]
        try:
            if spec.shape or not isinstance(piece.decoder, StringDecoder):
                raise DataLossError("it should be one string.")
            return work(piece.decoder.scalar(piece.stored(), self.verifies), self.names)
        except Error as error:
            raise self.explain(error.about(tensor=GRAPH_KEY)) from None

    @cached_property
    def _graph_if_readable(self) -> ObjectGraph | None:
        # An index alone still lists. Without the graph, fewer tensors count as anything but weights.
        try:
            return self.object_graph()
        except Error as error:
            self._graph_damage = require_damage(error)
            return None

    @cached_property
    def roles(self) -> Roles:
        from tfless.formats.checkpoint.roles import checkpoint_roles

        roles = checkpoint_roles(self.intact_specs()[0], self._graph_if_readable, self.files)
        roles.damage = roles.damage or self._graph_damage
        return roles

    def labels(self) -> Mapping[str, Label]:
        graph = self._graph_if_readable
        if graph is None:
            names, _ = self.survey()
            return ObjectGraph(b"", list(names)).labels()
        if not graph.is_keras_2_model:
            return graph.labels()
        from tfless.formats.keras.objects import relabel

        return relabel(graph.labels(), self, graph, self.files.folder)

    def require_labels(self) -> None:
        graph = self._graph_if_readable or self.object_graph()  # Which says why, if it is damaged.
        if graph and graph.is_keras_2_model:
            from tfless.formats.keras.saved_model import SavedModel

            SavedModel(self.files.folder).records  # noqa: B018

    def layers(self) -> Sequence[Layer]:
        from tfless.formats.keras.objects import layers_of

        graph = self._graph_if_readable or self.object_graph()
        return layers_of(self, graph, self.files.folder) if graph else ()

    def follow_edit(self, kept: Mapping[str, str], altered: Collection[str]) -> Followup:
        from tfless.formats.checkpoint.object_pruning import follow_edit

        if GRAPH_KEY not in self:
            return super().follow_edit(kept, altered)
        return self._from_graph(partial(follow_edit, kept=kept, altered=altered))
