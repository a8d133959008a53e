"""Which tensors a tool works on, and what it calls them. Each step gives a dict from key to name."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal

from tfless.errors import InvalidArgumentError, InvalidTypeError, did_you_mean
from tfless.tensors.file import TensorFile

Patterns = str | Iterable[str]
RenameRule = tuple[str, str] | Callable[[str], str]
Renames = Mapping[str, str] | Iterable[RenameRule] | Callable[[str], str]
Naming = Literal["key", "path", "variable"]
NAMINGS: tuple[Naming, ...] = ("key", "path", "variable")

_UNNAMED = ("", "Variable")
_PATH_MARK = "@"  # Stands between a repeated variable name and the path that tells it from the others.


def select(
    file: TensorFile,
    names: Naming = "key",
    include: Patterns = (),
    exclude: Patterns = (),
    keys: Iterable[str] | None = None,
) -> dict[str, str]:
    """The chosen tensors' keys, in order, and what each is called. It reads no weights.

    `keys` are the tensors to choose from, if not all: those that a damaged file still lists, say.
    """
    return filtered(file, readable_names(file, names, keys), include, exclude)


def readable_names(file: TensorFile, naming: Naming, keys: Iterable[str] | None = None) -> dict[str, str]:
    """Each key's unique name. One that lacks a variable name goes by its path, and then by its key."""
    if naming not in NAMINGS:
        raise InvalidArgumentError(f"names is 'key', 'path' or 'variable', not {naming!r}.")
    names = {key: key for key in (file if keys is None else keys)}
    if naming == "key":
        return names
    fixed = file.index_names
    labels = {key: label for key, label in file.labels().items() if key in names and key not in fixed}
    _adopt(names, {key: "/".join(label.path) for key, label in labels.items()})
    if naming == "variable":
        variables = {key: label.variable for key, label in labels.items() if label.variable not in _UNNAMED}
        _adopt(names, variables)
        repeated = [key for key, variable in variables.items() if names[key] != variable]
        _adopt(names, {key: variables[key] + _PATH_MARK + names[key] for key in repeated})
    return names


def _adopt(names: dict[str, str], wanted: Mapping[str, str]) -> None:
    """Give tensors the names that they want, unless another has or wants the same."""
    counts = Counter(wanted.values())
    taken = set(names.values())
    for key, name in wanted.items():
        if name and counts[name] == 1 and name not in taken:
            names[key] = name


def compile_patterns(patterns: Patterns | None) -> list[re.Pattern[str]]:
    if patterns is None:
        return []
    if isinstance(patterns, str | re.Pattern):
        patterns = [patterns]
    try:
        compiled = [re.compile(pattern) for pattern in patterns]
        for pattern in compiled:
            pattern.search("")  # One of bytes fails here.
    except TypeError:
        raise InvalidTypeError(f"give a pattern as a str, or a list of them, not {patterns!r}.") from None
    except re.error as error:
        raise InvalidArgumentError(
            f"{error.pattern!r} is not a regular expression ({error}). For any text, write .* rather than *."
        ) from None
    return compiled


def matching(file: TensorFile, names: Mapping[str, str], pattern: re.Pattern[str]) -> list[str]:
    """The keys whose names match, of which there must be one. A repeated variable name matches alone too."""
    keys = []
    for key, name in names.items():
        is_repeated = _PATH_MARK in name and name not in file
        if pattern.search(name) or (is_repeated and pattern.search(name.partition(_PATH_MARK)[0])):
            keys.append(key)
    if not keys:
        raise _no_match(file, pattern, names.values())
    return keys


def _no_match(file: TensorFile, pattern: re.Pattern[str], names: Iterable[str]) -> InvalidArgumentError:
    reason = f"the pattern {pattern.pattern!r} matches no tensor.{did_you_mean(pattern.pattern, names)}"
    return InvalidArgumentError(reason, path=file.path)


def filtered(file: TensorFile, names: dict[str, str], include: Patterns, exclude: Patterns) -> dict[str, str]:
    wanted, unwanted = compile_patterns(include), compile_patterns(exclude)
    if not wanted and not unwanted:
        return names
    chosen = set() if wanted else set(names)
    for pattern in wanted:
        chosen.update(matching(file, names, pattern))
    for pattern in unwanted:
        chosen.difference_update(matching(file, names, pattern))
    return {key: name for key, name in names.items() if key in chosen}


def lost_by_key(file: TensorFile, kept: Collection[str], include: Patterns, exclude: Patterns) -> list[str]:
    """The weights that the filters miss only because they are keyed under an optimizer.

    An excluding pattern that matches none of the optimizer's own state is meant for such weights.
    """
    wanted, unwanted = compile_patterns(include), compile_patterns(exclude)
    if not (wanted or unwanted) or not file.roles.expected_keys:
        return []
    state = [key for key, role in file.roles.others.items() if role == "optimizer"]
    aimed = [pattern for pattern in unwanted if not any(map(pattern.search, state))]
    lost = []
    for key, expected in file.roles.expected_keys.items():
        is_wanted = not wanted or any(pattern.search(expected) for pattern in wanted)
        is_unwanted = any(pattern.search(expected) for pattern in unwanted)
        if key not in kept and is_wanted and not is_unwanted and not any(it.search(key) for it in aimed):
            lost.append(key)
    return lost


def renamed(file: TensorFile, names: dict[str, str], rules: Renames | None) -> dict[str, str]:
    if not rules:
        return names
    if callable(rules):
        rules = [rules]
    for rule in rules.items() if isinstance(rules, Mapping) else rules:
        names = _by_function(file, names, rule) if callable(rule) else _by_pattern(file, names, rule)
    owners = {name: name for name in file.index_names}
    for key, name in names.items():
        if owners.setdefault(name, key) != key:
            reason = f"renaming gives both {owners[name]!r} and {key!r} the name {name!r}."
            raise InvalidArgumentError(reason, path=file.path)
    return names


def _by_function(file: TensorFile, names: dict[str, str], function: Callable[[str], str]) -> dict[str, str]:
    new = {key: function(name) for key, name in names.items()}
    for key, name in new.items():
        if not isinstance(name, str):
            reason = f"the rename function gave {name!r}. It must return a name, changed or not."
            raise InvalidTypeError(reason, path=file.path, tensor=names[key])
    return new


def _by_pattern(file: TensorFile, names: dict[str, str], rule: object) -> dict[str, str]:
    if not (isinstance(rule, tuple | list) and len(rule) == 2):
        raise InvalidTypeError("give rename as {old: new}, a list of (old, new) pairs, or a function.")
    old, new = rule
    (pattern,) = compile_patterns([old])
    if not any(map(pattern.search, names.values())):
        raise _no_match(file, pattern, names.values())
    try:
        return {key: pattern.sub(new, name) for key, name in names.items()}
    except (re.error, IndexError, TypeError) as error:
        raise InvalidArgumentError(f"{new!r} is not a valid replacement ({error}).") from None
