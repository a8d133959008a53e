"""The two sides of a port, and the rule that leads from one to the other.

Every source is first put in Keras 3's terms. These are the kinds of layer and their weights:

    dense           kernel [in, out], bias. An einsum's kernel has several axes for `in` or `out`.
    conv            kernel [..., in / groups, out], bias
    conv_transpose  kernel [..., out, in], bias
    depthwise       kernel [..., channels, multiplier], bias
    embedding       embeddings [count, width]
    batch_norm      gamma, beta, moving_mean, moving_variance
    layer_norm, group_norm, rms_norm    gamma, beta
    prelu           alpha
    rnn, lstm, gru  kernel, recurrent_kernel, bias, of one direction of one level.
                    An LSTM's gates are i, f, c, o; a GRU's are z, r, h.
    attention       query/kernel, query/bias, and the same for key, value and attention_output
    plain           value: a tensor of no known meaning, which is copied as it is
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tfless.porting.values import Value
from tfless.tensors.pieces import Array, Shape

CONVOLUTIONS = ("conv", "conv_transpose", "depthwise")
NORMS = ("batch_norm", "layer_norm", "group_norm", "rms_norm")
RECURRENT = ("rnn", "lstm", "gru")
KINDS = ("dense", *CONVOLUTIONS, "embedding", *NORMS, "prelu", *RECURRENT, "attention", "plain")
PROJECTIONS = ("query", "key", "value", "attention_output")

Weights = Mapping[str, Value]


@dataclass(eq=False)
class SourceLayer:
    """`readings` has the weights for each kind that the layer may be. A config or a graph leaves only one."""

    names: Sequence[str]  # The first is shown. A TF2 checkpoint has a variable name and an object path.
    readings: Mapping[str, Weights]
    tensors: Mapping[str, Value]  # The weights as stored, by their names within the layer.
    config: Mapping[str, Any] = field(default_factory=dict)
    direction: str = ""  # "forward" or "backward", in a bidirectional layer.
    obstacle: str = ""  # Why no other framework's layer computes the same.
    is_lite: bool = False  # TensorFlow Lite's converter has reworked it.
    is_optional: bool = False  # A counter, say, which no model needs.

    @property
    def name(self) -> str:
        return self.names[0]

    def stored_keys(self) -> list[str]:
        return list(dict.fromkeys(key for value in self.tensors.values() for key in value.stored_keys()))


class Parameter(Protocol):
    """An array of the model."""

    name: str
    shape: Shape

    @property
    def identity(self) -> int:
        """The same for parameters that are tied."""

    @property
    def dtype(self) -> str: ...

    def read(self) -> Array: ...

    def write(self, array: Array) -> None: ...

    def memory(self) -> Array | None:
        """A writable view of the parameter, if it can have one."""


@dataclass(eq=False)
class Target:
    """One layer of the model. Without a model, as for `--layout`, it has no module and no parameters."""

    name: str
    rule: Rule
    module: Any = None
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    direction: str = ""
    is_optional: bool = False  # A buffer that the model computes for itself.

    def shape(self, parameter: str) -> Shape | None:
        found = self.parameters.get(parameter)
        return found.shape if found else None

    def setting(self, name: str, default: Any) -> Any:
        return getattr(self.module, name, default)


Convert = Callable[[Weights, Target], Mapping[str, Value]]


class Rule(NamedTuple):
    """A row of the table: how one class of layer takes weights."""

    converters: Mapping[str, Convert]  # For each kind of source layer that it takes.
    settings: Mapping[str, str] = {}  # A setting's name in Keras, and the attribute that must agree with it.
    children: Sequence[str] = ()  # The sub-modules whose parameters it fills too.
