"""Whole files that gzip, bzip2 or xz has compressed."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from tfless.errors import DataLossError, Error, ResourceExhaustedError, TruncatedError, UnimplementedError
from tfless.storage.source import ScanIO, Source

_MODULES = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_STEP = 256 << 10  # Stays in the processor's cache for its checksum.
_USUAL_EXPANSION = 32


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_MODULES))


def decompressed(source: Source, title: str) -> Iterator[bytes]:
    """The content in parts, without a bound. `title` is what messages call the file."""
    head = source.head(8)
    module = next(module for magic, module in _MODULES.items() if head.startswith(magic))
    with parsing(source.name, title), import_module(module).open(io.BufferedReader(ScanIO(source))) as file:
        while part := file.read1(_STEP):
            yield part


def read_gzip(source: Source, limit: int) -> bytearray:
    """The content in memory. A file that unpacks past `limit` is refused before much of it is held."""
    content = bytearray()
    is_measured = False
    for part in decompressed(source, "gzip stream"):
        content += part
        if not is_measured and len(content) > min(limit, _USUAL_EXPANSION * source.size):
            _require_within(source, limit)
            is_measured = True
    return content


def _require_within(source: Source, limit: int) -> None:
    # A gzip file ends with the low 32 bits of its content's size, which often spares the counting.
    if int.from_bytes(source.read(source.size - 4, 4), "little") <= limit:
        size = 0
        for part in decompressed(source, "gzip stream"):
            size += len(part)
            if size > limit:
                break
        else:
            return
    raise ResourceExhaustedError(
        f"it unpacks to over the limit of {limit:,} bytes, or is cut short. Run gunzip first.",
        path=source.name,
    )


@contextmanager
def parsing(name: str, title: str = "archive") -> Iterator[None]:
    """Puts in our words what the standard library's archive and compression modules raise in the block."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except EOFError:
        raise TruncatedError(f"the {title} is truncated. Fetch it again.", path=name) from None
    except NotImplementedError as error:
        raise UnimplementedError(f"{error}. Unpack the file first.", path=name) from None
    except Exception as error:  # Their classes share no base, and some let struct's and OS errors through.
        # zipfile turns any OSError, and so a storage failure, into its own.
        if isinstance(error.__context__, Error):
            raise error.__context__ from None
        reason = f"the {title} is truncated or damaged ({error}). Fetch it again."
        raise DataLossError(reason, path=name) from None
