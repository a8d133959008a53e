"""Moving the values into the model: all or nothing, on all cores, and with little memory beside the model's.

Nothing is written until every weight has been read and checked. What that first pass can keep, it keeps. The
rest is read a second time, in batches that go straight into the parameters' memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tfless import dtypes
from tfless.errors import Error
from tfless.porting.layers import Parameter
from tfless.porting.report import PortError
from tfless.porting.values import Misfit, Value, as_permutation
from tfless.storage.source import Source
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.chunks import cut
from tfless.tensors.file import TensorFile
from tfless.tensors.memory import scratch
from tfless.tensors.pieces import Array, Piece, Region
from tfless.tensors.regions import take
from tfless.tensors.stored import StoredFile
from tfless.tensors.threads import gather
from tfless.tools.cast import Cast

_KEPT_BYTES = 16 << 20
_BATCH_BYTES = 16 << 20
_COPY_BYTES = 4 << 20
_STRIP = 80  # Outputs that are transposed together. A power of two would crowd a few sets of the cache.


class Fill(NamedTuple):
    parameter: Parameter
    value: Value


class _Task(NamedTuple):
    fill: Fill
    region: Region | None  # Of the stored tensor, if the value is only that with its axes permuted.


class _Copy(NamedTuple):
    """A parameter that takes a checksummed range of the file as it is, but for the order of its axes."""

    source: Source
    offset: int
    memory: Array  # The parameter, seen in the file's axes.


def transfer(file: TensorFile, fills: Sequence[Fill]) -> None:
    mover = _Mover(file)
    copy_checks = PendingChecks()
    copies: list[_Copy] = []
    tasks: list[_Task] = []
    for fill in mover.without_repeats(fills):
        if copy := mover.as_copy(fill, copy_checks):
            copies.append(copy)
        else:
            tasks += mover.cut_up(fill)
    # A second download would cost more than the memory does.
    room = math.inf if file.tuning.threads else _KEPT_BYTES
    is_kept = [total <= room for total in accumulate(map(mover.size, tasks))]

    def check(index: int) -> tuple[Array | None, PendingChecks]:
        checks = PendingChecks()
        array = mover.read(tasks[index], checks)
        return (array if is_kept[index] else None), checks

    checked = gather(check, range(len(tasks)), file.tuning.threads)
    _settle([copy_checks, *(checks for _, checks in checked)])
    arrays = [array for array, _ in checked]
    del checked

    def write(index: int) -> PendingChecks:
        checks = PendingChecks()
        array, arrays[index] = arrays[index], None
        mover.write(tasks[index], mover.read(tasks[index], checks) if array is None else array)
        return checks

    try:
        _settle(gather(write, range(len(tasks))))
        gather(_run_copy, [part for copy in copies for part in _cut_copy(copy)])
        if isinstance(file, StoredFile):
            file.require_unchanged(copy.source for copy in copies)
    except Error as error:
        error.reason += " It was sound a moment ago, so the model is now partly filled: port again."
        raise


def _cut_copy(copy: _Copy) -> Iterator[_Copy]:
    row_bytes = copy.memory[0].nbytes
    rows = max(_COPY_BYTES // row_bytes, 1)
    for start in range(0, len(copy.memory), rows):
        yield copy._replace(offset=copy.offset + start * row_bytes, memory=copy.memory[start : start + rows])


def _run_copy(copy: _Copy) -> None:
    memory = copy.memory
    if memory.flags.c_contiguous:
        copy.source.read_into(copy.offset, memory.reshape(-1).view(np.uint8).data)
        return
    stored = scratch(memory.nbytes)
    copy.source.read_into(copy.offset, stored.data)
    copy_in_strips(stored.view(memory.dtype).reshape(memory.shape).T, memory.T)


def _settle(all_checks: Sequence[PendingChecks]) -> None:
    total = PendingChecks()
    for checks in all_checks:
        total.merge(checks)
    total.settle()


class _Mover:
    def __init__(self, file: TensorFile) -> None:
        self._file = file
        self._memory: dict[int, Array | None] = {}

    def without_repeats(self, fills: Sequence[Fill]) -> list[Fill]:
        """Tied parameters are filled once, and only if the source agrees that they are the same."""
        firsts: dict[int, Fill] = {}
        for fill in fills:
            first = firsts.setdefault(fill.parameter.identity, fill)
            if first.value == fill.value:
                continue
            checks = PendingChecks()
            one, other = (self.read(_Task(it, None), checks) for it in (first, fill))
            checks.settle()
            if not np.array_equal(one, other, equal_nan=True):
                raise PortError(
                    f"the model ties {first.parameter.name} to {fill.parameter.name}, but the source has "
                    "different values for them. Untie them, or drop one with exclude=.",
                    path=self._file.path,
                )
        self._memory = {identity: fill.parameter.memory() for identity, fill in firsts.items()}
        return list(firsts.values())

    def as_copy(self, fill: Fill, checks: PendingChecks) -> _Copy | None:
        """Only damage can make a plain copy fail, so its first pass is a checksum, added to `checks`."""
        file, memory = self._file, self._memory[fill.parameter.identity]
        permutation = as_permutation(fill.value)
        if memory is None or permutation is None or not isinstance(file, StoredFile) or file.tuning.threads:
            return None
        key, axes = permutation
        simple = file.simple_piece(key)
        if simple is None:
            return None
        source, offset, crc, spec = simple
        if crc is None or spec.dtype != fill.parameter.dtype or not spec.shape:
            return None
        try:
            source.require(offset + spec.nbytes)
        except Error as error:
            raise file.explain(error.about(tensor=key)) from None
        if file.verifies:
            checks.account(Piece(source, offset, spec.nbytes, crc=crc), key, file.explain)
        return _Copy(source, offset, memory.transpose(np.argsort(axes)))

    def cut_up(self, fill: Fill) -> Iterator[_Task]:
        memory = self._memory[fill.parameter.identity]
        permutation = as_permutation(fill.value)
        if memory is not None and permutation:
            key = permutation[0]
            dtype, shape, nbytes = self._file.spec(key)
            if nbytes > _BATCH_BYTES and dtype.size and self._file.is_splittable(key):
                for region in cut(shape, _BATCH_BYTES // dtype.size):
                    yield _Task(fill, region)
                return
        yield _Task(fill, None)

    def size(self, task: _Task) -> int:
        if task.region:
            return _BATCH_BYTES
        return sum(self._file.spec(key).nbytes for key in task.fill.value.stored_keys())

    def read(self, task: _Task, checks: PendingChecks) -> Array:
        """The task's values, in the parameter's dtype and axes."""
        parameter, value = task.fill
        keys = value.stored_keys()
        arrays = self._file.read([(key, task.region) for key in keys], checks)
        try:
            array = np.asarray(value.compute(dict(zip(keys, arrays, strict=True))))
            return convert(array, parameter.dtype, self._file.path, keys[0] if keys else parameter.name)
        except Misfit as misfit:
            checks.settle()  # Damage would be the likelier cause.
            reason = f"it does not fit {parameter.name}: {misfit.reason}."
            raise PortError(reason, path=self._file.path, tensor=keys[-1]) from None

    def write(self, task: _Task, array: Array) -> None:
        parameter, value = task.fill
        memory = self._memory[parameter.identity]
        if memory is None:
            parameter.write(array)
            return
        if task.region and (permutation := as_permutation(value)):
            memory = take(memory, [task.region[axis] for axis in permutation[1]])
        copy_in_strips(array, memory)


def convert(array: Array, dtype_name: str, path: str, key: str) -> Array:
    """The array in another dtype. A value that the dtype cannot hold is an error."""
    dtype, stored = dtypes.as_dtype(dtype_name), dtypes.from_numpy(array.dtype)
    if dtype == stored:
        return array
    if dtype.is_floating and stored.is_floating:
        return Cast(dtype, path, key)(array, PendingChecks())
    if stored.is_object or not np.array_equal(converted := array.astype(dtype.numpy), array):
        raise Misfit(f"{dtype.name} cannot hold its {stored.name} values")
    return converted


def copy_in_strips(array: Array, memory: Array) -> None:
    """A transposing copy reads with a long stride. Packing a strip first keeps those reads in the cache."""
    if array.flags.c_contiguous:
        memory[...] = array
        return
    for start in range(0, len(array), _STRIP):
        memory[start : start + _STRIP] = array[start : start + _STRIP].copy(order="K")
