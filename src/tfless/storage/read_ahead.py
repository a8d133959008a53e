"""Results in order, computed only a little ahead of their use, so that memory stays bounded."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from operator import methodcaller
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future

Task = TypeVar("Task")
Result = TypeVar("Result")


def read_ahead(
    start: Callable[[Task], Future[Result]],
    tasks: Iterable[Task],
    most_ahead: int,
    abandon: Callable[[list[Future[Result]]], object],
    result_of: Callable[[Future[Result]], Result] = methodcaller("result"),
) -> Generator[Result, None, None]:
    """`start` each task, with at most `most_ahead` started beyond the one whose result is awaited.

    However the loop ends, `abandon` is given the futures whose results were not asked for.
    """
    started: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            started.append(start(task))
            if len(started) > most_ahead:
                yield result_of(started.popleft())
        while started:
            yield result_of(started.popleft())
    finally:
        abandon(list(started))


def in_threads(
    work: Callable[[Task], Result], tasks: Iterable[Task], threads: int, *, wait: bool = True
) -> Iterator[Result]:
    """The same on threads of its own. With `wait`, no task outlives a failure or an early end of the loop."""
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads, "tfless")

    def stop(_: object) -> None:
        pool.shutdown(wait=wait, cancel_futures=True)

    return read_ahead(lambda task: pool.submit(work, task), tasks, threads + 1, stop)


def overlapped(work: Callable[[Task], Result], tasks: list[Task], threads: int | None) -> list[Result]:
    """The results of a few small reads. `threads` is a Tuning's: None for a disk, which gains nothing."""
    if threads is None or len(tasks) < 2:
        return [work(task) for task in tasks]
    return list(in_threads(work, tasks, threads, wait=False))
