"""Reading a zip, for archives and for every format that is one.

A zip is its members, each after a header that repeats its name, and then a directory of them. The directory
is found from the end of the file, so anything may come before the first member.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tfless.errors import ChecksumError, DataLossError, UnimplementedError
from tfless.storage.compressed import parsing
from tfless.storage.source import Source, SourceIO, Window

STORED, DEFLATED, BZIP2, LZMA = 0, 8, 12, 14
_MEMBER_MAGIC = b"PK\x03\x04"
_END_MAGIC = b"PK\x05\x06"
_MEMBER_HEADER = struct.Struct("<4s2xH18xHH")  # Magic, flags, and the lengths of the name and extra field.
_END_RECORD_BYTES = 22
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_MOST_PADDING = 64
_STEP = 1 << 20


class ZipMember(NamedTuple):
    name: str  # With forward slashes.
    size: int  # Unpacked.
    crc: int  # The CRC-32 of the unpacked bytes.
    method: int
    stored_size: int
    header_offset: int
    is_encrypted: bool
    is_link: bool
    spelling: str  # The name as the directory has it.

    @property
    def is_compressed(self) -> bool:
        return self.method != STORED


def starts_like_zip(head: bytes) -> bool:
    """`head` is a file's first 68 bytes or more. Zeros may come first, to align the members."""
    return head[: _MOST_PADDING + 4].lstrip(b"\0").startswith((_MEMBER_MAGIC, _END_MAGIC))


def is_litter(path: str) -> bool:
    """Whether macOS added this member to an archive on its own."""
    parts = path.split("/")
    return "__MACOSX" in parts or parts[-1].startswith("._") or parts[-1] == ".DS_Store"


class Zip:
    """A zip's directory. `title` is what messages call the file. Safe to share between threads."""

    def __init__(self, source: Source, title: str = "archive") -> None:
        import stat
        import zipfile

        self.source = source
        self._title = title
        with parsing(source.name, title), zipfile.ZipFile(SourceIO(source)) as archive:
            entries = archive.infolist()
            self._check_count(len(entries), len(archive.comment))
        # Files only, in the directory's order. A name may occur twice.
        self.members = [
            ZipMember(
                name=entry.filename.replace("\\", "/"),  # Some Windows tools write backslashes.
                size=entry.file_size,
                crc=entry.CRC,
                method=entry.compress_type,
                stored_size=entry.compress_size,
                header_offset=entry.header_offset,
                is_encrypted=bool(entry.flag_bits & _ENCRYPTED),
                is_link=stat.S_ISLNK(entry.external_attr >> 16),
                spelling=entry.orig_filename,
            )
            for entry in entries
            if not entry.filename.endswith(("/", "\\"))
        ]

    def find(self, name: str) -> ZipMember | None:
        """The member of that name; the last, if it was added twice."""
        return next((member for member in reversed(self.members) if member.name == name), None)

    def start(self, member: ZipMember) -> int:
        """Where the member's stored bytes start in `source`."""
        if member.header_offset >= 0:
            header = self.source.read(member.header_offset, _MEMBER_HEADER.size)
            magic, flags, name_size, extra_size = _MEMBER_HEADER.unpack(header)
            name_start = member.header_offset + _MEMBER_HEADER.size
            # No checksum covers the directory, so this is the only check of a name.
            spelling = member.spelling.encode("utf-8" if flags & _UTF8_NAME else "cp437", "replace")
            if magic == _MEMBER_MAGIC and self.source.read(name_start, name_size) == spelling:
                return int(name_start + name_size + extra_size)
        raise DataLossError(
            f"the {self._title}'s directory is damaged: it has {member.name!r} where no such member is. "
            "Fetch the file again.",
            path=self.source.name,
        )

    def stored(self, member: ZipMember, name: str | None = None) -> Window:
        """The member's bytes as they lie in the zip. `name` is for messages."""
        name = name or self.source.name
        if member.is_encrypted:
            raise UnimplementedError(f"the {self._title} is encrypted. Unpack it first.", path=name)
        if not member.is_compressed and member.size != member.stored_size:
            raise DataLossError(
                f"the {self._title}'s directory is damaged: it gives {member.name!r} two sizes. "
                "Fetch the file again.",
                path=name,
            )
        start = self.start(member)
        self.source.require(start + member.stored_size)
        return Window(self.source, start, member.stored_size, name)

    def read(self, member: ZipMember) -> bytes:
        """A small member, unpacked and checked. Compare `member.size` with a limit first."""
        return b"".join(bytes(part) for part in unpacked(member, self.stored(member)))

    def _check_count(self, listed: int, comment_size: int) -> None:
        """zipfile ignores the count in the end record, and a damaged length makes it skip members."""
        end = self.source.read(self.source.size - comment_size - _END_RECORD_BYTES, 12)
        count = int.from_bytes(end[10:], "little")
        if end.startswith(_END_MAGIC) and count not in (0xFFFF, listed & 0xFFFF):
            raise ValueError(f"its directory lists {listed:,} of {count:,} members")


def unpacked(member: ZipMember, stored: Source, verify: bool = True) -> Iterator[bytes | memoryview]:
    """The content of `Zip.stored(member)` in parts, never more than `member.size`, checked at the end."""
    crc = size = 0
    with parsing(stored.name, f"member {member.name!r}"):
        for part in _decompressed(member, stored.scan(0, stored.size)):
            size += len(part)
            if size > member.size:
                break
            if verify:
                crc = zlib.crc32(part, crc)
            yield part
    if size != member.size or (verify and crc != member.crc):
        raise ChecksumError(
            f"the member {member.name!r} is damaged: it does not match its checksum. Fetch the file again.",
            path=stored.name,
        )


def head_of(member: ZipMember, stored: Source, size: int) -> bytes:
    """The start of the content, unchecked: `size` bytes, or what a like amount of `stored` unpacks to."""
    packed = stored.head(size)
    if not member.is_compressed:
        return packed
    with parsing(stored.name, f"member {member.name!r}"):
        return bytes(next(_decompressed(member, [packed], size), b""))


def _decompressed(
    member: ZipMember, parts: Iterable[bytes | memoryview], step: int = _STEP
) -> Iterator[bytes | memoryview]:
    """zipfile would unpack bzip2 and LZMA without a bound."""
    if member.method == STORED:
        yield from parts
        return
    decompressor: Any
    if member.method == DEFLATED:
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    elif member.method == BZIP2:
        import bz2

        decompressor = bz2.BZ2Decompressor()
    elif member.method == LZMA:
        import lzma

        decompressor = lzma.LZMADecompressor(lzma.FORMAT_ALONE)
        parts = _as_lzma_file(parts, member.size)
    else:
        raise NotImplementedError(f"it is compressed by method {member.method}, which tfless does not read")
    for part in parts:
        while not decompressor.eof and (output := decompressor.decompress(part, step)):
            yield output
            part = decompressor.unconsumed_tail if member.method == DEFLATED else b""


def _as_lzma_file(parts: Iterable[bytes | memoryview], size: int) -> Iterator[bytes | memoryview]:
    """A zip has a version and a length before LZMA's settings. An .lzma file has a size after them."""
    rest = iter(parts)
    first = bytes(next(rest, b""))
    settings, window = struct.unpack_from("<4xBI", first)
    # The window is allocated at once, and need never be larger than the content. All ones: no size is given.
    yield struct.pack("<BIq", settings, min(window, size), -1) + first[9:]
    yield from rest
