"""Grouping neighbouring byte ranges, so that one read serves many."""

from __future__ import annotations

from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from tfless.storage.source import Source
from tfless.tensors.crc import crc_function

# Below this size a piece's time goes on Python steps, and a second thread would only fight for the GIL.
TINY_PIECE = 32 << 10
# A start and an end, then anything that the caller wants back.
Wanted = tuple[Any, ...]


class Run(NamedTuple):
    source: Source
    start: int
    end: int
    members: list[Wanted]

    def is_tiny(self) -> bool:
        return self.end - self.start <= TINY_PIECE * len(self.members)

    def failing(self, data: bytes | memoryview, is_zip: bool = False) -> Iterator[Wanted]:
        """The members whose third field, a CRC or None, does not match their part of the run's `data`."""
        checksum, first = crc_function(is_zip), self.start
        passed_start = passed_end = passed_crc = None  # Neighbours may share a span.
        for member in self.members:
            start, end, crc, _, _ = member
            if crc is None or (crc == passed_crc and start == passed_start and end == passed_end):
                continue
            if checksum(data[start - first : end - first], 0) == crc:
                passed_start, passed_end, passed_crc = start, end, crc
            else:
                yield member


def run_limit(source: Source) -> int:
    return min(4 * source.tuning.request, source.tuning.task)


def group_runs(source: Source, wanted: list[Wanted]) -> Iterator[Run]:
    """Runs of ranges in file order. Only a run of one range can be longer than `run_limit`."""
    wanted.sort(key=itemgetter(0))
    gap, limit = source.tuning.gap, run_limit(source)
    first = 0
    start, end = wanted[0][:2]
    for index in range(1, len(wanted)):
        member = wanted[index]
        member_start, member_end = member[0], member[1]
        if member_start - end > gap or member_end - start > limit or end - start > limit:
            yield Run(source, start, end, wanted[first:index])
            first, start, end = index, member_start, member_end
        elif member_end > end:
            end = member_end
    yield Run(source, start, end, wanted[first:])
