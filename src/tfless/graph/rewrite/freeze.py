"""Freezing: a graph and its checkpoint become one GraphDef, with a constant in place of each variable."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from typing import Any

from tfless import api
from tfless.errors import Error, InvalidArgumentError, MissingFileError, UnimplementedError
from tfless.formats.checkpoint.opening import open_checkpoint
from tfless.formats.graphdef.file import GraphFile, bodies, from_message
from tfless.formats.tensorflow import find_checkpoint
from tfless.graph.model import Model, load
from tfless.graph.references import node_of, used_functions
from tfless.graph.rewrite.body import Body, constant
from tfless.graph.rewrite.ends import Ends, checked_tensor, choose_ends, find_inputs
from tfless.graph.rewrite.functions import require_expandable
from tfless.graph.rewrite.handles import Follower, Handle, handle_of
from tfless.graph.rewrite.inline import inline_calls
from tfless.graph.rewrite.plain import make_plain
from tfless.graph.rewrite.restored import VARIABLE_NODES, Restored, restore_ops
from tfless.graph.rewrite.seeds import drop_unused_seed_updates
from tfless.graph.rewrite.setup import find_set_up, fix_assets, settle_variables, trim_set_up
from tfless.graph.rewrite.training_mode import require_inference
from tfless.graph.rewrite.weights import Weights
from tfless.locate import resolve
from tfless.proto.deferred import split
from tfless.proto.schema import Message, message_class
from tfless.proto.writing import require_loadable
from tfless.storage.paths import StorageOptions
from tfless.tensors.file import TensorFile


class Frozen(Model):
    """A GraphDef with no variables.

    `inputs` and `outputs` have the tensors' names, by the signature's keys or as they were asked for.
    `set_up` is the op that must run once before the outputs, if there is one; it fills lookup tables.
    `asset_paths` are the files that the graph reads. `variables` are the nodes that became constants,
    with values from `checkpoint`.
    """

    def __init__(self, file: GraphFile, ends: Ends, set_up: str | None, asset_paths: list[str]) -> None:
        super().__init__(file, file.meta_graphs[0], None)
        self.inputs = ends.inputs
        self.outputs = ends.outputs
        self.signature = ends.signature
        self.set_up = set_up
        self.asset_paths = asset_paths
        self.variables: list[str] = []
        self.checkpoint: str | None = None


def freeze(
    path: Any,
    outputs: str | Sequence[str] | None = None,
    *,
    signature: str | None = None,
    checkpoint: api.Openable | None = None,
    tags: str | Collection[str] | None = None,
    plain: bool = False,
    as_trained: bool = False,
    storage_options: StorageOptions = None,
) -> Frozen:
    """The part of a model that computes some outputs, with its variables' values in it.

    Args:
        path: A SavedModel, a Hub module, a .meta file or its checkpoint, or anything else that `load` takes.
        outputs: The names of nodes or tensors, or keys of the signature. By default, all of the signature's.
        signature: By default, the one for serving.
        checkpoint: The values, if they are not those saved with the graph: a path, or what `edit` gives.
        tags: Which graph of a SavedModel; by default, the one for serving.
        plain: Also remove identities and control inputs where that is safe, for readers such as OpenCV.
        as_trained: Accept a training graph whose dropout or batch norm cannot be put in inference mode.
        storage_options: For a URL, the options of its fsspec file system.
    """
    model = load(path, tags, storage_options=storage_options)

    def open_values() -> TensorFile:
        if checkpoint is None:
            return _own_checkpoint(model)
        return api.as_file(checkpoint, storage_options=storage_options)

    try:
        return _freeze(model, choose_ends(model, outputs, signature), open_values, plain, as_trained)
    except Error as error:
        raise error.about(path=model.path) from None


def _freeze(
    model: Model, ends: Ends, open_values: Callable[[], TensorFile], plain: bool, as_trained: bool
) -> Frozen:
    body = Body(model.meta_graph.graph_def.node)
    set_up = find_set_up(model, body)
    savers = restore_ops(model, body)
    _write_out(model, body, [*ends.inputs.values(), *ends.outputs.values(), *savers, set_up or ""])
    ends = ends._replace(
        inputs={key: checked_tensor(model, body, name) for key, name in ends.inputs.items()},
        outputs={key: checked_tensor(model, body, name) for key, name in ends.outputs.items()},
    )
    restored = Restored(model, body, savers)

    roots = [*ends.inputs.values(), *ends.outputs.values()]
    settled: dict[str, Handle] = {}
    if set_up is not None:
        settled = settle_variables(model, body, set_up)
        set_up = trim_set_up(model, body, set_up, roots)
    if set_up is not None:
        roots.append(set_up)
    body.keep_upstream(roots)
    asset_paths = fix_assets(model, body)
    drop_unused_seed_updates(model, body, roots)
    body.keep_upstream(roots)
    _require_no_state(body.nodes.values(), restored)

    variables = [node for node in body.nodes.values() if node.op in VARIABLE_NODES]
    follower = Follower(model)
    follower.follow(body, settled | {variable.name: handle_of(variable) for variable in variables})
    weights = None
    if variables:
        saved = list(map(restored.of, variables))
        with closing(Weights(open_values(), model.file.outline)) as weights:
            for variable, tensor in zip(variables, weights.tensors(variables, saved), strict=True):
                body.replace(constant(variable.name, tensor))
    deferred = weights or model.file.outline

    if plain:
        make_plain(model, body, set(map(node_of, roots)), deferred)
        body.keep_upstream(roots)
    graph = _graph_def(model, body, {**model.functions, **follower.functions}, restored)
    # A SavedModel or a signature is what its author chose to serve.
    if variables and model.file.kind != "SavedModel" and ends.signature is None and not as_trained:
        all_nodes = {node.name for node in model.meta_graph.graph_def.node}
        require_inference(body, {variable.name for variable in variables}, all_nodes)
    require_loadable(split(graph, deferred).size)
    if ends.signature is None:
        ends = ends._replace(inputs=find_inputs(body, roots))
    file = from_message("GraphDef", graph, deferred)._replace(skipped_fields=model.file.skipped_fields)
    frozen = Frozen(file, ends, set_up, asset_paths)
    if weights is not None:
        frozen.variables = [variable.name for variable in variables]
        frozen.checkpoint = weights.checkpoint.path
    return frozen


def _write_out(model: Model, body: Body, roots: list[str]) -> None:
    """Keep copies of the nodes that `roots` need, with calls written out. A root may be inside a call."""
    names = []
    for name in map(node_of, roots):
        while name and name not in body.nodes:
            name = name.rpartition("/")[0]
        names.append(name)
    body.keep_upstream(names)
    require_expandable(model, body.nodes.values())
    body.own_nodes()
    inline_calls(model, body)


def _require_no_state(nodes: Iterable[Message], restored: Restored) -> None:
    for node in nodes:
        if "Mutable" in node.op and "Table" in node.op:
            what = "a table that can change"
        elif restored.fills(node):
            what = "not a variable"
        else:
            continue
        raise InvalidArgumentError(
            f"the outputs need {node.name!r} ({node.op}), which is {what} and gets its contents from the "
            "checkpoint. A frozen graph would find it empty and give wrong answers. Keep the model as it is, "
            "or save it with a static table."
        )


def _own_checkpoint(model: Model) -> TensorFile:
    """The one that its path meant. The graph may be another step's, as a run often saves only its first."""
    files = None
    if model.folder is not None:
        files = find_checkpoint(model.folder / "saved_model.pb")
    elif model.place is not None:
        typed = resolve(model.file.given_path or model.place)
        files = find_checkpoint(model.place.parent if typed.is_dir() else typed)
    if files is None and model.file.kind == "GraphDef":
        raise MissingFileError(
            "the graph has variables, and a GraphDef does not say which checkpoint has their values. Name it "
            "with --checkpoint (in Python, checkpoint=)."
        )
    if files is None:
        where = "its variables folder" if model.folder else "the checkpoint that was saved with it"
        raise MissingFileError(
            f"the graph has variables, and {where} is not there. Copy that too, or name a checkpoint with "
            "--checkpoint (in Python, checkpoint=)."
        )
    return open_checkpoint(files)


def _graph_def(model: Model, body: Body, functions: dict[str, Message], restored: Restored) -> Message:
    graph = message_class("graph", "GraphDef")(node=body.in_order())
    graph.versions.CopyFrom(model.meta_graph.graph_def.versions)
    used = used_functions(graph.node, functions)
    graph.library.function.extend(function for name, function in functions.items() if name in used)
    for function, nodes in bodies(graph):
        for node in nodes:
            node.ClearField("device")
            if "_class" in node.attr:  # It ties a node to the device of another, which may be gone.
                del node.attr["_class"]
            if function is not None and node.op in VARIABLE_NODES:
                raise UnimplementedError(
                    f"the function {function.signature.name!r} makes a variable of its own, {node.name!r}, "
                    "and tfless freezes only those that the graph passes in."
                )
        if function is not None:
            _require_no_state(nodes, restored)
    return graph
