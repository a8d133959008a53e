"""What zip and tar archives hold, and the bytes of each member.

A member's name is only ever a key in a dict. Whatever must be unpacked goes to one nameless temporary
file, so no name or link in an archive can write anywhere.
"""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import posixpath
import stat
import struct
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from tfless.errors import DataLossError, Error, ResourceExhaustedError, TruncatedError, UnimplementedError
from tfless.storage.scratch import ScanIO, Scratch
from tfless.storage.source import Source, SourceIO, Window

# An archive may unpack to the larger of these. Trained weights hardly compress, but zeros do a thousandfold.
MAX_EXPANSION = 100
FREE_EXPANSION_BYTES = 1 << 30
MAX_MEMBERS = 100_000
MAX_NAME_LENGTH = 1024
_MAX_LINK_HOPS = 8
_STEP = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    OSError,
    ValueError,
)


class Member(NamedTuple):
    size: int
    is_packed: bool  # Whether it must be unpacked before it can be read.
    info: Any


class Reader(ABC):
    """One opening of an archive. Not for several threads at once; the sources that it gives are."""

    members: dict[str, Member]
    is_unpacked = False  # Whether all of it is in temporary space.

    def __init__(self, source: Source) -> None:
        self._source = source
        self._limit = max(FREE_EXPANSION_BYTES, MAX_EXPANSION * source.size)
        self._scratch: Scratch | None = None

    @abstractmethod
    def content(self, member: Member, name: str) -> Source:
        """`name` is for messages."""

    def _unpack(self, stream: IO[bytes], name: str) -> Source:
        scratch = self._scratch = self._scratch or Scratch(self._source.name)
        start = scratch.size
        while data := stream.read(_STEP):
            self._require_room(scratch.size + len(data))
            scratch.append(data)
        return Window(scratch, start, scratch.size - start, name)

    def _require_room(self, size: int) -> None:
        if size > self._limit:
            raise ResourceExhaustedError(
                f"the archive expands past the limit of {self._limit:,} bytes ({MAX_EXPANSION} times its "
                f"size, or {FREE_EXPANSION_BYTES:,} if that is more). If you trust it, unpack it yourself.",
                path=self._source.name,
            )

    def _counted(self, infos: Iterable[Any]) -> Iterator[Any]:
        for count, info in enumerate(infos):
            if count == MAX_MEMBERS:
                reason = (
                    f"the archive has more than the limit of {MAX_MEMBERS:,} members. Unpack it yourself."
                )
                raise ResourceExhaustedError(reason, path=self._source.name)
            yield info


class ZipReader(Reader):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        with _parsing(source.name), zipfile.ZipFile(SourceIO(source)) as archive:
            self.members = {
                name: Member(info.file_size, info.compress_type != zipfile.ZIP_STORED, info)
                for info in self._counted(archive.infolist())
                # Some Windows tools write backslashes.
                if (name := _clean(spelled := info.filename.replace("\\", "/")))
                and not spelled.endswith("/")
                and not stat.S_ISLNK(info.external_attr >> 16)
            }
        self._require_room(sum(member.size for member in self.members.values() if member.is_packed))

    def content(self, member: Member, name: str) -> Source:
        info = member.info
        if info.flag_bits & 1:
            raise UnimplementedError("the archive is encrypted. Unpack it first.", path=name)
        with _parsing(name):
            header = self._source.read(max(info.header_offset, 0), 30)
            if not header.startswith(b"PK\x03\x04") or info.header_offset < 0:
                raise ValueError("its directory points at no member")
            start = info.header_offset + 30 + sum(struct.unpack("<HH", header[26:]))
            self._source.require(start + info.compress_size)
            stored = Window(self._source, start, info.compress_size, name)
            if not member.is_packed:
                return stored
            # Unlike ZipFile.open, this reads the compressed bytes as one stream. It checks their CRC.
            stream: Any = zipfile.ZipExtFile(io.BufferedReader(ScanIO(stored)), "r", info)
            return self._unpack(stream, name)


class TarReader(Reader):
    """A compressed tar cannot be entered in the middle, so it is unpacked whole, in one pass."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.members = {}
        links = {}
        with _parsing(source.name):
            if decompress := _decompressor(source.head(8)):
                source = self._unpack(decompress(io.BufferedReader(ScanIO(source))), source.name)
                self.is_unpacked = True
            self._plain = source
            self._tar = tarfile.TarFile(fileobj=SourceIO(source), encoding="utf-8")
            for info in self._counted(self._tar):
                if not (name := _clean(info.name)):
                    continue
                if info.isreg():
                    self.members[name] = Member(info.size, info.issparse(), info)
                elif info.islnk():
                    links[name] = _clean(info.linkname)
                elif info.issym() and not info.linkname.startswith("/"):
                    links[name] = _clean(posixpath.join(posixpath.dirname(name), info.linkname))
            # tarfile takes a damaged or missing header for the end.
            if source.read(self._tar.offset, tarfile.BLOCKSIZE).strip(b"\0"):
                raise ValueError(f"no valid header at byte {self._tar.offset:,}")
        for name, target in links.items():
            for _ in range(_MAX_LINK_HOPS):
                target = links.get(target, target)
            if target in self.members:
                self.members[name] = self.members[target]

    def content(self, member: Member, name: str) -> Source:
        if not member.is_packed:
            return Window(self._plain, member.info.offset_data, member.size, name)
        self._require_room(member.size)
        with _parsing(name):
            sparse: Any = self._tar.extractfile(member.info)
            return self._unpack(sparse, name)


def _decompressor(head: bytes) -> Callable[[Any], Any] | None:
    return next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None)


def _clean(name: str) -> str:
    """A member's path from the archive's root. Empty for one to pass over: litter, or a way out."""
    path = posixpath.normpath(name.lstrip("/"))
    parts = path.split("/")
    is_litter = "__MACOSX" in parts or parts[-1].startswith("._") or parts[-1] == ".DS_Store"
    return "" if is_litter or parts[0] in (".", "..") or len(path) > MAX_NAME_LENGTH else path


@contextmanager
def _parsing(name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except EOFError:
        raise TruncatedError("the archive is truncated. Fetch it again.", path=name) from None
    except NotImplementedError as error:
        raise UnimplementedError(f"{error}. Unpack the archive first.", path=name) from None
    except (*_DAMAGE, OverflowError, RecursionError) as error:
        # zipfile turns any OSError, and so a storage failure, into its own.
        if isinstance(error.__context__, Error):
            raise error.__context__ from None
        reason = f"the archive is truncated or damaged ({error}). Fetch it again."
        raise DataLossError(reason, path=name) from None
