"""From a source and a model to the value of each parameter, for both directions."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tfless.errors import Error
from tfless.porting import recurrent, settings
from tfless.porting.inventory import take_inventory
from tfless.porting.layers import SourceLayer
from tfless.porting.matching import Matching, Pair, Tie
from tfless.porting.names import natural_order
from tfless.porting.ordering import IN_DOUBT, Order
from tfless.porting.renaming import matching, renamed_layers
from tfless.porting.report import Pairing, PortError, Report
from tfless.porting.rules import PLAIN
from tfless.porting.sources import join_attention
from tfless.porting.targets import framework_of, list_targets
from tfless.tensors.file import TensorFile
from tfless.tensors.units import counted
from tfless.tools.namesakes import true_pairs
from tfless.tools.naming import Patterns, Renames

_MOST_LISTED = 12
# For two weights that are only 0 and 1: the kinds that take them, whether 0 is a kernel, and Keras's names.
_NUMBERED = (
    (("layer_norm",), False, "LayerNormalization", ("gamma", "beta")),
    (("dense", "conv"), True, "Dense or convolution", ("kernel", "bias")),
)


class Choices(NamedTuple):
    """The arguments that `port` and `port_back` share."""

    rename: Renames
    exclude: Patterns
    by_order: bool
    strict: bool
    use_ema: bool
    forget_bias: float | None


class Plan(NamedTuple):
    pairs: list[Pair]
    report: Report


def make_plan(file: TensorFile, model: Any, choices: Choices) -> Plan:
    framework = framework_of(model)
    targets = list_targets(model)
    inventory = take_inventory(file)
    shown = {weight.key: weight.name for weight in inventory.weights}
    try:
        excluded = matching(inventory.weights, choices.exclude)
        weights = [weight for weight in inventory.weights if weight.key not in excluded]
        sources = renamed_layers(weights, choices.rename, choices.forget_bias)
    except Error as error:
        raise error.about(path=file.path) from None
    if any("attention" in target.rule.converters for target in targets):
        sources = join_attention(sources, even_flat=True)
    order = Order(inventory.keras_model) if choices.by_order else None
    found = Matching(sources, targets, order)
    position = {target: at for at, target in enumerate(targets)}
    pairs = sorted(found.pairs, key=lambda pair: position[pair.target])

    used = {key for pair in pairs for key in pair.source.stored_keys()}
    filled = {parameter.identity for pair in pairs for parameter in pair.target.parameters.values()}
    counters = {key for source in sources if source.is_optional for key in source.stored_keys()} - used
    averages = _averages(file, used, choices.use_ema)
    problems = list(_mismatches(found))
    generation = inventory.keras_model.generation if inventory.keras_model else None
    for pair in pairs:
        problems += settings.conflicts(pair, framework, generation)
    notes = list(settings.cautions(pairs, inventory.layers, framework))
    if averages and not choices.use_ema:
        notes.append(
            f"The source has a moving average (EMA) of {counted(len(averages), 'weight')}. Models are often "
            "evaluated with those; use_ema=True takes them."
        )
        averages = {}
    if not inventory.is_ordered and any(pair.matched_by == "order" for pair in pairs):
        notes.append("The source does not record the order of its layers, so by_order went by their names.")
    doubts = [_describe_tie(tie, order) for tie in found.ties]  # Not even `strict` waives these.
    if cells := [it.source.name for it in pairs if recurrent.lacks_forget_bias(it.source, it.fit.kind)]:
        doubts.append(recurrent.forget_bias_needed(cells))
    report = Report(
        pairings=list(_pairings(pairs, shown | averages)),
        unfilled=[
            parameter.name
            for target in targets
            for parameter in target.parameters.values()
            if not target.is_optional and parameter.identity not in filled
        ],
        unused=sorted({weight.key for weight in weights} - used - counters),
        ignored=sorted({*inventory.ignored, *excluded, *counters} - set(averages.values())),
        problems=[*doubts, *problems],
        notes=notes,
    )
    if doubts or not pairs or (choices.strict and problems):
        raise _refusal(report, file.path, can_relax=bool(pairs) and not doubts)
    return Plan(pairs, report)


def _averages(file: TensorFile, used: set[str], use_ema: bool) -> dict[str, str]:
    """Each used weight's moving average. Telling namesakes apart reads them, so that waits for `use_ema`."""
    shapes = {file.spec(key).shape for key in used} if use_ema else set()
    weights = true_pairs(file, [key for key in file.roles.averages if file.spec(key).shape in shapes])
    return {weight: key for key in file.roles.averages if (weight := weights[key]) and weight in used}


def _pairings(pairs: Sequence[Pair], shown: Mapping[str, str]) -> Iterator[Pairing]:
    for pair in pairs:
        for name, parameter in pair.target.parameters.items():
            value = pair.fit.values[name]
            sources = tuple(shown[key] for key in value.stored_keys())
            yield Pairing(parameter.name, parameter.shape, sources, pair.matched_by, value.describe())


def _outline(source: SourceLayer) -> str:
    return f"{source.name} {list(next(iter(source.tensors.values())).shape)}"


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + more


def _mismatches(found: Matching) -> Iterator[str]:
    for source, target, reason in found.clashes:
        where = f"{target.name or 'the model'} ({type(target.module).__name__})"
        verb = "has no exact equivalent in" if source.obstacle else "does not fit"
        yield f"The source's {source.name} {verb} {where}: {reason}."
    unused = []
    for source in found.sources:
        if source.obstacle:
            yield f"The source's {source.name} has no exact equivalent: {source.obstacle}."
        else:
            unused.append(_outline(source))
    if unused:
        yield f"No layer of the model takes {_listed(unused)}. Use rename= to pair, or exclude= to drop."
    names = {source.name for source in found.sources}
    for scope in sorted(name.removesuffix("/mean") for name in names if name.endswith("/mean")):
        if f"{scope}/variance" in names:
            yield (
                f"If {scope} is Keras's Normalization, it computes (x - mean) / sqrt(variance). Give the "
                "model a module of that name which does so, with `mean` and `variance` as its buffers."
            )
    yield from _numbered_weights(found)
    unfilled = [
        f"{parameter.name} {list(parameter.shape)}"
        for target in found.targets
        for parameter in target.parameters.values()
    ]
    if unfilled:
        yield f"Nothing in the source fills {_listed(unfilled)}."
    has_batch_norms = any("batch_norm" in target.rule.converters for target in found.targets)
    if has_batch_norms and any(pair.source.is_lite for pair in found.pairs):
        yield "Lite's converter folds batch norms into other layers. Port into a model without them."
    classes = {type(target.module).__name__ for target in found.targets if target.rule is PLAIN}
    if classes and unused:
        yield f"There is no rule for {_listed(sorted(classes))}. tfless.porting.add_rule adds one."


def _numbered_weights(found: Matching) -> Iterator[str]:
    """The rule that is offered names the layers, to spare other numbered weights, such as an embedding's."""
    ranks = {it.name: it.readings["plain"]["value"].ndim for it in found.sources if "plain" in it.readings}
    wanted = {kind for target in found.targets for kind in target.rule.converters}
    scopes = [name[:-2] for name in ranks if name.endswith("/0") and ranks.get(f"{name[:-2]}/1") == 1]
    for kinds, has_kernel, title, leaves in _NUMBERED:
        fitting = [scope for scope in scopes if (ranks[f"{scope}/0"] > 1) == has_kernel]
        if fitting and not wanted.isdisjoint(kinds):
            layers = "|".join(sorted({re.escape(scope.rpartition("/")[2]) for scope in fitting}))
            rule = {f"({layers})/{at}$": rf"\1/{leaf}" for at, leaf in enumerate(leaves)}
            yield (
                f"The file only numbers weights such as {fitting[0]}/0. If they are those of Keras's "
                f"{title}, add rename={rule}."
            )


def _describe_tie(tie: Tie, order: Order | None) -> str:
    sources, targets = [source.name for source in tie.sources], [target.name for target in tie.targets]
    is_in_doubt = order is not None and order.arranged(tie.sources) is None
    if is_in_doubt:
        sources.sort(key=natural_order)
    advice = f"Say which is which, as in rename={{{sources[0]!r}: {targets[0]!r}}}"
    if order is None:
        advice += ", or pass by_order=True if they are in the same order"
    elif is_in_doubt:
        advice = f"{IN_DOUBT}. {advice}"
    return (
        f"Several layers fit by kind and shape: the source's {_listed(sources)}; "
        f"the model's {_listed(targets)}. {advice}."
    )


def _refusal(report: Report, path: str, can_relax: bool) -> PortError:
    problems = report.problems or ["Neither the source nor the model has weights."]
    lines = [f"- {problem}" for problem in problems[:_MOST_LISTED]]
    if len(problems) > _MOST_LISTED:
        lines.append(f"- And {len(problems) - _MOST_LISTED:,} more, in this error's .report.problems.")
    if can_relax:
        lines.append("To port the rest regardless, pass strict=False.")
    error = PortError("\n".join(["nothing was changed, because:", *lines]), path=path)
    error.report = report
    return error
