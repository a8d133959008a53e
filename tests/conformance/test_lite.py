"""LiteRT's interpreter judges what we read from Lite files, and TensorFlow a graph's Dequantize."""

import numpy as np
import pytest

import tfless

from support import DATA, SHARED, ask_judge

PUBLIC = SHARED / "corpus-keras-lite"

# For each constant: its bytes as the interpreter has them, or after DENSIFY or CAST; and after DEQUANTIZE.
READ = """
import copy, flatbuffers, numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
Type, Op = schema.TensorType, schema.BuiltinOperator

def interpreter(data):
    return Interpreter(model_content=data, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)

def run_one(op, version, tensor, data, result_type):
    model, graph, code, call = schema.ModelT(), schema.SubGraphT(), schema.OperatorCodeT(), schema.OperatorT()
    given, result, buffer = copy.copy(tensor), schema.TensorT(), schema.BufferT()
    given.buffer, buffer.data = 1, np.frombuffer(data, np.uint8)
    result.shape, result.type = tensor.shape, result_type
    code.builtinCode, code.deprecatedBuiltinCode, code.version = op, op, version
    call.inputs, call.outputs = [0], [1]
    graph.tensors, graph.inputs, graph.outputs, graph.operators = [given, result], [], [1], [call]
    model.version, model.operatorCodes, model.subgraphs = 3, [code], [graph]
    model.buffers = [schema.BufferT(), buffer]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    runner = interpreter(bytes(builder.Output()))
    runner.allocate_tensors()
    runner.invoke()
    return runner.get_tensor(1).tobytes()

def blocks_as_channels(tensor, scales):
    # DEQUANTIZE refuses a blockwise tensor, but takes the same bytes with a row for each block.
    assert tensor.quantization.details.zeroPoints == -1
    rows = copy.copy(tensor)
    rows.shape = [scales.size, tensor.quantization.details.blockSize]
    rows.quantization = schema.QuantizationParametersT()
    rows.quantization.scale, rows.quantization.zeroPoint = scales.ravel().tolist(), [0] * scales.size
    return rows

answer = {}
for path in given:
    content = open(path, "rb").read()
    model, whole = schema.ModelT.InitFromPackedBuf(content, 0), interpreter(content)
    for subgraph, graph in enumerate(model.subgraphs):
        for index, tensor in enumerate(graph.tensors):
            buffer = model.buffers[tensor.buffer]
            data = content[buffer.offset :][: buffer.size] if buffer.data is None else bytes(buffer.data)
            if not data:
                continue
            stored = widened = None
            if tensor.sparsity:
                stored = run_one(Op.DENSIFY, 1, tensor, data, tensor.type)
            elif tensor.type == Type.STRING:
                stored = whole.get_tensor(index, subgraph).tolist()
            elif tensor.type in (Type.BFLOAT16, Type.INT2, Type.UINT4):  # It has no array type for these.
                stored = run_one(Op.CAST, 1, tensor, data, Type.FLOAT32)
            elif tensor.type in (Type.FLOAT8_E4M3FN, Type.FLOAT8_E5M2):
                continue  # Neither CAST nor DEQUANTIZE takes these.
            else:
                stored = whole.get_tensor(index, subgraph).tobytes()
            scale = tensor.quantization and tensor.quantization.scale
            if scale is not None and not tensor.sparsity:
                is_whole_int16 = tensor.type == Type.INT16 and len(scale) == 1
                if tensor.type in (Type.INT8, Type.UINT8, Type.INT4) or is_whole_int16:
                    widened = run_one(Op.DEQUANTIZE, 2, tensor, data, Type.FLOAT32)
            if tensor.quantization and isinstance(tensor.quantization.details, schema.BlockwiseQuantizationT):
                scales = whole.get_tensor(tensor.quantization.details.scales, subgraph)
                widened = run_one(Op.DEQUANTIZE, 2, blocks_as_channels(tensor, scales), data, Type.FLOAT32)
            pairs = None if scale is None else (scale.tolist(), tensor.quantization.zeroPoint.tolist())
            answer[path, (tensor.name or b"").decode(), subgraph, index] = stored, widened, pairs
"""
JUDGED_AS = {"int4": "int8", "bfloat16": "float32", "int2": "float32", "uint4": "float32"}


def test_constants_and_their_quantization():
    paths = sorted((DATA / "lite").glob("*.tflite"))
    refused = ("person_detect.tflite",)  # By LiteRT, for a fault of its converter's.
    paths += [path for path in sorted(PUBLIC.glob("tflite-*/*.tflite")) if path.name not in refused]
    paths += PUBLIC.glob("tflite-*/*.bin")
    judged = ask_judge("TF", READ, list(map(str, paths)))
    files = {path: (tfless.open(path), tfless.open(path, dequantize=True)) for path, *_ in judged}
    widened_count = 0
    for (path, name, subgraph, index), (stored, widened, pairs) in judged.items():
        file, wide = files[path]
        key = f"{name or 'tensor'}@{subgraph}.{index}"
        key = key if key in file else name
        array = file[key].astype(JUDGED_AS.get(file.info(key).dtype.name, file[key].dtype))
        assert (array.tolist() if array.dtype == object else array.tobytes()) == stored, (path, key)
        if pairs and array.dtype.kind in "iu":
            quantization = file.info(key).quantization
            assert (quantization.scale.ravel().tolist(), quantization.zero_point.ravel().tolist()) == pairs
        if widened:
            assert wide[key].tobytes() == widened, (path, key)
            widened_count += 1
    assert widened_count >= 4
    for path, (file, wide) in files.items():
        assert len(file) == sum(key[0] == path for key in judged) + 2 * path.endswith("types.tflite")
        file.close(), wide.close()


def test_a_blockwise_kernel_gives_the_layers_output():
    path = PUBLIC / "tflite-blockwise-int4/qwen_fc_blockwise_quantized.tflite"
    if not path.exists():
        pytest.skip("the public test files are not in ../shared")
    script = """
        import numpy as np
        from ai_edge_litert.interpreter import Interpreter
        runner = Interpreter(given)
        runner.allocate_tensors()
        answer = {}
        for column in (0, 31, 32, 500, 1023):
            unit = np.eye(1024, dtype="f4")[None, None, column]
            runner.set_tensor(runner.get_input_details()[0]["index"], unit)
            runner.invoke()
            answer[column] = runner.get_tensor(runner.get_output_details()[0]["index"]).ravel().tolist()
    """
    with tfless.open(path, dequantize=True) as file:
        kernel = file[file.layers()[0].weights["kernel"]]
    for column, expected in ask_judge("TF", script, str(path)).items():
        np.testing.assert_allclose(kernel[:, column], expected, rtol=0.01)  # Its kernel rounds more coarsely.


DEQUANTIZE = """
import itertools, numpy as np, tensorflow as tf
random = np.random.default_rng(0)
results = {}
with tf.Graph().as_default() as graph:
    for dtype, mode, axis in itertools.product(
        ("quint8", "qint8", "quint16", "qint16"), ("MIN_COMBINED", "MIN_FIRST", "SCALED"), (-1, 1)
    ):
        if mode == "MIN_FIRST" and axis != -1:
            continue
        name = f"{dtype}_{mode}_{axis + 1}"
        limits = np.iinfo(dtype[1:])
        stored = random.integers(limits.min, limits.max, (16, 3, 4), dtype[1:], endpoint=True)
        shape = () if axis == -1 else (3,)
        low, high = np.float32(-random.uniform(0.1, 3, shape)), np.float32(random.uniform(0.1, 3, shape))
        value = tf.identity(tf.constant(stored, getattr(tf, dtype), name=name))
        results[name] = tf.raw_ops.Dequantize(
            input=value, min_range=low, max_range=high, mode=mode, axis=axis, narrow_range=axis == 1
        )
    flat = tf.constant(np.uint8([0, 9]), tf.quint8, name="flat")
    results["flat"] = tf.raw_ops.Dequantize(input=flat, min_range=1.5, max_range=1.5, mode="MIN_FIRST")
    kernel = tf.constant(np.uint8([[0, 7], [200, 255]]), tf.quint8, name="kernel")
    ranges = dict(min_a=0.0, max_a=1.0, min_b=-0.3, max_b=0.9)
    tf.raw_ops.QuantizedMatMul(a=tf.compat.v1.placeholder(tf.quint8, (1, 2)), b=kernel, **ranges)
    open(given, "wb").write(graph.as_graph_def().SerializeToString())
    results["kernel"] = tf.raw_ops.Dequantize(input=kernel, min_range=-0.3, max_range=0.9, mode="MIN_FIRST")
    answer = {name: array.tolist() for name, array in tf.compat.v1.Session().run(results).items()}
"""


def test_a_frozen_graphs_quantized_constants(tmp_path):
    path = tmp_path / "frozen.pb"
    judged = ask_judge("TF", DEQUANTIZE, str(path), env={"TF_ENABLE_ONEDNN_OPTS": "0"})
    widened = tfless.load(path, dequantize=True)
    tfless.convert(path, tmp_path / "stored.npz")
    stored = tfless.load(tmp_path / "stored.npz")
    for name, expected in judged.items():
        assert widened[name].dtype == np.float32
        if name.startswith("qint") and "MIN_COMBINED" in name:  # TensorFlow shifts before it scales.
            np.testing.assert_allclose(widened[name], expected, rtol=0, atol=5e-7, err_msg=name)
        else:
            assert widened[name].tolist() == expected, name
        rebuilt = stored[f"{name}.scale"] * (stored[name] - stored[f"{name}.zero_point"])
        np.testing.assert_allclose(rebuilt, expected, rtol=0, atol=1e-6, err_msg=name)


RUN = """
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
paths, image = given
answer = []
for path in paths:
    runner = Interpreter(path, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    runner.allocate_tensors()
    start, end = runner.get_input_details()[0], runner.get_output_details()[0]
    scale, zero_point = start["quantization"]
    stored = np.clip(np.round(np.array(image) / scale + zero_point), -128, 127) if scale else image
    runner.set_tensor(start["index"], np.array(stored, start["dtype"]))
    runner.invoke()
    answer.append(runner.get_tensor(end["index"]).tolist())
"""

PORTS = {
    "TORCH": """
import tfless, torch
from torch import nn
paths, image = given

class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_2d = nn.Conv2d(2, 4, (3, 2), stride=(2, 1))
        self.depthwise_conv_2d = nn.Conv2d(4, 8, (2, 3), groups=4)
        self.transpose_conv = nn.ConvTranspose2d(8, 3, (2, 3), stride=2)
        self.fully_connected = nn.Linear(108, 5)

    def forward(self, x):
        x = self.transpose_conv(self.depthwise_conv_2d(self.conv_2d(x.movedim(-1, 1)).relu()))
        return self.fully_connected(x.movedim(1, -1).flatten(1))

answer = []
for path in paths:
    ported, laid_out = Cnn(), Cnn()
    tfless.port(path, ported)
    view = tfless.edit(path, layout="torch", dequantize=True)
    laid_out.load_state_dict(tfless.load(view, framework="torch"))
    answer.append([model(torch.tensor(image)).tolist() for model in (ported, laid_out)])
""",
    "JAX": """
import numpy as np, tfless
from flax import nnx
paths, image = given

class Cnn(nnx.Module):
    def __init__(self, rngs):
        shared = dict(padding="VALID", rngs=rngs)
        self.first = nnx.Conv(2, 4, (3, 2), (2, 1), **shared)
        self.second = nnx.Conv(4, 8, (2, 3), feature_group_count=4, **shared)
        self.third = nnx.ConvTranspose(8, 3, (2, 3), (2, 2), transpose_kernel=True, **shared)
        self.last = nnx.Linear(108, 5, rngs=rngs)

    def __call__(self, x):
        return self.last(self.third(self.second(nnx.relu(self.first(x)))).reshape(1, -1))

answer = []
for path in paths:
    model = Cnn(nnx.Rngs(0))
    tfless.port(path, model)
    answer.append([model(np.float32(image)).tolist()])
""",
}


@pytest.mark.parametrize("judge", PORTS)
def test_a_ported_model_gives_the_interpreters_output(judge):
    # The int8 model rounds its activations too, which a port does not.
    tolerances = {"cnn": 1e-5, "cnn_float16": 1e-5, "cnn_int8": 0.02}
    paths = [str(DATA / f"lite/{name}.tflite") for name in tolerances]
    given = paths, np.random.default_rng(1).normal(size=(1, 8, 7, 2)).tolist()
    ported, judged = ask_judge(judge, PORTS[judge], given), ask_judge("TF", RUN, given)
    for outputs, expected, tolerance in zip(ported, judged, tolerances.values(), strict=True):
        assert np.abs(expected).max() > 0.1
        for output in outputs:
            np.testing.assert_allclose(output, expected, rtol=0, atol=tolerance)


PORT_UNFUSED = """
import tfless, torch
from torch import nn
(unfused, lstm), image = given

plane, line, hidden, last = model = nn.ModuleList([
    nn.Conv2d(4, 4, 2, dilation=(2, 3), groups=2),
    nn.Conv1d(4, 4, 2, dilation=4, groups=2),
    nn.Linear(4, 4),
    nn.Linear(4, 3),
])
tfless.port(unfused, model)
x = line(plane(torch.tensor(image).movedim(-1, 1)).flatten(2))
answer = last(hidden(x.movedim(1, -1)).relu()).tolist()
try:
    tfless.port(lstm, nn.LSTM(4, 3))
    answer = answer, ""
except tfless.Error as error:
    answer = answer, str(error)
"""


def test_layers_left_in_pieces_are_ported_and_an_lstm_is_refused():
    paths = [str(DATA / f"lite/{name}.tflite") for name in ("unfused", "lstm")]
    image = np.random.default_rng(1).normal(size=(1, 7, 9, 4)).tolist()
    output, refusal = ask_judge("TORCH", PORT_UNFUSED, (paths, image))
    (expected,) = ask_judge("TF", RUN, (paths[:1], image))
    np.testing.assert_allclose(output, expected, rtol=0, atol=1e-5)
    assert "no exact equivalent" in refusal
