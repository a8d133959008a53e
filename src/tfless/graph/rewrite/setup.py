"""What a loader does before the first call: it points the graph at its assets and runs its set-up op."""

from __future__ import annotations

from tfless import dtypes
from tfless.errors import InvalidArgumentError, MissingFileError
from tfless.graph.model import INIT_OP_SIGNATURE, Model
from tfless.graph.references import data_inputs, node_of, set_inputs, upstream, used_functions
from tfless.graph.rewrite.body import FLOW_OPS, Body, constant, identity, make_node
from tfless.graph.rewrite.handles import Handle, handle_of
from tfless.graph.rewrite.restored import ASSIGN_OPS, VARIABLE_NODES, source_of, state_names
from tfless.proto.schema import Message
from tfless.proto.tensor import from_array
from tfless.storage.local_path import LocalPath

_TABLE_FILLERS = ("InitializeTable", "LookupTableImport")
_CHECKS = frozenset(("CheckNumerics", "Print"))  # Not marked as stateful in every release.


def find_set_up(model: Model, top: Body) -> str | None:
    """The name of the set-up op. A graph that only lists its tables' initializers is given one."""
    meta = model.meta_graph
    named = []
    if INIT_OP_SIGNATURE in meta.signature_def:
        named += [spec.name for spec in model.signatures[INIT_OP_SIGNATURE].outputs.values()]
    named += _collected(model, "saved_model_main_op") + _collected(model, "legacy_init_op")
    if named and node_of(named[0]) in top.nodes:
        return node_of(named[0])
    initializers = [f"^{node_of(name)}" for name in _collected(model, "table_initializer")]
    initializers = [name for name in initializers if node_of(name) in top.nodes]
    if not initializers:
        return None
    existing = top.nodes.get("init_all_tables")
    if existing is not None and set(existing.input) == set(initializers):
        return "init_all_tables"
    return str(top.add(make_node("init_all_tables", initializers, "NoOp")).name)


def _collected(model: Model, key: str) -> list[str]:
    collection = model.meta_graph.collection_def.get(key)
    return [] if collection is None else list(collection.node_list.value)


def has_effect(model: Model, node: Message) -> bool:
    """Whether a node may do more than compute its outputs from its inputs."""
    op_def = model.op_def(node.op)
    if op_def is None or op_def.is_stateful or node.op in _CHECKS:
        return True
    return any(arg.is_ref for arg in op_def.input_arg) or (not op_def.output_arg and node.op != "NoOp")


def settle_variables(model: Model, body: Body, set_up: str) -> dict[str, Handle]:
    """Make each variable that the set-up op assigns an identity of that value, and return their handles.

    A TF2 model holds an asset's path this way. A value that is not the same each time is left to be refused.
    """
    assigned: dict[str, list[Message]] = {}
    for name in sorted(upstream(body.nodes, [set_up])):
        node = body.nodes[name]
        if node.op in ASSIGN_OPS and len(data_inputs(node)) == 2:
            variable, _ = source_of(body, node.input[0])
            if variable is not None and variable.op in VARIABLE_NODES:
                assigned.setdefault(variable.name, []).append(node)
    assets = {node_of(asset.tensor_info.name) for asset in model.asset_defs}
    settled = {}
    for name, (assignment, *others) in assigned.items():
        value = assignment.input[1]
        sources = [body.nodes[each] for each in upstream(body.nodes, [value]) - assets]
        if not others and all(_is_fixed(model, source) for source in sources):
            settled[name] = handle_of(body.nodes[name])
            dtype = settled[name].dtype
            body.replace(identity(name, value, dtype))
            if assignment.op == "Assign":
                body.replace(identity(assignment.name, value, dtype))
            else:
                body.replace(make_node(assignment.name, [], "NoOp"))
    return settled


def _is_fixed(model: Model, node: Message) -> bool:
    return not (has_effect(model, node) or node.op in FLOW_OPS or node.op.startswith("Placeholder"))


def trim_set_up(model: Model, body: Body, set_up: str, outputs: list[str]) -> str | None:
    """Stop the set-up op from filling what the outputs do not use. None if nothing is left for it to do."""
    needed = [body.nodes[name] for name in upstream(body.nodes, outputs)]
    for name in used_functions(needed, model.functions):  # A function may find a table by its shared name.
        needed += [node for node in model.functions[name].node_def if "shared_name" in node.attr]
    used = {name for node in needed for name in state_names(node)}
    needless = set()
    for name in upstream(body.nodes, [set_up]):
        node = body.nodes[name]
        if name not in used and node.input and (node.op in ASSIGN_OPS or node.op.startswith(_TABLE_FILLERS)):
            target, _ = source_of(body, node.input[0])
            if target is not None and used.isdisjoint(state_names(target)):
                needless.add(f"^{name}")
    for node in body.nodes.values():
        if not needless.isdisjoint(node.input):
            set_inputs(node, [name for name in node.input if name not in needless])
    if f"^{set_up}" in needless:
        return None
    left = [body.nodes[name] for name in upstream(body.nodes, [set_up])]
    return set_up if any(has_effect(model, node) for node in left) else None


def fix_assets(model: Model, body: Body) -> list[str]:
    """Give each node that stands for an asset the file's full path, and return those paths."""
    paths = []
    for asset in model.asset_defs:
        name = node_of(asset.tensor_info.name)
        if name in body.nodes:
            paths.append(_asset_path(model, asset.filename))
            body.replace(constant(name, from_array(paths[-1], dtypes.STRING)))
    return sorted(set(paths))


def _asset_path(model: Model, filename: str) -> str:
    folder = model.folder
    if not isinstance(folder, LocalPath):
        raise InvalidArgumentError(
            f"the graph reads the asset {filename!r} by its path, so the model must be a folder on this "
            "machine. Download or unpack it first."
        )
    place = folder / "assets" / filename
    if ".." in filename.replace("\\", "/").split("/") or not (place.is_file() or place.is_dir()):
        raise MissingFileError(
            f"the graph reads the asset {filename!r}, which is not in {folder / 'assets'}. Copy the model's "
            "whole folder again."
        )
    return place.path
