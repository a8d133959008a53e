"""Moving the values into the model: all or nothing, on all cores, and with little memory beside the model's.

Nothing is written until every weight has been read and checked. What that first pass can keep, it keeps. The
rest is read a second time, in batches that go straight into the parameters' own memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfless import dtypes
from tfless.errors import Error
from tfless.porting.layers import Parameter
from tfless.porting.report import PortError
from tfless.porting.values import Misfit, Value, as_permutation
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.chunks import cut
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Array, Region
from tfless.tensors.regions import take
from tfless.tensors.stored import StoredFile
from tfless.tensors.threads import gather
from tfless.tools.cast import Cast

_KEPT_BYTES = 16 << 20
_BATCH_BYTES = 16 << 20
_STRIP = 80  # Outputs that are transposed together. A power of two would crowd a few sets of the cache.


class Fill(NamedTuple):
    parameter: Parameter
    value: Value


class _Task(NamedTuple):
    fill: Fill
    region: Region | None  # Of the stored tensor, if the value is only that with its axes permuted.


def transfer(file: TensorFile, fills: Sequence[Fill]) -> None:
    mover = _Mover(file)
    tasks = [task for fill in mover.without_repeats(fills) for task in mover.cut_up(fill)]
    # A second download would cost more than the memory does.
    room = math.inf if file.tuning.threads else _KEPT_BYTES
    is_kept = []
    for task in tasks:
        room -= mover.size(task)
        is_kept.append(room >= 0)

    def check(index: int) -> tuple[Array | None, PendingChecks]:
        checks = PendingChecks()
        if is_kept[index]:
            return mover.read(tasks[index], checks), checks
        mover.check(tasks[index], checks)
        return None, checks

    checked = gather(check, range(len(tasks)), file.tuning.threads)
    _settle([checks for _, checks in checked])
    arrays = [array for array, _ in checked]
    del checked

    def write(index: int) -> PendingChecks:
        checks = PendingChecks()
        array, arrays[index] = arrays[index], None
        mover.write(tasks[index], mover.read(tasks[index], checks) if array is None else array)
        return checks

    try:
        _settle(gather(write, range(len(tasks))))
    except Error as error:
        error.reason += " It was sound a moment ago, so the model is now partly filled: port again."
        raise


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
        return list(firsts.values())

    def cut_up(self, fill: Fill) -> Iterator[_Task]:
        memory = self._memory[fill.parameter.identity] = fill.parameter.memory()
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

    def check(self, task: _Task, checks: PendingChecks) -> None:
        """Fail now if `read` would. Where only damage can make it fail, the checksum is enough."""
        parameter, value = task.fill
        permutation = as_permutation(value)
        if permutation and isinstance(self._file, StoredFile):
            key = permutation[0]
            spec, pieces = self._file.layout(key)
            piece = pieces[0] if len(pieces) == 1 and not self._file.stored_slices(key) else None
            if piece and piece.crc is not None and not piece.decoder and spec.dtype == parameter.dtype:
                checks.account(piece, key, self._file.explain)
                return
        self.read(task, checks)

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
        _copy(array, memory)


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


def _copy(array: Array, memory: Array) -> None:
    """A transposing copy reads with a long stride. Packing a strip first keeps those reads in the cache."""
    if array.flags.c_contiguous:
        memory[...] = array
        return
    for start in range(0, len(array), _STRIP):
        memory[start : start + _STRIP] = array[start : start + _STRIP].copy(order="K")
