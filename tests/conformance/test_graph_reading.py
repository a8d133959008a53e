"""What tfless reads from the corpus's graphs, against what TensorFlow reads."""

import hashlib

import pytest
from graph import cases

import tfless
from tfless import graph
from tfless.proto.schema import parse

from support import ask_judge, needs_shared

pytestmark = needs_shared

READ = """
import hashlib, os
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.framework import op_def_registry

v1 = tf.compat.v1

def digest(array):
    data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return array.shape, hashlib.sha256(data).hexdigest()

def describe(info):
    return info.name, info.dtype, tf.TensorShape(info.tensor_shape)._dims

def attr_names(node):
    op_def = op_def_registry.get(node.op)
    return op_def and sorted({*node.attr, *(a.name for a in op_def.attr if a.HasField("default_value"))})

answer = {}
for path, kind in given.items():
    message = getattr(saved_model_pb2 if kind == "SavedModel" else v1, kind)()
    data = open(path, "rb").read()
    if b"\\0" in data or b"\\x12" in data:
        message.ParseFromString(data)
    else:
        text_format.Merge(data, message)
    meta = message.meta_graphs[-1] if kind == "SavedModel" else message
    meta = v1.MetaGraphDef(graph_def=message) if kind == "GraphDef" else meta
    nodes = [(node, "") for node in meta.graph_def.node]
    nodes += [(node, "@" + f.signature.name) for f in meta.graph_def.library.function for node in f.node_def]
    answer[path] = {
        "binary": meta.graph_def.SerializeToString(),
        "attrs": [attr_names(node) for node, _ in nodes],
        "constants": {
            node.name + suffix: digest(tf.make_ndarray(node.attr["value"].tensor))
            for node, suffix in nodes if node.op == "Const"
        },
        "signatures": {
            name: [{key: describe(info) for key, info in side.items()} for side in (s.inputs, s.outputs)]
            for name, s in meta.signature_def.items()
        },
    }
"""
PATHS = cases.corpus() | {"frozen": cases.GRAPHS / "frozen.pb"}


@pytest.fixture(scope="module")
def theirs():
    return ask_judge("TF", READ, {model.path: model.file.kind for model in map(graph.load, PATHS.values())})


def digest(array):
    data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return array.shape, hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize("name", PATHS)
def test_nodes_signatures_and_constants(name, theirs):
    model = graph.load(PATHS[name])
    expected = theirs[model.path]

    messages = [model.meta_graph.graph_def, parse("graph", "GraphDef", expected["binary"])]
    for message in messages:
        message.DiscardUnknownFields()
    assert len({message.SerializeToString(deterministic=True) for message in messages}) == 1

    for node, names in zip(model.nodes, expected["attrs"], strict=True):
        assert names is None or list(dict(node.attrs)) == names

    def describe(side):
        return {
            key: (spec.name, spec.dtype.enum if spec.dtype else 0, spec.shape.dims)
            for key, spec in side.items()
        }

    signatures = {
        key: [describe(found.inputs), describe(found.outputs)] for key, found in model.signatures.items()
    }
    assert signatures == expected["signatures"]

    with tfless.open(model.path, constants=True) as constants:
        assert {key: digest(array) for key, array in constants.load().items()} == expected["constants"]
