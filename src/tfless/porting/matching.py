"""Which source layer goes to which layer of the model. A pair is made only where no other could be.

1. The same name, but for separators, case and a prefix.
2. The only fitting kind and shape inside blocks of the same name, innermost first.
3. The only fitting kind and shape among all that are left.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tfless.porting import names
from tfless.porting.fitting import Fit, fit
from tfless.porting.layers import SourceLayer, Target
from tfless.porting.namesakes import Comparison, index, namesakes
from tfless.porting.ordering import Order
from tfless.porting.rules import PLAIN
from tfless.porting.sources import plain_layer
from tfless.porting.values import Misfit
from tfless.porting.vocabulary import LEAVES

# Other names for weights whose axes are the same everywhere, for a parameter of a module that has no rule.
_SYNONYMS = {
    "gamma": ("gamma", "weight", "scale"),
    "beta": ("beta", "bias"),
    "bias": ("bias",),
    "embeddings": ("weight", "embedding"),
    "moving_mean": ("running_mean",),
    "moving_variance": ("running_var",),
}
# The attributes on which a built-in rule's answer depends, beside the shapes.
_DECISIVE = ("groups", "feature_group_count", "residual")


class Pair(NamedTuple):
    source: SourceLayer
    target: Target
    matched_by: str  # "name", "shape" or "order".
    fit: Fit


class Clash(NamedTuple):
    """Two layers that belong together, but do not fit."""

    source: SourceLayer
    target: Target
    reason: str


class Tie(NamedTuple):
    """Layers that could be paired in several ways."""

    sources: list[SourceLayer]
    targets: list[Target]


class Matching:
    """`sources` and `targets` end as those that found no partner. With an `order`, it settles ties."""

    def __init__(
        self, sources: Sequence[SourceLayer], targets: Sequence[Target], order: Order | None
    ) -> None:
        self.pairs: list[Pair] = []
        self.clashes: list[Clash] = []
        self.ties: list[Tie] = []
        self.sources = dict.fromkeys(sources)
        self.targets = dict.fromkeys(targets)
        self._order = order
        self._names = Comparison(sources, targets)
        self._filled: set[int] = set()
        self._verdicts: dict[Hashable, Fit | None] = {}

        self._by_name()
        self._fill_loose_parameters()
        self._drop_optional()
        self._within_blocks()
        self._by_shape(list(self.sources), list(self.targets))
        self._drop_optional()
        self._find_ties()
        self._by_shape(list(self.sources), list(self.targets), allow_spare_biases=True)
        self._explain_last_pair()

    def _by_name(self) -> None:
        for way in self._names.ways:
            if not self.sources or not self.targets:
                return
            for source, target in namesakes(list(self.sources), list(self.targets), way):
                try:
                    self._pair(source, target, "name", fit(source, target))
                except Misfit as misfit:
                    if way.is_certain and target.rule is not PLAIN:
                        self._clash(source, target, misfit)

    def _fill_loose_parameters(self) -> None:
        """A parameter of a module with no rule takes the one weight that has its name."""
        if not any(target.rule is PLAIN for target in self.targets):
            return
        owners: dict[SourceLayer, SourceLayer] = {}
        singles = defaultdict(list)
        for source in self.sources:
            if "plain" in source.readings or source.obstacle:
                continue
            for leaf, value in source.tensors.items():
                # PyTorch's habit is to store a `weight` transposed, so that name proves nothing.
                own = "kernel" if leaf == "weight" and value.ndim > 1 else leaf
                single = plain_layer(source.names, [own, *_SYNONYMS.get(LEAVES.get(leaf, ""), ())], value)
                if leaf == "embeddings":
                    single.names = [*single.names, *source.names]
                owners[single] = source
                singles[source].append(single)

        for single, target in namesakes(list(owners), list(self.targets), self._names.loosest):
            if target.rule is PLAIN and (found := self._try(single, target)):
                if owners[single] in self.sources:
                    del self.sources[owners[single]]
                    self.sources |= dict.fromkeys(singles[owners[single]])
                self._pair(single, target, "name", found)
        for single in owners.keys() & self.sources.keys():
            if single.readings["plain"]["value"].ndim > 1:
                single.readings = {}  # A kernel's shape does not show which way round the module wants it.

    # Kinds and shapes.

    def _within_blocks(self) -> None:
        ours = index(self.sources, self._names.source_blocks)
        theirs = index(self.targets, self._names.target_blocks)
        shared = ours.keys() & theirs.keys() - names.renumbered(ours, theirs)
        for form in sorted(shared, key=lambda form: (len(ours[form]), form)):
            if not any(map(str.isalpha, form)):
                continue
            sources = [source for source in ours[form] if source in self.sources]
            targets = [target for target in theirs[form] if target in self.targets]
            self._by_shape(sources, targets)

    def _by_shape(
        self,
        sources: list[SourceLayer],
        targets: list[Target],
        allow_spare_biases: bool = False,
    ) -> None:
        for rivals in self._rivals(sources, targets, allow_spare_biases):
            count = len(rivals.sources)
            if count != len(rivals.targets):
                continue
            in_order = rivals.sources if count == 1 else self._order and self._order.arranged(rivals.sources)
            if not in_order:
                continue
            pairs = list(zip(in_order, rivals.targets, strict=True))
            fits = [found for source, target in pairs if (found := self._try(source, target))]
            if len(fits) == count:
                for (source, target), found in zip(pairs, fits, strict=True):
                    self._pair(source, target, "shape" if count == 1 else "order", found)

    def _rivals(
        self, sources: list[SourceLayer], targets: list[Target], allow_spare_biases: bool
    ) -> list[Tie]:
        """The layers in sets, such that none fits a layer of another set."""
        alike_sources = index(sources, lambda source: [_source_outline(source)])
        alike_targets = index(targets, lambda target: [_target_outline(target)])
        sets: list[tuple[set[Hashable], set[Hashable]]] = []
        for outline, alike in alike_sources.items():
            ours, theirs = {outline}, set()
            for other, (target, *_) in alike_targets.items():
                if (outline, other) not in self._verdicts:
                    is_same_way = alike[0].direction == target.direction
                    self._verdicts[outline, other] = self._try(alike[0], target) if is_same_way else None
                found = self._verdicts[outline, other]
                if found and (allow_spare_biases or not found.spare_biases):
                    theirs.add(other)
            for linked in [linked for linked in sets if linked[1] & theirs]:
                sets.remove(linked)
                ours, theirs = ours | linked[0], theirs | linked[1]
            if theirs:
                sets.append((ours, theirs))
        position: dict[object, int] = {layer: at for at, layer in enumerate([*sources, *targets])}
        return [
            Tie(
                sorted((it for outline in ours for it in alike_sources[outline]), key=position.__getitem__),
                sorted((it for outline in theirs for it in alike_targets[outline]), key=position.__getitem__),
            )
            for ours, theirs in sets
        ]

    def _find_ties(self) -> None:
        self.ties = self._rivals(list(self.sources), list(self.targets), allow_spare_biases=False)
        for tie in self.ties:
            for source in tie.sources:
                del self.sources[source]
            for target in tie.targets:
                del self.targets[target]

    def _explain_last_pair(self) -> None:
        """Where one layer of a kind is left on each side, say why they do not fit."""
        ours = index(self.sources, lambda source: list(source.readings))
        theirs = index(self.targets, lambda target: list(target.rule.converters))
        for kind in sorted(ours.keys() & theirs.keys() - {"plain"}):
            source, target = ours[kind][0], theirs[kind][0]
            if (
                len(ours[kind]) == len(theirs[kind]) == 1
                and source in self.sources
                and target in self.targets
            ):
                try:
                    fit(source, target)
                except Misfit as misfit:
                    self._clash(source, target, misfit)

    # Bookkeeping.

    def _try(self, source: SourceLayer, target: Target) -> Fit | None:
        if source.readings.keys().isdisjoint(target.rule.converters):
            return None
        try:
            return fit(source, target)
        except Misfit:
            return None

    def _pair(self, source: SourceLayer, target: Target, matched_by: str, found: Fit) -> None:
        del self.sources[source], self.targets[target]
        self.pairs.append(Pair(source, target, matched_by, found))
        self._filled.update(parameter.identity for parameter in target.parameters.values())

    def _clash(self, source: SourceLayer, target: Target, misfit: Misfit) -> None:
        del self.sources[source], self.targets[target]
        self.clashes.append(Clash(source, target, misfit.reason))

    def _drop_optional(self) -> None:
        """Counters and masks match by name or not at all. A layer tied to filled ones needs nothing."""
        self.sources = {source: None for source in self.sources if not source.is_optional}
        for target in list(self.targets):
            if target.is_optional or all(it.identity in self._filled for it in target.parameters.values()):
                del self.targets[target]


def _source_outline(source: SourceLayer) -> Hashable:
    """The same for layers that fit the same targets."""
    shapes = [
        (kind, leaf, it.shape) for kind, weights in source.readings.items() for leaf, it in weights.items()
    ]
    return source.direction, source.obstacle, *shapes


def _target_outline(target: Target) -> Hashable:
    shapes = [(name, parameter.shape) for name, parameter in target.parameters.items()]
    settings = [repr(target.setting(name, None)) for name in _DECISIVE]
    return target.direction, id(target.rule), *shapes, *settings
