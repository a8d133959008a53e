"""`rename`, `exclude` and `kinds`: what the user says of a source's weights."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from tfless.errors import InvalidArgumentError, InvalidTypeError, did_you_mean
from tfless.porting.inventory import Weight
from tfless.porting.layers import SourceLayer
from tfless.porting.names import steps
from tfless.porting.sources import holds_unknown_layers, list_layers
from tfless.tools.naming import Patterns, Renames

# The names that tfless gives to the halves of a separable convolution and to recurrent cells.
_PART = re.compile(r"[\w./-]+/(?:depthwise|pointwise|forward|backward|l\d+)")


def matching(weights: list[Weight], patterns: Patterns) -> set[str]:
    """The keys of the weights in whose key or name one of the patterns is found."""
    found = set()
    for text in [patterns] if isinstance(patterns, str | re.Pattern) else patterns or ():
        pattern = _compile(text)
        keys = {weight.key for weight in weights if any(map(pattern.search, _all_names(weight)))}
        if not keys:
            raise _no_match(pattern, weights)
        found |= keys
    return found


def renamed_layers(weights: list[Weight], rules: Renames, forget_bias: float | None) -> list[SourceLayer]:
    """The weights' layers, after `rename`."""
    of_parts = _rename_weights(weights, rules)
    layers = list_layers(weights, forget_bias)
    if absent := of_parts.keys() - {layer.name for layer in layers}:
        raise _no_match(re.compile(re.escape(min(absent))), weights)
    for layer in layers:
        if layer.name in of_parts:
            layer.names = [of_parts[layer.name]]
    return layers


def _rename_weights(weights: list[Weight], rules: Renames) -> dict[str, str]:
    """Apply the rules in turn. Those for parts of layers, such as `bi/forward`, must wait, and are returned.

    A rule that spells whole steps of a name changes only those, so `dense` leaves `dense_1` alone. A run of
    such rules applies at once, so that two names can swap. Any other rule is a regular expression.
    """
    if callable(rules):
        rules = [rules]
    literal: dict[str, str] = {}
    of_parts = {}
    nested = _by_inner_steps(weights)
    scopes = _all_scopes(weights)
    for rule in rules.items() if isinstance(rules, Mapping) else rules or ():
        if not callable(rule) and not (isinstance(rule, tuple | list) and len(rule) == 2):
            raise InvalidTypeError("give rename as {old: new}, or as a list of (old, new) pairs.")
        if not callable(rule) and isinstance(rule[0], str) and (moved := _unnest(nested, rule[0])):
            scopes += "\0" + _all_scopes(moved)
        if not callable(rule) and _is_literal(rule[0], rule[1], scopes):
            literal[rule[0]] = rule[1]
            continue
        _replace_steps(weights, literal)
        literal = {}
        if callable(rule):
            _change_scopes(weights, rule)
        elif _is_literal(rule[0], rule[1], _all_scopes(weights)):
            literal[rule[0]] = rule[1]
        elif isinstance(rule[0], str) and isinstance(rule[1], str) and _PART.fullmatch(rule[0]):
            of_parts[rule[0]] = rule[1]
        else:
            _substitute(weights, _compile(rule[0]), rule[1])
        scopes = _all_scopes(weights)
    _replace_steps(weights, literal)
    return of_parts


def _by_inner_steps(weights: list[Weight]) -> dict[str, list[Weight]]:
    """The weights of layers within one of no known class, as `base` has `conv1/kernel`, by those steps."""
    nested = defaultdict(list)
    for weight in weights:
        if "/" in weight.leaf and not weight.is_lite and holds_unknown_layers(weight.kind):
            for step in set(weight.leaf.split("/")[:-1]):
                nested[step].append(weight)
    return nested


def _unnest(nested: Mapping[str, list[Weight]], old: str) -> list[Weight]:
    """Where `old` ends with an inner layer's name, make that a part of the scope, to be renamed as one."""
    moved = []
    for weight in () if _PART.fullmatch(old) else nested.get(old.rpartition("/")[2], ()):
        inner, _, leaf = weight.leaf.rpartition("/")
        scopes = [f"{scope}/{inner}".strip("/") for scope in weight.scopes]
        if inner and any(f"/{old}/" in f"/{scope}/" for scope in scopes):
            weight.scopes, weight.leaf, weight.kind, weight.config = scopes, leaf, "", {}
            moved.append(weight)
    return moved


def _all_names(weight: Weight) -> list[str]:
    return [weight.key, *weight.scopes, *(f"{scope}/{weight.leaf}" for scope in weight.scopes)]


def _compile(text: object) -> re.Pattern[str]:
    if not isinstance(text, str | re.Pattern):
        raise InvalidTypeError(f"give a pattern as a str, not {text!r}.")
    try:
        return re.compile(text)
    except re.error as error:
        raise InvalidArgumentError(f"{text!r} is not a regular expression ({error}).") from None


def _no_match(pattern: re.Pattern[str], weights: Iterable[Weight]) -> InvalidArgumentError:
    names = {weight.scopes[0] or weight.leaf for weight in weights}
    return InvalidArgumentError(
        f"the pattern {pattern.pattern!r} matches no layer.{did_you_mean(pattern.pattern, names)}"
    )


def _all_scopes(weights: list[Weight]) -> str:
    """As one text, so that a rule for each layer does not mean a loop over the layers for each."""
    return "\0".join({f"/{scope}/" for weight in weights for scope in weight.scopes})


def _is_literal(old: object, new: object, scopes: str) -> bool:
    if not isinstance(old, str) or not isinstance(new, str) or not old or "\\" in new:
        return False
    return f"/{old}/" in scopes


def _replace_steps(weights: list[Weight], literal: Mapping[str, str]) -> None:
    if literal:
        longest_first = "|".join(map(re.escape, sorted(literal, key=len, reverse=True)))
        pattern = re.compile(f"(?<![^/])(?:{longest_first})(?![^/])")
        _change_scopes(weights, partial(pattern.sub, lambda match: literal[match[0]]))
    # A place in a Sequential is a bare number, which matches only as a whole name.
    places = {new for new in literal.values() if new[:1].isdecimal()}
    for weight in weights:
        if (last := weight.scopes[0].rpartition("/")[2]) in places:
            weight.scopes = [*weight.scopes, last]


def _change_scopes(weights: list[Weight], change: Callable[[str], str]) -> None:
    for weight in weights:
        # A layer that the user has named loses its other name, which might match another layer.
        changed = [new for scope in weight.scopes if (new := change(scope)) != scope]
        if not all(isinstance(scope, str) for scope in changed):
            raise InvalidTypeError("a rename function must return a str.")
        weight.scopes = [scope.strip("/") for scope in changed] or weight.scopes


def _substitute(weights: list[Weight], pattern: re.Pattern[str], new: str) -> None:
    """On the name of each weight's layer; or, if it is not found there, on the weight's whole name."""

    def change(name: str) -> str:
        try:
            return pattern.sub(new, name)
        except (re.error, IndexError, TypeError) as error:
            raise InvalidArgumentError(f"{new!r} is not a valid replacement ({error}).") from None

    is_found = False
    for weight in weights:
        if any(map(pattern.search, weight.scopes)):
            _change_scopes([weight], change)
            is_found = True
            continue
        names = [f"{scope}/{weight.leaf}".lstrip("/") for scope in weight.scopes]
        if name := next(filter(pattern.search, names), None):
            is_found = True
            renamed = change(name)
            if not renamed.endswith(f"/{weight.leaf}"):
                weight.leaf = steps(renamed)[-1]
            weight.scopes = [renamed.removesuffix(weight.leaf).strip("/.")]
    if not is_found:
        raise _no_match(pattern, weights)
