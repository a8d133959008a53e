import enum

import numpy as np
import pytest
from google.protobuf.text_format import Parse

from tfless import errors, ops
from tfless.ops import ApiInfo, TensorRef
from tfless.ops.call import MAX_OUTPUT_LENGTH
from tfless.proto.tensor import to_array

X = TensorRef("x", "float32")
ONES = [1, 1, 1, 1]
Axis = enum.IntEnum("Axis", "FIRST SECOND")


def bind(op, *args, **kwargs):
    return ApiInfo.from_op(op, "2.22").bind(*args, **kwargs)


def as_input(dtype, value):
    return ApiInfo.from_specs("Api", {"x": dtype}, {}, ["x"]).bind(value).inputs["x"]


def test_a_call_from_arguments_to_nodes():
    array = np.ones(2, np.float32)
    call = bind("ConcatV2", [TensorRef("a:1", "float32"), array, [5, 6]], axis=0, name="cat")
    assert call.attrs == {"N": 3, "T": "float32", "Tidx": "int32"}
    assert call.inputs["values"][1] is array
    assert repr(call.inputs["axis"]) == "array(0, dtype=int32)"
    assert call.outputs == [TensorRef("cat", "float32")]
    *constants, node = call.to_node_defs(device="/cpu:0")
    expected = """
        name: 'cat' op: 'ConcatV2' input: ['a:1', 'cat/values_1', 'cat/values_2', 'cat/axis'] device: '/cpu:0'
        attr { key: 'N' value { i: 3 } }
        attr { key: 'T' value { type: DT_FLOAT } }
        attr { key: 'Tidx' value { type: DT_INT32 } }
    """
    assert node == Parse(expected, ops.NodeDef())
    values = {constant.name: to_array(constant.attr["value"].tensor).tolist() for constant in constants}
    assert values == {"cat/values_1": [1, 1], "cat/values_2": [5, 6], "cat/axis": 0}


def test_naming_the_inputs():
    call = bind("AddV2", 1, 2)
    assert call.to_node_def().name == "AddV2"
    assert call.to_node_def("sum", ["a", "b", "^c"]).input == ["a", "b", "^c"]
    for inputs in (["a"], ["a", "b", "c"], ["a", "^b"], "ab"):
        with pytest.raises(errors.Error, match="AddV2: inputs must be"):
            call.to_node_def("sum", inputs)


def test_defaults_fill_in_and_none_selects_one():
    attrs = bind("Conv2D", X, X, np.array(ONES), b"SAME", data_format=None).attrs
    assert attrs == {
        "T": "float32",
        "strides": ONES,
        "use_cudnn_on_gpu": True,
        "padding": "SAME",
        "explicit_paddings": [],
        "data_format": "NHWC",
        "dilations": ONES,
    }


@pytest.mark.parametrize(
    ("op", "args", "dtypes"),
    [
        ("Identity", [1], "int32"),
        ("Identity", [2**40], "int64"),
        ("Identity", [[1, 2**63]], "uint64"),
        ("Identity", [[1, 0.5]], "float32"),
        ("Identity", [[True]], "bool"),
        ("Identity", [1j], "complex128"),
        ("Identity", ["a"], "string"),
        ("Identity", [[np.ones(2), np.ones(2)]], "float64"),
        ("Identity", [np.zeros(1, [("qint8", "i1")])], "qint8"),
        ("LeakyRelu", [1], "float32"),
        ("Reshape", [X, []], "float32 int32"),
        ("Reshape", [X, [2**40]], "float32 int64"),
        ("AddV2", [1, X], "float32 float32"),
        ("AddV2", [0.1, np.float16(1)], "float16 float16"),
        ("IdentityN", [[X, "a", 1]], "float32 string int32"),
        ("Assign", [TensorRef("v", "int64_ref"), 1], "int64_ref int64"),
        ("Identity", [TensorRef("v", "int64_ref")], "int64"),
    ],
)
def test_inferred_dtypes(op, args, dtypes):
    assert bind(op, *args).input_dtypes == dtypes.split()


def test_output_dtypes():
    assert bind("Split", 0, X, 3).outputs == [
        TensorRef(n, "float32") for n in ("Split", "Split:1", "Split:2")
    ]
    assert bind("VariableV2", [], "int8").output_dtypes == ["int8_ref"]
    assert bind("PartitionedCall", [], ["bool", "half"], "f").output_dtypes == ["bool", "float16"]
    assert len(bind("Split", 0, X, MAX_OUTPUT_LENGTH).output_dtypes) == MAX_OUTPUT_LENGTH
    with pytest.raises(errors.ResourceExhaustedError):
        _ = bind("Split", 0, X, MAX_OUTPUT_LENGTH + 1).output_dtypes


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("int32", np.array([-(2**31), 5]), [-(2**31), 5]),
        ("int32", np.array([1, 2], ">i4"), [1, 2]),
        ("int32", [np.int64(1), Axis.SECOND, np.array(3)], [1, 2, 3]),
        ("int4", [-8, 7], [-8, 7]),
        ("quint8", 255, 255),
        ("float", np.array([0.5, np.inf]), [0.5, np.inf]),
        ("float", [0.1, 2**24], [0.10000000149011612, 2**24]),
        ("bfloat16", 3.14, 3.140625),
        ("complex64", [1, 0.5j], [1, 0.5j]),
        ("string", [["a\0", b"\xff\0"]], [[b"a\0", b"\xff\0"]]),
        ("string", np.array(["é"]), ["é".encode()]),
        ("string", [], []),
    ],
)
def test_conversions_that_keep_the_value(dtype, value, expected):
    array = as_input(dtype, value)
    assert array.tolist() == expected
    assert array.dtype == ops.convert_attr(dtype, "type").numpy


def test_nan_stays_nan():
    assert np.isnan(as_input("half", float("nan")))
    assert np.isnan(as_input("half", np.array(np.nan)))


LOSSY = {
    "int32": [
        2**40,
        3.9,
        [1, 2.0],
        "1",
        np.array(2**31),
        np.zeros(1),
        10**5000,
        None,
        {1},
        [[1], [2, 3]],
        [X],
    ],
    "uint64": [-1, np.array([-1]), 2**64],
    "int4": [8],
    "float": [1e300, 1e-300, 2**24 + 1, 10**5000, 1j, np.array(0.1), np.array(1), TensorRef("x", "float64")],
    "half": [1e5, 1e-8],
    "float8_e4m3fn": [float("inf")],
    "float4_e2m1fn": [100.0, float("nan")],
    "bool": [1, np.array([1])],
    "string": [1, ["a", 1], np.array([None]), "\ud800", np.array(["2020"], "M8[Y]")],
    "resource": ["a"],
}


@pytest.mark.parametrize("dtype", LOSSY)
def test_lossy_values_are_refused(dtype):
    for value in LOSSY[dtype]:
        with pytest.raises(errors.InvalidTypeError, match=r"^Api: argument 'x' "):
            as_input(dtype, value)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: bind("AddV2", X), TypeError, "argument 'y' is missing. The parameters are: x, y, name."),
        (lambda: bind("AddV2", X, X, "n", 1), TypeError, "takes at most 3 arguments, not 4"),
        (lambda: bind("AddV2", X, X, x=X), TypeError, "argument 'x' is given twice"),
        (lambda: bind("AddV2", X, X, T="float"), TypeError, "attribute 'T' is inferred from the inputs"),
        (lambda: bind("MatMul", X, X, transpose=True), TypeError, "Did you mean 'transpose_"),
        (lambda: bind("AddV2", X, X, "a b"), ValueError, "argument 'name' must start with a letter"),
        (
            lambda: bind("AddV2", 1, 2**40),
            TypeError,
            "argument 'y' must be int32, which cannot hold 1099511627776 (its dtype must match argument 'x')",
        ),
        (
            lambda: bind("AddN", [X, np.ones(1)]),
            TypeError,
            "argument 'inputs'[1] must be float32, not float64 (its dtype must match argument 'inputs'[0])",
        ),
        (lambda: bind("Sqrt", "a"), TypeError, "the dtype of argument 'x' must be one of {bfloat16, "),
        (lambda: bind("AddN", X), TypeError, "argument 'inputs' must be a list, not Tensor"),
        (
            lambda: bind("ConcatV2", [X], 0),
            ValueError,
            "the length of argument 'values' must be at least 2, not 1",
        ),
        (lambda: bind("IdentityN", []), ValueError, "argument 'input' must have at least 1 items, not 0"),
        (
            lambda: bind("DynamicStitch", [0, 1], [X]),
            ValueError,
            "argument 'data' must have length 2 to match argument 'indices', not 1",
        ),
        (lambda: bind("Assign", X, X), TypeError, "argument 'ref' must be a mutable tensor"),
        (
            lambda: bind("Conv2D", X, X, ONES, "same"),
            ValueError,
            "argument 'padding' must be one of {'SAME', 'VALID', 'EXPLICIT'}, not 'same'",
        ),
        (
            lambda: bind("Conv2D", X, X, [1, 3.9], "SAME"),
            TypeError,
            "argument 'strides' must be of type list(int): at index 1: expected an integer, not 3.9",
        ),
        (lambda: bind("Split", 0, X, 0), ValueError, "argument 'num_split' must be at least 1, not 0"),
        (lambda: bind("Cast", X, ops.Placeholder("T")), TypeError, "cannot be a Placeholder"),
    ],
)
def test_a_wrong_call_names_the_op_the_parameter_and_what_was_expected(call, error, text):
    with pytest.raises(error) as caught:
        call()
    assert isinstance(caught.value, errors.Error)
    op, _, reason = str(caught.value).partition(": ")
    assert op in ops.registry("2.22")
    assert text in reason


def test_remembered_values_do_not_stand_in_for_equal_ones_of_another_type():
    assert bind("MatMul", X, X, True).attrs["transpose_a"] is True
    with pytest.raises(TypeError):
        bind("MatMul", X, X, 1)
    assert [str(bind("LeakyRelu", X, zero).attrs["alpha"]) for zero in (0.0, -0.0)] == ["0.0", "-0.0"]


def test_attributes_that_are_both_parameters_and_shared():
    attrs = {"N": "int", "T": "type", "L": "list(type)"}
    api = ApiInfo.from_specs(
        "Api", {"x": "N*T", "y": "L"}, attrs, ["x", "y", "N", "T", "L"], (2, "int8", [float])
    )
    assert api.bind([1, 2], [3]).input_dtypes == ["int8", "int8", "float32"]
    with pytest.raises(ValueError, match="'x' must have length 2 to match argument 'N'"):
        api.bind([1], [3])
    with pytest.raises(ValueError, match="'y' must have length 1 to match argument 'L'"):
        api.bind([1, 2], [])


def test_type_lists_agree_position_by_position():
    api = ApiInfo.from_specs("Api", {"x": "L", "y": "L"}, {"L": "list(type)"}, ["x", "y"])
    assert api.bind([1, "a"], [X, b"b"]).attrs == {"L": ["float32", "string"]}
    with pytest.raises(TypeError, match=r"'y'\[1\] must be string, not 2"):
        api.bind([1, "a"], [1, 2])


def test_an_empty_list_needs_a_default_dtype():
    def api(spec):
        return ApiInfo.from_specs("Api", {"x": "N*T"}, {"N": "int >= 0", "T": spec}, ["x"])

    assert api("type = DT_INT8").bind([]).attrs == {"N": 0, "T": "int8"}
    with pytest.raises(TypeError, match="attribute 'T' has no default"):
        api("type").bind([])


def test_any_passes_through():
    api = ApiInfo.from_specs("Api", {}, {"a": "any", "b": "list(any)"}, ["a", "b"])
    assert api.bind(print, (None,)).attrs == {"a": print, "b": [None]}
    assert api.bind(3, [0.5]).to_node_def().attr["b"].list.f == [0.5]
