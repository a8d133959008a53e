"""Choosing the inputs and outputs of a frozen graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfless.errors import Error, InvalidArgumentError, InvalidTypeError, did_you_mean
from tfless.graph.model import Model
from tfless.graph.outputs import PIPELINE_OP, likely_outputs
from tfless.graph.references import data_inputs, node_of, output_index, tensor_name, upstream
from tfless.graph.rewrite.body import Body
from tfless.graph.rewrite.functions import output_ports
from tfless.graph.signatures import TensorSpec

_DEFAULT_SIGNATURES = ("serving_default", "default")  # A SavedModel's and a Hub module's.
_MOST_CANDIDATES = 10


class Ends(NamedTuple):
    """Tensor names by the names that callers know them by."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    signature: str | None = None


def choose_ends(model: Model, outputs: str | Sequence[str] | None, signature: str | None) -> Ends:
    """With `outputs` and no `signature`, the inputs are left to be found."""
    if outputs is None and signature is None:
        signature = _default_signature(model)
        if signature is None:
            raise _ask_for_outputs(model)
    if signature is not None:
        chosen = model.signatures[signature]
        ends = Ends(_tensors(chosen.inputs), _tensors(chosen.outputs), signature)
        if outputs is None and not ends.outputs:
            raise InvalidArgumentError(f"the signature {signature!r} has no outputs. Choose another.")
        if outputs is None:
            return ends
        return ends._replace(outputs={name: ends.outputs.get(name, name) for name in _names(outputs)})

    # A node's name comes first, and then a key of the serving signature.
    default = _default_signature(model)
    keys = _tensors(model.signatures[default].outputs) if default else {}
    nodes = {node.name for node in model.meta_graph.graph_def.node}
    return Ends({}, {name: name if name in nodes else keys.get(name, name) for name in _names(outputs)})


def find_inputs(body: Body, roots: Sequence[str]) -> dict[str, str]:
    """The tensors to feed: placeholders, and what the graph takes from a dataset or a queue.

    Feeding those cuts the pipeline off, so its own placeholders, such as a file's name, are not inputs.
    """
    pipelines = {name for name, node in body.nodes.items() if PIPELINE_OP.match(node.op)}
    others = {name: node for name, node in body.nodes.items() if name not in pipelines}
    needed = upstream(others, roots)
    taken: dict[str, set[int]] = {name: set() for name in pipelines}
    for tensor in [*roots, *(tensor for name in needed for tensor in data_inputs(others[name]))]:
        if node_of(tensor) in taken:
            taken[node_of(tensor)].add(output_index(tensor))
    inputs = {}
    for name, node in body.nodes.items():
        if name in needed and node.op.startswith("Placeholder"):
            inputs[name] = f"{name}:0"
        for index in sorted(taken.get(name, ())):
            inputs[tensor_name(name, index)] = f"{name}:{index}"
    return inputs


def checked_tensor(model: Model, body: Body, name: str) -> str:
    """A tensor's name as a session takes it: "node:0". An op that has no outputs keeps its plain name."""
    node = body.nodes.get(node_of(name))
    if node is None:
        known = {node.name for node in model.meta_graph.graph_def.node}.union(body.nodes)
        hint = did_you_mean(node_of(name), sorted(known))
        raise InvalidArgumentError(
            f"the graph has no node {node_of(name)!r}.{hint} `tfless graph` lists the likely outputs."
        )
    tensor = f"{node.name}:{output_index(name)}"
    if model.op_def(node.op) is None:
        return tensor
    count = sum(port.size for port in output_ports(model, node))
    if name == node.name and not count:
        return name
    if name not in (node.name, tensor) or output_index(name) >= count:
        raise InvalidArgumentError(f"{name!r} is not among the {count} outputs of {node.name!r} ({node.op}).")
    return tensor


def _names(outputs: object) -> list[str]:
    names = [name.strip() for name in outputs.split(",")] if isinstance(outputs, str) else outputs
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise InvalidTypeError(
            f"give outputs as a list of names, such as ['probabilities'], not {outputs!r}."
        )
    if not any(names):
        raise InvalidArgumentError("give at least one output.")
    return [name for name in names if name]


def _tensors(specs: Mapping[str, TensorSpec]) -> dict[str, str]:
    """A sparse or ragged value is several tensors: "key/0", "key/1" and so on."""
    tensors = {}
    for key, spec in specs.items():
        if spec.composite is None:
            tensors[key] = spec.name
        for index, component in enumerate(spec.components):
            tensors[f"{key}/{index}"] = component
    return tensors


def _callable_signatures(model: Model) -> list[str]:
    return [name for name in model.signatures if not name.startswith("__saved_model_")]


def _default_signature(model: Model) -> str | None:
    names = _callable_signatures(model)
    for name in _DEFAULT_SIGNATURES:
        if name in names:
            return name
    return names[0] if len(names) == 1 else None


def _ask_for_outputs(model: Model) -> Error:
    if names := _callable_signatures(model):
        return InvalidArgumentError(
            f"the model has no serving_default signature. Choose one with --signature: {', '.join(names)}."
        )
    if model.has_objects:
        return InvalidArgumentError(
            "the model was saved without a signature, so its graph has no inputs or outputs. Save it again "
            "with signatures=, or with Keras's model.export()."
        )
    reason = "the graph has no signature, so name its outputs with --outputs (in Python, outputs=[...])."
    candidates = likely_outputs(model)
    if not candidates:
        return InvalidArgumentError(f"{reason} `tfless graph --nodes` lists its nodes.")
    lines = [f"  {output.name} ({output.op})" for output in candidates[:_MOST_CANDIDATES]]
    return InvalidArgumentError("\n".join([f"{reason} The likeliest, best first:", *lines]))
