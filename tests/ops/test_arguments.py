"""The forms in which arguments come, and what a wrong one raises."""

from types import SimpleNamespace

import numpy as np
import pytest

from tfless import errors, ops
from tfless.dtypes import as_dtype
from tfless.ops import ApiInfo, Function, TensorRef, TensorShape, attr_from_python

ADD = ApiInfo.from_op("AddV2")


class EagerScalar:
    """As TensorFlow's, which has no `item`."""

    ndim = 0

    def __init__(self, value):
        self.numpy = lambda: value


class GraphTensor:
    name, dtype, value_index = "x:0", as_dtype("float64"), 0

    def __array__(self, dtype=None, copy=None):
        raise NotImplementedError


def test_eager_scalars_and_numpy_dtypes():
    assert attr_from_python(EagerScalar(np.float32(2.5)), "float").f == 2.5
    assert attr_from_python(EagerScalar(np.True_), "bool").b is True
    assert attr_from_python(np.dtype("int32")).type == 3
    assert ADD.bind([EagerScalar(np.int32(1)), 2], 3).inputs["x"].tolist() == [1, 2]


def test_graph_tensors_and_specs_are_references():
    spec = SimpleNamespace(name="y:1", dtype=as_dtype("float64"), shape=[2])
    call = ADD.bind(GraphTensor(), spec)
    assert (call.to_node_def().input, call.attrs) == (["x", "y:1"], {"T": "float64"})


def test_a_nodes_inputs_may_be_references():
    node = ADD.bind(1, 2).to_node_def("sum", [TensorRef("a", "int32"), "b"], device=None)
    assert (node.input, node.device) == (["a", "b"], "")


def test_custom_ops_from_lists_text_and_files(tmp_path):
    op = ops.define_op("Mine", stateful=1)
    text = b"\n# Ours.\nop { name: 'Mine' is_stateful: true }"
    (tmp_path / "ops.pbtxt").write_bytes(text)
    (tmp_path / "ops.pb").write_bytes(ops.OpList(op=[op]).SerializeToString())
    for source in ([op], text, tmp_path / "ops.pbtxt", tmp_path / "ops.pb"):
        assert ops.registry().with_ops(source)["Mine"] == op
    with pytest.raises(errors.MissingFileError, match="absent"):
        ops.registry().with_ops(tmp_path / "absent")
    (tmp_path / "ops.pbtxt").write_bytes(b"op { nmae: 'Mine' }")
    with pytest.raises(errors.InvalidArgumentError, match=r"ops\.pbtxt: .*line 1.*nmae"):
        ops.registry().with_ops(tmp_path / "ops.pbtxt")


def test_release_ranges_takes_any_iterable_and_patch_releases():
    assert ops.release_ranges(iter(["2.5.3", "2.4"])) == "2.4 to 2.5"


def test_a_shape_from_a_serialized_proto():
    assert TensorShape.from_proto(TensorShape([None, 3]).as_proto().SerializeToString()) == [None, 3]


def test_only_a_string_names_an_op():
    assert (["AddV2"] in ops.registry(), ops.registry().get(["AddV2"])) == (False, None)
    with pytest.raises(errors.OpNotFoundError):
        ops.registry()[["AddV2"]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ops.convert_attr("dtpye: DT_INT32", "tensor"), "line 1.*dtpye"),
        (lambda: ops.convert_attr("tensor_shape {", "tensor"), "left open"),
        (lambda: ops.convert_attr("dtype: 1 dtype: 3", "tensor"), "dtype: 3"),
        (lambda: Function("f", 3), "a dict"),
        (lambda: attr_from_python(Function("f", {3: 1})), "not 3"),
        (lambda: attr_from_python(ops.Placeholder(b"\xff")), "UTF-8"),
        (lambda: ops.check_attr(1, ADD.op_def.attr[0]), "AttrValue"),
        (lambda: ops.check_attr(attr_from_python(1), "int"), "OpDef's"),
        (lambda: ops.release_ranges("2.4"), "a list"),
        (lambda: TensorShape([1])["a"], "integer or a slice"),
        (lambda: TensorShape.from_proto(3), "TensorShapeProto"),
        (lambda: ApiInfo.from_op(ADD.op_def), "from_op_def"),
        (lambda: ApiInfo.from_specs("Api", param_names=None), "list of names"),
        (lambda: ApiInfo.from_specs("Api", param_names=[[]]), "list of names"),
        (lambda: ADD.bind(np.dtype("float32"), 1), r"'x' .* TensorRef\(name, dtype\)"),
        (lambda: ADD.bind(1, as_dtype("float32")), r"'y' .* TensorRef\(name, dtype\)"),
        (lambda: ADD.bind(1, 2).to_node_def(inputs=["a", "\ud800"]), "list of names"),
        (lambda: ADD.bind(1, 2).to_node_def(device="\ud800"), "device"),
    ],
)
def test_a_wrong_argument(mistake, message):
    with pytest.raises(errors.InvalidTypeError, match=message):
        mistake()
