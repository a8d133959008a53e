"""Streaming: any tensors, however large, as batches of bounded size that are read once and verified."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple, TypeVar

from tfless.dtypes import STRING
from tfless.tensors.checksums import PendingChecks, Progress
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Array, Region, Shape
from tfless.tensors.threads import Mapper, stream, thread_count

Result = TypeVar("Result")

# Each part of a transposed tensor takes a pass over all of its stored rows, so there should be few.
_TRANSPOSED_BYTES = 32 << 20  # For a part on each thread.


class Batch(NamedTuple):
    parts: list[Part]
    nbytes: int


def cut(shape: Shape, most: int) -> Iterator[Region]:
    """Regions of at most `most` elements that follow one another in C order. The rank must be above 0."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = most // math.prod(shape[axis + 1 :])
    rest = tuple(map(range, shape[axis + 1 :]))
    for outer in product(*map(range, shape[:axis])):
        single = tuple(range(index, index + 1) for index in outer)
        for first in range(0, shape[axis], step):
            yield (*single, range(first, min(first + step, shape[axis])), *rest)


def plan_batches(files: Sequence[TensorFile], names: Collection[str]) -> list[Batch]:
    """The tensors in order: large ones cut up, small ones together. The files must agree on the shapes."""
    most = max(file.tuning.task for file in files) // 8  # Elements, as they may be widened to float64.
    batches = []
    parts: list[Part] = []
    load = total = 0
    for name, (dtype, shape, nbytes) in zip(names, files[0].specs_of(names), strict=True):
        count = nbytes // dtype.size if dtype.size else _weight_of_objects(shape, nbytes)
        if parts and load + count > most:
            batches.append(Batch(parts, total))
            parts, load, total = [], 0, 0
        if count > most and shape and dtype.size and all(file.is_splittable(name) for file in files):
            step = most
            if any(file.is_transposed(name) for file in files):
                step = max(most, _TRANSPOSED_BYTES // dtype.size // thread_count(files[0].tuning.threads))
            for region in cut(shape, step):
                batches.append(Batch([(name, region)], math.prod(map(len, region)) * dtype.size))
        else:
            parts.append((name, None))
            load += count + 64  # Each array has a cost of its own.
            total += nbytes
    if parts:
        batches.append(Batch(parts, total))
    return batches


def is_many_strings(file: TensorFile, name: str) -> bool:
    """Whether this tensor is better taken `in_parts`. If so, it is alone in its batch."""
    dtype, shape, nbytes = file.spec(name)
    is_large = _weight_of_objects(shape, nbytes) > file.tuning.task // 8
    return dtype is STRING and is_large and math.prod(shape) > 1 and file.is_splittable(name)


def in_parts(file: TensorFile, name: str, checks: PendingChecks) -> Iterator[Array]:
    """A tensor of many strings, a few megabytes at a time, in C order."""
    _, shape, nbytes = file.spec(name)
    most = math.prod(shape) * (file.tuning.task // 8) // _weight_of_objects(shape, nbytes)
    for region in cut(shape, max(1, most)):
        yield from file.read([(name, region)], checks)


def _weight_of_objects(shape: Shape, nbytes: int) -> int:
    """As many float64 as take the same memory: each object has some 64 bytes beside its own."""
    return nbytes // 8 + 8 * math.prod(shape)


def run_batches(
    work: Callable[[list[Part], PendingChecks], Result],
    batches: Sequence[Batch],
    checks: PendingChecks,
    mapper: Mapper,
    progress: Progress | None = None,
) -> Iterator[tuple[list[Part], Result]]:
    """Each batch's parts and result, in order. Trust none of it until `checks` are settled."""
    done, total = 0, sum(batch.nbytes for batch in batches)
    outcomes = mapper(partial(_run_batch, work), [batch.parts for batch in batches])
    for (result, entries), batch in zip(outcomes, batches, strict=True):
        checks.merge(entries)
        yield batch.parts, result
        done += batch.nbytes
        if progress:
            progress(done, total)


def local_mapper(*files: TensorFile) -> Mapper:
    """Threads, as many as the slowest storage calls for."""
    return partial(stream, threads=max(file.tuning.threads or 0 for file in files))


def _run_batch(
    work: Callable[[list[Part], PendingChecks], Result], parts: list[Part]
) -> tuple[Result, PendingChecks]:
    checks = PendingChecks()
    return work(parts, checks), checks
