"""Fuzz targets for zip and tar archives, and for URLs."""

import gzip
import io
import tarfile
import zipfile
from contextlib import suppress

from tfless import Error
from tfless.storage.members import TarReader, ZipReader
from tfless.storage.source import BytesSource
from tfless.storage.urls import parse_url

from targets import target

FILES = {"a/b": b"abc" * 30, "a\\c": b"", "é": b"x"}


def zips():
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w", method) as archive:
            for name, data in FILES.items():
                archive.writestr(name, data)
        yield stream.getvalue()
        yield b"\0\0" + stream.getvalue()


def tars():
    for dialect in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        stream = io.BytesIO()
        with tarfile.open(fileobj=stream, mode="w", format=dialect) as archive:
            file, link = tarfile.TarInfo("é"), tarfile.TarInfo("a/link")
            file.size = 3
            link.type, link.linkname = tarfile.SYMTYPE, "../é"
            archive.addfile(file, io.BytesIO(b"abc"))
            archive.addfile(link)
            end = archive.offset + tarfile.BLOCKSIZE
        yield stream.getvalue()[:end]
        yield gzip.compress(stream.getvalue()[:end])


def read_members(reader):
    for path, member in reader.members.items():
        assert ".." not in path.split("/") and not path.startswith("/")
        with suppress(Error):
            content = reader.content(member, path)
            assert content.size == member.size
            content.head()


@target(seeds=zips)
def zip_archive(data):
    read_members(ZipReader(BytesSource(data)))


@target(seeds=tars)
def tar_archive(data):
    read_members(TarReader(BytesSource(_with_header_sums(data))))


def _with_header_sums(data):
    """So that changes get past each header's checksum."""
    data = bytearray(data)
    for start in range(0, len(data) - 511, 512):
        if data[start + 257 : start + 262] == b"ustar":
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
    return bytes(data)


def urls():
    return [b"\0me:pw@host:80/a//b%20c/?sig=1#x", b"\1bucket/a//b?versionId=1", b"\2owner/model@refs/pr/1/a"]


@target(seeds=urls)
def url(data):
    """Only parses: nothing is fetched. Whatever the path, the server stays the one that was typed."""
    protocol = ("http", "s3", "hf", "memory")[sum(data[:1]) % 4]
    parsed = parse_url(f"{protocol}://{data[1:].decode(errors='surrogateescape')}")
    assert ".." not in parsed.path.split("/")
    assert parsed.full(parsed.path).startswith(f"{protocol}://{parsed.user}{parsed.host}")
    parsed.shown(parsed.path)
