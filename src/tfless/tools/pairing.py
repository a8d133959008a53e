"""Which tensor of one file is compared with which of another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from tfless.tensors.file import TensorFile
from tfless.tensors.program import Anchor, Program
from tfless.tools.naming import Naming, Patterns, filtered, readable_names


class Pair(NamedTuple):
    name: str
    a: str | None  # Its key in each file.
    b: str | None


def pair_tensors(
    a: TensorFile, b: TensorFile, naming: Naming, include: Patterns, exclude: Patterns
) -> list[Pair]:
    """By name, in order. A filter need match in only one of the files."""
    in_a = {name: key for key, name in readable_names(a, naming).items()}
    in_b = {name: key for key, name in readable_names(b, naming).items()}
    chosen = filtered(a, {name: name for name in sorted(in_a.keys() | in_b.keys())}, include, exclude)
    if not (isinstance(a, Program) and isinstance(b, Program)):
        return [Pair(name, in_a.get(name), in_b.get(name)) for name in chosen]
    loose_a = {name: anchor for name, anchor in a.anchors().items() if name in chosen}
    loose_b = {name: anchor for name, anchor in b.anchors().items() if name in chosen}
    pairs = [
        Pair(name, None if name in loose_a else in_a.get(name), None if name in loose_b else in_b.get(name))
        for name in chosen
    ]
    pairs = [pair for pair in pairs if pair.a is not None or pair.b is not None]
    return sorted(pairs + _by_anchors(loose_a, loose_b), key=lambda pair: pair.name)


def _by_anchors(a: dict[str, Anchor], b: dict[str, Anchor]) -> list[Pair]:
    """Equal values in the same place; then the only constant of a place; then equal values anywhere."""
    pairs = _take(a, b, lambda anchor: anchor, alone=False)
    pairs += _take(a, b, lambda anchor: anchor.use, alone=True)
    pairs += _take(a, b, lambda anchor: anchor.digest, alone=False)
    return pairs + [Pair(name, name, None) for name in a] + [Pair(name, None, name) for name in b]


def _take(
    a: dict[str, Anchor], b: dict[str, Anchor], trait: Callable[[Anchor], Hashable], alone: bool
) -> list[Pair]:
    """Remove and pair those that share a trait. With `alone`, only if no others have it."""
    pairs = []
    groups_b = _grouped(b, trait)
    for shared, names in _grouped(a, trait).items():
        others = groups_b.get(shared, [])
        if shared and (not alone or len(names) == len(others) == 1):
            pairs += [Pair(name, name, other) for name, other in zip(names, others, strict=False)]
    for pair in pairs:
        del a[pair.name], b[str(pair.b)]
    return pairs


def _grouped(anchors: Mapping[str, Anchor], trait: Callable[[Anchor], Hashable]) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for name, anchor in anchors.items():
        groups[trait(anchor)].append(name)
    return groups
