"""safetensors: a uint64 length, a JSON header of that length, then the tensors' little-endian bytes.

The header maps each name to {"dtype", "shape", "data_offsets": [start, end]}. There are no checksums.
F4 holds two values a byte, the first in the low bits.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, BinaryIO

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import DataLossError, Error, ResourceExhaustedError, UnimplementedError
from tfless.formats.base import Found, Job, Options, find_file
from tfless.storage.location import Location
from tfless.storage.source import Source, truncated
from tfless.tensors.pieces import BIG_ENDIAN_HOST, Array, Decoder, Piece, Shape, SimplePiece, Spec, make_spec
from tfless.tensors.roles import Roles
from tfless.tensors.stored import StoredFile

FORMAT = "safetensors file"
MAX_HEADER_BYTES = 100_000_000  # The safetensors library's limit.
_METADATA = "__metadata__"
_FRAMEWORKS = ("pt", "tf", "flax", "mlx")  # transformers refuses a file whose `format` is none of these.
_F4 = dtypes.BY_NAME["float4_e2m1fn"]
_PACKED = {"F4": _F4, "F6_E2M3": dtypes.BY_NAME["float6_e2m3fn"], "F6_E3M2": dtypes.BY_NAME["float6_e3m2fn"]}
_DTYPES = dtypes.BY_SAFETENSORS_NAME | _PACKED
_PACKED_BITS = {dtype: int(name[1]) for name, dtype in _PACKED.items()}

# A tensor's start and end in the data, its dtype's name, and then its dimensions. The collector ignores a
# plain, flat tuple; with dicts or named tuples it doubles the time that a large header takes.
_Entry = tuple[Any, ...]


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
            header = json.loads(source.read(8, size), object_pairs_hook=_read_object)
            self.metadata = {key: str(value) for key, value in (header.pop(_METADATA, 0) or {}).items()}
            self._header: dict[str, _Entry] = header
            self._end = self._start + _data_size(header)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise DataLossError(f"the safetensors header is damaged: {error}", path=source.name) from error

    @cached_property
    def roles(self) -> Roles:
        """An export keeps its checkpoint's names."""
        from tfless.formats.checkpoint.name_roles import roles_from_names

        return roles_from_names(self.intact_specs()[0])

    def survey(self) -> tuple[Iterable[str], list[Error]]:
        extra = self.sources[0].size - self._end
        reason = (
            f"{extra:,} bytes follow the last tensor, so the file was appended to or its header is wrong."
        )
        return self.names, [DataLossError(reason, path=self.path)] if extra > 0 else []

    def explain(self, error: Error) -> Error:
        source = self.sources[0]
        if isinstance(error, DataLossError) and source.size < self._end:
            return truncated(source.name, source.size, self._end).about(tensor=error.tensor)
        return super().explain(error)

    def simple_piece(self, name: str) -> SimplePiece | None:
        entry = self._header.get(name)
        if entry is None or BIG_ENDIAN_HOST:
            return None
        start, end = entry[0], entry[1]
        spec = self._specs.get(entry[2:]) or self.spec(name)
        if not 0 < spec.nbytes == end - start or entry[2] in _PACKED:
            return None
        return self.sources[0], self._start + start, None, spec

    def _names(self) -> Iterable[str]:
        return self._header

    def _find(self, name: str) -> Spec | None:
        entry = self._header.get(name)
        if entry is None:
            return None
        key = entry[2:]
        if key not in self._specs:
            dtype, *shape = key
            try:
                if dtype not in _DTYPES:
                    raise UnimplementedError(f"its dtype {dtype!r} is not supported.")
                self._specs[key] = make_spec(_DTYPES[dtype], shape)
            except Error as error:
                raise error.about(path=self.path, tensor=name) from None
        return self._specs[key]

    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        start, end, *_ = self._header[name]
        bits = _stored_bits(spec)
        if 8 * (end - start) != bits:
            size = bits / 8 if bits % 8 else bits // 8
            raise DataLossError(f"it has {end - start:,} bytes, but its dtype and shape take {size:,}.")
        decoder = _Unpacker() if spec.dtype in _PACKED_BITS else None
        return (Piece(self.sources[0], self._start + start, end - start, decoder=decoder),)


class _Unpacker(Decoder):
    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        import numpy as np

        if dtype is not _F4:
            raise UnimplementedError("safetensors does not say how 6-bit values are laid out in its bytes.")
        pairs = np.frombuffer(stored.read(0, stored.size), np.uint8)
        return np.stack([pairs & 0xF, pairs >> 4], axis=1).view(dtype.numpy).reshape(shape)

    def check(self, stored: Source, dtype: DType, shape: Shape) -> None:
        """Any bits are valid."""


def _stored_bits(spec: Spec) -> int:
    return spec.nbytes * _PACKED_BITS.get(spec.dtype, 8)


def _read_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | _Entry:
    """A JSON object as an entry, if it has the fields of one."""
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("a name occurs twice")
    offsets = fields.get("data_offsets")
    if type(offsets) is not list:
        return fields
    start, end = offsets
    dtype, shape = fields["dtype"], fields["shape"]
    if type(dtype) is not str or type(shape) is not list or type(start) is not int or type(end) is not int:
        raise ValueError("a dtype, shape or offset has the wrong type")
    for size in shape:
        if type(size) is not int:
            raise ValueError("a dimension is not a whole number")
    return start, end, dtype, *shape


def _data_size(header: dict[str, _Entry]) -> int:
    """Check that these are all entries, and that their bytes follow one another with no gap or overlap."""
    if set(map(type, header.values())) - {tuple}:
        raise ValueError("a tensor has no dtype, shape and offsets")
    position = 0
    for start, end in map(itemgetter(0, 1), sorted(header.values())):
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
    if dtype is _F4:
        return "F4"
    return (dtypes.BY_NAME[dtype.array_name] if dtype.is_quantized else dtype).safetensors_name


def write(job: Job, sink: BinaryIO) -> None:
    from tfless.formats.stored_bytes import encoded

    # Widest first, so that every tensor is aligned for whoever maps the file.
    spec_of = job.file.spec
    names = sorted(job.names, key=lambda name: -spec_of(name).dtype.size)
    metadata = dict(job.file.metadata)
    if metadata.get("format") not in _FRAMEWORKS:
        metadata["format"] = "pt"  # The one under which transformers takes names and axes as they are.
    header: dict[str, Any] = {_METADATA: metadata}
    packed = set()
    offset = 0
    for name in names:
        dtype, shape, size = spec_of(name)
        if dtype is _F4:
            if size % 2:
                reason = "safetensors holds float4 values only in pairs. Cast it to a wider type."
                raise UnimplementedError(reason, path=job.file.path, tensor=name)
            size //= 2
            packed.add(name)
        header[name] = {"dtype": _name_of(dtype), "shape": shape, "data_offsets": (offset, offset + size)}
        offset += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    _require_header_fits(len(text))
    sink.write(struct.pack("<Q", len(text)) + text)
    packer = _Packer()
    for parts, chunks in encoded(job._replace(names=names)):
        if packed:
            named = zip(parts, chunks, strict=True)
            chunks = [packer.pack(chunk) if name in packed else chunk for (name, _), chunk in named]
        sink.writelines(chunks)


class _Packer:
    """Puts float4 values two to a byte. A chunk of a large tensor may end between the two."""

    _left_over = b""

    def pack(self, chunk: bytes | memoryview) -> bytes:
        import numpy as np

        data = self._left_over + chunk
        even = len(data) // 2 * 2
        self._left_over = data[even:]
        values = np.frombuffer(data, np.uint8, even)
        return (values[0::2] & 0xF | values[1::2] << 4).tobytes()
