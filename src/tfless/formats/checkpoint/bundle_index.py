"""A V2 index: its header, and each tensor's entry. It is searched until somebody lists it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import count, repeat
from typing import NamedTuple

from tfless.errors import DataLossError, Error
from tfless.formats.checkpoint.entries import Columns, Head, columns, usual_heads
from tfless.formats.checkpoint.header import check_version, to_key
from tfless.formats.checkpoint.table import REMEMBERED_TABLES, Entries, Table
from tfless.proto.schema import Message, message_class, parse
from tfless.tensors.checksums import require_damage

# Past this many look-ups, parsing the whole index once is cheaper than searching it again and again.
_SEARCHES_PER_BLOCK = 200
_FEW_ROWS = 100
_NO_ROW = -1  # The last of all the rows is blank.


class Header(NamedTuple):
    shard_count: int
    big_endian: bool


@lru_cache(maxsize=16)
def read_header(header: bytes) -> Header:
    fields = parse("checkpoint", "BundleHeaderProto", header)
    check_version(fields.version)
    if fields.endianness not in (0, 1):
        raise DataLossError(f"the byte order {fields.endianness} is unknown.")
    return Header(fields.num_shards, fields.endianness == 1)


def read_entry(entry: bytes) -> Message:
    try:
        return message_class("checkpoint", "BundleEntryProto").FromString(entry)
    except Exception:  # protobuf's DecodeError, which is slow to import.
        raise DataLossError("its index entry is malformed; a faulty tool wrote it.") from None


class _Parsed:
    """What has been worked out from an index so far. Files with the same index may share it."""

    entries: dict[str, bytes] | None = None
    slice_entries: Mapping[bytes, bytes] = {}
    heads: dict[str, Head | None] | None = None
    columns: Columns | None = None
    rows: Mapping[str, int] = {}  # Each name's, in the columns.


@lru_cache(maxsize=REMEMBERED_TABLES)
def _remembered(contents: bytes) -> _Parsed:
    return _Parsed()


class Index:
    def __init__(self, table: Table) -> None:
        self.source = table.source
        self._table = table
        self._searches_left = _SEARCHES_PER_BLOCK * len(table.blocks)
        self._single_rows = 0
        self._parsed = _Parsed() if table.contents is None else _remembered(table.contents)

    def entries(self) -> Mapping[str, bytes]:
        """Every tensor's entry, in the order of their keys."""
        if self._parsed.entries is None:
            self._parsed.entries = self._join(map(self._table.entries, self._table.blocks))
        return self._parsed.entries

    def survey(self) -> tuple[Mapping[str, bytes], list[Error]]:
        """The entries of the blocks that are sound, and what is wrong with the others."""
        if self._parsed.entries is not None:
            return self._parsed.entries, []
        blocks, problems = [], []
        for block in self._table.blocks:
            try:
                blocks.append(self._table.entries(block))
            except Error as error:
                problems.append(require_damage(error))
        entries = self._join(blocks)
        if not problems:
            self._parsed.entries = entries
        return entries, problems

    def slice_entries(self) -> Mapping[bytes, bytes]:
        """By key. They are known once the index has been listed or surveyed."""
        return self._parsed.slice_entries

    def entry(self, name: str) -> bytes | None:
        if self._parsed.entries is not None:
            return self._parsed.entries.get(name)
        key = to_key(name)
        return self._search(key) if key >= b"\1" else None

    def fields(self, name: str) -> Message:
        return read_entry(self.entry(name) or b"")

    def slice_entry(self, key: bytes) -> bytes | None:
        return self._parsed.slice_entries.get(key) or self._search(key)

    def heads(self) -> Mapping[str, Head | None]:
        if self._parsed.heads is None:
            entries = self.entries()
            self._parsed.heads = dict(zip(entries, usual_heads(entries.values()), strict=True))
        return self._parsed.heads

    def row(self, name: str) -> tuple[Columns, int]:
        """Columns that have this tensor, and its row in them. A name that is not there has no head."""
        table = self._parsed.columns or self._all_columns()
        if table is None:
            self._single_rows += 1
            entries = [self.entry(name) or b""]
            return columns(entries, usual_heads(entries)), 0
        return table, self._parsed.rows.get(name, _NO_ROW)

    def columns_of(self, names: Sequence[str]) -> Columns | None:
        """None if the index has not been listed."""
        parsed = self._parsed
        if parsed.entries is None:
            return None
        if table := parsed.columns or self._all_columns():
            rows = list(map(parsed.rows.get, names, repeat(_NO_ROW)))
            return Columns._make(list(map(column.__getitem__, rows)) for column in table)
        entries = list(map(parsed.entries.get, names, repeat(b"")))
        return columns(entries, list(map(parsed.heads.get, names)) if parsed.heads else usual_heads(entries))

    def _all_columns(self) -> Columns | None:
        """None while they would be waste: a large index may be gone through only once, or for one tensor."""
        parsed = self._parsed
        if parsed.entries is None or (self._table.contents is None and self._single_rows < _FEW_ROWS):
            return None
        parsed.rows = dict(zip(parsed.entries, count()))
        parsed.columns = columns([*parsed.entries.values(), b""], [*self.heads().values(), None])
        return parsed.columns

    def _join(self, blocks: Iterable[Entries]) -> dict[str, bytes]:
        keys: list[bytes] = []
        values: list[bytes] = []
        for block in blocks:
            if keys and block.keys and block.keys[0] <= keys[-1]:
                raise DataLossError("the table's blocks are out of order.", path=self.source.name)
            keys += block.keys
            values += block.values
        first_name = bisect_left(keys, b"\1")  # The header and the slices' keys sort before every name.
        self._parsed.slice_entries = {keys[at]: values[at] for at in range(first_name) if keys[at]}
        names = map(bytes.decode, keys[first_name:], repeat("utf-8"), repeat("surrogateescape"))
        return dict(zip(names, values[first_name:], strict=True))

    def _search(self, key: bytes) -> bytes | None:
        self._searches_left -= 1
        if self._searches_left == 0:
            self.survey()
        return self._table.get(key)
