"""TensorFlow Lite models, beside LiteRT's interpreter (ai-edge-litert)."""

import sys
from functools import partial

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import tfless

from harness import TFLESS, Row, apart, process

OPEN = """
import sys
from ai_edge_litert.interpreter import Interpreter, OpResolverType
resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
model = Interpreter(sys.argv[1], experimental_op_resolver_type=resolver)
"""
LIST = OPEN + "for it in model.get_tensor_details(): print(it['name'], it['dtype'], it['shape'])"
LOAD = OPEN + "kept = [model.get_tensor(index) for index in range(1, int(sys.argv[2]) * 2, 2)]"


def write_model(path, count, width):
    """A chain of FULLY_CONNECTED ops. The odd tensors are their kernels."""
    model, graph, code = schema.ModelT(), schema.SubGraphT(), schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.FULLY_CONNECTED
    model.version, model.operatorCodes, model.subgraphs = 3, [code], [graph]
    model.buffers, graph.tensors, graph.operators = [schema.BufferT()], [], []
    graph.inputs, graph.outputs = [0], [2 * count]
    random = np.random.default_rng(0)
    for index in range(2 * count + 1):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = (
            f"model/dense_{index // 2}/{'MatMul' if index % 2 else 'Relu'}",
            [1, width],
        )
        graph.tensors.append(tensor)
        if index % 2:
            buffer, operator = schema.BufferT(), schema.OperatorT()
            buffer.data = random.random(width * width, np.float32).view(np.uint8)
            tensor.shape, tensor.buffer = [width, width], len(model.buffers)
            operator.inputs, operator.outputs = [index - 1, index, -1], [index + 1]
            model.buffers.append(buffer)
            graph.operators.append(operator)
    builder = flatbuffers.Builder(count * (4 * width * width + 400))
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())


def get_tensors(path, count):
    """With the names, which `tfless.load` gives too."""
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    model = Interpreter(path, experimental_op_resolver_type=resolver)
    return {it["name"]: model.get_tensor(it["index"]) for it in model.get_tensor_details()[1 : 2 * count : 2]}


def run(scratch):
    for title, count, width, target in (("400 MB", 48, 1448, 2.5), ("5,000 small tensors", 5000, 23, 1)):
        path = scratch / f"{count}.tflite"
        write_model(path, count, width)
        script = "import sys, tfless; kept = tfless.load(sys.argv[1])"
        _, our_peak = process([sys.executable, "-c", script, path], repeat=1)
        _, their_peak = process([sys.executable, "-c", LOAD, path, count], repeat=1)
        ours, theirs = apart(partial(tfless.load, path)), apart(partial(get_tensors, str(path), count))
        note = f"peak {our_peak:.0f} MB, against {their_peak:.0f} MB"
        yield Row(f"`load`, {title}", ours, "`get_tensor` loop", theirs, target, note)
        ours, peak = process([TFLESS, "ls", path])
        theirs, _ = process([sys.executable, "-c", LIST, path])
        yield Row(f"`tfless ls`, {title}", ours, "LiteRT script", theirs, 1.5, f"peak {peak:.0f} MB")
