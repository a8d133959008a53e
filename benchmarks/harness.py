"""Timing and reporting that all benchmarks share.

A benchmark is a module `bench_NAME.py` here with `run(scratch: Path) -> Iterator[Row]`; `run.py` finds them.
"""

import gc
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

TFLESS = str(Path(sys.executable).with_name("tfless"))
QUIET = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}


class Row(NamedTuple):
    """One comparison. Times are in seconds; `target` is the least speed-up that we aim for."""

    work: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    target: float | None = None
    note: str = ""


def best_of(work, repeat=5, before=tuple):
    """The shortest time of `work()`. Freeing its result is not timed."""
    times = []
    for _ in range(repeat):
        before()
        gc.collect()
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
        del result
    return min(times)


def apart(work, repeat=5, **options):
    """`best_of` in a new process, whose imports are not timed. `work` must pickle.

    A reader that finds freed memory on the heap runs up to twice as fast as in a user's new process, so
    one measurement must not follow another.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(best_of, work, repeat, **options).result()


# A child inherits its parent's peak memory, so a small launcher starts and measures the command.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(status, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def process(command, repeat=3, before=lambda: None, statuses=(0,)):
    """The shortest time of a whole process, and its highest peak memory in MB."""
    times, peaks = [], []
    for _ in range(repeat):
        before()
        launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
        done = subprocess.run(launch, env=QUIET, capture_output=True, text=True, check=True)
        status, seconds, peak = done.stdout.split()
        if int(status) not in statuses:
            raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
        times.append(float(seconds))
        peaks.append(int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6)
    return min(times), max(peaks)
