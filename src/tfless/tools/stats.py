"""Ranges, means, NaN counts and histograms, streamed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tfless import locate
from tfless.api import Openable, opened
from tfless.dtypes import DType
from tfless.errors import InvalidArgumentError, TensorNotFoundError
from tfless.formats.base import Options, Series
from tfless.storage.paths import StorageOptions
from tfless.tensors.checksums import PendingChecks, Progress
from tfless.tensors.chunks import local_mapper, plan_batches, run_batches
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Shape, Spec
from tfless.tensors.program import Program
from tfless.tensors.threads import Mapper
from tfless.tools.naming import Naming, Patterns, compile_patterns, select
from tfless.tools.summary import Summary, merge, summarise_all


@dataclass(slots=True)
class TensorStats:
    """The figures and histogram are of the finite values (for complex numbers, of their magnitudes).

    They are None or empty if there are none, and for strings and variants.
    """

    name: str
    dtype: DType
    shape: Shape
    nbytes: int
    size: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    zeros: int
    nans: int
    infs: int
    counts: list[int]
    edges: list[float]  # One more than `counts`; a bin holds its lower edge.


class Run(NamedTuple):
    """One snapshot of a series. Its tensors are called `FILE/TENSOR`."""

    path: str
    report: dict[str, TensorStats]
    takes_nans: bool  # Whether it was given any, rather than only making them.


def stats(
    source: Openable,
    names: Iterable[str] | None = None,
    *,
    naming: Naming = "key",
    include: Patterns = (),
    exclude: Patterns = (),
    progress: Progress | None = None,
    mapper: Mapper | None = None,
    verify: bool = True,
    constants: bool = False,
    padding: bool = False,
    dequantize: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, TensorStats]:
    """Statistics of each tensor, or of those in `names`.

    `naming`, `include` and `exclude` are `edit`'s `names` and filters, and the last five are those of `open`.
    A folder of XLA snapshots gives their arguments and results, as `FILE/TENSOR`, in the order that they ran.
    """
    options = Options(verify, constants, padding, dequantize)
    series = None if isinstance(source, Mapping) else locate.find_series(source, storage_options)
    if series is not None:
        runs = series_stats(series, names, include, exclude, options)
        return {name: tensor for run in runs for name, tensor in run.report.items()}
    with opened(source, options, storage_options) as file:
        return file_stats(file, choose(file, names, naming, include, exclude), progress, mapper)


def choose(
    file: TensorFile, names: Iterable[str] | None, naming: Naming, include: Patterns, exclude: Patterns
) -> dict[str, str]:
    """Each chosen tensor's key, and what it is called."""
    if names is None:
        return select(file, naming, include, exclude)
    wanted = file.chosen(names)
    if naming == "key" and not include and not exclude:
        return {name: name for name in wanted}  # Without listing the file.
    selected = select(file, naming, include, exclude)
    keys = {name: key for key, name in select(file, naming).items()}
    for name in wanted:
        if name not in keys:
            error = TensorNotFoundError(f"not found in this {file.format}.", path=file.path, tensor=name)
            error.known = keys
            raise error
    return {keys[name]: name for name in wanted if keys[name] in selected}


def file_stats(
    file: TensorFile,
    chosen: Mapping[str, str],
    progress: Progress | None = None,
    mapper: Mapper | None = None,
) -> dict[str, TensorStats]:
    """`chosen` has the name to report each key by."""
    if len(chosen) > 1 and len(chosen) == len(file):
        file.specs()  # All at once is quicker.
    specs = dict(zip(chosen, file.specs_of(chosen), strict=True))
    batches = plan_batches([file], [key for key, spec in specs.items() if not spec.dtype.is_object])
    done: dict[str, TensorStats] = {}
    in_parts: dict[str, Summary] = {}
    checks = PendingChecks()
    work = partial(_summarise_batch, file)
    for parts, found in run_batches(work, batches, checks, mapper or local_mapper(file), progress):
        for (key, region), summary in zip(parts, found, strict=True):
            if region is None:  # At once: summaries that pile up are more work for the garbage collector.
                done[key] = _reported(chosen[key], specs[key], summary)
            else:
                in_parts[key] = merge(in_parts[key], summary) if key in in_parts else summary
    checks.settle(mapper)
    return {
        name: done.get(key) or _reported(name, specs[key], in_parts.get(key, Summary()))
        for key, name in chosen.items()
    }


def _reported(name: str, spec: Spec, summary: Summary) -> TensorStats:
    return TensorStats(
        name,
        spec.dtype,
        spec.shape,
        spec.nbytes,
        math.prod(spec.shape),
        summary.min,
        summary.max,
        summary.mean,
        summary.std,
        summary.zeros,
        summary.nans,
        summary.infs,
        summary.counts,
        summary.edges,
    )


def series_stats(
    series: Series, names: Iterable[str] | None, include: Patterns, exclude: Patterns, options: Options
) -> Iterator[Run]:
    """A program's constants are left out: they are the same in each run, and a NaN among them is no fault."""
    wanted = None if names is None else {names} if isinstance(names, str) else set(names)
    included, excluded = compile_patterns(include), compile_patterns(exclude)

    def is_chosen(key: str, name: str) -> bool:
        if wanted is not None and key not in wanted and name not in wanted:
            return False
        is_included = not included or any(pattern.search(name) for pattern in included)
        return is_included and not any(pattern.search(name) for pattern in excluded)

    is_empty = True
    for found in series.models:
        with series.open(found, options) as file:
            assert isinstance(file, Program)
            named = {key: f"{found.main.name}/{key}" for key in (*file.arguments, *file.results)}
            report = file_stats(file, {key: name for key, name in named.items() if is_chosen(key, name)})
            given = [report[named[key]] for key in file.arguments if named[key] in report]
        is_empty = is_empty and not report
        yield Run(file.path, report, any(tensor.nans for tensor in given))
    if is_empty:
        folder = series.models[0].main.parent
        raise InvalidArgumentError("no snapshot has an argument or result of such a name.", path=str(folder))


def _summarise_batch(file: TensorFile, parts: list[Part], checks: PendingChecks) -> list[Summary]:
    return summarise_all(file.read(parts, checks))
