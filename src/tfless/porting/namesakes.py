"""The layers of a source and of a model that have the same name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from tfless.porting import names
from tfless.porting.layers import SourceLayer, Target

Side = TypeVar("Side", SourceLayer, Target)
Key = TypeVar("Key", bound=Hashable)
Namesakes = list[tuple[SourceLayer, Target]]


class Way(NamedTuple):
    """A way to compare names: each side's forms of a name, one of which must be the same."""

    source_forms: Callable[[str], list[str]]
    target_forms: Callable[[str], list[str]]
    is_certain: bool  # Whether layers of the same name belong together even if they do not fit.


class Comparison:
    """The ways to compare two sets of names, the strictest first."""

    def __init__(self, sources: Sequence[SourceLayer], targets: Sequence[Target]) -> None:
        needed = [source for source in sources if not source.is_optional]
        # Variable names have one prefix, and object paths another.
        self._source_prefixes = [names.common_prefix(source.names[at] for source in needed) for at in (0, -1)]
        self._target_prefix = names.common_prefix(it.name for it in targets if not it.is_optional)
        self.ways = [
            Way(_whole, _whole, True),
            Way(self._short_source, self._short_target, True),
            Way(names.endings, self._short_target, False),
            Way(self._short_source, names.endings, False),
        ]
        self.loosest = Way(
            lambda name: self._short_source(name) + names.endings(name), self._short_target, False
        )

    def source_blocks(self, source: SourceLayer) -> list[str]:
        return [form for name in source.names for it in _blocks(name) for form in self._short_source(it)]

    def target_blocks(self, target: Target) -> list[str]:
        return [form for block in _blocks(target.name) for form in self._short_target(block)]

    def _short_source(self, name: str) -> list[str]:
        return [form for prefix in self._source_prefixes for form in names.short_forms(name, prefix)]

    def _short_target(self, name: str) -> list[str]:
        return names.short_forms(name, self._target_prefix)


def namesakes(sources: list[SourceLayer], targets: list[Target], way: Way) -> Namesakes:
    """The layers that share a name with one another and with no third.

    The attributes `dense1` and `dense2` may hold the layers `dense` and `dense_1`. Then the two kinds of name
    disagree, and the one that matches more layers counts.
    """
    theirs = index(targets, lambda target: way.target_forms(target.name))

    def pairs_by(which: slice) -> Namesakes:
        ours = index(
            sources, lambda it: [form for name in it.names[which] for form in way.source_forms(name)]
        )
        return _unique_pairs(ours, theirs)

    by_any = pairs_by(slice(None))
    if all(len(source.names) == 1 for source in sources):
        return by_any
    worse, better = sorted([pairs_by(slice(1)), pairs_by(slice(1, None))], key=len)
    return better if len(better) > max(len(worse), len(by_any)) else by_any


def _unique_pairs(ours: dict[str, list[SourceLayer]], theirs: dict[str, list[Target]]) -> Namesakes:
    partners: dict[SourceLayer | Target, set[SourceLayer | Target]] = defaultdict(set)
    candidates = {}
    for form in sorted(ours.keys() & theirs.keys() - names.renumbered(ours, theirs)):
        for source in ours[form]:
            partners[source].update(theirs[form][:2])  # Two are enough to rule it out.
        for target in theirs[form]:
            partners[target].update(ours[form][:2])
        candidates[ours[form][0]] = theirs[form][0]
    return [
        (source, target)
        for source, target in candidates.items()
        if len(partners[source]) == len(partners[target]) == 1
    ]


def index(layers: Iterable[Side], keys: Callable[[Side], Sequence[Key]]) -> dict[Key, list[Side]]:
    """The layers that have each key, in order."""
    found = defaultdict(list)
    for layer in layers:
        for key in dict.fromkeys(keys(layer)):
            if key:
                found[key].append(layer)
    return dict(found)


def _whole(name: str) -> list[str]:
    return [names.plain_form(names.words(name))]


def _blocks(name: str) -> list[str]:
    parts = names.steps(name)
    return ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]
