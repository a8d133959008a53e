"""NumPy's .npz: a zip archive with a NAME.npy member for each array. Pickled arrays are never loaded.

A member is a header that gives dtype, order and shape, then the elements; zip's CRC-32 covers both.
"""

from __future__ import annotations

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import DataLossError, Error, InvalidTypeError, UnimplementedError
from tfless.formats.base import FileWriter, Found, Job, Options, WriteOptions, find_file
from tfless.storage.location import Location
from tfless.storage.source import Source, SourceIO
from tfless.tensors.checksums import mismatch
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Array, Decoder, Piece, Shape, Span, Spec, make_spec
from tfless.tensors.stored import StoredFile

if TYPE_CHECKING:
    import numpy as np

FORMAT = "npz file"
_MAX_HEADER = 10_000 + 12  # NumPy's own limit, after the magic and length.
_MAX_DEFLATE_EXPANSION = 1032
_STEP = 1 << 20


def recognise(source: Source) -> bool:
    head = source.head(30)
    if len(head) == 30 and head.startswith(b"PK\x03\x04"):
        name_size = int.from_bytes(head[26:28], "little")
        return source.head(30 + name_size).endswith(b".npy")
    return head.startswith(b"PK\x05\x06") and source.name.lower().endswith(".npz")


def find(location: Location) -> Found | None:
    return find_file(location, recognise)


def open(found: Found, options: Options) -> NpzFile:
    return NpzFile(found.main.open(), options.verify)


def writer(target: Location, tensors: TensorFile, options: WriteOptions) -> NpzWriter:
    return NpzWriter(target, tensors, options)


class _Header(NamedTuple):
    size: int
    dtype: np.dtype[Any]
    shape: Shape
    is_fortran: bool


class NpzFile(StoredFile):
    format = FORMAT
    has_checksums = True
    holds_objects = False

    def __init__(self, source: Source, verify: bool) -> None:
        super().__init__(source.name, source, verify)
        try:
            with zipfile.ZipFile(SourceIO(source)) as archive:
                members = [member for member in archive.infolist() if not member.filename.endswith("/")]
                _check_count(source, archive)
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            reason = f"the npz file is truncated or damaged ({error}). Fetch it again."
            raise DataLossError(reason, path=source.name) from error
        self._members = {member.filename.removesuffix(".npy"): member for member in members}
        if len(self._members) != len(members):
            raise DataLossError("a name occurs twice in the archive.", path=source.name)
        self._described: dict[str, tuple[Spec, Piece]] = {}
        self._has_sound_names = False

    def _names(self) -> Iterable[str]:
        return self._members

    def _find(self, name: str) -> Spec | None:
        if name not in self._members:
            self._check_names()
            return None
        if name not in self._described:
            try:
                self._described[name] = _describe(self.sources[0], self._members[name])
            except Error as error:
                raise error.about(path=self.path, tensor=name) from None
        return self._described[name][0]

    def _check_names(self) -> None:
        """Before a name is called absent: no checksum covers the directory, so it may be garbled there."""
        for member in () if self._has_sound_names else self._members.values():
            _content_start(self.sources[0], member)
        self._has_sound_names = True

    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        return (self._described[name][1],)


def _check_count(source: Source, archive: zipfile.ZipFile) -> None:
    """zipfile ignores the count in the end record, and a damaged length makes it skip members."""
    end = source.read(source.size - len(archive.comment) - 22, 12)
    count = int.from_bytes(end[10:], "little")
    if end.startswith(b"PK\x05\x06") and count not in (0xFFFF, len(archive.infolist()) & 0xFFFF):
        raise zipfile.BadZipFile(f"its directory lists {len(archive.infolist()):,} of {count:,} members")


def _content_start(source: Source, member: zipfile.ZipInfo) -> int:
    """Where a member's bytes start, after a header that must repeat its name."""
    local = source.read(max(member.header_offset, 0), 30)
    flags, name_size, extra_size = struct.unpack("<6xH18xHH", local)
    if local.startswith(b"PK\x03\x04") and member.header_offset >= 0:
        name = source.read(member.header_offset + 30, name_size)
        if name.decode("utf-8" if flags & 0x800 else "cp437", "replace") == member.orig_filename:
            return int(member.header_offset + 30 + name_size + extra_size)
    reason = f"the archive's directory is damaged: it has {member.filename!r} where no such member is."
    raise DataLossError(f"{reason} Fetch the file again.", path=source.name)


def _describe(source: Source, member: zipfile.ZipInfo) -> tuple[Spec, Piece]:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
        raise UnimplementedError("it is encrypted, or compressed in a way that NumPy does not write.")
    start, size = _content_start(source, member), member.compress_size
    is_deflated = member.compress_type == zipfile.ZIP_DEFLATED
    head = source.read(start, min(size, _MAX_HEADER))
    header = _parse_header(_header_bytes(next(_inflate([head]), b"") if is_deflated else head))
    expected = header.size + math.prod(header.shape) * header.dtype.itemsize
    if expected != member.file_size or (
        expected > _MAX_DEFLATE_EXPANSION * size if is_deflated else expected != size
    ):
        raise DataLossError(f"its header calls for {expected:,} bytes, which is not what the archive holds.")
    try:
        spec = make_spec(dtypes.from_numpy(header.dtype), header.shape, expected - header.size)
    except InvalidTypeError as error:
        raise UnimplementedError(f"{error}. Read it with numpy.load.") from None
    if is_deflated or spec.dtype.is_object or spec.dtype.is_quantized:
        return spec, Piece(source, start, size, decoder=_MemberDecoder(header, member.CRC, is_deflated))
    order = tuple(reversed(range(len(spec.shape)))) if header.is_fortran else None
    is_big = header.dtype.str[0] == ">"
    return spec, Piece(
        source, start + header.size, spec.nbytes, member.CRC, Span(start, size, True), is_big, order=order
    )


def _header_bytes(head: bytes) -> bytes:
    width = 2 if head[6:7] == b"\1" else 4
    return head[: min(8 + width + int.from_bytes(head[8 : 8 + width], "little"), _MAX_HEADER)]


@lru_cache(maxsize=1024)
def _parse_header(data: bytes) -> _Header:
    from numpy.lib import format as npy

    stream = io.BytesIO(data)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
    except Exception as error:  # The header is Python syntax, and its parser fails in many ways.
        raise DataLossError("it does not start with a valid .npy header.") from error
    if dtype.hasobject:
        raise UnimplementedError(
            "it is an array of pickled Python objects, which tfless never loads, as they can run code. "
            "Leave it out with --exclude or names=."
        )
    if not dtype.itemsize:
        raise UnimplementedError("its elements have no size.")
    return _Header(len(data), dtype, tuple(map(int, shape)), is_fortran)


def _inflate(parts: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        for part in parts:
            while not inflater.eof and (output := inflater.decompress(part, _STEP)):
                yield output
                part = inflater.unconsumed_tail
    except zlib.error as error:
        raise DataLossError(f"its compressed bytes are damaged ({error}). Fetch the file again.") from error


class _MemberDecoder(Decoder):
    """A compressed member, or one of text."""

    def __init__(self, header: _Header, crc: int, is_deflated: bool) -> None:
        self._header = header
        self._size = header.size + math.prod(header.shape) * header.dtype.itemsize
        self._crc = crc
        self._is_deflated = is_deflated

    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        import numpy as np

        data = bytearray()
        for part in self._contents(stored, verify):
            data += part
        order: Any = "F" if self._header.is_fortran else "C"
        array: Array = np.ndarray(shape, self._header.dtype, data, self._header.size, order=order)
        if array.dtype.kind == "U":
            try:
                array = np.char.encode(array, "utf-8").reshape(shape)
            except (UnicodeError, SystemError) as error:
                raise DataLossError("its text is not valid Unicode.") from error
        return np.require(array[dtype.name] if dtype.is_quantized else array, dtype.numpy, ["C", "A", "W"])

    def check(self, stored: Source, dtype: DType, shape: Shape) -> None:
        if self._header.dtype.kind == "U":
            return super().check(stored, dtype, shape)
        for _ in self._contents(stored, True):
            pass

    def _contents(self, stored: Source, verify: bool) -> Iterator[bytes | memoryview]:
        crc = size = 0
        parts = stored.scan(0, stored.size)
        for part in _inflate(parts) if self._is_deflated else parts:
            crc = zlib.crc32(part, crc) if verify else self._crc
            if (size := size + len(part)) > self._size:
                break
            yield part
        if size != self._size or crc != self._crc:
            raise mismatch(stored, 0, stored.size, whose="its stored bytes")


class NpzWriter(FileWriter):
    title = FORMAT

    def holds(self, dtype: DType) -> bool:
        return not dtype.is_ml_dtype and not dtype.is_object

    def accepts_name(self, name: str) -> bool:
        return "\0" not in name and len(name.encode()) < 0xFFFF - 4

    def write(self, job: Job, sink: BinaryIO) -> None:
        from tfless.formats.stored_bytes import encoded

        current = None
        with zipfile.ZipFile(sink, "w") as archive, ExitStack() as members:
            for parts, chunks in encoded(job):
                for (name, _), data in zip(parts, chunks, strict=True):
                    if name != current:
                        current, spec = name, job.file.spec(name)
                        members.close()
                        info = zipfile.ZipInfo(f"{name}.npy")
                        info.file_size = spec.nbytes + _MAX_HEADER  # From this, zipfile decides on zip64.
                        member = members.enter_context(archive.open(info, "w"))
                        member.write(_format_header(spec))
                    member.write(data)


@lru_cache(maxsize=1024)
def _format_header(spec: Spec) -> bytes:
    from numpy.lib import format as npy

    stream = io.BytesIO()
    description = spec.dtype.numpy.newbyteorder("<").str
    npy.write_array_header_1_0(stream, {"descr": description, "fortran_order": False, "shape": spec.shape})
    return stream.getvalue()
