"""Running tasks on all cores. Reads, checksums and NumPy's loops release the GIL."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from tfless.storage.read_ahead import in_threads, read_ahead

if TYPE_CHECKING:
    from concurrent.futures import Future

Task = TypeVar("Task")
Result = TypeVar("Result")

# More threads than this only queue for the GIL and the memory bus, and each holds a buffer.
MAX_THREADS = 8
# A local read of fewer bytes than this is over before another thread could help.
WORTH_THREADS = 1 << 20
_MOST_HELPERS = 64  # For all calls at once, remote ones included.


class Mapper(Protocol):
    """Anything like `map`: it may run tasks at once and elsewhere, and gives the results in order."""

    def __call__(self, work: Callable[[Task], Result], tasks: Sequence[Task], /) -> Iterable[Result]: ...


def thread_count(wanted: int | None = None) -> int:
    """`wanted`, or one for each core that this process may use."""
    if wanted:
        return wanted
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


def threads_for(size: int, wanted: int | None) -> int:
    """How many should read `size` bytes. `wanted` is a Tuning's."""
    return 1 if wanted is None and size < WORTH_THREADS else thread_count(wanted)


def gather(work: Callable[[Task], Result], tasks: Sequence[Task], threads: int | None = None) -> list[Result]:
    """All the results, with the least delay: the calling thread works too, beside standing helpers."""
    count = min(thread_count(threads), len(tasks)) if len(tasks) > 1 else 1
    if count == 1:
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

    helpers = _helpers
    requests = [_Request(drain) for _ in range(count - 1)]
    try:
        helpers.ask(requests)
        drain()
    finally:
        helpers.dismiss(requests)
    for request in requests:
        if request.failure:
            raise request.failure
    return results


def stream(
    work: Callable[[Task], Result], tasks: Sequence[Task], threads: int | None = None
) -> Iterator[Result]:
    """The results in order, computed only a little ahead of their use, so that memory stays bounded."""
    if len(tasks) < 2:
        yield from map(work, tasks)
    elif threads:
        yield from in_threads(work, tasks, threads)
    else:
        cores = thread_count()
        team = _Team(work, max(cores - 1, 1))
        yield from read_ahead(team.start, tasks, cores + 1, team.stop, team.result_of)


class _Team(Generic[Task, Result]):
    """Helpers, and a caller that works while it waits. With more threads than cores, all idle on the GIL."""

    def __init__(self, work: Callable[[Task], Result], helpers: int) -> None:
        self._work = work
        self._waiting: SimpleQueue[tuple[Future[Result], Task] | None] = SimpleQueue()
        self._helpers = _helpers
        self._count = helpers
        self._requests: list[_Request] = []

    def start(self, task: Task) -> Future[Result]:
        from concurrent.futures import Future

        future: Future[Result] = Future()
        self._waiting.put((future, task))
        if not self._requests:
            self._requests = [_Request(self._serve) for _ in range(self._count)]
            self._helpers.ask(self._requests)
        return future

    def result_of(self, future: Future[Result]) -> Result:
        with suppress(Empty):
            while not future.done() and (job := self._waiting.get_nowait()):
                self._perform(*job)
        return future.result()

    def stop(
        self, abandoned: Sequence[Future[Result]], is_finalizing: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        """Returns once no task is running."""
        if is_finalizing():  # A stream left open at exit: its helpers will never answer.
            return
        for future in abandoned:
            future.cancel()
        for _ in self._requests:
            self._waiting.put(None)
        self._helpers.dismiss(self._requests)

    def _serve(self) -> None:
        while job := self._waiting.get():
            self._perform(*job)
            del job  # It would keep a result alive until the next task comes.

    def _perform(self, future: Future[Result], task: Task) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(self._work(task))
        except Exception as failure:  # It is raised in its turn.
            future.set_exception(failure)
        except BaseException as interruption:
            future.set_exception(interruption)
            raise


class _Request:
    """For one thread's help. Whoever takes the lock first has it: the helper, or a caller that is done."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work: Callable[[], None] | None = work
        self.failure: BaseException | None = None
        self.lock = threading.RLock()  # The collector may end a stream on its own helper.

    def serve(self) -> None:
        if not self.lock.acquire(blocking=False):
            return
        try:
            if work := self.work:
                work()
        except BaseException as failure:
            self.failure = failure
        finally:
            self.lock.release()


class _Helpers:
    """Standing threads. An executor's futures take as long as reading half a megabyte."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[_Request] = SimpleQueue()
        self._wanted: set[_Request] = set()
        self._threads: list[threading.Thread] = []

    def ask(self, requests: Sequence[_Request]) -> None:
        self._wanted.update(requests)
        for request in requests:
            self._queue.put(request)
        with suppress(RuntimeError):  # No thread can start, as in an atexit hook: the caller works alone.
            while len(self._threads) < min(len(self._wanted), _MOST_HELPERS):
                thread = threading.Thread(target=self._serve, name="tfless", daemon=True)
                thread.start()
                self._threads.append(thread)

    def dismiss(self, requests: Sequence[_Request]) -> None:
        """Wait for the helpers that have begun, and withdraw the requests that none has."""
        self._wanted.difference_update(requests)
        for request in requests:
            request.work = None  # It may wait in the queue, and must not keep the results alive.
        for request in requests:
            request.lock.acquire()

    def _serve(self) -> None:
        while True:
            self._queue.get().serve()


def _forget_helpers() -> None:
    global _helpers
    _helpers = _Helpers()


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)
