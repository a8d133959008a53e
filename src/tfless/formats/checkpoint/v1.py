"""Reading V1 checkpoints ("tensor slices"), which TensorFlow wrote until late 2016.

Each file is a table. The empty key lists the file's tensors and their slices. Each slice is stored under
its slice key as SavedTensorSlices{2: SavedSlice{3: TensorProto}}, with only the value field set. The
table's block CRCs are the only checksums.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import NamedTuple

from tfless.dtypes import DType
from tfless.errors import DataLossError, Error, MissingFileError
from tfless.formats.checkpoint.files import CheckpointFiles
from tfless.formats.checkpoint.header import check_version, read_spec, to_key, to_name
from tfless.formats.checkpoint.sliced import SlicedFile
from tfless.formats.checkpoint.slices import Slice, read_slice, whole_slice
from tfless.formats.checkpoint.string_regions import KEPT_FROM_BYTES
from tfless.formats.checkpoint.table import Handle, Table, Values
from tfless.formats.checkpoint.v1_values import locate_values
from tfless.proto.schema import Message, parse
from tfless.tensors.checksums import PendingChecks, require_damage
from tfless.tensors.pieces import Array, Part, Piece, Spec
from tfless.tensors.roles import Roles
from tfless.tensors.threads import gather

_RECENT = 4
_WHOLE_AXIS = b"\n\0"  # An extent with neither start nor length.


class _Listing(NamedTuple):
    """What one shard's header says of a tensor."""

    table: Table
    tensor: Message


class _Found(NamedTuple):
    spec: Spec
    pieces: Sequence[Piece]


class SliceTables(SlicedFile):
    format = "V1 checkpoint"
    has_checksums = True

    def __init__(self, files: CheckpointFiles, verify: bool, opened: Table | None = None) -> None:
        sources = [opened.source] if opened else [location.open() for location in files.tables]
        super().__init__(str(files), sources[0], verify)
        self.files = files
        self.sources = sources
        self._listed: dict[str, list[_Listing]] = defaultdict(list)
        self._lost: list[Error] = []  # Of shards whose tensors are unknown.
        for source in sources:
            try:
                self._add_shard(opened or Table(source))
            except MissingFileError:
                reason = (
                    "this shard is missing, and with it the names of its tensors. Copy it beside the others."
                )
                self._lost.append(MissingFileError(reason, path=source.name))
            except Error as error:
                self._lost.append(require_damage(error.about(path=source.name)))
        if len(self._lost) == len(sources):
            raise self._lost[0]
        # Names come in any order, so where the values of every plain block lie is kept. A compressed block
        # or a list of slices may hold the values themselves, so only the last few of those are.
        self._plain_blocks: dict[tuple[Table, Handle], Values] = {}
        self._scan = lru_cache(maxsize=_RECENT)(_scan_block)
        self._partitions: dict[str, _Found] = {}
        self._located: dict[str, Sequence[Piece]] = {}

    def _add_shard(self, table: Table) -> None:
        block = table.block_of(b"")
        if block is not None:
            table.check(block)
            values = table.values_in_place(block)
        if block is None or b"" not in values.ranges:
            raise DataLossError("the table has no checkpoint header.")
        header = values.ranges[b""]
        meta = parse("checkpoint", "SavedTensorSlices", values.source.read(header.start, len(header))).meta
        check_version(meta.versions, table.source.name)
        for tensor in meta.tensor:
            self._listed[to_name(tensor.name)].append(_Listing(table, tensor))

    def _names(self) -> Iterable[str]:
        self._require_all_shards()
        return self._listed

    def survey(self) -> tuple[Iterable[str], list[Error]]:
        return sorted(self._listed), list(self._lost)

    def _require_all_shards(self, tensor: str | None = None) -> None:
        for error in self._lost:
            raise type(error)(error.reason, path=error.path, tensor=tensor)

    def _find(self, name: str) -> Spec | None:
        if known := self._partitions.get(name):
            return known.spec
        if name not in self._listed:
            self._require_all_shards(name)
            return None
        spec = self._stated_spec(name)
        if spec.dtype.is_object:
            try:
                return spec._replace(nbytes=sum(piece.size for piece in self._pieces(name, spec)))
            except Error as error:  # It still lists; reading it will say what is wrong.
                require_damage(error)
        return spec

    def _stated_spec(self, name: str) -> Spec:
        try:
            first, *others = [read_spec(tensor.type, tensor.shape, 0) for _, tensor in self._listed[name]]
            if others and set(others) != {first}:
                raise DataLossError(
                    "the shards disagree on its dtype or shape, so they are from different saves."
                )
        except Error as error:
            raise error.about(path=self.path, tensor=name) from None
        return first

    @cached_property
    def roles(self) -> Roles:
        from tfless.formats.checkpoint.roles import checkpoint_roles

        return checkpoint_roles(self.intact_specs()[0], None, self.files)

    def _read(self, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]:
        # Finding a tensor's values takes a request or two, so a remote file is searched on many threads.
        if threaded and (threads := self.tuning.threads):
            names = sorted({name for name, _ in parts if name in self._listed} - self._located.keys())
            step = len(names) // threads + 1
            gather(self._locate, [names[at : at + step] for at in range(0, len(names), step)], threads)
        return super()._read(parts, checks, threaded)

    def _locate(self, names: list[str]) -> None:
        with suppress(Error):  # Reading will meet it again, and explain it.
            for name in names:
                _, pieces = self.layout(name)
                if not all(piece.span for piece in pieces):
                    return  # Compressed blocks would stay in memory.
                self._located[name] = pieces

    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        if name in self._located:
            return self._located[name]
        if known := self._partitions.get(name):
            return known.pieces
        pieces = self._whole_piece(name, spec) or self._joined_pieces(name, spec)
        if spec.dtype.is_object:
            spec = spec._replace(nbytes=sum(piece.size for piece in pieces))
        if len(pieces) > 1 or (spec.dtype.is_object and spec.nbytes > KEPT_FROM_BYTES):
            self._partitions = dict([*self._partitions.items(), (name, _Found(spec, pieces))][-_RECENT:])
        return pieces

    def _whole_piece(self, name: str, spec: Spec) -> Sequence[Piece]:
        """Empty unless it has one slice, with no extents given: nearly every tensor, and nothing to join."""
        listing, *others = self._listed[name]
        slices = listing.tensor.slice
        if others or len(slices) != 1:
            return ()
        extents = slices[0].SerializeToString()
        if extents != _WHOLE_AXIS * len(spec.shape):
            return ()
        part = whole_slice(listing.tensor.name, spec.shape)
        return [self._piece(listing, extents, part, spec.dtype, is_whole=True)]

    def _joined_pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        tiles = self._join(name, spec)
        if tiles.gaps:
            self._require_all_shards(name)
        elif len(tiles) == 1:
            return [tiles[0]._replace(start=None, shape=None)]
        return tiles

    def _partitioned_names(self) -> Iterator[str]:
        for name, listings in self._listed.items():
            extents = [axis for _, tensor in listings for part in tensor.slice for axis in part.extent]
            if any(axis.HasField("length") for axis in extents):
                yield name

    def _slices(self, name: str) -> list[Slice]:
        return [
            read_slice(tensor.name, tuple(dim.size for dim in tensor.shape.dim), proto)
            for _, tensor in self._listed[name]
            for proto in tensor.slice
        ]

    def _slice_pieces(self, name: str, spec: Spec, slices: Sequence[Slice]) -> list[Piece]:
        listed = [(listing, proto) for listing in self._listed[name] for proto in listing.tensor.slice]
        return [
            self._piece(listing, proto.SerializeToString(), part, spec.dtype, is_whole=False)
            for (listing, proto), part in zip(listed, slices, strict=True)
        ]

    def _block(self, table: Table, block: Handle) -> Values:
        values = self._plain_blocks.get((table, block)) or self._scan(table, block)
        if values.span:
            self._plain_blocks[table, block] = values
        return values

    def _piece(self, listing: _Listing, extents: bytes, part: Slice, dtype: DType, is_whole: bool) -> Piece:
        table = listing.table
        block = table.block_of(part.key)
        try:
            values = block and self._block(table, block)
            if not values or part.key not in values.ranges:
                raise DataLossError(f"the header lists its slice {part}, but no values are stored for it.")
            return locate_values(values, part, dtype, listing.tensor.name, extents, is_whole)
        except Error as error:
            require_damage(error)
            if block:
                table.check(block)  # What was scanned is unverified, so damage is the likelier cause.
            raise error.about(path=table.source.name) from None

    def debug_entries(self) -> Iterator[tuple[bytes, Spec, int]]:
        """Each tensor with its number of slices."""
        for name, spec in self.specs().items():
            yield to_key(name), spec, sum(len(tensor.slice) for _, tensor in self._listed[name])


def _scan_block(table: Table, block: Handle) -> Values:
    return table.values_in_place(block)
