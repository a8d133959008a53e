"""Running tasks on all cores. Reads, checksums and NumPy's loops release the GIL."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

Task = TypeVar("Task")
Result = TypeVar("Result")

# More threads than this only queue for the GIL and the memory bus, and each holds a buffer.
MAX_THREADS = 8


class Mapper(Protocol):
    """Anything like `map`: it may run tasks at once and elsewhere, and gives the results in order."""

    def __call__(self, work: Callable[[Task], Result], tasks: Sequence[Task], /) -> Iterable[Result]: ...


def thread_count(wanted: int | None = None) -> int:
    """`wanted`, or one for each core that this process may use."""
    if wanted:
        return wanted
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


def gather(work: Callable[[Task], Result], tasks: Sequence[Task], threads: int | None = None) -> list[Result]:
    """All the results, with the least delay: the calling thread works too, beside a standing pool."""
    helpers = min(thread_count(threads), len(tasks)) - 1 if len(tasks) > 1 else 0
    if not helpers:
        return list(map(work, tasks))
    results: list[Any] = [None] * len(tasks)
    pending = deque(enumerate(tasks))

    def drain() -> None:
        try:
            while True:
                try:
                    index, task = pending.popleft()
                except IndexError:
                    return
                results[index] = work(task)
        finally:
            pending.clear()  # After an error or Ctrl-C, the other threads stop too.

    futures = []
    with suppress(RuntimeError):  # The interpreter is shutting down, as in an atexit hook: work alone.
        futures = [_pool().submit(drain) for _ in range(helpers)]
    try:
        drain()
    finally:
        failures = [future.exception() for future in futures if not future.cancel()]
    for failure in filter(None, failures):
        raise failure
    return results


def stream(
    work: Callable[[Task], Result], tasks: Sequence[Task], threads: int | None = None
) -> Iterator[Result]:
    """The results in order, computed only a little ahead of their use, so that memory stays bounded."""
    if len(tasks) < 2:
        yield from map(work, tasks)
        return
    from concurrent.futures import ThreadPoolExecutor

    count = thread_count(threads)
    pool = ThreadPoolExecutor(count, "tfless")
    ahead: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            ahead.append(pool.submit(work, task))
            if len(ahead) > count + 1:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _pool() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(64, "tfless")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
