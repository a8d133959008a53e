"""What Keras's own layer classes hold. Its newer files number a layer's weights, and only this names them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

from tfless.tensors.pieces import Spec


class Slot(NamedTuple):
    """A weight that a class may have."""

    name: str
    switch: str = ""  # The setting that turns it on and off.
    default: bool = True
    rank: int | None = None


_BIAS = Slot("bias", "use_bias", rank=1)
_NORM = (Slot("gamma", "scale"), Slot("beta", "center"))
_BATCH_NORM = (*_NORM, Slot("moving_mean"), Slot("moving_variance"))
_RENORM = ("moving_stddev", "renorm_mean", "renorm_stddev")
_CELL = (Slot("kernel", rank=2), Slot("recurrent_kernel", rank=2), Slot("bias", "use_bias"))

# In Keras 3's order.
SLOTS: dict[str, Sequence[Slot]] = {
    "Dense": (Slot("kernel", rank=2), _BIAS),
    "EinsumDense": (Slot("kernel"), Slot("bias", "bias_axes", default=False)),
    "Embedding": (Slot("embeddings", rank=2),),
    "PReLU": (Slot("alpha"),),
    "BatchNormalization": _BATCH_NORM,
    "LayerNormalization": _NORM,
    "GroupNormalization": _NORM,
    "RMSNormalization": (Slot("scale"),),
    "Normalization": (Slot("mean"), Slot("variance"), Slot("count", rank=0)),
    "Attention": (Slot("scale", "use_scale", False), Slot("concat_score_weight", "score_mode", False)),
    "AdditiveAttention": (Slot("scale", "use_scale"),),
    "LSTMCell": _CELL,
    "GRUCell": _CELL,
    "SimpleRNNCell": _CELL,
    "RNNCell": _CELL,  # Stands for any of those three.
    "ConvLSTMCell": (Slot("kernel"), Slot("recurrent_kernel"), _BIAS),
}
for _axes in (1, 2, 3):
    _kernel = Slot("kernel", rank=_axes + 2)
    for _kind in (f"Conv{_axes}D", f"Conv{_axes}DTranspose", f"DepthwiseConv{_axes}D"):
        SLOTS[_kind] = (_kernel, _BIAS)
    SLOTS[f"SeparableConv{_axes}D"] = (
        _kernel._replace(name="depthwise_kernel"),
        _kernel._replace(name="pointwise_kernel"),
        _BIAS,
    )

# What quantizing adds, after the usual weights.
_QUANTIZED = {
    "int8": ("{}_scale",),
    "int4": ("{}_scale", "{}_zero", "g_idx"),
    "float8": (
        *("inputs_scale", "inputs_amax_history", "kernel_scale", "kernel_amax_history"),
        *("outputs_grad_scale", "outputs_grad_amax_history"),
    ),
}

# Weights that training never changes by gradient, whether or not their layer is frozen.
STATISTICS = frozenset({"moving_mean", "moving_variance", "mean", "variance", "count", *_RENORM})
KNOWN_WEIGHTS = STATISTICS | {slot.name for slots in SLOTS.values() for slot in slots}

CELLS = {"LSTM": "LSTMCell", "GRU": "GRUCell", "SimpleRNN": "SimpleRNNCell"}
CELLS |= {f"ConvLSTM{axes}D": "ConvLSTMCell" for axes in (1, 2, 3)}
ATTENTIONS = ("MultiHeadAttention", "GroupedQueryAttention", "GroupQueryAttention")
# The attribute and the name of each of their projections.
PROJECTIONS = {
    "query_dense": "query",
    "key_dense": "key",
    "value_dense": "value",
    "output_dense": "attention_output",
}
WRAPPERS = ("RNN", "StackedRNNCells", "Bidirectional", "TimeDistributed")
MODELS = ("Sequential", "Functional")
# Keras's classes whose weights all belong to layers inside them.
COMPOSITES = frozenset({*CELLS, *ATTENTIONS, *WRAPPERS, *MODELS})

_RENAMED = {"Model": "Functional", "SyncBatchNormalization": "BatchNormalization"}
_RENAMED |= {f"BatchNormalizationV{version}": "BatchNormalization" for version in (1, 2)}
_RENAMED |= {f"Convolution{axes}D": f"Conv{axes}D" for axes in (1, 2, 3)}
_COUNTER = re.compile(r"_(\d{1,9})\Z")


def current_name(kind: str) -> str:
    """A class's name in Keras 3. A registered class of the user's own is stored as `Package>Name`."""
    return _RENAMED.get(kind) or kind.rpartition(">")[2]


@lru_cache(maxsize=1024)
def snake_case(kind: str) -> str:
    """As Keras spells a class in paths and default names: conv2d_transpose, p_re_lu."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", kind)).lower()


def without_counter(name: str) -> tuple[str, int]:
    """("dense", 2) for dense_2, and ("dense", 0) for dense."""
    counter = _COUNTER.search(name)
    return (name[: counter.start()], int(counter[1])) if counter else (name, 0)


_BY_SNAKE_CASE = {snake_case(kind): kind for kind in (*SLOTS, *COMPOSITES)}


def class_named(name: str) -> str:
    """The class that Keras would give this default name or path step; empty if it is none of these."""
    return _BY_SNAKE_CASE.get(without_counter(name)[0], "")


def expected_weights(kind: str, config: Mapping[str, Any]) -> list[str]:
    """The weights that a layer of a class in SLOTS has, given its settings."""
    settings = dict(config, score_mode=config.get("score_mode") == "concat")
    if "bias" in config:  # Keras 1.
        settings["use_bias"] = config["bias"]
    if config.get("rms_scaling"):
        settings.update(scale=True, center=False)
    if kind == "Normalization" and config.get("mean") is not None:
        return []
    names = [slot.name for slot in SLOTS[kind] if not slot.switch or settings.get(slot.switch, slot.default)]
    return [*names, *_RENORM] if config.get("renorm") else names


def weight_names(kind: str, config: Mapping[str, Any], specs: Sequence[Spec]) -> list[str]:
    """The names of a layer's numbered weights. One whose name cannot be known keeps its number."""
    numbers = list(map(str, range(len(specs))))
    if kind not in SLOTS or not specs:
        return numbers
    if config:
        names = expected_weights(kind, config)
        added = _QUANTIZED.get(_quantization_mode(config))
        if added and names:  # An int4 layer has its last two only if it is quantized in blocks.
            names = [*names, *(name.format(names[0]) for name in added)][: len(specs)]
        return names if len(names) == len(specs) else numbers
    if not specs[0].dtype.is_floating:
        return numbers
    choices = _choices(kind, tuple(len(spec.shape) for spec in specs))
    agreed = [{choice[place] for choice in choices} for place in range(len(specs))]
    return [names.pop() if len(names) == 1 else number for names, number in zip(agreed, numbers, strict=True)]


def fits(kind: str, specs: Sequence[Spec]) -> bool:
    """Whether a layer of this class could have these weights of its own."""
    if kind in COMPOSITES:
        return not specs
    return kind in SLOTS and bool(_choices(kind, tuple(len(spec.shape) for spec in specs)))


@lru_cache(maxsize=1024)
def _choices(kind: str, ranks: tuple[int, ...]) -> list[list[str]]:
    """Each set of the class's weights that some settings would give, and that has these ranks."""
    required = {slot for slot in SLOTS[kind] if not slot.switch}
    return [
        [slot.name for slot in slots]
        for slots in combinations(SLOTS[kind], len(ranks))
        if required.issubset(slots)
        and all(slot.rank in (None, rank) for slot, rank in zip(slots, ranks, strict=True))
    ]


def _quantization_mode(config: Mapping[str, Any]) -> str:
    return str(as_mapping(as_mapping(config.get("dtype")).get("config")).get("mode"))


def as_mapping(value: object) -> dict[str, Any]:
    """A config comes from a file, so anything may stand where an object should."""
    return value if isinstance(value, dict) else {}


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""
