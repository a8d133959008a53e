"""What the rules of both frameworks share."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tfless.porting.layers import Convert, Target, Weights
from tfless.porting.values import Constant, Misfit, Value, concatenate
from tfless.tensors.pieces import Shape

_NEUTRAL = {"gamma": 1.0, "beta": 0.0}


def as_it_is(weight: str, parameter: str) -> Convert:
    def convert(weights: Weights, target: Target) -> dict[str, Value]:
        return {parameter: weights[weight]}

    return convert


def norm(parameters: Mapping[str, str]) -> Convert:
    """A norm with a gamma of ones or a beta of zeros is a norm without them."""

    def convert(weights: Weights, target: Target) -> dict[str, Value]:
        values = {}
        for weight, parameter in parameters.items():
            shape = target.shape(parameter)
            if weight in weights:
                values[parameter] = weights[weight]
            elif weight in _NEUTRAL and shape is not None:
                values[parameter] = Constant(shape, _NEUTRAL[weight])
            elif weight in _NEUTRAL and target.module is None:
                values[parameter] = Constant(next(iter(weights.values())).shape, _NEUTRAL[weight])
        return values

    return convert


def with_bias(weights: Weights, values: dict[str, Value], shape: Shape = (-1,)) -> dict[str, Value]:
    if "bias" in weights:
        values["bias"] = weights["bias"].reshape(*shape)
    return values


def matrix(weights: Weights, inputs: int | None) -> Value:
    """A dense kernel as [in, out]. An einsum's axes are merged; `inputs` is the layer's width, if known."""
    kernel = weights["kernel"]
    if kernel.ndim == 2:
        return kernel
    if "bias" in weights:
        inputs = math.prod(kernel.shape) // max(math.prod(weights["bias"].shape), 1)
    elif inputs is None and kernel.shape[0] == 1:
        inputs = kernel.shape[1]
    if inputs is None or all(math.prod(kernel.shape[:axis]) != inputs for axis in range(1, kernel.ndim)):
        raise Misfit(f"nothing says which axes of the kernel {list(kernel.shape)} are its inputs")
    return kernel.reshape(inputs, -1)


def require_groups(kernel: Value, groups: int | None, setting: str) -> None:
    """A convolution of one input channel has a depthwise kernel's shape, but not its meaning."""
    channels = kernel.shape[-2]
    if groups not in (None, channels):
        raise Misfit(f"it is depthwise, so write {setting}={channels}")


def reset_gate_first(value: Value) -> Value:
    """Keras orders a GRU's gates update, reset, new. PyTorch and Flax order them reset, update, new."""
    update, reset, new = value.split(3, axis=-1)
    return concatenate([reset, update, new], axis=-1)


def gru_biases(weights: Weights) -> tuple[Value, Value]:
    """The biases of the input and of the state, each with the reset gate first."""
    of_input, of_state = weights["bias"].split(2)
    return reset_gate_first(of_input.reshape(-1)), reset_gate_first(of_state.reshape(-1))


def projection(weights: Weights, name: str) -> dict[str, Value]:
    """One of attention's four dense layers."""
    return {leaf: weights[f"{name}/{leaf}"] for leaf in ("kernel", "bias") if f"{name}/{leaf}" in weights}
