"""Which checkpoints the sources of an average stand for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from tfless import locate
from tfless.api import Openable
from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.storage.location import Location
from tfless.storage.paths import PathLike, StorageOptions, as_location
from tfless.tensors.units import counted, some

Source = Location | Mapping[str, Any]

_NUMBER = re.compile(r"[0-9]+")


class Chosen(NamedTuple):
    sources: list[Source]
    notes: list[str]


def choose_sources(
    given: Openable | Iterable[Openable], last: int | None, target: Location, storage_options: StorageOptions
) -> Chosen:
    """Each checkpoint once. Beside other sources, a folder means its latest one, unless `last` says more."""
    if last is not None and (not isinstance(last, Integral) or last < 1):
        raise InvalidArgumentError(f"--last (last=) is a positive number of checkpoints, not {last!r}.")
    if isinstance(given, Mapping):
        raise InvalidTypeError("give the sources as a list, a folder or a pattern.")
    is_path = isinstance(given, str | bytes) or not isinstance(given, Iterable)
    typed: list[Any] = [given] if is_path else list(given)  # type: ignore[arg-type]
    chosen = Chosen([], [])
    has_series = False
    for source in typed:
        if isinstance(source, Mapping):
            chosen.sources.append(source)
        elif series := _series(source, len(typed) == 1 or bool(last), target, storage_options, chosen.notes):
            has_series = True
            chosen.sources.extend(_latest(series, last, str(as_location(source, storage_options))))
        else:
            chosen.sources.append(locate.find(source, storage_options).found.location)

    distinct = list({_identity(source): source for source in chosen.sources}.values())
    cuts_the_list = last is not None and not has_series
    if len(distinct) < len(chosen.sources) or cuts_the_list:
        distinct = _by_step(distinct)  # A shell names each file, and puts step 10 before step 9.
    if cuts_the_list:
        distinct = _latest(distinct, last, None)
    if not distinct:
        raise InvalidArgumentError("there is nothing to average.")
    if len(distinct) == 1:
        raise InvalidArgumentError(
            "it is the only source, and an average needs two or more. Name them, or give a folder or a "
            "quoted pattern such as 'run/ckpt-*'. To copy one, use `convert`.",
            path=str(getattr(distinct[0], "path", "") if isinstance(distinct[0], Mapping) else distinct[0]),
        )
    return Chosen(distinct, chosen.notes)


def _series(
    path: PathLike, opens_folders: bool, target: Location, storage_options: StorageOptions, notes: list[str]
) -> list[Location]:
    """The checkpoints that a path stands for, oldest first; none if it is just one model's."""
    location = as_location(path, storage_options)
    is_pattern = "*" in location.name or "?" in location.name
    if not is_pattern and not opens_folders:
        return []
    found = locate.find_all(path, storage_options)
    if len(found) < 2:
        return []
    # An earlier average that is about to be replaced.
    series = [model for model in found if model.canonical() != target.canonical() or _steps(model)]
    if not is_pattern:
        series = _current_run(series, path, storage_options)
    if others := [str(model) for model in found if model not in series]:
        notes.append(f"Left out what is not part of the run: {some(others)}.")
    return series


def _current_run(found: list[Location], path: PathLike, storage_options: StorageOptions) -> list[Location]:
    """Those that are numbered as the folder's latest one is, up to it."""
    try:
        latest = locate.find(path, storage_options).found.location
    except InvalidArgumentError:  # Several fit, and no state file says which is the latest.
        if len(set(map(_stem, found))) == 1:
            return found
        raise InvalidArgumentError(
            f"it holds more than one run: {some([model.name for model in found])}. Choose with a quoted "
            "pattern, such as 'run/ckpt-*'.",
            path=str(as_location(path, storage_options)),
        ) from None
    return [model for model in found if _stem(model) == _stem(latest) and _steps(model) <= _steps(latest)]


def _latest(series: list[Any], last: int | None, path: str | None) -> list[Any]:
    if last is None:
        return series
    if len(series) < last:
        reason = f"the last {last} were asked for, but there are only {counted(len(series), 'checkpoint')}."
        raise InvalidArgumentError(reason, path=path)
    return series[-last:]


def _identity(source: Source) -> object:
    location = getattr(source, "location", None) if isinstance(source, Mapping) else source
    return object() if location is None else location.canonical()


def _stem(model: Location) -> tuple[str, ...]:
    """What the checkpoints of one run have in common."""
    return model.parent.canonical(), *_NUMBER.split(model.name)


def _steps(model: Location) -> list[int]:
    return list(map(int, _NUMBER.findall(model.name)))


def _by_step(sources: list[Source]) -> list[Source]:
    models = [source for source in sources if isinstance(source, Location)]
    if len(models) < len(sources) or len(set(map(_stem, models))) > 1:
        return sources
    return [*sorted(models, key=_steps)]
