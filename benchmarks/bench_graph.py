"""`tfless graph`, `tfless check` and frozen graphs, as whole processes, beside TensorFlow's own tools."""

import sys
from pathlib import Path

import numpy as np

from tfless.ops import NodeDef, attr_from_python
from tfless.proto.wire import bytes_header

from harness import TFLESS, Row, process

CORPUS = Path(__file__).resolve().parents[2] / "shared/corpus"
SAVED_MODEL_CLI = [sys.executable, "-m", "tensorflow.python.tools.saved_model_cli"]
LOAD = "import sys, tensorflow as tf; tf.saved_model.load(sys.argv[1])"
PARSE = (
    "import sys, tensorflow as tf; graph = tf.compat.v1.GraphDef.FromString(open(sys.argv[1], 'rb').read())"
)


def node(name, op, *inputs, **attrs):
    """A node as a field of a GraphDef, so that a graph of any size can be written piece by piece."""
    values = {
        key: attr_from_python(value, "type" if key in ("T", "dtype") else "any")
        for key, value in attrs.items()
    }
    data = NodeDef(name=name, op=op, input=inputs, attr=values).SerializeToString()
    return bytes_header(1, len(data)) + data


def write_network(path, layers, width):
    """Dense layers of four nodes each."""
    kernel = np.random.default_rng(0).random((width, width), np.float32)
    with open(path, "wb") as file:
        file.write(node("layer_0/out", "Placeholder", dtype="float32"))
        for number in range(1, layers + 1):
            scope, previous = f"layer_{number}", f"layer_{number - 1}/out"
            file.write(node(f"{scope}/kernel", "Const", dtype="float32", value=kernel + number))
            file.write(
                node(f"{scope}/dot", "MatMul", previous, f"{scope}/kernel", T="float32", transpose_b=True)
            )
            file.write(node(f"{scope}/act", "LeakyRelu", f"{scope}/dot", T="float32", alpha=1 / number))
            file.write(node(f"{scope}/out", "AddV2", f"{scope}/act", previous, T="float32"))
    return path


def run(scratch):
    if CORPUS.is_dir():
        model = CORPUS / "sm-basic-pitch"
        theirs, _ = process([*SAVED_MODEL_CLI, "show", "--all", "--dir", model], repeat=2)
        ours, _ = process([TFLESS, "graph", model], repeat=5)
        yield Row("`graph`, sm-basic-pitch", ours, "saved_model_cli show --all", theirs, 15)
        for name in ("sm-tfx-transform", "sm-rust-regression"):
            theirs, _ = process([sys.executable, "-c", LOAD, CORPUS / name], repeat=2)
            ours, _ = process([TFLESS, "check", CORPUS / name], repeat=5)
            yield Row(f"`check`, all releases, {name}", ours, "one tf.saved_model.load", theirs, 5)

    for nodes in (50_000, 200_000):
        path = write_network(scratch / "deep.pb", nodes // 4, 2)
        for command in ("graph", "check"):
            seconds, peak = process([TFLESS, command, path], repeat=1)
            note = f"{seconds / nodes * 1e6:.1f} µs a node, {peak:.0f} MB"
            yield Row(f"`{command}`, {nodes:,} nodes", seconds, note=note)

    path = write_network(scratch / "frozen.pb", 256, 1024)
    theirs, their_peak = process([sys.executable, "-c", PARSE, path], repeat=1)
    for command in ("ls", "graph"):
        ours, peak = process([TFLESS, command, path])
        note = f"{peak:.0f} MB (target: under 150) against {their_peak:,.0f} MB"
        yield Row(f"`{command}`, 1 GB frozen graph", ours, "GraphDef.FromString", theirs, note=note)
