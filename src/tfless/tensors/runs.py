"""Grouping neighbouring byte ranges, so that one read serves many."""

from __future__ import annotations

from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from tfless.storage.source import Source

# A start and an end, then anything that the caller wants back.
Wanted = tuple[Any, ...]


class Run(NamedTuple):
    source: Source
    start: int
    end: int
    members: list[Wanted]


def run_limit(source: Source) -> int:
    return min(4 * source.tuning.request, source.tuning.task)


def group_runs(source: Source, wanted: list[Wanted]) -> Iterator[Run]:
    """Runs of ranges in file order. Only a run of one range can be longer than `run_limit`."""
    wanted.sort(key=itemgetter(0))
    gap, limit = source.tuning.gap, run_limit(source)
    first = 0
    start, end = wanted[0][:2]
    for index, member in enumerate(wanted):
        if index and (member[0] - end > gap or member[1] - start > limit or end - start > limit):
            yield Run(source, start, end, wanted[first:index])
            first, start, end = index, member[0], member[1]
        elif member[1] > end:
            end = member[1]
    yield Run(source, start, end, wanted[first:])
