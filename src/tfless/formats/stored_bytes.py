"""What every writer shares: a file's tensors as a stream of little-endian bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tfless.formats.base import Job
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.chunks import in_parts, is_many_strings, local_mapper, plan_batches, run_batches
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Array

# Up to here, copying an array's bytes is quicker than making a view of them.
_COPY_BELOW = 16 << 10


def stored_bytes(array: Array) -> bytes | memoryview:
    """The elements in C order, little-endian; a view where a large array is that already."""
    if array.dtype.byteorder == ">" or not np.little_endian:
        array = array.astype(array.dtype.newbyteorder("<"), order="C")
    if array.nbytes < _COPY_BELOW:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def encoded(
    job: Job,
    encode: Callable[[Array], Any] = stored_bytes,
    encode_in_parts: Callable[[Iterator[Array]], Any] | None = None,
) -> Iterator[tuple[list[Part], list[Any]]]:
    """Batches of parts, in order, each with `encode` of its arrays. Other threads work ahead.

    `encode_in_parts` takes a tensor of very many strings instead, a little at a time.
    """
    batches = plan_batches([job.file], job.names)
    work = partial(_encode_batch, job.file, encode, encode_in_parts)
    return run_batches(work, batches, job.checks, local_mapper(job.file), job.progress)


def _encode_batch(
    file: TensorFile,
    encode: Callable[[Array], Any],
    encode_in_parts: Callable[[Iterator[Array]], Any] | None,
    parts: list[Part],
    checks: PendingChecks,
) -> list[Any]:
    name, _ = parts[0]
    if encode_in_parts and is_many_strings(file, name):
        return [encode_in_parts(in_parts(file, name, checks))]
    return list(map(encode, file.read(parts, checks)))
