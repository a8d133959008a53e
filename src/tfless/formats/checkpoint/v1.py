"""Reading V1 checkpoints ("tensor slices"), which TensorFlow wrote until late 2016.

Each file is a table. The empty key lists the file's tensors and their slices. Each slice is stored under
its slice key as SavedTensorSlices{2: SavedSlice{3: TensorProto}}, with only the value field set. The
table's block CRCs are the only checksums.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import DataLossError, Error, MissingFileError
from tfless.formats.checkpoint.files import CheckpointFiles
from tfless.formats.checkpoint.header import check_version, read_spec, to_key, to_name
from tfless.formats.checkpoint.slices import Slice, check_cover, read_slice
from tfless.formats.checkpoint.table import Handle, Table, Values
from tfless.proto.schema import Message, parse
from tfless.proto.tensor import VALUE_FIELDS, to_array
from tfless.proto.wire import BYTES, Scanner, bytes_header
from tfless.storage.source import Source
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.file import Part
from tfless.tensors.pieces import Array, Decoder, Piece, Shape, Spec
from tfless.tensors.stored import StoredFile
from tfless.tensors.threads import gather
from tfless.tensors.tiles import Tiles

_RECENT = 4


class SliceTables(StoredFile):
    format = "V1 checkpoint"
    has_checksums = True

    def __init__(self, files: CheckpointFiles, verify: bool, opened: Table | None = None) -> None:
        sources = [opened.source] if opened else [location.open() for location in files.tables]
        super().__init__(str(files), sources[0], verify)
        self.sources = sources
        self._listed: dict[str, list[tuple[Table, Message]]] = defaultdict(list)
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
                self._lost.append(error.about(path=source.name))
        if len(self._lost) == len(sources):
            raise self._lost[0]
        # Names come in any order, so where the values of every plain block lie is kept. A compressed block
        # or a list of slices may hold the values themselves, so only the last few of those are.
        self._plain_blocks: dict[tuple[Table, Handle], Values] = {}
        self._scan = lru_cache(maxsize=_RECENT)(_scan_block)
        self._partitions: dict[str, tuple[Spec, Tiles]] = {}
        self._located: dict[str, Sequence[Piece]] = {}

    def _add_shard(self, table: Table) -> None:
        block = table.block_of(b"")
        values = None if block is None else table.values_in_place(_checked(table, block))
        header = values and values.ranges.get(b"")
        if values is None or header is None:
            raise DataLossError("the table has no checkpoint header.")
        meta = parse("checkpoint", "SavedTensorSlices", values.source.read(header.start, len(header))).meta
        check_version(meta.versions, table.source.name)
        for tensor in meta.tensor:
            self._listed[to_name(tensor.name)].append((table, tensor))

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
            return known[0]
        if name not in self._listed:
            self._require_all_shards(name)
            return None
        try:
            first, *others = (read_spec(tensor.type, tensor.shape, 0) for _, tensor in self._listed[name])
            if any(other != first for other in others):
                raise DataLossError(
                    "the shards disagree on its dtype or shape, so they are from different saves."
                )
        except Error as error:
            raise error.about(path=self.path, tensor=name) from None
        if first.dtype.is_object:
            try:
                return first._replace(nbytes=sum(piece.size for piece in self._pieces(name, first)))
            except Error:  # It still lists; reading it will say what is wrong.
                return first
        return first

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
                pieces = self.layout(name)[1]
                if not all(piece.span for piece in pieces):
                    return  # Compressed blocks would stay in memory.
                self._located[name] = pieces

    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        if name in self._located:
            return self._located[name]
        if known := self._partitions.get(name):
            return known[1]
        slices = [
            (table, read_slice(tensor.name, spec.shape, proto))
            for table, tensor in self._listed[name]
            for proto in tensor.slice
        ]
        try:
            check_cover(spec.shape, [part for _, part in slices])
        except DataLossError:
            self._require_all_shards(name)
            raise
        pieces = [self._piece(table, part, spec.dtype) for table, part in slices]
        if len(pieces) == 1:
            return [pieces[0]._replace(start=None, shape=None)]
        if spec.dtype.is_object:
            spec = spec._replace(nbytes=sum(piece.size for piece in pieces))
        tiles = Tiles(pieces)
        self._partitions = dict([*self._partitions.items(), (name, (spec, tiles))][-_RECENT:])
        return tiles

    def _block(self, table: Table, block: Handle) -> Values:
        values = self._plain_blocks.get((table, block)) or self._scan(table, block)
        if values.span:
            self._plain_blocks[table, block] = values
        return values

    def _piece(self, table: Table, part: Slice, dtype: DType) -> Piece:
        block = table.block_of(part.key)
        try:
            values = block and self._block(table, block)
            if not values or part.key not in values.ranges:
                raise DataLossError(f"the header lists its slice {part}, but no values are stored for it.")
            return _locate_values(values, part, dtype)
        except Error as error:
            if block:
                table.check(block)  # What was scanned is unverified, so damage is the likelier cause.
            raise error.about(path=table.source.name) from None

    def debug_entries(self) -> Iterator[tuple[bytes, Spec, int]]:
        """Each tensor with its number of slices."""
        for name, spec in self.specs().items():
            yield to_key(name), spec, sum(len(tensor.slice) for _, tensor in self._listed[name])


def _checked(table: Table, block: Handle) -> Handle:
    table.check(block)
    return block


def _scan_block(table: Table, block: Handle) -> Values:
    return table.values_in_place(block)


def _locate_values(values: Values, part: Slice, dtype: DType) -> Piece:
    start, end = values.ranges[part.key].start, values.ranges[part.key].stop
    wanted, count = VALUE_FIELDS[dtype], math.prod(part.shape)
    if wanted.encoding == "raw" and (size := count * dtype.size):
        # TensorFlow puts the packed values last, so the two headers before them are known in advance.
        inner_header = bytes_header(wanted.number, size)
        headers = bytes_header(3, len(inner_header) + size) + inner_header
        if (at := end - size - len(headers)) >= start and values.source.read(at, len(headers)) == headers:
            return Piece(
                values.source, end - size, size, values.crc, values.span, start=part.start, shape=part.shape
            )
    scanner = Scanner(values.source, buffer_size=512)
    for number in (2, 3):
        inner = [field for field in scanner.fields(start, end) if field[:2] == (number, BYTES)]
        start, end = (inner[0].start, inner[0].end) if len(inner) == 1 else (end, end)
    piece = Piece(
        values.source, start, end - start, values.crc, values.span, start=part.start, shape=part.shape
    )
    first = next(scanner.fields(start, end), None)
    if wanted.encoding == "bytes" or not first or (*first[:2], first.end) != (wanted.number, BYTES, end):
        return piece._replace(decoder=_MessageDecoder())
    piece = piece._replace(offset=first.start, size=end - first.start)
    if wanted.encoding == "varint":
        return piece._replace(decoder=_VarintDecoder())
    if piece.size != count * dtype.size:
        raise _wrong_count(piece.size // dtype.size, count)
    return piece


def _wrong_count(stored: int, wanted: int) -> DataLossError:
    return DataLossError(f"{stored:,} values are stored where its shape calls for {wanted:,}.")


class _VarintDecoder(Decoder):
    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        from tfless.proto.varints import read_varints

        carrier = dtypes.BY_NAME["uint16"] if dtype.is_floating else dtype  # 16-bit floats as bit patterns.
        return read_varints(stored, math.prod(shape), carrier.numpy).view(dtype.numpy).reshape(shape)

    def check(self, stored: Source, dtype: DType, shape: Shape) -> None:
        from tfless.proto.varints import iter_varints

        if max((end for _, end in iter_varints(stored, math.prod(shape))), default=0) != stored.size:
            raise DataLossError("more values are stored than its shape calls for.")


class _MessageDecoder(Decoder):
    """Strings, empty tensors, and numbers that a writer did not pack into one field."""

    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        proto = parse("tensor", "TensorProto", stored.read(0, stored.size))
        count = len(getattr(proto, VALUE_FIELDS[dtype].name)) // (2 if dtype.is_complex else 1)
        if count != math.prod(shape):
            raise _wrong_count(count, math.prod(shape))
        proto.ClearField("tensor_content")
        proto.ClearField("tensor_shape")
        proto.tensor_shape.dim.add(size=count)
        proto.dtype = dtype.enum
        return to_array(proto).reshape(shape)

    def check(self, stored: Source, dtype: DType, shape: Shape) -> None:
        if dtype is not dtypes.STRING:
            return super().check(stored, dtype, shape)
        count = sum(field[:2] == (VALUE_FIELDS[dtype].number, BYTES) for field in Scanner(stored).fields())
        if count != math.prod(shape):
            raise _wrong_count(count, math.prod(shape))
        return None
