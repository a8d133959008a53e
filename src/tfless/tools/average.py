"""The mean of several checkpoints, as a lazy view."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np

from tfless.api import Openable, opened, take_open_options
from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.saving import Saved, save
from tfless.storage.paths import PathLike
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Array, Spec
from tfless.tensors.roles import Roles
from tfless.tensors.units import some


def average(sources: Iterable[Openable], destination: PathLike, **options: Any) -> Saved:
    """Write the element-wise mean of files that have the same names, dtypes and shapes.

    Sums are in float64 and results in the original dtype. Tensors that are not floats or complex, such as
    the step count, come from the last source. `options` are those of `open` and `save`.
    """
    if isinstance(sources, str | bytes | Mapping) or not isinstance(sources, Iterable):
        raise InvalidTypeError("give the sources as a list.")
    with ExitStack() as stack:
        reading = take_open_options(options) | {"storage_options": options.get("storage_options")}
        files = [stack.enter_context(opened(source, **reading)) for source in sources]
        return save(destination, Mean(files), **options)


class Mean(TensorFile):
    format = "mean"

    def __init__(self, files: Sequence[TensorFile]) -> None:
        if not files:
            raise InvalidArgumentError("there is nothing to average.")
        self._files = files
        self._last = files[-1]
        super().__init__(self._last.path)
        self.tuning = max((file.tuning for file in files), key=lambda tuning: tuning.threads or 0)
        self.metadata = self._last.metadata
        for file in files[:-1]:
            _require_match(file, self._last)

    @cached_property
    def roles(self) -> Roles:
        return self._last.roles

    def is_splittable(self, name: str) -> bool:
        return all(file.is_splittable(name) for file in self._files)

    def release(self) -> None:
        for file in self._files:
            file.release()

    def _names(self) -> Iterable[str]:
        return self._last.names

    def _find(self, name: str) -> Spec | None:
        return self._last._find(name)

    def _read(self, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]:
        results = self._last.read(parts, checks)
        floats = [index for index, (name, _) in enumerate(parts) if self.spec(name).dtype.kind in "fc"]
        wanted, last = [parts[index] for index in floats], [results[index] for index in floats]
        try:
            with np.errstate(over="raise", invalid="ignore"):
                means = self._means(wanted, last, checks, 1)
        except FloatingPointError:  # Values near the float64 limit. Scaling by a power of two is exact.
            with np.errstate(invalid="ignore"):
                means = self._means(wanted, last, checks, 0.5 ** len(self._files).bit_length())
        for index, mean in zip(floats, means, strict=True):
            results[index] = mean.astype(results[index].dtype)
        return results

    def _means(
        self, parts: list[Part], last: list[Array], checks: PendingChecks, scale: float
    ) -> list[Array]:
        sums: list[Array] = []
        for file in self._files:
            for index, array in enumerate(last if file is self._last else file.read(parts, checks)):
                wide = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, order="C")
                if scale != 1:
                    _parts(wide)[:] *= scale
                if index == len(sums):
                    sums.append(wide)
                else:
                    sums[index] += wide
        for total in sums:
            _parts(total)[:] /= len(self._files) * scale
        return sums


def _parts(array: Array) -> Array:
    """A view as real numbers. Scaling a complex infinity would make its other part NaN."""
    return array.reshape(-1).view(np.float64)


def _require_match(file: TensorFile, last: TensorFile) -> None:
    mine, theirs = file.specs(), last.specs()
    if unshared := sorted(mine.keys() ^ theirs.keys()):
        reason = f"it cannot be averaged with {last.path}: only one of them has {some(unshared)}."
        raise InvalidArgumentError(reason, path=file.path)
    for name, (dtype, shape, _) in mine.items():
        if (dtype, shape) != theirs[name][:2]:
            other = f"{theirs[name].dtype.name} {list(theirs[name].shape)}"
            reason = (
                f"it is {dtype.name} {list(shape)} here but {other} in {last.path}, so it cannot be averaged."
            )
            raise InvalidArgumentError(reason, path=file.path, tensor=name)
