"""What zip and tar archives hold, and the bytes of each member.

A member's name is only ever a key in a dict. Whatever must be unpacked goes to a nameless temporary file, so
no name or link in an archive can write anywhere.
"""

from __future__ import annotations

import io
import math
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from tfless.errors import Error, ResourceExhaustedError
from tfless.storage.compressed import decompressed, is_compressed, parsing
from tfless.storage.scratch import Scratch
from tfless.storage.source import Source, SourceIO, Window
from tfless.storage.zip import Zip, is_litter, unpacked

# An archive may unpack to the larger of these. Trained weights hardly compress, but zeros do a thousandfold.
MAX_EXPANSION = 100
FREE_EXPANSION_BYTES = 1 << 30
MAX_MEMBERS = 100_000
MAX_NAME_LENGTH = 1024
# A tar's long names and attributes, which tarfile reads whole; and the padding after its end.
MAX_TAR_RECORD_BYTES = 16 << 20
_MAX_LINK_HOPS = 8
_MANY_MEMBERS = 1000
_STEP = 1 << 20
_TAR_BLOCK = 512
_TAR_HEADER = re.compile(rb"(?s).{124}(?P<size>[0-7]{11})[\0 ].{20}(?P<kind>.).{100}ustar")
_TAR_RECORD_KINDS = b"xgLK"  # Attributes and long names, of the member that follows.


def expansion_limit(size: int) -> int:
    """The most that a file of `size` bytes may unpack to."""
    return max(FREE_EXPANSION_BYTES, MAX_EXPANSION * size)


class Member(NamedTuple):
    size: int
    is_packed: bool  # Whether it must be unpacked before it can be read.
    entry: Any  # Its ZipMember or TarInfo.


class Reader(ABC):
    """One opening of an archive. Not for several threads at once; the sources that it gives are."""

    members: dict[str, Member]
    is_unpacked = False  # Whether all of it is in temporary space.

    def __init__(self, source: Source) -> None:
        self._source = source
        self._scratch: Scratch | None = None

    @abstractmethod
    def content(self, member: Member, name: str) -> Source:
        """`name` is for messages."""

    def _unpack(self, parts: Iterable[bytes | memoryview], name: str) -> Source:
        if self._scratch is None or self._scratch.is_inherited:
            self._scratch = Scratch(self._source.name)
        scratch = self._scratch
        start = scratch.size
        for part in parts:
            self._require_room(scratch.size + len(part))
            scratch.append(part)
        return Window(scratch, start, scratch.size - start, name)

    def _require_room(self, size: int) -> None:
        if size > expansion_limit(self._source.size):
            raise _expands_too_far(self._source)

    def _require_count(self, count: int) -> None:
        if count > MAX_MEMBERS:
            reason = f"the archive has more than the limit of {MAX_MEMBERS:,} members. Unpack it yourself."
            raise ResourceExhaustedError(reason, path=self._source.name)


class ZipReader(Reader):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.zip = Zip(source)
        self._require_count(len(self.zip.members))
        self.members = {}
        for entry in self.zip.members:
            path = clean_path(entry.name)
            if path and not entry.is_link:
                self.members[path] = Member(entry.size, entry.is_compressed, entry)
        self._require_room(sum(member.size for member in self.members.values() if member.is_packed))

    def content(self, member: Member, name: str) -> Source:
        stored = self.zip.stored(member.entry, name)
        if not member.is_packed:
            return stored
        return self._unpack(unpacked(member.entry, stored), name)


class TarReader(Reader):
    """A compressed tar cannot be entered in the middle, so it is unpacked whole, in one pass."""

    def __init__(self, source: Source) -> None:
        import tarfile

        super().__init__(source)
        self.members = {}
        self.is_unpacked = is_compressed(source.head(8))
        file = _UnpackingIO(source) if self.is_unpacked else SourceIO(source)
        self._plain = file.scratch if isinstance(file, _UnpackingIO) else source
        links = {}
        with parsing(source.name):
            self._tar = tarfile.TarFile(fileobj=file, encoding="utf-8")
            for count, entry in enumerate(self._tar, start=1):
                self._require_count(count)
                if count == _MANY_MEMBERS and isinstance(file, _UnpackingIO):
                    self._require_count(count + file.count_members(self._tar.offset))
                path = clean_path(entry.name)
                if not path:
                    continue
                if entry.isreg():
                    self.members[path] = Member(entry.size, entry.issparse(), entry)
                elif entry.islnk():
                    links[path] = clean_path(entry.linkname)
                elif entry.issym() and not entry.linkname.startswith("/"):
                    links[path] = clean_path(posixpath.join(posixpath.dirname(path), entry.linkname))
            if isinstance(file, _UnpackingIO):
                file.finish()
            # tarfile takes a damaged or missing header for the end.
            if self._plain.read(self._tar.offset, tarfile.BLOCKSIZE).strip(b"\0"):
                raise ValueError(f"no valid header at byte {self._tar.offset:,}")
        self._tar.fileobj = SourceIO(self._plain)
        for path, target in links.items():
            for _ in range(_MAX_LINK_HOPS):
                target = links.get(target, target)
            if target in self.members:
                self.members[path] = self.members[target]

    def content(self, member: Member, name: str) -> Source:
        if not member.is_packed:
            return Window(self._plain, member.entry.offset_data, member.size, name)
        self._require_room(member.size)
        with parsing(name):
            sparse: Any = self._tar.extractfile(member.entry)
            return self._unpack(iter(partial(sparse.read, _STEP), b""), name)


class _UnpackingIO(SourceIO):
    """A compressed tar, unpacked as far as it has been read.

    tarfile steps over each member to the next header. So a member that is past the limit is refused for the
    size that it states, without being unpacked.
    """

    def __init__(self, packed: Source) -> None:
        self.scratch = Scratch(packed.name)
        super().__init__(self.scratch)
        self._packed = packed
        self._limit = expansion_limit(packed.size)
        self._parts = decompressed(packed, "archive", self._limit, partial(_expands_too_far, packed))

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= MAX_TAR_RECORD_BYTES:
            raise self._long_record()
        end = self.seek(0, io.SEEK_CUR) + size
        if end > self._limit:
            # A download that stopped early states too much for its size as well, but it soon ends.
            self._unpack_to(4 * self._packed.size + _STEP)
            raise _expands_too_far(self._packed)
        self._unpack_to(end)
        return super().read(size)

    def count_members(self, offset: int) -> int:
        """At least this many start at `offset` or later. tarfile takes seconds to count to the limit."""
        position, count = self.tell(), 0
        while count <= MAX_MEMBERS:
            self.seek(offset)
            header = _TAR_HEADER.match(self.read(_TAR_BLOCK))
            if header is None:
                break
            count += header["kind"] not in _TAR_RECORD_KINDS
            offset += _TAR_BLOCK * (1 + math.ceil(int(header["size"], 8) / _TAR_BLOCK))
        self.seek(position)
        return count

    def finish(self) -> None:
        """The checksum comes last."""
        end = self.scratch.size + MAX_TAR_RECORD_BYTES
        self._unpack_to(end + 1)
        if self.scratch.size > end:
            raise self._long_record()

    def _unpack_to(self, end: int) -> None:
        while self.scratch.size < end and (part := next(self._parts, None)):
            self.scratch.append(part)

    def _long_record(self) -> Error:
        return ResourceExhaustedError(
            f"the archive expands past the limit of {MAX_TAR_RECORD_BYTES:,} bytes outside its members. "
            "If you trust it, unpack it yourself.",
            path=self._packed.name,
        )


def _expands_too_far(source: Source) -> Error:
    return ResourceExhaustedError(
        f"the archive expands past the limit of {expansion_limit(source.size):,} bytes ({MAX_EXPANSION} "
        f"times its size, or {FREE_EXPANSION_BYTES:,} if that is more). If you trust it, unpack it yourself.",
        path=source.name,
    )


def clean_path(name: str) -> str:
    """A member's path from the archive's root. Empty for one to pass over: litter, or a way out."""
    path = posixpath.normpath(name.lstrip("/"))
    climbs_out = path.partition("/")[0] in (".", "..")
    if climbs_out or is_litter(path) or len(path) > MAX_NAME_LENGTH:
        return ""
    return path
