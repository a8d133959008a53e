"""Which checkpoints the sources of an average stand for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, NamedTuple

from tfless import locate
from tfless.api import Openable
from tfless.errors import InvalidArgumentError, InvalidTypeError, MissingFileError
from tfless.storage.location import Location
from tfless.storage.paths import PathLike, StorageOptions, as_location
from tfless.tensors.units import counted, some

Source = Location | Mapping[str, Any]

_NUMBER = re.compile(r"[0-9]+")
_FRACTION = re.compile(r"[0-9]+\.[0-9]+")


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
            path = str(as_location(source, storage_options))
            chosen.sources.extend(_latest(_by_step([*series]), last, path, chosen.notes))
        else:
            chosen.sources.append(locate.find(source, storage_options).found.location)

    distinct = list({_identity(source): source for source in chosen.sources}.values())
    cuts_the_list = last is not None and not has_series
    if len(distinct) < len(chosen.sources) or cuts_the_list or _is_alphabetical(typed):
        distinct = _by_step(distinct)  # A shell names each file, and puts step 10 before step 9.
    if cuts_the_list:
        distinct = _latest(distinct, last, None, chosen.notes)
    if not distinct:
        raise InvalidArgumentError("there is nothing to average.")
    if len(distinct) == 1:
        reason = (
            "it is the only source, and an average needs two or more. Name them, or give a folder or a "
            "quoted pattern such as 'run/ckpt-*'. To copy one, use `convert`."
        )
        raise InvalidArgumentError(
            " ".join([reason, *chosen.notes]),
            path=str(getattr(distinct[0], "path", "") if isinstance(distinct[0], Mapping) else distinct[0]),
        )
    return Chosen(distinct, chosen.notes)


def _series(
    path: PathLike, opens_folders: bool, target: Location, storage_options: StorageOptions, notes: list[str]
) -> list[Location]:
    """The checkpoints that a path stands for, oldest first; none if it is just one model's."""
    location = as_location(path, storage_options)
    is_pattern = _has_wildcard(location.name)
    if _has_wildcard(str(location.parent)) and not location.parent.is_dir():
        return _in_folders(location)
    if not is_pattern and not opens_folders:
        return []
    try:
        found = locate.find_all(path, storage_options)
    except MissingFileError:
        if folders := _folders(location):
            return [locate.find(folder).found.location for folder in folders]
        raise
    if len(found) < 2:
        return []
    # An earlier average that is about to be replaced.
    series = [
        model for model in found if model.canonical() != target.canonical() or _NUMBER.search(model.name)
    ]
    if not is_pattern:
        series = _current_run(series, path, storage_options)
    if others := [str(model) for model in found if model not in series]:
        notes.append(f"Left out what is not part of the run that ends with {series[-1]}: {some(others)}.")
    return series


def _has_wildcard(text: str) -> bool:
    return "*" in text or "?" in text


def _folders(pattern: Location) -> list[Location]:
    """The folders that fit a path with wildcards at any level. As in a shell, hidden ones do not."""
    if pattern.is_dir():
        return [pattern]
    if not _has_wildcard(str(pattern)):
        return []
    fitting = []
    for parent in _folders(pattern.parent):
        names = [name for name in parent.children() if not name.startswith(".")]
        fitting += [parent / name for name in names if fnmatchcase(name, pattern.name)]
    return [folder for folder in fitting if folder.is_dir()]


def _in_folders(pattern: Location) -> list[Location]:
    """What a pattern such as runs/*/ckpt-5 fits. A folder that it fits means its latest checkpoint."""
    if folders := _folders(pattern):
        return [locate.find(folder).found.location for folder in folders]
    found = []
    for folder in _folders(pattern.parent):
        with suppress(MissingFileError):
            found += locate.find_all(folder / pattern.name)
    return found


def _current_run(found: list[Location], path: PathLike, storage_options: StorageOptions) -> list[Location]:
    """Those that are numbered as the folder's latest one is, up to it."""
    try:
        latest = locate.find(path, storage_options).found.location
    except InvalidArgumentError as error:  # Several fit, and no state file says which is the latest.
        if locate.is_model_folder(found[0].parent):
            error.reason += "\nOr choose the run with a quoted pattern, such as 'run/ckpt-*'."
            raise
        if len(set(map(_stem, found))) == 1:
            return found
        raise InvalidArgumentError(
            f"it holds more than one run: {some([model.name for model in found])}. Choose with a quoted "
            "pattern, such as 'run/ckpt-*'.",
            path=str(as_location(path, storage_options)),
        ) from None
    return [model for model in found if _stem(model) == _stem(latest) and _steps(model) <= _steps(latest)]


def _latest(series: list[Any], last: int | None, path: str | None, notes: list[str]) -> list[Any]:
    if last is None:
        return series
    if len(series) < last:
        reason = (
            f"the last {last} were asked for, but tfless finds only {counted(len(series), 'checkpoint')}."
        )
        raise InvalidArgumentError(" ".join([reason, *notes]), path=path)
    return series[-last:]


def _identity(source: Source) -> object:
    location = getattr(source, "location", None) if isinstance(source, Mapping) else source
    return object() if location is None else location.canonical()


def _stem(model: Location) -> tuple[str, ...]:
    """What the checkpoints of one run have in common."""
    return tuple(_NUMBER.split(_spelling(model)))


def _steps(model: Location) -> list[int]:
    """Whole numbers count first: in loss0.25-epoch3, the fraction says nothing of the order."""
    path = _spelling(model)
    return list(map(int, _NUMBER.findall(_FRACTION.sub("", path)) + _NUMBER.findall(path)))


def _spelling(model: Location) -> str:
    """The step may be in a folder's name. A link counts by its own name."""
    return f"{model.parent.canonical()}/{model.name}"


def _is_alphabetical(typed: list[Any]) -> bool:
    """Whether these may be a shell's expansion of a pattern."""
    if any(isinstance(source, Mapping) for source in typed):
        return False
    paths = list(map(str, typed))
    return paths == sorted(paths)


def _by_step(sources: list[Source]) -> list[Source]:
    models = [source for source in sources if isinstance(source, Location)]
    if len(models) < len(sources) or len(set(map(_stem, models))) > 1:
        return sources
    return [*sorted(models, key=_steps)]
