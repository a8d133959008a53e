"""What every writer shares: a file's tensors as a stream of little-endian bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from tfless.formats.base import Job
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.chunks import local_mapper, plan_batches, run_batches
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import BIG_ENDIAN_HOST, Array

Result = TypeVar("Result")

# Up to here, copying an array's bytes is quicker than making a view of them.
_COPY_BELOW = 16 << 10


def stored_bytes(array: Array) -> bytes | memoryview:
    """The elements in C order, little-endian; a view where a large array is that already."""
    if array.dtype.byteorder == ">" or BIG_ENDIAN_HOST:
        array = array.astype(array.dtype.newbyteorder("<"), order="C")
    if array.nbytes < _COPY_BELOW:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def encoded(job: Job) -> Iterator[tuple[list[Part], list[bytes | memoryview]]]:
    """Batches of parts, in order, each with their `stored_bytes`."""
    return encoded_by(_encode_numbers, job)


def encoded_by(
    encode: Callable[[TensorFile, list[Part], PendingChecks], Result], job: Job
) -> Iterator[tuple[list[Part], Result]]:
    """Batches of parts, in order, each with what `encode` makes of it. Other threads work ahead."""
    batches = plan_batches([job.file], job.names)
    return run_batches(partial(encode, job.file), batches, job.checks, local_mapper(job.file), job.progress)


def _encode_numbers(file: TensorFile, parts: list[Part], checks: PendingChecks) -> list[bytes | memoryview]:
    return list(map(stored_bytes, file.read(parts, checks)))
