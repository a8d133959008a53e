import pickle

import pytest

from tfless import errors, ops
from tfless.ops import ApiInfo

GROUPED = {
    "inputs": {"z": "N*T", "b": "L", "c": "M*int32"},
    "attrs": {
        "N": "int = 3",
        "M": "int",
        "T": "{int32,float} = DT_FLOAT",
        "L": "list({int32,float}) = [DT_INT32]",
    },
    "param_names": ["z", "b", "c", "M"],
    "defaults": (5,),
}


def test_a_registered_op():
    api = ApiInfo.from_op("Conv2D", release="1.12")
    assert api.param_names[:5] == ["input", "filter", "strides", "padding", "use_cudnn_on_gpu"]
    assert api.defaults == (True, "NHWC", [1, 1, 1, 1], "Conv2D")
    assert str(api.signature) == (
        "(input, filter, strides, padding, use_cudnn_on_gpu=True, data_format='NHWC', "
        "dilations=[1, 1, 1, 1], name='Conv2D')"
    )
    assert ApiInfo.from_op("Conv2D", "1.12.3") is api


def test_callers_cannot_change_a_shared_api():
    api = ApiInfo.from_op("Conv2D")
    before = api.debug_info()
    api.param_names.clear()
    api.defaults[-2].clear()
    api.signature.parameters["dilations"].default.clear()
    assert api.debug_info() == before


def test_every_op_of_every_release():
    distinct = {id(op): op for release in ops.releases() for op in ops.registry(release).values()}
    for op in distinct.values():
        api = ApiInfo.from_op_def(op)
        inferred = api.inferred_type_attrs + api.inferred_type_list_attrs + api.inferred_length_attrs
        assert len(api.signature.parameters) + len(inferred) == len(op.input_arg) + len(op.attr) + 1
        assert api.debug_info().startswith(f"DebugInfo for {op.name}:\n")
    assert len(distinct) > 2900


def test_what_tensorflow_refuses():
    assert ApiInfo.from_op("Assign").inputs[0].is_ref
    assert "name=then_branch, type=func" in ApiInfo.from_op("If").debug_info()
    assert ApiInfo.from_op("ImageSummary").defaults[1].tolist() == [255, 0, 0, 255]


def test_the_groups_are_public_data():
    api = ApiInfo.from_specs("Api", **GROUPED)
    assert [(each.name, each.param, each.dtype) for each in api.inputs_with_fixed_dtype] == [
        ("c", 2, "int32")
    ]
    assert api.inputs_with_type_attrs == (("T", "float32", (), (0,), ("int32", "float32")),)
    assert api.inputs_with_type_list_attrs == (("L", ("int32",), (1,), ("int32", "float32")),)
    assert api.inputs_with_number_attrs == (("M", None, (2,)), ("N", 3, (0,)))
    assert (api.inferred_type_attrs, api.inferred_type_list_attrs) == (("T",), ("L",))
    assert api.inferred_length_attrs == ("N",)


def test_debug_info():
    api = ApiInfo.from_specs("Api", {"x": "N*T"}, {"N": "int", "T": "type"}, ["x"], ())
    assert api.debug_info().splitlines() == [
        "DebugInfo for Api:",
        "  param_names=[x]",
        "  defaults_tuple=()",
        "  attributes=[",
        "    {inferred_index=0, name=N, type=int},",
        "    {inferred_index=0, name=T, type=type},]",
        "  inputs=[",
        "    {index=0, name=x, is_list=1},]",
        "  inputs_with_type_attr=[",
        "    {type_attr=T, tensor_list_params=[0]},]",
        "  inputs_with_number_attrs=[",
        "    {number_attr=N, default_length=-1, tensor_list_params=[0],",
        "]",
        "  inferred_type_attrs=[T]",
        "  inferred_length_attrs=[N]",
    ]
    assert pickle.loads(pickle.dumps(api)).debug_info() == api.debug_info()


def test_keywords_as_parameter_names():
    attrs = {"lambda": "int", "lambda_": "int", "self": "int"}
    api = ApiInfo.from_specs("Api", {"in": "float"}, attrs, ["in", "lambda", "lambda_", "self"], (1, 2))
    assert str(api.signature) == "(in_, lambda__, lambda_=1, self=2)"
    assert api.bind(in_=0.5, lambda__=7, self=3).attrs == {"lambda": 7, "lambda_": 1, "self": 3}
    assert api.bind(**{"in": 0.5, "lambda": 7}).attrs["lambda"] == 7
    with pytest.raises(TypeError, match="twice"):
        api.bind(**{"in": 0.5, "in_": 0.5, "lambda": 7})


@pytest.mark.parametrize(
    ("inputs", "attrs", "params", "text"),
    [
        ({}, {"name": "int"}, ["name"], "Reserved parameter `name` was used as an attribute."),
        ({}, {"a": "float"}, [], "Missing specification for parameter a"),
        ({"name": "float"}, {}, ["name"], "Reserved parameter `name` was used as a tensor input."),
        ({"x": "float"}, {}, [], "Missing specification for parameter x"),
        ({"x": "N*float"}, {}, ["x"], "Length attribute N for parameter x not found."),
        ({"x": "float"}, {}, ["x", "y"], "missing specification for parameter y"),
        ({"x": "float"}, {}, ["x", "x"], "missing specification for parameter x"),
    ],
)
def test_specs_that_do_not_fit_the_parameters(inputs, attrs, params, text):
    with pytest.raises(errors.InvalidArgumentError) as caught:
        ApiInfo.from_specs("Api", inputs, attrs, params)
    assert str(caught.value) == f"Api: {text}"


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        ({"attr": [{"name": "a", "type": "long"}]}, "Bad attribute type for a: 'long'"),
        ({"input_arg": [{"name": "x", "type_attr": "T"}]}, "Type attribute T for parameter x not found."),
    ],
)
def test_op_defs_that_no_spec_can_make(parts, text):
    with pytest.raises(errors.InvalidArgumentError, match=text):
        ApiInfo.from_op_def(ops.OpDef(name="Api", **parts))
