"""A Dask cluster as a Mapper: the tools' own tasks, run by its workers."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, Self

from tfless import errors
from tfless.dask.pickling import INSTALL, Packed, dump, load, new_key, pack
from tfless.storage.read_ahead import read_ahead
from tfless.storage.urls import redact
from tfless.tensors.stored import StoredFile
from tfless.tensors.threads import Result, Task
from tfless.version import __version__

CONNECT_SECONDS = 10
# The tools' tasks take milliseconds, about as long as Dask takes to schedule one, so they go in groups.
MAX_GROUP = 64
_GROUPS_AHEAD = 8  # For each of the cluster's threads.


class Cluster:
    """A `mapper` for `verify`, `stats`, `diff`, `convert`, `average` and `save` that runs on Dask's workers.

    `scheduler` is an address, a cluster object or a `distributed.Client`, which is left open.
    """

    def __init__(self, scheduler: Any) -> None:
        try:
            import distributed
        except ImportError as error:
            raise errors.MissingPackageError(INSTALL) from error
        if not scheduler:  # Dask would start a cluster of its own.
            raise errors.InvalidArgumentError("give the scheduler's address, such as tcp://10.0.0.5:8786.")
        self._owns_client = not isinstance(scheduler, distributed.Client)
        self._address = redact(scheduler) if isinstance(scheduler, str) else None
        self.client = scheduler
        if self._owns_client:
            with self._failures():
                self.client = distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
        try:
            self._require_same_release()
        except BaseException:
            self.close()
            raise

    def _require_same_release(self) -> None:
        """A worker without tfless would die of its first task, and Dask would wait for another for ever."""
        with self._failures():
            # A lambda travels by value, so it needs no tfless to run.
            found = self.client.run(lambda: __import__("tfless").__version__, on_error="return")
        for worker, version in found.items():
            if isinstance(version, str | ImportError) and version != __version__:
                raise errors.MissingPackageError(
                    f"this worker lacks tfless {__version__}. Run there: pip install "
                    f"'tfless[dask,remote]=={__version__}'",
                    path=worker,
                )

    @property
    def threads(self) -> int:
        return len(self._seats())

    def _seats(self) -> list[str]:
        """Each worker's address, once for each of its threads, taking turns with the others."""
        with self._failures():
            counts: dict[str, int] = self.client.nthreads()
        turns = range(max(counts.values(), default=0))
        return [worker for turn in turns for worker, count in counts.items() if turn < count]

    def __call__(self, work: Callable[[Task], Result], tasks: Sequence[Task], /) -> Iterator[Result]:
        """The results in order. A task whose worker dies is run again by Dask, and counted once."""
        if not tasks:
            return
        packed = pack(work)
        seats = self._seats()
        threads = max(len(seats), 1)
        size = min(max(1, len(tasks) // (threads * _GROUPS_AHEAD)), MAX_GROUP)
        with self._failures():
            # As a task's result rather than scattered data, so that Dask can make it again if it is lost.
            shared = self.client.submit(_same, Packed(packed.data), key=new_key("work"))

            def submit(start: int) -> Any:
                number = start // size
                return self.client.submit(
                    _run,
                    shared,
                    Packed(pickle.dumps(tasks[start : start + size])),
                    key=new_key("run"),
                    priority=-number,
                    # Left alone, Dask would queue the tasks where the work is. It may still move them.
                    workers=seats[number % len(seats)] if seats else None,
                    allow_other_workers=bool(seats),
                )

            starts = range(0, len(tasks), size)
            with closing(read_ahead(submit, starts, threads * _GROUPS_AHEAD, self._stop)) as outcomes:
                for outcome in outcomes:
                    yield from _results(outcome, packed.files)

    def _stop(self, futures: list[Any]) -> None:
        """Dask cannot interrupt a task. One that outlived a failure would write after the cleaning up."""
        if not futures:
            return
        with suppress(Exception):  # The failure that ended the work is the one to report.
            running = {key for keys in self.client.processing().values() for key in keys}
            self.client.cancel([future for future in futures if future.key not in running])
            for future in futures:
                if future.key in running:
                    future.exception()

    def close(self) -> None:
        if self._owns_client:
            self.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _failures(self) -> Iterator[None]:
        from concurrent.futures import CancelledError

        from distributed import KilledWorker

        try:
            yield
        except errors.Error:
            raise
        except KilledWorker:
            reason = "a task's workers died each time it ran. They may need more memory, or fewer threads."
            raise errors.ResourceExhaustedError(reason, path=self._address) from None
        except (OSError, CancelledError) as error:
            detail = redact(str(error)) if isinstance(error, OSError) else "the connection was lost"
            reason = f"the Dask scheduler cannot be reached ({detail}). Check that it runs at this address."
            raise errors.UnavailableError(reason, path=self._address) from None
        except (ImportError, RuntimeError) as error:
            if not isinstance(error, ImportError) and "deserializ" not in str(error):
                raise
            raise errors.MissingPackageError(
                "the cluster could not load the work. Its scheduler and workers need the same Python, Dask "
                "and tfless as this process: pip install 'tfless[dask,remote]'",
                path=self._address,
            ) from error
        except ValueError as error:
            if isinstance(self.client, str):
                reason = (
                    f"it is not a scheduler's address, such as tcp://10.0.0.5:8786 ({redact(str(error))})."
                )
                raise errors.InvalidArgumentError(reason, path=self._address) from None
            raise


def _same(packed: Packed) -> Packed:
    return packed


def _run(packed: Packed, group: Packed) -> bytes:
    try:
        work = _open_on_worker(packed)
        # Kept until the next group has its own, so that an archive which they refer to is unpacked once.
        packed.recent = tasks = pickle.loads(group.data)
        outcome: Any = [work(task) for task in tasks]
    except errors.Error as error:
        outcome = error  # An answer like any other, and nothing for the worker's log.
    return dump(outcome, packed.files)


def _open_on_worker(packed: Packed) -> Any:
    try:
        return packed.open()
    except errors.MissingFileError as error:
        reason = "a worker cannot find it. Use a URL, or a folder that all workers have at the same path."
        raise errors.MissingFileError(reason, path=error.path) from None


def _results(dumped: bytes, files: list[StoredFile]) -> Any:
    outcome = load(dumped, files)
    if isinstance(outcome, errors.Error):
        raise outcome
    return outcome
