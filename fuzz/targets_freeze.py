"""Freezing, and writing a graph back."""

from functools import cache

import numpy as np

from tfless import graph, ops
from tfless.formats.graphdef.file import read_graph_file
from tfless.graph.model import Model
from tfless.graph.references import node_of, upstream
from tfless.proto.schema import message_class, parse
from tfless.proto.text import parse_text
from tfless.storage.source import BytesSource
from tfless.tensors.views import as_tensor_file

from targets import target

# Small enough that a mutation is likely to land on a name or an attribute that matters.
LIBRARY = b"""
library {
  function {
    signature { name: "f" input_arg { name: "a" type: DT_RESOURCE } output_arg { name: "r" type: DT_FLOAT }
                is_stateful: true }
    node_def { name: "v" op: "ReadVariableOp" input: "a" attr { key: "dtype" value { type: DT_FLOAT } } }
    ret { key: "r" value: "v:value:0" } control_ret { key: "v" value: "v" }
  }
  function {
    signature { name: "b" input_arg { name: "a" type: DT_RESOURCE }
                output_arg { name: "r" type: DT_RESOURCE } }
    node_def { name: "c" op: "f" input: "a" }
    node_def { name: "i" op: "Identity" input: ["a", "^c"] attr { key: "T" value { type: DT_RESOURCE } } }
    ret { key: "r" value: "i:output:0" }
  }
}"""


def _uses(built, w):
    yield built.add("StatefulPartitionedCall", [w], ["float32"], "f")[0]
    yield built.add("While", [w], "f", "b")[0]
    yield built.add("If", True, [w], ["float32"], "f", "f")[0]
    yield built.add("Case", 0, [w], ["resource"], ["b"])[0]
    yield built.add("ResourceGather", built.add("Enter", built.add("Switch", w, True)[1], "e"), 0, "float32")
    yield built.add("Reshape", built.add("ReadVariableOp", w, "float32"), [1, 2])
    yield built.add("RefSwitch", built.add("VariableV2", [2], "float32", name="u"), True)[0]


def small_models():
    for count in range(7):
        built = ops.Graph()
        w = built.add("VarHandleOp", "float32", [2], name="w")
        (restored,) = built.add("RestoreV2", "", ["w"], ["2 0,2"], ["float32"], name="r")
        built.add("NoOp", after=[built.add("AssignVariableOp", w, restored)], name="s/restore_all")
        built.add("Identity", list(_uses(built, w))[count], name="y")
        needed = upstream({node.name: node for node in built.nodes}, ["y", "s/restore_all"])
        kept = [node for node in built.nodes if node.name in needed]
        message = message_class("graph", "GraphDef")(node=kept)
        if count < 4:
            message.MergeFrom(parse_text("graph", "GraphDef", LIBRARY))
        meta = message_class("graph", "MetaGraphDef")(graph_def=message)
        if count == 5:
            meta.collection_def["legacy_init_op"].node_list.value.append("s/restore_all")
        yield meta.SerializeToString()


@cache
def _values():
    return as_tensor_file(dict.fromkeys("wu", np.ones(2, np.float32)))


@target(seeds=small_models)
def freeze(data):
    model = graph.load(parse("graph", "MetaGraphDef", data))
    graph.likely_outputs(model)
    frozen = graph.freeze(model, "y", checkpoint=_values(), plain=len(data) % 2 == 0)
    names = {node.name for node in frozen.meta_graph.graph_def.node}
    for node in frozen.meta_graph.graph_def.node:
        assert node.op not in ("VarHandleOp", "VariableV2")
        assert names.issuperset(map(node_of, node.input))


def large_constants():
    for value in (np.arange(260, dtype=np.float32), np.array([b"x" * 50] * 21), np.array([b"x" * 1030])):
        built = ops.Graph()
        built.constant(value)
        yield built.as_graph_def().SerializeToString()


@target(seeds=large_constants)
def graph_copy(data):
    """The outline, filled in again, against protobuf's own parse."""
    file = read_graph_file(BytesSource(data), in_place=True)
    expected = read_graph_file(BytesSource(data), in_place=False).message
    copy = Model(file, file.meta_graphs[0], None).to_message()
    assert copy.SerializeToString(deterministic=True) == expected.SerializeToString(deterministic=True)
