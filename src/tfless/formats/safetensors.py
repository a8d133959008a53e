"""safetensors: a uint64 length, a JSON header of that length, then the tensors' little-endian bytes.

The header maps each name to {"dtype", "shape", "data_offsets": [start, end]}. There are no checksums.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import DataLossError, Error, ResourceExhaustedError, UnimplementedError
from tfless.formats.base import Found, Job, Options, find_file
from tfless.storage.location import Location
from tfless.storage.source import Source
from tfless.tensors.pieces import Piece, Spec, make_spec
from tfless.tensors.stored import StoredFile

FORMAT = "safetensors file"
MAX_HEADER_BYTES = 100_000_000  # The safetensors library's limit.
_METADATA = "__metadata__"


def recognise(source: Source) -> bool:
    head = source.head(10)
    return head[8:9] == b"{" and not any(head[5:8])


def find(location: Location) -> Found | None:
    return find_file(location, recognise)


def open(found: Found, options: Options) -> SafetensorsFile:
    return SafetensorsFile(found.main.open(), options.verify)


class SafetensorsFile(StoredFile):
    format = FORMAT
    holds_objects = False

    def __init__(self, source: Source, verify: bool) -> None:
        super().__init__(source.name, source, verify)
        (size,) = struct.unpack("<Q", source.read(0, 8))
        source.require(8 + size)
        _require_header_fits(size, source.name)
        self._start = 8 + size
        self._specs: dict[tuple[Any, ...], Spec] = {}
        try:
            self._header = json.loads(source.read(8, size), object_pairs_hook=_unique)
            self.metadata = {key: str(value) for key, value in (self._header.pop(_METADATA, 0) or {}).items()}
            self._end = self._start + _data_size(self._header)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise DataLossError(f"the safetensors header is damaged: {error}", path=source.name) from error

    def survey(self) -> tuple[Iterable[str], list[Error]]:
        extra = self.sources[0].size - self._end
        reason = (
            f"{extra:,} bytes follow the last tensor, so the file was appended to or its header is wrong."
        )
        return self.names, [DataLossError(reason, path=self.path)] if extra > 0 else []

    def explain(self, error: Error) -> Error:
        try:
            self.sources[0].require(self._end)
        except Error as whole_shortfall:
            return whole_shortfall.about(tensor=error.tensor)
        return super().explain(error)

    def _names(self) -> Iterable[str]:
        return list(self._header)

    def _find(self, name: str) -> Spec | None:
        entry = self._header.get(name)
        if entry is None:
            return None
        key = entry["dtype"], *entry["shape"]
        if key not in self._specs:
            try:
                if key[0] not in dtypes.BY_SAFETENSORS_NAME:
                    raise UnimplementedError(f"its dtype {key[0]!r} is not supported.")
                self._specs[key] = make_spec(dtypes.BY_SAFETENSORS_NAME[key[0]], key[1:])
            except Error as error:
                raise error.about(path=self.path, tensor=name) from None
        return self._specs[key]

    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        start, end = self._header[name]["data_offsets"]
        if end - start != spec.nbytes:
            raise DataLossError(
                f"it has {end - start:,} bytes, but its dtype and shape take {spec.nbytes:,}."
            )
        return (Piece(self.sources[0], self._start + start, spec.nbytes),)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a name occurs twice")
    return found


def _data_size(header: dict[str, Any]) -> int:
    """Check the entries' types, and that their bytes follow one another with no gap or overlap."""
    kinds = {type(number) for entry in header.values() for number in entry["shape"] + entry["data_offsets"]}
    if kinds - {int} or {type(entry["dtype"]) for entry in header.values()} - {str}:
        raise ValueError("a dtype, shape or offset has the wrong type")
    position = 0
    for start, end in sorted(entry["data_offsets"] for entry in header.values()):
        if start != position or end < start:
            raise ValueError(f"the tensors overlap or leave a gap at byte {position:,} of the data")
        position = end
    if position >> 63:
        raise ValueError("an offset is impossible")
    return position


def _require_header_fits(size: int, path: str | None = None) -> None:
    if size > MAX_HEADER_BYTES:
        raise ResourceExhaustedError(
            f"a header of {size:,} bytes is past safetensors' limit of {MAX_HEADER_BYTES:,}.", path=path
        )


def holds(dtype: DType) -> bool:
    return _name_of(dtype) is not None


def accepts_name(name: str) -> bool:
    return name != _METADATA


def _name_of(dtype: DType) -> str | None:
    return (dtypes.BY_NAME[dtype.array_name] if dtype.is_quantized else dtype).safetensors_name


def write(job: Job, sink: BinaryIO) -> None:
    from tfless.formats.stored_bytes import encoded

    # Widest first, so that every tensor is aligned for whoever maps the file.
    specs = sorted(((name, job.file.spec(name)) for name in job.names), key=lambda item: -item[1].dtype.size)
    header: dict[str, Any] = {_METADATA: dict(job.file.metadata)} if job.file.metadata else {}
    offset = 0
    for name, (dtype, shape, nbytes) in specs:
        header[name] = {"dtype": _name_of(dtype), "shape": shape, "data_offsets": (offset, offset + nbytes)}
        offset += nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    _require_header_fits(len(text))
    sink.write(struct.pack("<Q", len(text)) + text)
    for _, chunks in encoded(job._replace(names=[name for name, _ in specs])):
        sink.writelines(chunks)
