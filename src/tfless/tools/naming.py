"""Which tensors an edit keeps, and what it calls them. Each step gives a dict from key to name."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from tfless.errors import InvalidArgumentError, InvalidTypeError, did_you_mean
from tfless.tensors.file import TensorFile
from tfless.tensors.roles import VARIABLE_SUFFIX

Patterns = str | Iterable[str]
Renames = Mapping[str, str] | Iterable[tuple[str, str]]
Naming = Literal["key", "path", "variable"]


def readable_names(file: TensorFile, naming: Naming) -> dict[str, str]:
    """Each key's unique name: the first of variable name, object path and key that no other tensor wants."""
    if naming not in ("key", "path", "variable"):
        raise InvalidArgumentError(f"names is 'key', 'path' or 'variable', not {naming!r}.")
    labels = {} if naming == "key" else file.labels()
    names = {key: key for key in file}
    for choice in ("path", "variable")[: 1 + (naming == "variable")]:
        wanted = {
            key: "/".join(label.path) if choice == "path" else label.variable
            for key, label in labels.items()
            if key not in file.index_names
        }
        counts, taken = Counter(wanted.values()), {"", "Variable", *names.values()}
        names |= {key: name for key, name in wanted.items() if counts[name] == 1 and name not in taken}
    return names


def _compile(patterns: Patterns | None) -> list[re.Pattern[str]]:
    try:
        return list(map(re.compile, [patterns] if isinstance(patterns, str | re.Pattern) else patterns or ()))
    except TypeError:
        raise InvalidTypeError(f"give a pattern as a str, or a list of them, not {patterns!r}.") from None
    except re.error as error:
        raise InvalidArgumentError(
            f"{error.pattern!r} is not a regular expression ({error}). For any text, write .* rather than *."
        ) from None


def _no_match(file: TensorFile, pattern: re.Pattern[str], names: Iterable[str]) -> InvalidArgumentError:
    reason = f"the pattern {pattern.pattern!r} matches no tensor.{did_you_mean(pattern.pattern, names)}"
    return InvalidArgumentError(reason, path=file.path)


def filtered(file: TensorFile, names: dict[str, str], include: Patterns, exclude: Patterns) -> dict[str, str]:
    def matching(patterns: list[re.Pattern[str]]) -> set[str]:
        found = set()
        for pattern in patterns:
            matches = set(filter(pattern.search, names.values()))
            if not matches:
                raise _no_match(file, pattern, names.values())
            found |= matches
        return found

    wanted = (matching(_compile(include)) or set(names.values())) - matching(_compile(exclude))
    return {key: name for key, name in names.items() if name in wanted}


def lost_by_key(file: TensorFile, kept: Collection[str], include: Patterns, exclude: Patterns) -> list[str]:
    """The weights that the filters dropped, but would have kept by their object paths."""
    wanted, unwanted = _compile(include), _compile(exclude)
    lost = []
    for key, label in file.labels().items() if wanted or unwanted else ():
        name = "/".join(label.path) + VARIABLE_SUFFIX
        if key in kept or not key.endswith(VARIABLE_SUFFIX) or key.replace("..", ".") == name:
            continue
        is_wanted = not wanted or any(pattern.search(name) for pattern in wanted)
        if is_wanted and not any(pattern.search(name) for pattern in unwanted):
            lost.append(key)
    return [key for key in lost if file.roles.of(key) == "weight"]


def renamed(file: TensorFile, names: dict[str, str], rules: Renames) -> dict[str, str]:
    for rule in rules.items() if isinstance(rules, Mapping) else rules or ():
        if not (isinstance(rule, tuple | list) and len(rule) == 2):
            raise InvalidTypeError("give rename as {old: new}, or as a list of (old, new) pairs.")
        (pattern,), new = _compile([rule[0]]), rule[1]
        if not any(map(pattern.search, names.values())):
            raise _no_match(file, pattern, names.values())
        try:
            names = {key: pattern.sub(new, name) for key, name in names.items()}
        except (re.error, IndexError, TypeError) as error:
            raise InvalidArgumentError(f"{new!r} is not a valid replacement ({error}).") from None
    owners = {name: name for name in file.index_names}
    for key, name in names.items():
        if owners.setdefault(name, key) != key:
            reason = f"renaming gives both {owners[name]!r} and {key!r} the name {name!r}."
            raise InvalidArgumentError(reason, path=file.path)
    return names
