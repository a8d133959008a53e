"""The graphs that a checkpoint's roles come from."""

from functools import cache

import tfless
from tfless import Error
from tfless.formats.checkpoint.graph_roles import refine_from_graph
from tfless.formats.checkpoint.keys import GRAPH_KEY
from tfless.formats.checkpoint.name_roles import roles_from_names
from tfless.formats.checkpoint.object_graph import ObjectGraph
from tfless.formats.checkpoint.object_pruning import follow_edit
from tfless.formats.checkpoint.object_roles import refine_from_objects
from tfless.proto.schema import parse
from tfless.tensors.roles import Roles

from support import DATA
from targets import target

OBJECT_CHECKPOINTS = [DATA / "checkpoints/objects", DATA / "checkpoints/keras", DATA / "training/towers"]
NAMED = DATA / "training/named"


@cache
def _specs(*paths):
    return dict(sorted((name, spec) for path in paths for name, spec in tfless.open(path).specs().items()))


def _require_consistent(roles, specs):
    assert {*roles.others, *roles.averages.values(), *roles.slots.values()} <= specs.keys()
    assert all(roles.of(average) == "ema" for average in roles.averages)


def _object_graphs():
    return [tfless.open(path)[GRAPH_KEY].item() for path in OBJECT_CHECKPOINTS]


@target(seeds=_object_graphs)
def object_graph(data):
    specs = _specs(*OBJECT_CHECKPOINTS)
    keys = list(specs)
    graph = ObjectGraph(data, keys)
    graph.labels()
    roles = Roles()
    refine_from_objects(graph, specs, roles)
    _require_consistent(roles, specs)
    (pruned,) = follow_edit(
        graph.data, graph.keys, {key: "x" + key for key in keys[::3]}, keys[:2]
    ).indexes.values()
    try:
        ObjectGraph(pruned, keys)
    except Error as error:
        raise AssertionError("pruning broke the graph") from error


def _training_graphs():
    """Without the gradients and the attributes that roles never look at, so that mutations count."""
    meta_graph = parse("graph", "MetaGraphDef", NAMED.with_suffix(".meta").read_bytes())
    meta_graph.ClearField("meta_info_def")
    nodes = meta_graph.graph_def.node
    for index in reversed(range(len(nodes))):
        if any(part in nodes[index].name for part in ("gradients", "Initializer", "cond", "Restore")):
            del nodes[index]
    for node in nodes:
        for name in set(node.attr) - {"_class", "value"}:
            del node.attr[name]
    return [meta_graph.SerializeToString()]


@target(seeds=_training_graphs)
def training_graph(data):
    specs = _specs(NAMED)
    roles = roles_from_names(specs)
    refine_from_graph(parse("graph", "MetaGraphDef", data), specs, roles)
    _require_consistent(roles, specs)
