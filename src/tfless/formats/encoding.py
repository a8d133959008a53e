"""What every writer shares: the job, and a file's tensors as a stream of little-endian bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfless.tensors.chunks import local_mapper, plan_batches, run_batches
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.ledger import Ledger, Progress
from tfless.tensors.pieces import Array

# Up to here, copying an array's bytes is quicker than making a view of them.
_COPY_BELOW = 16 << 10


class Job(NamedTuple):
    """Write `names` of `file`. Reads enter `ledger`, which must be settled before anything is published."""

    file: TensorFile
    names: Sequence[str]
    ledger: Ledger
    progress: Progress | None = None


def stored_bytes(array: Array) -> bytes | memoryview:
    """The elements in C order, little-endian; a view where a large array is that already."""
    if array.dtype.byteorder == ">" or not np.little_endian:
        array = array.astype(array.dtype.newbyteorder("<"), order="C")
    if array.nbytes < _COPY_BELOW:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def encoded(
    job: Job, encode: Callable[[Array], Any] = stored_bytes
) -> Iterator[tuple[list[Part], list[Any]]]:
    """Batches of parts, in order, each with `encode` of its arrays. Other threads work ahead."""
    batches = plan_batches([job.file], job.names)
    work = partial(_encode_batch, job.file, encode)
    return run_batches(work, batches, job.ledger, local_mapper(job.file), job.progress)


def _encode_batch(
    file: TensorFile, encode: Callable[[Array], Any], parts: list[Part], ledger: Ledger
) -> list[Any]:
    return list(map(encode, file.read(parts, ledger)))
