"""NumPy's .npz: a zip archive with a NAME.npy member for each array. Pickled arrays are never loaded.

A member is a header that gives dtype, order and shape, then the elements; zip's CRC-32 covers both.
"""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import DataLossError, Error, InvalidTypeError, UnimplementedError
from tfless.formats.base import FileWriter, Found, Job, Options, WriteOptions, find_file
from tfless.storage.location import Location
from tfless.storage.source import Source
from tfless.storage.zip import DEFLATED, STORED, Zip, ZipMember, head_of, is_litter, starts_like_zip, unpacked
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Array, Decoder, Piece, Shape, Span, Spec, make_spec
from tfless.tensors.roles import Roles
from tfless.tensors.stored import StoredFile

if TYPE_CHECKING:
    import numpy as np

FORMAT = "npz file"
_MAX_HEADER = 10_000 + 12  # NumPy's own limit, after the magic and length.
_MAX_DEFLATE_EXPANSION = 1032
_LONGEST_MEMBER_NAME = 0xFFFF
_MAGIC = b"\x93NUMPY"
_SUFFIX = ".npy"
# What would leave the folder that the file is unzipped in, on any system. `W:0` is a name, not a drive.
_CLIMBS_OUT = re.compile(r"\A(?:[A-Za-z]:)?[/\\]|(?:\A|[/\\:])\.\.[/\\]")


def recognise(source: Source) -> bool:
    head = source.head(30)
    if not starts_like_zip(head):
        return False
    first_name_size = int.from_bytes(head[26:28], "little")
    return source.name.lower().endswith(".npz") or source.head(30 + first_name_size).endswith(
        _SUFFIX.encode()
    )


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


class _Described(NamedTuple):
    spec: Spec
    piece: Piece


class NpzFile(StoredFile):
    format = FORMAT
    has_checksums = True
    holds_objects = False

    def __init__(self, source: Source, verify: bool) -> None:
        super().__init__(source.name, source, verify)
        self._zip = Zip(source, FORMAT)
        arrays = [member for member in self._zip.members if self._is_array(member)]
        if self._zip.members and not arrays:
            raise DataLossError("it is a zip archive with no arrays in it. Name it .zip.", path=source.name)
        self._members = {member.spelling.removesuffix(_SUFFIX): member for member in arrays}
        if len(self._members) != len(arrays):
            raise DataLossError("a name occurs twice in the archive.", path=source.name)
        self._described: dict[str, _Described] = {}
        self._has_sound_names = False

    @cached_property
    def roles(self) -> Roles:
        """An export keeps a checkpoint's names."""
        from tfless.formats.checkpoint.name_roles import roles_from_names

        return roles_from_names(self.intact_specs()[0])

    def _is_array(self, member: ZipMember) -> bool:
        """Notes and litter may have been zipped in too. Only its content can rule a member out."""
        if member.name.endswith(_SUFFIX) and not is_litter(member.name):
            return True
        return head_of(member, self._zip.stored(member), _MAX_HEADER).startswith(_MAGIC)

    def _names(self) -> Iterable[str]:
        return self._members

    def _find(self, name: str) -> Spec | None:
        if name not in self._members:
            self._check_names()
            return None
        if name not in self._described:
            try:
                self._described[name] = _describe(self._zip, self._members[name])
            except Error as error:
                raise error.about(path=self.path, tensor=name) from None
        return self._described[name].spec

    def _check_names(self) -> None:
        """Before a name is called absent: no checksum covers the directory, so it may be garbled there."""
        if self._has_sound_names:
            return
        for member in self._members.values():
            self._zip.start(member)
        self._has_sound_names = True

    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        return (self._described[name].piece,)


def _describe(archive: Zip, member: ZipMember) -> _Described:
    if member.method not in (STORED, DEFLATED):
        raise UnimplementedError("it is compressed in a way that NumPy does not write.")
    stored = archive.stored(member)
    header = _parse_header(_header_bytes(head_of(member, stored, _MAX_HEADER)))
    expected = header.size + math.prod(header.shape) * header.dtype.itemsize
    if expected != member.size or expected > _MAX_DEFLATE_EXPANSION * stored.size:
        raise DataLossError(f"its header calls for {expected:,} bytes, which is not what the archive holds.")
    try:
        spec = make_spec(dtypes.from_numpy(header.dtype), header.shape, expected - header.size)
    except InvalidTypeError as error:
        raise UnimplementedError(f"{error}. Read it with numpy.load.") from None
    if member.is_compressed or spec.dtype.is_object or spec.dtype.is_quantized:
        decoder = _MemberDecoder(header, member)
        return _Described(spec, Piece(archive.source, stored.offset, stored.size, decoder=decoder))
    piece = Piece(
        archive.source,
        stored.offset + header.size,
        spec.nbytes,
        crc=member.crc,
        span=Span(stored.offset, stored.size, True),
        big_endian=header.dtype.str.startswith(">"),
        order=tuple(reversed(range(len(spec.shape)))) if header.is_fortran else None,
    )
    return _Described(spec, piece)


def _header_bytes(head: bytes) -> bytes:
    """The magic, two bytes of version, the text's length and the text."""
    text_start = 10 if head[6:7] == b"\1" else 12
    return head[: text_start + int.from_bytes(head[8:text_start], "little")]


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


class _MemberDecoder(Decoder):
    """A compressed member, or one of text."""

    def __init__(self, header: _Header, member: ZipMember) -> None:
        self._header = header
        self._member = member

    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        import numpy as np

        data = bytearray()
        for part in unpacked(self._member, stored, verify):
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
            super().check(stored, dtype, shape)
            return
        for _ in unpacked(self._member, stored):
            pass


class NpzWriter(FileWriter):
    title = FORMAT

    def holds(self, dtype: DType) -> bool:
        return not dtype.is_ml_dtype and not dtype.is_object

    def accepts_name(self, name: str) -> bool:
        if "\0" in name or _CLIMBS_OUT.search(name):
            return False
        return len((name + _SUFFIX).encode()) < _LONGEST_MEMBER_NAME

    def write(self, job: Job, sink: BinaryIO) -> None:
        import zipfile

        from tfless.formats.stored_bytes import encoded

        current = None
        with zipfile.ZipFile(sink, "w") as archive, ExitStack() as members:
            for parts, chunks in encoded(job):
                for (name, _), data in zip(parts, chunks, strict=True):
                    if name != current:
                        current, spec = name, job.file.spec(name)
                        members.close()
                        info = zipfile.ZipInfo(name + _SUFFIX)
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
