"""`bind` against `tf.raw_ops` in graph mode, on calls generated for every op.

A call is a dict of plain data. An input tensor is ("ref", dtype), ("array", dtype) or ("python", value).
"""

import random
from collections import Counter

import numpy as np

from tfless import dtypes, errors, ops
from tfless.proto.tensor import to_array

from support import ask_judge

CALLS_PER_OP = 8
# tf.raw_ops gives `adaptive` a default other than the op's own.
OTHER_DEFAULTS = ("SdcaOptimizer", "SdcaOptimizerV2")
COMMON = ["float32", "float64", "int32", "int64", "bool", "string", "uint8", "complex64", "float16", "qint8"]
PYTHON_VALUES = {
    "f": [0.1, [0.25, 2], 3, []],
    "i": [1, [2, 1], []],
    "u": [1, [[255]]],
    "c": [1j, 2.0],
    "b": [True, [False]],
    "o": ["text", [b"\0"]],
}
ATTR_VALUES = {
    "int": [0, 1, 2, 3],
    "float": [0.1, 2, -1e-3],
    "bool": [True, False],
    "string": ["", "text", b"\xff\0"],
    "shape": [[], [2, None], [3]],
    "func": ["function"],
}

JUDGE = """
import contextlib, inspect, multiprocessing, os, signal, traceback
import numpy as np, tensorflow as tf
tf.debugging.disable_traceback_filtering()

def tensor(form, detail):
    if form == "python":
        return detail
    if form == "array":
        kind = tf.as_dtype(detail).as_numpy_dtype
        return tf.constant(np.full([1], b"a" if detail == "string" else 1, kind))
    if detail.endswith("_ref"):
        return tf.raw_ops.VariableV2(shape=None, dtype=detail[:-4])
    return tf.raw_ops.Placeholder(dtype=detail)

def outcome(op, inputs, attrs):
    function = getattr(tf.raw_ops, op, None)
    if function is None or not {*inputs, *attrs} <= set(inspect.signature(function).parameters):
        return "not judged", "absent from raw_ops, or its parameters are renamed there"
    with tf.Graph().as_default() as graph:
        values = {k: [tensor(*t) for t in v] if type(v) is list else tensor(*v) for k, v in inputs.items()}
        try:
            function(**values, **attrs, name="node")
        except Exception as error:
            frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            if "_create_c_op" in frames or isinstance(error, NotImplementedError):
                return "not judged", "shape inference failed, or the op is deprecated"
            return "refused", str(error)[:300]
        node = graph.get_operation_by_name("node")
        constants = [t.op.get_attr("value").SerializeToString() for t in node.inputs if t.op.type == "Const"]
        types = [[t.dtype.name for t in tensors] for tensors in (node.inputs, node.outputs)]
        return "accepted", (node.node_def.SerializeToString(), constants, *types)

# Some shape functions crash or hang on these calls, so a child answers, and a new one goes on after a crash.
answer = []
while len(answer) < len(given):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if os.fork() == 0:
        for call in given[len(answer):]:
            signal.alarm(3)
            sender.send(outcome(*call))
        os._exit(0)
    sender.close()
    with contextlib.suppress(EOFError):
        while True:
            answer.append(receiver.recv())
    status = os.wait()[1]
    assert not os.WEXITSTATUS(status)
    if status:
        answer.append(("not judged", "TensorFlow crashed"))
"""


class CallMaker:
    """Makes one call of an op. A careless one breaks a rule now and then."""

    def __init__(self, api, chooser, careless):
        self.api, self.chooser, self.careless = api, chooser, careless
        self.definitions = {attr.name: attr for attr in api.op_def.attr}
        self.chosen = {}

    def slips(self):
        return self.careless and self.chooser.random() < 0.25

    def item(self, attr, kind):
        if kind == "type":
            allowed = [dtypes.BY_ENUM[number].name for number in attr.allowed_values.list.type]
            return self.chooser.choice(COMMON if self.slips() else allowed or COMMON)
        if self.slips():
            return self.chooser.choice([-1, "other"] if kind in ("int", "string") else ["other"])
        if kind == "int":
            return self.chooser.choice(ATTR_VALUES["int"]) + max(attr.minimum, 0) * (attr.type == "int")
        return self.chooser.choice(list(attr.allowed_values.list.s) or ATTR_VALUES[kind])

    def value(self, name):
        attr = self.definitions[name]
        if not attr.type.startswith("list("):
            return self.item(attr, attr.type)
        length = 0 if self.slips() else attr.minimum + self.chooser.randrange(3)
        return [self.item(attr, attr.type[5:-1]) for _ in range(length)]

    def shared(self, name):
        if name not in self.chosen or self.slips():
            self.chosen[name] = self.value(name)
        return self.chosen[name]

    def tensor(self, name, arg, may_be_python):
        if arg.is_ref or self.slips():
            return "ref", self.chooser.choice(COMMON) if self.slips() else name + "_ref" * arg.is_ref
        kind = dtypes.BY_NAME[name].kind
        form = self.chooser.choice(["ref", "ref", "array", "python" if may_be_python else "ref"])
        if form == "python" and name in COMMON and kind in PYTHON_VALUES:
            return form, self.chooser.choice(PYTHON_VALUES[kind])
        return "array" if form == "array" and name in COMMON and not arg.type else "ref", name

    def input(self, arg):
        if arg.type_list_attr:
            names = self.shared(arg.type_list_attr)
        else:
            length = self.shared(arg.number_attr) if arg.number_attr else 1
            name = self.shared(arg.type_attr) if arg.type_attr else dtypes.BY_ENUM[arg.type].name
            names = [name] * (length if type(length) is int else 1)
        # TensorFlow lets a Python value that comes first decide a shared dtype, and we let a tensor decide.
        # So a Python value comes only after a tensor, or where no tensor follows.
        group = arg.type_attr or arg.type_list_attr
        users = [a for a in self.api.op_def.input_arg if group and group in (a.type_attr, a.type_list_attr)]
        may_be_python = len(users) <= 1 or (arg != users[0] and not users[0].number_attr)
        tensors = [self.tensor(name, arg, may_be_python) for name in names]
        return tensors if arg.number_attr or arg.type_list_attr else tensors[0]

    def call(self):
        names = dict(zip(self.api.param_names, self.api.python_names, strict=True))
        inputs = {names[arg.name]: self.input(arg) for arg in self.api.op_def.input_arg}
        attrs = {
            names[name]: self.value(name)
            for name, attr in self.definitions.items()
            if name in names and "tensor" not in attr.type
            if not attr.HasField("default_value") or self.chooser.random() < 0.4
        }
        return self.api.name, inputs, attrs


def our_tensor(form, detail):
    if form == "python":
        return detail
    if form == "ref":
        return ops.TensorRef("source", detail)
    dtype = dtypes.BY_NAME[detail]
    kind = [(detail, dtype.numpy)] if dtype.is_quantized else dtype.numpy
    return np.full([1], b"a" if detail == "string" else 1, kind)


def our_outcome(api, inputs, attrs):
    values = {
        k: [our_tensor(*t) for t in v] if type(v) is list else our_tensor(*v) for k, v in inputs.items()
    }
    try:
        call = api.bind(**values, **attrs)
    except errors.Error as error:
        return "refused", str(error)
    *constants, node = call.to_node_defs("node")
    input_names = [dtype.base_dtype.name for dtype in call.input_dtypes]
    tensors = [constant.attr["value"].tensor for constant in constants]
    return "accepted", summary(node, tensors, input_names, [dtype.name for dtype in call.output_dtypes])


def summary(node, constants, input_dtypes, output_dtypes):
    values = [(tensor.dtype, to_array(tensor).tolist()) for tensor in constants]
    inputs = [name.removesuffix("_ref") for name in input_dtypes]
    attrs = {name: node.attr[name] for name in sorted(node.attr) if name != "_class"}  # a hint for placement
    return node.name, node.op, attrs, len(node.input), values, inputs, output_dtypes


def test_generated_calls_agree_with_raw_ops():
    chooser = random.Random(4)
    apis = {name: ops.ApiInfo.from_op(name) for name in ops.registry() if name not in OTHER_DEFAULTS}
    calls = [CallMaker(api, chooser, n % 3 == 2).call() for api in apis.values() for n in range(CALLS_PER_OP)]
    differences, tally, judged_ops = [], Counter(), set()
    for call, (verdict, detail) in zip(calls, ask_judge("TF", JUDGE, calls), strict=True):
        tally[verdict] += 1
        ours = our_outcome(apis[call[0]], *call[1:])
        if verdict == "accepted":
            node, constants, *types = detail
            tensors = [ops.TensorProto.FromString(constant) for constant in constants]
            detail = summary(ops.NodeDef.FromString(node), tensors, *types)
            judged_ops.add(call[0])
        if (verdict == "accepted" and ours != (verdict, detail)) or (verdict, ours[0]) == (
            "refused",
            "accepted",
        ):
            differences.append((call, ours, detail))
    assert differences[:5] == []
    assert len(judged_ops) > 1200
    assert tally["refused"] > 1000


def test_a_graph_built_with_bind_runs_in_tensorflow():
    def call(op, *args, **kwargs):
        bound = ops.ApiInfo.from_op(op).bind(*args, **kwargs)
        nodes.extend(node.SerializeToString() for node in bound.to_node_defs())
        return bound.outputs

    nodes = []
    weights = np.arange(6, dtype=np.float32).reshape(2, 3)
    (product,) = call("MatMul", [[1.0, 2.0]], weights)
    parts = call("Split", 1, product, 3)
    (joined,) = call("ConcatV2", [parts[2], [[0.5]], parts[0]], -1)
    call("Sub", 100, joined, name="result")
    result = ask_judge(
        "TF",
        """
        import tensorflow.compat.v1 as tf
        with tf.Graph().as_default(), tf.Session() as session:
            tf.import_graph_def(tf.GraphDef(node=map(tf.NodeDef.FromString, given)), name="")
            answer = session.run("result:0").tolist()
        """,
        nodes,
    )
    assert result == [[88, 99.5, 94]]
