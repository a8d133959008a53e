"""Which source layer goes to which layer of the model. A pair is made only where no other could be.

1. The same name, but for separators, case and a prefix.
2. The only fitting kind and shape inside blocks of the same name, innermost first.
3. The only fitting kind and shape among all that are left.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from tfless.porting import names
from tfless.porting.fitting import Fit, fit
from tfless.porting.layers import SourceLayer, Target
from tfless.porting.rules import PLAIN
from tfless.porting.sources import plain_layer
from tfless.porting.values import Misfit
from tfless.porting.vocabulary import LEAVES

Side = TypeVar("Side", SourceLayer, Target)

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
    """`sources` and `targets` end as those that found no partner."""

    def __init__(self, sources: Sequence[SourceLayer], targets: Sequence[Target], by_order: bool) -> None:
        self.pairs: list[Pair] = []
        self.clashes: list[Clash] = []
        self.ties: list[Tie] = []
        self.sources = dict.fromkeys(sources)
        self.targets = dict.fromkeys(targets)
        self._all_sources = [source for source in sources if not source.is_optional]
        self._all_targets = [target for target in targets if not target.is_optional]
        self._filled: set[int] = set()
        self._verdicts: dict[Hashable, Fit | None] = {}

        self._by_name(self._whole_source, self._whole_target, must_fit=True)
        self._by_name(self._short_source, self._short_target, must_fit=True)
        self._by_name(self._source_endings, self._short_target, must_fit=False)
        self._by_name(self._short_source, self._target_endings, must_fit=False)
        self._fill_loose_parameters()
        self._drop_optional()
        self._within_blocks(by_order)
        self._by_shape(list(self.sources), list(self.targets), by_order)
        self._drop_optional()
        self._find_ties()
        self._by_shape(list(self.sources), list(self.targets), by_order, allow_spare_biases=True)
        self._explain_last_pair()

    # Names.

    @cached_property
    def _source_prefixes(self) -> list[list[str]]:
        """Variable names have one, and object paths another."""
        firsts = [source.names[0] for source in self._all_sources]
        lasts = [source.names[-1] for source in self._all_sources]
        return [names.common_prefix(firsts), names.common_prefix(lasts)]

    @cached_property
    def _target_prefix(self) -> list[str]:
        return names.common_prefix(target.name for target in self._all_targets)

    def _source_forms(self, texts: Iterable[str]) -> list[str]:
        return [
            form for text in texts for it in self._source_prefixes for form in names.short_forms(text, it)
        ]

    def _whole_source(self, source: SourceLayer) -> list[str]:
        return [names.plain_form(names.words(name)) for name in source.names]

    def _whole_target(self, target: Target) -> list[str]:
        return [names.plain_form(names.words(target.name))]

    def _short_source(self, source: SourceLayer) -> list[str]:
        return self._source_forms(source.names)

    def _short_target(self, target: Target) -> list[str]:
        return names.short_forms(target.name, self._target_prefix)

    def _source_endings(self, source: SourceLayer) -> list[str]:
        return [form for name in source.names for form in names.endings(name)]

    def _target_endings(self, target: Target) -> list[str]:
        return names.endings(target.name)

    def _namesakes(
        self,
        sources: Iterable[SourceLayer],
        source_forms: Callable[[SourceLayer], list[str]],
        target_forms: Callable[[Target], list[str]],
    ) -> list[tuple[SourceLayer, Target]]:
        """The layers that share a name with one another and with no third."""
        ours, theirs = _index(sources, source_forms), _index(self.targets, target_forms)
        partners: dict[SourceLayer | Target, set[SourceLayer | Target]] = defaultdict(set)
        candidates = {}
        for form in ours.keys() & theirs.keys() - names.renumbered(ours, theirs):
            for source in ours[form]:
                partners[source].update(theirs[form][:2])
            for target in theirs[form]:
                partners[target].update(ours[form][:2])
            candidates[ours[form][0]] = theirs[form][0]
        return [
            (source, target)
            for source, target in candidates.items()
            if len(partners[source]) == len(partners[target]) == 1
        ]

    def _by_name(
        self,
        source_forms: Callable[[SourceLayer], list[str]],
        target_forms: Callable[[Target], list[str]],
        must_fit: bool,
    ) -> None:
        if not self.sources or not self.targets:
            return
        for source, target in self._namesakes(self.sources, source_forms, target_forms):
            try:
                self._pair(source, target, "name", fit(source, target))
            except Misfit as misfit:
                if must_fit and target.rule is not PLAIN:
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

        def forms(single: SourceLayer) -> list[str]:
            return self._short_source(single) + self._source_endings(single)

        for single, target in self._namesakes(owners, forms, self._short_target):
            if target.rule is PLAIN and (found := self._try(single, target)):
                if owners[single] in self.sources:
                    del self.sources[owners[single]]
                    self.sources |= dict.fromkeys(singles[owners[single]])
                self._pair(single, target, "name", found)

    # Kinds and shapes.

    def _within_blocks(self, by_order: bool) -> None:
        def source_blocks(source: SourceLayer) -> list[str]:
            return self._source_forms(block for name in source.names for block in _blocks(name))

        def target_blocks(target: Target) -> list[str]:
            return [
                form for it in _blocks(target.name) for form in names.short_forms(it, self._target_prefix)
            ]

        ours, theirs = _index(self.sources, source_blocks), _index(self.targets, target_blocks)
        shared = ours.keys() & theirs.keys() - names.renumbered(ours, theirs)
        for form in sorted(shared, key=lambda form: (len(ours[form]), form)):
            if not any(map(str.isalpha, form)):
                continue
            sources = [source for source in ours[form] if source in self.sources]
            targets = [target for target in theirs[form] if target in self.targets]
            self._by_shape(sources, targets, by_order)

    def _by_shape(
        self,
        sources: list[SourceLayer],
        targets: list[Target],
        by_order: bool,
        allow_spare_biases: bool = False,
    ) -> None:
        for rivals in self._rivals(sources, targets, allow_spare_biases):
            count = len(rivals.sources)
            if count != len(rivals.targets) or (count > 1 and not by_order):
                continue
            pairs = list(zip(rivals.sources, rivals.targets, strict=True))
            fits = [found for source, target in pairs if (found := self._try(source, target))]
            if len(fits) == count:
                for (source, target), found in zip(pairs, fits, strict=True):
                    self._pair(source, target, "shape" if count == 1 else "order", found)

    def _rivals(
        self, sources: list[SourceLayer], targets: list[Target], allow_spare_biases: bool
    ) -> list[Tie]:
        """The layers in sets, such that none fits a layer of another set."""
        alike_sources = _index(sources, lambda source: [_source_outline(source)])
        alike_targets = _index(targets, lambda target: [_target_outline(target)])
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
        ours = _index(self.sources, lambda source: list(source.readings))
        theirs = _index(self.targets, lambda target: list(target.rule.converters))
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
        """Counters and masks match by name or not at all. A layer that is tied to filled ones needs nothing."""
        self.sources = {source: None for source in self.sources if not source.is_optional}
        for target in list(self.targets):
            if target.is_optional or all(it.identity in self._filled for it in target.parameters.values()):
                del self.targets[target]


Key = TypeVar("Key", bound=Hashable)


def _index(layers: Iterable[Side], keys: Callable[[Side], Sequence[Key]]) -> dict[Key, list[Side]]:
    index = defaultdict(list)
    for layer in layers:
        for key in dict.fromkeys(keys(layer)):
            if key:
                index[key].append(layer)
    return dict(index)


def _blocks(name: str) -> list[str]:
    parts = names.steps(name)
    return ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]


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
