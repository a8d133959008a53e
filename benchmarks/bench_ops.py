"""Binding calls, looking up ops and converting attributes, beside TensorFlow.

The C++ originals of `convert_attr` and `ApiInfo` last shipped in TensorFlow 2.13, so those rows run in the
interpreter that $TFLESS_TF213_PYTHON names, and are left without a peer if it is unset.
"""

import itertools
import json
import os
import subprocess
import sys
import timeit

import numpy as np
import tensorflow as tf

from tfless import ops
from tfless.proto.tensor import from_array, to_array

from harness import QUIET, TFLESS, Row, best_of, process

CALLS = 1000
_counter = itertools.count(1)

# Each makes the arguments of one call, given a float32 tensor.
BINDS = [
    ("AddV2", "two tensors", lambda x: {"x": x, "y": x}),
    ("AddV2", "a tensor and a Python float", lambda x: {"x": x, "y": 0.1}),
    (
        "Conv2D",
        "7 attributes",
        lambda x: {"input": x, "filter": x, "strides": [1, 2, 2, 1], "padding": "SAME"},
    ),
    ("ConcatV2", "4 tensors and an axis", lambda x: {"values": [x] * 4, "axis": 1}),
    (
        "LeakyRelu",
        "an attribute value never seen before",
        lambda x: {"features": x, "alpha": 1 / next(_counter)},
    ),
    ("AddN", "100 tensors", lambda x: {"inputs": [x] * 100}),
]
CONVERSIONS = [
    (3, "int"),
    (3, "float"),
    ("SAME", "string"),
    ("float32", "type"),
    ([1, 2, 2, 1], "list(int)"),
    ([8, None, 3], "shape"),
    ("dtype: DT_INT32 int_val: 1", "tensor"),
]
API_OPS = ["AddV2", "Conv2D"]

ORIGINALS = """
import json, sys, timeit
import tensorflow
from tensorflow.python.framework._op_def_util import ConvertPyObjectToAttributeType as convert
from tensorflow.python.framework._pywrap_python_api_info import PythonAPIInfo
from tensorflow.python.framework.op_def_registry import get
conversions, names = json.loads(sys.argv[1])
alive = [sys.intern(part.name) for op in map(get, names) for part in (op, *op.attr, *op.input_arg)]
work = [lambda v=value, t=attr_type: convert(v, t) for value, attr_type in conversions]
work += [lambda name=name: PythonAPIInfo(name).InitializeFromRegisteredOp(name) for name in names]
print(json.dumps([min(timeit.repeat(each, number=2000, repeat=9)) / 2000 for each in work]))
"""
FIRST_LOOK_UP = """
import time
from tfless import ops
start = time.perf_counter()
ops.registry()["Conv2D"]
print(time.perf_counter() - start)
"""


def each_call(work):
    return min(timeit.repeat(work, number=2000, repeat=9)) / 2000


def bind_rows():
    for op, detail, arguments in BINDS:
        api, raw_op, ref = ops.ApiInfo.from_op(op), getattr(tf.raw_ops, op), ops.TensorRef("x", "float32")

        def ours(api=api, arguments=arguments, ref=ref):
            return [api.bind(**arguments(ref)).to_node_def("node") for _ in range(CALLS)]

        def theirs(raw_op=raw_op, arguments=arguments):
            with tf.Graph().as_default():
                x = tf.raw_ops.Placeholder(dtype=tf.float32)
                return [raw_op(**arguments(x)) for _ in range(CALLS)]

        yield Row(
            f"`bind(...).to_node_def()`: {op}, {detail}",
            best_of(ours, 15) / CALLS,
            "`tf.raw_ops` in graph mode",
            best_of(theirs, 3) / CALLS,
            10,
            "theirs also infers shapes and adds to a graph",
        )


def look_up_rows():
    script = "from tensorflow.python.framework import op_def_registry; print(op_def_registry.get('Conv2D'))"
    ours, memory = process([TFLESS, "op", "Conv2D"], repeat=10)
    theirs, their_memory = process([sys.executable, "-c", script])
    note = f"{memory:.0f} MB and {their_memory:.0f} MB"
    yield Row("`tfless op Conv2D`, whole process", ours, "importing TensorFlow for it", theirs, 20, note)
    first = min(float(subprocess.check_output([sys.executable, "-c", FIRST_LOOK_UP])) for _ in range(5))
    yield Row("First registry look-up, after imports", first, note="the aim is under 30 ms")


def original_rows():
    titles = [f"`convert_attr({value!r}, {attr_type!r})`" for value, attr_type in CONVERSIONS]
    titles += [f"`ApiInfo.from_op({name!r})`, repeated" for name in API_OPS]
    work = [lambda v=value, t=attr_type: ops.convert_attr(v, t) for value, attr_type in CONVERSIONS]
    work += [lambda name=name: ops.ApiInfo.from_op(name, "2.13") for name in API_OPS]
    ours = list(map(each_call, work))
    if python := os.environ.get("TFLESS_TF213_PYTHON"):
        command = [python, "-c", ORIGINALS, json.dumps([CONVERSIONS, API_OPS])]
        theirs = json.loads(subprocess.check_output(command, env=QUIET))
        for title, our_time, their_time in zip(titles, ours, theirs, strict=True):
            yield Row(title, our_time, "TensorFlow 2.13's C++", their_time, 1)
    else:
        yield from map(Row, titles, ours)


def tensor_rows():
    values = np.random.default_rng(0).random(2_000_000, np.float32)
    in_field = ops.TensorProto(
        dtype=1, tensor_shape=ops.TensorShape(values.shape).as_proto(), float_val=values
    )
    for title, proto in (("`tensor_content`", from_array(values)), ("`float_val`", in_field)):
        own = type(tf.make_tensor_proto(0)).FromString(proto.SerializeToString())
        yield Row(
            f"TensorProto to array, 2 million floats in {title}",
            best_of(lambda proto=proto: to_array(proto)),
            "`tf.make_ndarray`",
            best_of(lambda own=own: tf.make_ndarray(own)),
        )


def run(scratch):
    for rows in (bind_rows, look_up_rows, original_rows, tensor_rows):
        yield from rows()
