"""Whole files that gzip, bzip2 or xz has compressed."""

from __future__ import annotations

import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

from tfless.errors import DataLossError, Error, ResourceExhaustedError, TruncatedError, UnimplementedError
from tfless.storage.source import ScanIO, Source

_MODULES = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_STEP = 256 << 10  # Stays in the processor's cache for its checksum.
_USUAL_EXPANSION = 32
_FORECAST_EVERY = 64 << 20
_SAMPLES, _SAMPLE_BYTES = 32, 4 << 10


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_MODULES))


def decompressed(source: Source, title: str, limit: int, refusal: Callable[[], Error]) -> Iterator[bytes]:
    """The content in parts. `title` is what messages call the file. Past `limit`, `refusal()` is raised."""
    head = source.head(8)
    module = next(module for magic, module in _MODULES.items() if head.startswith(magic))
    packed = ScanIO(source)
    size, next_forecast = 0, _FORECAST_EVERY
    with parsing(source.name, title), import_module(module).open(io.BufferedReader(packed)) as file:
        while part := file.read1(_STEP):
            size += len(part)
            if size > limit:
                raise refusal()
            if size >= next_forecast:
                next_forecast *= 2
                if _forecast(source, packed.tell(), size) > limit:
                    raise refusal()
            yield part


def _forecast(source: Source, used: int, size: int) -> float:
    """A low estimate of the whole content's size, as a gigabyte takes seconds to unpack.

    So far `used` bytes have given `size`. Only endless repetition expands a hundredfold, and then the packed
    bytes repeat too, as those of real data never do. So only as much of the rest as repeats is counted.
    """
    rest = source.size - used
    if size < 100 * used or rest < _SAMPLES * _SAMPLE_BYTES:
        return size
    starts = range(used, source.size, rest // _SAMPLES)[:_SAMPLES]
    samples = [source.read(start, _SAMPLE_BYTES) for start in starts]
    repeating = sum(len(zlib.compress(sample)) < _SAMPLE_BYTES // 4 for sample in samples)
    return size + size / used * rest * (repeating - 1) / _SAMPLES


def read_gzip(source: Source, limit: int) -> bytearray:
    """The content in memory. A file that unpacks past `limit` is refused before much of it is held."""

    def refusal() -> Error:
        reason = f"it unpacks to over the limit of {limit:,} bytes. Run gunzip first."
        return ResourceExhaustedError(reason, path=source.name)

    content = bytearray()
    is_measured = False
    for part in decompressed(source, "gzip stream", limit, refusal):
        content += part
        if not is_measured and len(content) > _USUAL_EXPANSION * source.size:
            for _ in decompressed(source, "gzip stream", limit, refusal):
                pass
            is_measured = True
    return content


@contextmanager
def parsing(name: str, title: str = "archive") -> Iterator[None]:
    """Puts in our words what the standard library's archive and compression modules raise in the block."""
    try:
        yield
    except Error:
        raise
    except MemoryError:
        raise ResourceExhaustedError(
            f"unpacking the {title} needs more memory than there is.", path=name
        ) from None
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
