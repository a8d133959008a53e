"""`tfless freeze` beside TensorFlow's convert_variables_to_constants_v2."""

import subprocess
import sys
from functools import partial

import numpy as np

import tfless
from tfless import graph, ops

from harness import QUIET, TFLESS, Row, apart, process

EXPORT = """
import sys, keras
keras.applications.ResNet50(weights=None).export(sys.argv[1], verbose=False)
"""
# It prints the time that it took, imports not counted.
THEIR_SCRIPT = """
import sys, time, tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
start = time.perf_counter()
model = tf.saved_model.load(sys.argv[1])
frozen = convert_variables_to_constants_v2(model.signatures["serving_default"])
with open(sys.argv[2], "wb") as file:
    file.write(frozen.graph.as_graph_def().SerializeToString())
with open(sys.argv[3], "w") as file:
    file.write(str(time.perf_counter() - start))
"""


def freeze(model, target):
    graph.freeze(model).save(target, overwrite=True)


def write_large_model(folder):
    """1 GB of weights, half of them in one tensor."""
    shapes = {"embedding": (125_000, 1024)} | {f"kernel_{number}": (1024, 1024) for number in range(120)}
    built = ops.Graph()
    reads = {}
    for name, shape in shapes.items():
        reads[name] = built.add(
            "ReadVariableOp", built.add("VarHandleOp", "float32", shape, name=name), "float32"
        )
    hidden = built.add("GatherV2", reads.pop("embedding"), built.placeholder("int32", [None]), 0)
    for kernel in reads.values():
        hidden = built.add("MatMul", hidden, kernel)
    built.add("Identity", hidden, name="y")
    built.save(folder / "graph.pb")
    row = np.random.default_rng(0).random(1024, np.float32)
    tfless.save(folder / "model", {name: np.broadcast_to(row, shape) for name, shape in shapes.items()})


def run(scratch):
    model, target, clock = scratch / "resnet50", scratch / "frozen.pb", scratch / "seconds"
    subprocess.run([sys.executable, "-c", EXPORT, model], env=QUIET, capture_output=True, check=True)
    theirs, their_peak = process([sys.executable, "-c", THEIR_SCRIPT, model, target, clock], repeat=1)
    ours, peak = process([TFLESS, "freeze", model, target, "--force"])
    note = f"{peak:.0f} MB against {their_peak:,.0f} MB"
    yield Row("`freeze`, ResNet50, whole process", ours, "a TensorFlow script", theirs, 10, note)
    ours = apart(partial(freeze, model, target), repeat=3)
    peer = "load and convert_variables_to_constants_v2"
    yield Row("`graph.freeze` and save, ResNet50", ours, peer, float(clock.read_text()), 3)

    write_large_model(scratch)
    options = ["--checkpoint", scratch / "model", "--outputs", "y", "--force"]
    seconds, peak = process([TFLESS, "freeze", scratch / "graph.pb", target, *options], repeat=2)
    yield Row("`freeze`, 1 GB of weights", seconds, note=f"{peak:.0f} MB (target: under 300)")
