"""The mean of several checkpoints, as a lazy view."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from tfless.api import Openable, opened
from tfless.errors import InvalidArgumentError
from tfless.formats.base import Options
from tfless.saving import Saved, save
from tfless.storage.paths import PathLike, StorageOptions, as_location
from tfless.tensors.checksums import PendingChecks, Progress
from tfless.tensors.chunks import local_mapper, plan_batches, run_batches
from tfless.tensors.derived import Bulk, Derived, DerivedFile, Input, borrowed
from tfless.tensors.file import Followup, Label, Part, Provenance, TensorFile
from tfless.tensors.pieces import Array
from tfless.tensors.roles import Roles
from tfless.tensors.threads import Mapper
from tfless.tensors.units import counted, some
from tfless.tools.edited import require_unquantized
from tfless.tools.series import choose_sources

if TYPE_CHECKING:
    from tfless.tensors.layers import Layer


@dataclass
class Averaged(Saved):
    sources: list[str] = field(default_factory=list)
    differing: list[str] = field(default_factory=list)  # Not averaged, and not the same in every source.


def average(
    sources: Openable | Iterable[Openable],
    destination: PathLike,
    *,
    last: int | None = None,
    overwrite: bool = False,
    max_shard_size: int | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    mapper: Mapper | None = None,
    verify: bool = True,
    constants: bool = False,
    padding: bool = False,
    dequantize: bool = False,
    storage_options: StorageOptions = None,
) -> Averaged:
    """Write the element-wise mean of two or more files that have the same names, dtypes and shapes.

    Sums are in float64 and results in the original dtype. Bookkeeping, and tensors that are not floats or
    complex, come from the last source. Hash tables are averaged key by key.

    Args:
        sources: A list, a folder of checkpoints, or a pattern. Each checkpoint counts once.
        destination: As for `save`.
        last: Take only this many, the latest, from each folder or pattern.

    The other arguments are those of `save` and `open`.
    """
    chosen = choose_sources(sources, last, as_location(destination, storage_options), storage_options)
    options = Options(verify, constants, padding, dequantize)
    with ExitStack() as stack:
        files = [stack.enter_context(opened(source, options, storage_options)) for source in chosen.sources]
        mean = Mean(files)
        differing = mean.differing(mapper)
        saved = save(
            destination,
            mean,
            overwrite=overwrite,
            max_shard_size=max_shard_size,
            dry_run=dry_run,
            progress=progress,
            mapper=mapper,
            storage_options=storage_options,
        )
    paths = [file.path or "(arrays)" for file in files]
    saved.notes += [*chosen.notes, f"Averaged {counted(len(paths), 'source')}: {some(paths, 20)}."]
    if differing:
        saved.notes.append(
            f"These differ but cannot be averaged, so they are the last source's: {some(differing, 20)}."
        )
    return Averaged(**vars(saved), sources=paths, differing=differing)


class Mean(DerivedFile):
    """All that it knows of its tensors is the last file's."""

    format = "mean"

    def __init__(self, files: Sequence[TensorFile]) -> None:
        self._sources = files
        self._last = last = files[-1]
        for file in files[:-1]:
            _require_match(file, last)
        roles = last.roles
        roles.require_evidence()
        table_keys = set(roles.tables.values())
        mean = _MeanOf(len(files))
        tensors = {}
        for name, spec in last.specs().items():
            inputs = [Input(file, name) for file in files]
            if spec.dtype.kind not in "fc" or roles.of(name) == "bookkeeping" or name in table_keys:
                require_unquantized(last, name)
                tensors[name] = borrowed(last, name)
            elif name in roles.tables:
                inputs += [Input(file, roles.tables[name]) for file in files]
                tensors[name] = Derived(spec, inputs, partial(_table_mean, [file.path for file in files]))
            else:
                tensors[name] = Derived(spec, inputs, mean)
        super().__init__(last.path, tensors)
        self.metadata = last.metadata

    def differing(self, mapper: Mapper | None) -> list[str]:
        """The tensors that are taken from the last file, though another has other values."""
        tables = self.roles.tables
        aligned = {tables[name] for name in tables if self.tensors[name].compute is not None}
        taken = [name for name, tensor in self.tensors.items() if tensor.compute is None]
        names = [name for name in taken if name not in aligned and name not in self.index_names]
        checks = PendingChecks()
        outcomes = run_batches(
            partial(_differing, self._sources),
            plan_batches(self._sources, names),
            checks,
            mapper or local_mapper(*self._sources),
        )
        found = {name for _, different in outcomes for name in different}
        checks.settle(mapper)
        return sorted(found)

    @property
    def index_names(self) -> Collection[str]:
        return self._last.index_names

    @cached_property
    def roles(self) -> Roles:
        return self._last.roles

    def labels(self) -> Mapping[str, Label]:
        return self._last.labels()

    def layers(self) -> Sequence[Layer]:
        return self._last.layers()

    def provenance(self) -> Provenance:
        return self._last.provenance()

    def follow_edit(self, kept: Mapping[str, str], altered: Collection[str]) -> Followup:
        return self._last.follow_edit(kept, altered)


class _MeanOf(Bulk):
    """It holds one file's values at a time, so memory does not grow with their number."""

    def __init__(self, count: int) -> None:
        self._count = count

    def compute(
        self, names: Sequence[str], read: Callable[[int], list[Array]], checks: PendingChecks
    ) -> list[Array]:
        return _means(read, self._count)


def _means(read: Callable[[int], list[Array]], count: int) -> list[Array]:
    first = read(0)
    try:
        with np.errstate(over="raise", invalid="ignore"):
            means = _wide_means(read, count, 1)
    except FloatingPointError:  # Values near the float64 limit. Scaling by a power of two is exact.
        with np.errstate(invalid="ignore"):
            means = _wide_means(read, count, 0.5 ** count.bit_length())
    return [mean.astype(like.dtype.newbyteorder("=")) for mean, like in zip(means, first, strict=True)]


def _wide_means(read: Callable[[int], list[Array]], count: int, scale: float) -> list[Array]:
    sums = [_widened(array, scale) for array in read(0)]
    for position in range(1, count):
        for total, array in zip(sums, read(position), strict=True):
            # NumPy widens a little at a time, in the cache, so a copy is needed only to scale it.
            np.add(total, array if scale == 1 else _widened(array, scale), out=total, dtype=total.dtype)
    for total in sums:
        _as_reals(total)[:] /= count * scale
    return sums


def _widened(array: Array, scale: float) -> Array:
    wide: Array = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, order="C")
    if scale != 1:
        _as_reals(wide)[:] *= scale
    return wide


def _as_reals(array: Array) -> Array:
    """Scaling a complex infinity would make its other part NaN."""
    return array.reshape(-1).view(np.float64)


def _table_mean(paths: Sequence[str], *arrays: Array) -> Array:
    """`arrays` are each file's values, and then each file's keys. The result is in the last file's order."""
    values, keys = arrays[: len(paths)], arrays[len(paths) :]
    orders = list(map(_key_order, keys))
    for path, own, order in zip(paths, keys, orders, strict=True):
        if not np.array_equal(own[order], keys[-1][orders[-1]]):
            raise InvalidArgumentError(
                f"this hash table has other keys in {path or 'another source'}, so it cannot be averaged. "
                "Leave it out of each source with `convert --exclude`."
            )
    (mean,) = _means(lambda position: [values[position][orders[position]]], len(paths))
    result = np.empty_like(mean)
    result[orders[-1]] = mean
    return result


def _key_order(keys: Array) -> Array:
    """A dense table's keys may be vectors."""
    if not keys.size:
        return np.arange(len(keys))
    order = np.arange(len(keys))
    for column in keys.reshape(len(keys), -1).T:
        order = order[np.argsort(column[order], kind="stable")]
    return order


def _differing(files: Sequence[TensorFile], parts: list[Part], checks: PendingChecks) -> set[str]:
    last = files[-1].read(parts, checks)
    found = set()
    for file in files[:-1]:
        for (name, _), array, other in zip(parts, file.read(parts, checks), last, strict=True):
            if not np.array_equal(array, other):
                found.add(name)
    return found


def _require_match(file: TensorFile, last: TensorFile) -> None:
    mine, theirs = file.specs(), last.specs()
    if unshared := sorted(mine.keys() ^ theirs.keys()):
        reason = f"it cannot be averaged with {last.path}: only one of them has {some(unshared)}."
        raise InvalidArgumentError(reason, path=file.path)
    for name, spec in mine.items():
        other = theirs[name]
        if spec.dtype is not other.dtype or spec.shape != other.shape:
            raise InvalidArgumentError(
                f"it is {spec.dtype.name} {list(spec.shape)} here but {other.dtype.name} {list(other.shape)} "
                f"in {last.path}, so it cannot be averaged.",
                path=file.path,
                tensor=name,
            )
