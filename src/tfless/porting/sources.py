"""A source's weights, gathered into layers and put in Keras 3's terms."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from tfless.errors import InvalidArgumentError
from tfless.porting import matrix_axes, recurrent, vocabulary
from tfless.porting.inventory import Weight
from tfless.porting.layers import CONVOLUTIONS, PROJECTIONS, RECURRENT, SourceLayer, Weights
from tfless.porting.values import Misfit, Stored, Value
from tfless.porting.vocabulary import LEAVES

_NORM_WEIGHTS = ("gamma", "beta", "moving_mean", "moving_variance")
_BERT_OUTPUT = re.compile(r"(?<=attention/)output/dense$")
_PEEPHOLES = re.compile(r"[wW]_[fioFIO]_diag")
_KERAS_1_GATE = re.compile(r"U_[iz]")
_WRAPPED = {"Bidirectional": "layer", "TimeDistributed": "layer", "RNN": "cell"}
# From Lite's axes to Keras's.
_LITE_AXES = {"FULLY_CONNECTED": (1, 0), "CONV_2D": (1, 2, 3, 0), "TRANSPOSE_CONV": (1, 2, 0, 3)}


@dataclass
class _Group:
    """The weights of one scope."""

    scopes: list[str]
    is_lite: bool
    kind: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    members: dict[str, Weight] = field(default_factory=dict)  # By their own names.

    def values(self) -> dict[str, Value]:
        return {leaf: Stored(weight.spec.shape, weight.key) for leaf, weight in self.members.items()}


def list_layers(weights: Sequence[Weight], forget_bias: float | None = None) -> list[SourceLayer]:
    """In the order of the weights. Attention is four dense layers here; see `join_attention`."""
    if forget_bias is not None and not (isinstance(forget_bias, Real) and math.isfinite(forget_bias)):
        raise InvalidArgumentError(f"forget_bias is a finite number, not {forget_bias!r}.")
    layers = []
    for group in _groups(matrix_axes.with_matrix_axes(weights)):
        if forget_bias is not None:
            group.config.setdefault("forget_bias", forget_bias)
        specs = {weight.key: weight.spec for weight in group.members.values()}
        for layer in _layers_of(group):
            layer.obstacle = layer.obstacle or _obstacle(group)
            layer.is_lite = group.is_lite
            is_integer = [not specs[key].dtype.is_floating for key in layer.stored_keys()]
            if "plain" in layer.readings:
                layer.is_optional = all(is_integer) and not layer.readings["plain"]["value"].shape
            elif any(is_integer):
                layer.obstacle = "its weights are integers, and the file does not say what they stand for"
            layers.append(layer)
    return layers


def join_attention(layers: list[SourceLayer], even_flat: bool) -> list[SourceLayer]:
    """Make one layer of each query, key, value and output. BERT's are flat: they do not show heads."""
    siblings: dict[str, dict[str, SourceLayer]] = defaultdict(dict)
    for layer in layers:
        parent, _, last = _BERT_OUTPUT.sub("self/output", layer.name).rpartition("/")
        if "dense" in layer.readings and (match := vocabulary.PROJECTION.fullmatch(last)):
            siblings[parent][match[1] or "attention_output"] = layer
    joined: dict[SourceLayer, SourceLayer | None] = {}
    for parts in siblings.values():
        if len(parts) < len(PROJECTIONS):
            continue
        query = parts["query"]
        shape = query.readings["dense"]["kernel"].shape
        if len(shape) == 2 and not even_flat:
            continue
        weights = {
            f"{name}/{leaf}": value
            for name in PROJECTIONS
            for leaf, value in parts[name].readings["dense"].items()
        }
        config = {**query.config, "num_heads": shape[1]} if len(shape) == 3 else query.config
        names = [name.rpartition("/")[0] for name in query.names]
        obstacle = next((part.obstacle for part in parts.values() if part.obstacle), "")
        joined |= dict.fromkeys(parts.values())
        joined[query] = SourceLayer(names, {"attention": weights}, weights, config, obstacle=obstacle)
    return [kept for layer in layers if (kept := joined.get(layer, layer))]


def plain_layer(scopes: Sequence[str], leaves: Sequence[str], value: Value) -> SourceLayer:
    names = [f"{scope}/{leaf}".lstrip("/") for leaf in leaves for scope in scopes]
    return SourceLayer(names, {"plain": {"value": value}}, {leaves[0]: value})


def _groups(weights: Sequence[Weight]) -> list[_Group]:
    groups: list[_Group] = []
    latest: dict[str, _Group] = {}
    for weight in weights:
        inner, _, leaf = weight.leaf.rpartition("/")
        is_stacked = weight.kind in _WRAPPED and inner.rpartition("/")[2].isdecimal()
        step = re.sub(r"\d+$", r"cell_\g<0>", inner) if is_stacked else inner
        scopes = [f"{scope}/{step}".strip("/") for scope in weight.scopes]
        if scopes[0].endswith("/projection") and vocabulary.TF1_LSTM.search(scopes[0].rpartition("/")[0]):
            scopes, leaf = [scope.rpartition("/")[0] for scope in scopes], "projection"
        kind, config = weight.kind, weight.config
        if not weight.is_lite:
            kind, config = _unwrap(kind, config, inner)
        group = latest.get(scopes[0])
        is_other_class = group and kind and group.kind and kind != group.kind and not kind.islower()
        if group is None or leaf in group.members or is_other_class:
            group = latest[scopes[0]] = _Group(scopes, weight.is_lite)
            groups.append(group)
        group.kind = group.kind or kind
        group.config = {**config, **group.config}
        group.members[leaf] = weight
    return groups


def _unwrap(kind: str, config: Mapping[str, Any], inner: str) -> tuple[str, Mapping[str, Any]]:
    """The class and settings of the layer inside a wrapper."""
    while kind in _WRAPPED:
        wrapped = config.get(_WRAPPED[kind])
        if inner.startswith("backward") and config.get("backward_layer"):
            wrapped = config["backward_layer"]
        if not isinstance(wrapped, Mapping) or not isinstance(wrapped.get("config"), Mapping):
            return "", {}
        backwards = config.get("go_backwards") if kind == "RNN" else wrapped["config"].get("go_backwards")
        merge_mode = config.get("merge_mode", "concat")
        backwards = bool(backwards) and not inner.startswith(("forward", "backward"))
        config = {**wrapped["config"], "go_backwards": backwards, "merge_mode": merge_mode}
        kind = str(wrapped.get("class_name"))
        if kind == "StackedRNNCells":
            cells = {str(level): cell for level, cell in enumerate(config.get("cells") or ())}
            kind, config = "RNN", {"cell": cells.get(inner.rpartition("/")[2]), "go_backwards": backwards}
    if inner and holds_unknown_layers(kind):
        return "", {}  # A custom layer's settings need not be those of the layers inside it.
    return kind, config


def holds_unknown_layers(kind: str) -> bool:
    """Whether the class, if there is one, says nothing of the layers inside it."""
    is_known = vocabulary.kinds_of_class(kind) is not None or vocabulary.has_no_equivalent(kind)
    return not is_known and kind not in _WRAPPED


def _obstacle(group: _Group) -> str:
    config = group.config
    is_unknown_op = group.is_lite and vocabulary.kinds_of_class(group.kind) is None
    is_unknown_op = is_unknown_op or (group.is_lite and group.kind in ("LSTM", "RNN"))  # Keras's names too.
    if vocabulary.has_no_equivalent(group.kind) or is_unknown_op:
        return f"PyTorch and Flax have no layer that takes the weights of {group.kind}"
    if config.get("dim_ordering") == "th" or any(weight.may_be_flipped for weight in group.members.values()):
        return (
            "it is from Keras 1 or Theano, whose kernels may be flipped. Load and save the model in Keras 2"
        )
    if any(map(_KERAS_1_GATE.fullmatch, group.members)) and group.kind in ("LSTM", "GRU"):
        return "it is from Keras 1, which kept each gate apart. Load and save the model in Keras 2"
    if config.get("axes_in_doubt"):
        return matrix_axes.IN_DOUBT
    if config.get("clips"):
        return "it is an LSTM with cell_clip, which PyTorch and Flax do not have"
    if config.get("rms_scaling"):
        return "rms_scaling=True is neither a layer norm nor an RMS norm"
    if vocabulary.TF1_GRU.search(next(iter(group.members.values())).key):
        return recurrent.RESET_BEFORE
    if any(map(_PEEPHOLES.fullmatch, group.members)):
        return "it is an LSTM with peepholes, which PyTorch and Flax do not have"
    if group.kind == "EinsumDense" and not vocabulary.is_matrix_product(
        str(config.get("equation", "ab,bc->ac"))
    ):
        return f"its equation, {config['equation']}, is not a dense layer's"
    return ""


def _layers_of(group: _Group) -> Iterator[SourceLayer]:
    """A scope may hold a kernel's layer, a norm, and weights of no known meaning."""
    stored = group.values()
    own: dict[str, str] = {}  # Keras's name for each weight that has one, and the weight's own.
    for leaf in stored:
        own.setdefault(LEAVES.get(leaf, leaf), leaf)
    _find_norm_weights(own, stored)
    _find_numbered_kernel(own)
    if "alpha" in own and not stored[own["alpha"]].shape:  # As likely a gate as a slope.
        del own["alpha"]
    used: set[str] = set()

    def take(*leaves: str) -> dict[str, Value]:
        found = [leaf for leaf in leaves if leaf in own and own[leaf] not in used]
        used.update(own[leaf] for leaf in found)
        return {leaf: stored[own[leaf]] for leaf in found}

    def layer(readings: Mapping[str, Weights], weights: Weights, part: str = "") -> SourceLayer:
        names = [f"{scope}/{part}".strip("/") for scope in group.scopes]
        tensors = {own[leaf]: value for leaf, value in weights.items()}
        kind = group.members[next(iter(tensors))].kind
        allowed = vocabulary.kinds_of_class(kind if kind.islower() else group.kind) or ()
        chosen = {kind: weights for kind, weights in readings.items() if kind in allowed}
        return SourceLayer(names, chosen or readings, tensors, group.config)

    if "recurrent_kernel" in own and "kernel" in own:
        weights = take("kernel", "recurrent_kernel", "bias")
        cell = layer(recurrent.keras_cell(weights), weights)
        if "gru" in cell.readings and recurrent.resets_before(weights, group.config):
            cell.obstacle = recurrent.RESET_BEFORE
        elif not cell.readings:
            cell.obstacle = "it is a recurrent layer, but no RNN, LSTM or GRU"
        yield _placed(cell)
    elif "depthwise_kernel" in own and "pointwise_kernel" in own:
        weights = take("depthwise_kernel")
        yield layer({"depthwise": {"kernel": weights["depthwise_kernel"]}}, weights, "depthwise")
        weights = take("pointwise_kernel", "bias")
        pointwise = layer({"conv": _as_kernel(weights)}, weights, "pointwise")
        pointwise.config = {}
        yield pointwise
    elif "depthwise_kernel" in own:
        weights = take("depthwise_kernel", "bias")
        yield layer({"depthwise": _as_kernel(weights)}, weights)
    elif "kernel" in own and stored[own["kernel"]].ndim > 1:
        weights = take("kernel", "bias", "projection")
        found = layer(_kernel_readings(weights, own["kernel"], group), weights)
        yield _placed(found)
    if "gamma" in own or "beta" in own or "moving_mean" in own:
        weights = take(*_NORM_WEIGHTS)
        kinds = ["batch_norm"] if "moving_mean" in weights else ["layer_norm", "group_norm"]
        if weights.keys() == {"gamma"}:
            kinds.append("rms_norm")
        yield layer(dict.fromkeys(kinds, weights), weights)
    for leaf, kind in (("embeddings", "embedding"), ("alpha", "prelu")):
        if weights := take(leaf):
            yield layer({kind: weights}, weights)
    for leaf, value in stored.items():
        if leaf not in used:
            loose = plain_layer(group.scopes, [leaf], value)
            loose.readings = _loose_readings(leaf, value, group.members[leaf].kind)
            yield loose


def _find_norm_weights(own: dict[str, str], stored: Weights) -> None:
    """Beside a scale, a bias is a beta, and `mean` and `variance` are the moving ones."""
    if "kernel" in own and stored[own["kernel"]].ndim == 1 and "gamma" not in own:
        own["gamma"] = own.pop("kernel")
    has_kernel = any(leaf.endswith("kernel") for leaf in own)
    if "gamma" in own and "bias" in own and "beta" not in own and not has_kernel:
        own["beta"] = own.pop("bias")
    if ("gamma" in own or "beta" in own) and "mean" in own and "variance" in own:
        own["moving_mean"], own["moving_variance"] = own.pop("mean"), own.pop("variance")


def _find_numbered_kernel(own: dict[str, str]) -> None:
    """TF1 makes a name unique with a number, so `W_1` beside `b` is a kernel."""
    if len(own) != 2 or "bias" not in own:
        return
    for leaf in list(own):
        if LEAVES.get(leaf.rstrip("_0123456789")) == "kernel":
            own["kernel"] = own.pop(leaf)


def _as_kernel(weights: Weights) -> dict[str, Value]:
    return {leaf if leaf == "bias" else "kernel": value for leaf, value in weights.items()}


def _placed(layer: SourceLayer) -> SourceLayer:
    """Name a recurrent cell as a model's is named."""
    if any(kind in RECURRENT for kind in layer.readings):
        places = [recurrent.place_of(name) for name in layer.names]
        layer.names = list(dict.fromkeys([*(place.name for place in places), *layer.names]))
        layer.direction = places[0].direction
    return layer


def _kernel_readings(weights: Weights, leaf: str, group: _Group) -> dict[str, Weights]:
    member = group.members[leaf]
    stored_scope = member.key.rpartition("/")[0]
    forget_bias = group.config.get("forget_bias", 0.0)  # An LSTM without one is refused once it is chosen.
    is_lstm = vocabulary.TF1_LSTM.search(stored_scope) or "forget_bias" in member.config
    may_be_lstm = is_lstm or vocabulary.RECURRENT_SCOPE.search(stored_scope)  # A cell with a name of its own.
    as_lstm = recurrent.tf1_cell("lstm", weights, forget_bias) if may_be_lstm else {}
    if as_lstm and is_lstm:
        return as_lstm
    if vocabulary.TF1_RNN.search(stored_scope) and (as_rnn := recurrent.tf1_cell("rnn", weights, 0.0)):
        return as_rnn
    try:
        kernel = _in_keras_axes(weights["kernel"], group)
    except Misfit:
        return {}
    weights = {**weights, "kernel": kernel}
    readings = _readings_by_rank(weights)
    bias = weights.get("bias")
    if kernel.ndim == 2 and bias is None and leaf != "kernel":
        readings["embedding"] = {"embeddings": kernel}
    is_dense = group.kind == "EinsumDense" or member.kind == "dense"
    may_be_dense = member.shared_scope or _may_be_einsum(group.scopes[0], kernel, bias)
    if is_dense or (kernel.ndim == 3 and may_be_dense):
        readings["dense"] = weights
    return readings | as_lstm


def _may_be_einsum(scope: str, kernel: Value, bias: Value | None) -> bool:
    """A dense layer that splits or joins heads has a kernel of three axes, as a 1-D convolution has."""
    name = scope.rpartition("/")[2]
    if vocabulary.CONVOLUTION.search(name) and kernel.shape[0] > 1:
        return False
    is_named = vocabulary.PROJECTION.fullmatch(name) or vocabulary.DENSE.search(name)
    return bool(is_named) or bias is None or bias.ndim == 2 or kernel.shape[0] == 1  # The last is GPT-2's.


def _in_keras_axes(kernel: Value, group: _Group) -> Value:
    if group.kind in _LITE_AXES:
        return kernel.transpose(*_LITE_AXES[group.kind])
    if group.kind == "DEPTHWISE_CONV_2D":
        return kernel.reshape(*kernel.shape[1:-1], -1, int(group.config.get("depth_multiplier") or 1))
    return kernel.T if group.config.get("outputs_first") and kernel.ndim == 2 else kernel


def _readings_by_rank(weights: Weights) -> dict[str, Weights]:
    rank = weights["kernel"].ndim
    if rank == 2:
        return {"dense": weights}
    return dict.fromkeys(CONVOLUTIONS, weights) if 3 <= rank <= 5 else {}


def _loose_readings(leaf: str, value: Value, kind: str) -> dict[str, Weights]:
    readings: dict[str, Weights] = {"plain": {"value": value}}
    if LEAVES.get(leaf) == "alpha":
        readings["prelu"] = {"alpha": value}
    if value.ndim == 2:
        readings["embedding"] = {"embeddings": value}
    if not vocabulary.EMBEDDING.search(leaf):
        readings |= _readings_by_rank({"kernel": value})
    return {kind: readings[kind]} if kind in readings else readings
