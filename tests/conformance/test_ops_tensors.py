"""TensorProto conversion, TensorShape and the registry against current TensorFlow."""

import numpy as np
import pytest

from tfless import dtypes, ops
from tfless.ops.registries import signature_only
from tfless.proto.tensor import VALUE_FIELDS, from_array, to_array

from support import ask_judge

STORED = [dtype for dtype in VALUE_FIELDS if dtype.name not in ("resource", "variant")]

PRELUDE = """
import numpy as np, tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
def flat(array):
    return array.shape, list(map(tf.compat.as_bytes, array.flat)) if array.dtype == "O" else array.tobytes()
"""


def flat(array):
    return array.shape, list(array.flat) if array.dtype == object else array.tobytes()


def sample(dtype, shape):
    count = int(np.prod(shape))
    if dtype is dtypes.STRING:
        return np.array([b"\xff\0" * n for n in range(1, count + 1)], object).reshape(shape)
    numbers = (np.arange(count) * 37 - 101) * (
        0.03 if dtype.is_floating else 1 + 0.5j if dtype.is_complex else 1
    )
    return (numbers % 2 if dtype.is_bool else numbers).astype(dtype.numpy).reshape(shape)


def test_both_directions_match_make_tensor_proto_in_every_dtype():
    cases = [(dtype, sample(dtype, shape)) for dtype in STORED for shape in [(), (1,), (0, 3), (2, 3)]]
    theirs = ask_judge(
        "TF",
        PRELUDE
        + """
answer = []
for name, (shape, data) in given:
    kind = tf.as_dtype(name).as_numpy_dtype
    array = np.array(data, object) if name == "string" else np.frombuffer(data, kind)
    answer.append(tf.make_tensor_proto(array.reshape(shape)).SerializeToString())
""",
        [(dtype.name, flat(array)) for dtype, array in cases],
    )
    for (dtype, array), proto in zip(cases, theirs, strict=True):
        assert from_array(array, dtype) == ops.TensorProto.FromString(proto), dtype
        assert (to_array(proto).dtype, flat(to_array(proto))) == (dtype.numpy, flat(array)), dtype


def test_value_fields_and_a_repeated_last_value_read_as_make_ndarray_reads_them():
    protos = []
    for dtype in STORED:
        for stored in (0, 1, 3, 6):
            proto = ops.TensorProto(dtype=dtype.enum, tensor_shape=ops.TensorShape([2, 3]).as_proto())
            values = sample(dtype, (stored,))
            parts = [
                getattr(from_array(values[n : n + 1], dtype), VALUE_FIELDS[dtype].name) for n in range(stored)
            ]
            joined = (
                b"".join(parts) if VALUE_FIELDS[dtype].name == "float8_val" else [v for p in parts for v in p]
            )
            proto.MergeFrom(ops.TensorProto(**{VALUE_FIELDS[dtype].name: joined}))
            protos.append(proto.SerializeToString())
    script = PRELUDE + "answer = [flat(tf.make_ndarray(TensorProto.FromString(proto))) for proto in given]"
    for proto, theirs in zip(protos, ask_judge("TF", script, protos), strict=True):
        assert flat(to_array(proto)) == theirs, ops.TensorProto.FromString(proto)


def test_tensors_that_only_the_runtime_writes():
    strings, variant, handle, empty = ask_judge(
        "TF",
        """
        import tensorflow as tf
        strings = tf.constant([[b"a\\0", b""], [b"\\xff" * 300, b"z"]])
        optional = tf.raw_ops.OptionalFromValue(components=[tf.constant([5, 6])])
        answer = [tf.io.serialize_tensor(tensor).numpy() for tensor in (strings, optional)]
        with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
            variable = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="weights")
            answer.append(session.run(tf.io.serialize_tensor(variable)))
            zeros = tf.constant(0.0, shape=[0])
        answer.append(zeros.op.get_attr("value").SerializeToString())
        """,
    )
    assert to_array(strings).tolist() == [[b"a\0", b""], [b"\xff" * 300, b"z"]]
    assert from_array(to_array(handle), "resource").resource_handle_val[0].name == "weights"
    assert to_array(to_array(variant).item().to_proto().tensors[0]).tolist() == [5, 6]
    assert to_array(empty).shape == (0,)


SHAPE_FACTS = """
def attempt(source, shape):
    try:
        return repr(eval(source, {"s": shape, "S": TensorShape}))
    except (ValueError, TypeError, IndexError) as error:
        return next(kind for kind in (ValueError, TypeError, IndexError) if isinstance(error, kind)).__name__
answer = {(source, repr(dims)): attempt(source, TensorShape(dims)) for source, dims in given}
"""


def test_tensor_shape_behaves_as_tensorflows_does():
    sources = (
        "s; str(s); s.rank; s.ndims; s.as_list(); len(s); list(s); bool(s); s[0]; s[-1]; s[5]; s[1:]; "
        "s == [2, 3]; s == [2, None]; s == None; s != S(s); s.is_fully_defined(); s.num_elements(); "
        "S(s.as_proto()); s.as_proto().SerializeToString(); s.is_compatible_with([2, 3]); "
        "s.is_compatible_with(None)"
    )
    given = [
        (source, dims) for source in sources.split("; ") for dims in (None, [], 5, [2, None], [2, 3], [0])
    ]
    ours = {"given": given, "TensorShape": ops.TensorShape}
    exec(SHAPE_FACTS, ours)
    assert ours["answer"] == ask_judge("TF", "from tensorflow import TensorShape\n" + SHAPE_FACTS, given)


@pytest.mark.parametrize("judge", ["TF115", "TF213", "TF"])
def test_the_registry_is_what_the_release_registers(judge):
    version, graph_def_version, op_list = ask_judge(
        judge,
        """
        import tensorflow as tf
        if tf.__version__ < "2":
            from tensorflow.python import pywrap_tensorflow as c_api
        else:
            from tensorflow.python.client import pywrap_tf_session as c_api
        answer = tf.__version__, tf.version.GRAPH_DEF_VERSION, c_api.TF_GetBuffer(c_api.TF_GetAllOpList())
        """,
    )
    registry = ops.registry(version)
    assert registry.graph_def_version == graph_def_version
    theirs = {op.name: ops.OpDef.FromString(signature_only(op)) for op in ops.OpList.FromString(op_list).op}
    assert dict(registry) == theirs
