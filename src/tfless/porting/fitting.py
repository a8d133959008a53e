"""Whether a source layer fits a layer of the model, and the value of each parameter if it does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tfless.porting.layers import CONVOLUTIONS, Convert, SourceLayer, Target, Weights
from tfless.porting.values import Constant, IfZero, Misfit, Value


class Fit(NamedTuple):
    kind: str
    values: Mapping[str, Value]  # For each of the target's parameters.
    spare_biases: list[str]  # Those that the source lacks. Their values are zeros.


def fit(source: SourceLayer, target: Target) -> Fit:
    """Raises Misfit, with the reason, if there is none."""
    if source.obstacle:
        raise Misfit(source.obstacle)
    failures = []
    for kind in source.readings:
        if kind in target.rule.converters:
            try:
                return _fit_as(kind, source, target)
            except Misfit as failure:
                failures.append(failure)
    if failures:
        raise failures[0]
    if not target.rule.converters.keys() - {"plain"}:
        raise Misfit(f"{type(target.module).__name__} has no rule; give it one with porting.add_rule")
    kinds = " or ".join(source.readings) or "of no known kind"
    raise Misfit(
        f"it is {kinds}, and {type(target.module).__name__} takes {' or '.join(target.rule.converters)}"
    )


def apply_rule(convert: Convert, weights: Weights, source: SourceLayer, target: Target) -> dict[str, Value]:
    """The rule's values, which use every weight of the layer."""
    try:
        values = dict(convert(weights, target))
    except KeyError as missing:
        raise Misfit(f"the source layer has no {missing.args[0]}") from None
    used = {key for value in values.values() for key in value.stored_keys()}
    spare = [leaf for leaf, value in source.tensors.items() if not used.issuperset(value.stored_keys())]
    if spare:
        raise Misfit(f"there is no place for its {', '.join(spare)}")
    return values


def _fit_as(kind: str, source: SourceLayer, target: Target) -> Fit:
    weights = source.readings[kind]
    if source.is_lite and kind in CONVOLUTIONS and len(target.setting("kernel_size", ())) == 1:
        # Lite runs a 1-D convolution as a 2-D one of height 1.
        weights = {**weights, "kernel": weights["kernel"].reshape(*weights["kernel"].shape[1:])}
    values = apply_rule(target.rule.converters[kind], weights, source, target)
    # Lite's converter adds a bias of zeros to a convolution, and drops one from a dense layer.
    if source.is_lite and "bias" in values and "bias" not in target.parameters:
        bias = values.pop("bias")
        for name, kernel in values.items():
            values[name] = IfZero(kernel, bias, "it has a bias, and the model's layer has none")
    for name, value in values.items():
        shape = target.shape(name)
        if shape is not None and value.shape != shape:
            raise Misfit(f"it gives {name} the shape {list(value.shape)}, and the model's is {list(shape)}")
    if extra := [name for name in values if name not in target.parameters]:
        raise Misfit(f"it has values for {', '.join(extra)}, which the model's layer lacks")
    lacking = [name for name in target.parameters if name not in values]
    if any("bias" not in name for name in lacking):
        raise Misfit(f"it has no values for {', '.join(lacking)}")
    values |= {name: Constant(target.parameters[name].shape, 0.0) for name in lacking}
    return Fit(kind, values, [] if source.is_lite else lacking)
