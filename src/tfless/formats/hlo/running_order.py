"""The order in which a dump folder's snapshots ran.

A file's name has its module and a number that counts that module's runs. Only the times at which the files
were written tell how the runs of different modules alternate.
"""

from __future__ import annotations

import heapq
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tfless.formats.base import Found
from tfless.formats.choices import natural_order

_SNAPSHOT = re.compile(r"(?s)(.*)\.(?:snapshot\.(-?\d+)|execution_(\d+)\.hlo_\w*snapshot)\.\w+")


class _Run(NamedTuple):
    written: int
    number: int
    found: Found


def in_running_order(dumps: Sequence[Found]) -> tuple[list[Found], bool]:
    """The snapshots, and whether their order is known. Dumps of a module alone hold no run."""
    by_module: dict[str, list[_Run]] = defaultdict(list)
    for found in dumps:
        name = found.main.name
        if "snapshot" in name:
            parts = _SNAPSHOT.fullmatch(name)
            module, number = (parts[1], int(parts[2] or parts[3])) if parts else (name, 0)
            by_module[module].append(_Run(found.main.modified(), number, found))
    modules = [_by_number(by_module[name]) for name in sorted(by_module, key=natural_order)]
    times = {run.written for runs in modules for run in runs}
    # A copy of the folder has the times of the copying.
    has_times = len(times) > 1 and all(a.written <= b.written for runs in modules for a, b in pairwise(runs))
    by_name = [run for runs in modules for run in runs]
    by_time = list(heapq.merge(*modules, key=lambda run: run.written))
    # Most tools copy in the order of the names, which hides how two modules that repeat took turns.
    may_be_copy = by_time == by_name and sum(len(runs) > 1 for runs in modules) > 1
    if has_times and not may_be_copy:
        return [run.found for run in by_time], True
    return [run.found for run in by_name], len(modules) < 2


def _by_number(runs: list[_Run]) -> list[_Run]:
    """JAX counts up from a hash, in 32 bits that wrap around."""
    numbers = [run.number for run in runs]
    has_wrapped = max(numbers) - min(numbers) > 1 << 31
    return sorted(runs, key=lambda run: run.number % (1 << 32) if has_wrapped else run.number)
