"""Why a V2 data file failed: it is missing, cut short, something else entirely, or from another save."""

from __future__ import annotations

import re
import threading
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from tfless.errors import ChecksumError, DataLossError, Error, MissingFileError, TruncatedError
from tfless.formats.checkpoint.files import CheckpointFiles
from tfless.formats.foreign import identify
from tfless.storage.source import Source, truncated
from tfless.tensors.checksums import FLIPPED, ZERO_RUN
from tfless.tensors.crc import crc32c

_SAMPLES = 8
_SAMPLE_BYTES = 16 << 20
_OTHER_SAVE = (
    "The index and this data file are probably from different saves, or the checkpoint was overwritten "
    "while it was open. Fetch all its files again from one save."
)
_MAYBE_OTHER_SAVE = "Or the index and this data file are from different saves."


class Stored(NamedTuple):
    shard: Source
    offset: int
    size: int
    crc: int | None


class Diagnosis:
    """Looks at each failing shard once, however many of its tensors fail."""

    def __init__(self, files: CheckpointFiles, ranges: Iterable[Stored]) -> None:
        self._files = files
        self._ranges = ranges
        self._by_shard: dict[Source, list[Stored]] = defaultdict(list)
        self._causes: dict[tuple[Source, type[Error]], Error | None] = {}
        self._unproven: set[Source] = set()  # Where no tensor was seen to match.
        self._lock = threading.Lock()

    def explain(self, error: Error, shard: Source) -> Error:
        with self._lock:
            if (shard, type(error)) not in self._causes:
                try:
                    cause = self._cause(error, shard)
                except Error:  # The first failure is the one to report.
                    cause = None
                self._causes[shard, type(error)] = cause
        cause = self._causes[shard, type(error)]
        is_hedged = _MAYBE_OTHER_SAVE in error.reason
        if cause is None and shard in self._unproven and FLIPPED in error.reason and not is_hedged:
            reason = error.reason.replace(FLIPPED, f"{FLIPPED} {_MAYBE_OTHER_SAVE}")
            return ChecksumError(reason, path=shard.name, tensor=error.tensor)
        return error if cause is None else type(cause)(cause.reason, path=shard.name, tensor=error.tensor)

    def _cause(self, error: Error, shard: Source) -> Error | None:
        if isinstance(error, MissingFileError):
            return MissingFileError(self._why_missing + self._renaming_hint(shard))
        if not isinstance(error, TruncatedError | ChecksumError):
            return None
        for stored in self._ranges:
            self._by_shard[stored.shard].append(stored)
        self._ranges = ()
        ranges = self._by_shard[shard]
        needed = max((stored.offset + stored.size for stored in ranges), default=0)
        # A file of the right length holds tensors, whatever its first bytes happen to spell.
        if 0 != shard.size != needed and (found := identify(shard)):
            return DataLossError(found)
        head = shard.head(1 << 16) if shard.size > needed else b""
        if head.count(b"\n") == head.count(b"\r\n") > 2:
            return DataLossError(
                "its line endings became CRLF, as in a text-mode transfer. Fetch it in binary mode."
            )
        failed, tried = _sample(shard, ranges)
        is_foreign = 2 * failed > tried and (failed > 1 or shard.size != needed)
        if failed == tried:
            self._unproven.add(shard)
        if shard.size < needed and (isinstance(error, TruncatedError) or is_foreign):
            reason = truncated(shard.name, shard.size, needed).reason
            return TruncatedError(
                f"{reason} The rest does not match either. {_OTHER_SAVE}" if is_foreign else reason
            )
        if is_foreign:
            return ChecksumError(
                f"its checksum does not match, nor do most others in this file. {_OTHER_SAVE}"
            )
        return None

    def _renaming_hint(self, shard: Source) -> str:
        prefix, suffixes = self._files.name, re.findall(r"\.data-\d+-of-\d+", shard.name)
        for name in (prefix, f"{prefix}.data"):
            if suffixes and name and (self._files.folder / name).is_file():
                return f" If {name} is that file without its suffix, rename it to {prefix}{suffixes[-1]}."
        return ""

    @cached_property
    def _why_missing(self) -> str:
        reason = (
            "the data file is missing. The index holds only names and shapes; copy or download the "
            f"{self._files.name}.data-* files into the same folder."
        )
        if others := self._files.data_file_names():
            shown = [*others[:3], "..."] if len(others) > 3 else others
            reason += f" The folder has {', '.join(shown)}."
        return reason


def _sample(shard: Source, ranges: list[Stored]) -> tuple[int, int]:
    """How many of a few tensors across the file fail their checksums, and how many were tried."""
    usable = [
        stored
        for stored in sorted(ranges, key=lambda stored: stored.offset)
        if stored.crc is not None
        and stored.size <= _SAMPLE_BYTES
        and stored.offset + stored.size <= shard.size
    ]
    failed = tried = 0
    for stored in usable[:: max(1, len(usable) // _SAMPLES)]:
        data = shard.read(stored.offset, stored.size)
        # Zeros match between any two saves, and a zero-filled range is a different cause.
        if bytes(min(len(data), ZERO_RUN)) not in data:
            tried += 1
            failed += crc32c(data, 0) != stored.crc
    return failed, tried
