import re

import pytest
from google.protobuf.text_format import MessageToString, Parse

from tfless import errors, ops
from tfless.ops.describe import argument_type


def attr_spec(attr):
    """The spec of an AttrDef, with protobuf's own printer for the values."""

    def texts(value):
        lines = re.split(r"^\w+:? ", MessageToString(value, as_utf8=False), flags=re.MULTILINE)
        return [line.strip() for line in lines[1:]]

    is_list = attr.type.startswith("list(")
    allowed = [text[3:].lower() if text[0] == "D" else text for text in texts(attr.allowed_values.list)]
    spec = "{" + ", ".join(allowed) + "}"
    spec = (f"list({spec})" if is_list else spec) if allowed else attr.type
    spec += f" >= {attr.minimum}" * attr.has_minimum
    if attr.HasField("default_value"):
        default = attr.default_value
        spec += f" = [{', '.join(texts(default.list))}]" if is_list else f" = {texts(default)[0]}"
    return spec


def arguments(op):
    fields = ("name", "type", "type_attr", "number_attr", "type_list_attr", "is_ref")
    return [[getattr(arg, field) for field in fields] for arg in (*op.input_arg, *op.output_arg)]


def test_the_specs_of_every_op_give_its_definition_back():
    for op in ops.registry("2.13").values():
        if any("FLOAT8" in str(attr.allowed_values) for attr in op.attr):
            continue  # braces cannot hold a name with an underscore
        built = ops.define_op(
            op.name,
            inputs={arg.name: argument_type(arg) for arg in op.input_arg},
            outputs={arg.name: argument_type(arg) for arg in op.output_arg},
            attrs={attr.name: attr_spec(attr) for attr in op.attr},
        )
        assert list(built.attr) == list(op.attr), op.name
        assert arguments(built) == arguments(op), op.name


def test_a_whole_op():
    op = ops.define_op(
        "Mix",
        inputs=["x:Ref( N*T )", "handle: resource"],
        outputs={"y": "L"},
        attrs=["N: int", "T: {quantizedtype, float,} = DT_FLOAT", "L: list(type)", r"s: string = '\x41\0é'"],
        control_outputs=["done"],
        commutative=True,
    )
    expected = r"""
        name: 'Mix' is_stateful: true is_commutative: true control_output: 'done'
        input_arg { name: 'x' type_attr: 'T' number_attr: 'N' is_ref: true }
        input_arg { name: 'handle' type: DT_RESOURCE }
        output_arg { name: 'y' type_list_attr: 'L' }
        attr { name: 'N' type: 'int' has_minimum: true minimum: 1 }
        attr { name: 'T' type: 'type' default_value { type: DT_FLOAT }
               allowed_values { list { type: [11, 12, 13, 15, 16, 1] } } }
        attr { name: 'L' type: 'list(type)' has_minimum: true minimum: 1 }
        attr { name: 's' type: 'string' default_value { s: 'A\000\303\251' } }
    """
    assert op == Parse(expected, ops.OpDef())


@pytest.mark.parametrize(
    ("role", "marked", "complaint"),
    [
        ("attrs", "^1: int", "Trouble parsing '<name>:'"),
        ("attrs", "a: int^32", "Extra '32' unparsed at the end"),
        ("attrs", "a: ^any", "Trouble parsing type string at 'any'"),
        ("attrs", "a: {int32, ^flaot}", "Unrecognized type string 'flaot'"),
        ("attrs", "a: {'x', ^y}", "Trouble parsing allowed string at 'y}'"),
        ("attrs", "a: {'x' ^'y'}", "Expected , or } after strings in list, not: ''y'}'"),
        ("attrs", r"a: {^'\q'}", r'Trouble unescaping "\q", got error: \q is not a valid escape'),
        ("attrs", "a: list(int^", "Expected ) to close 'list(', not: ''"),
        ("attrs", "a: int >= ^x", "Could not parse integer lower limit after '>=', found ' x' instead"),
        ("attrs", "a: int = ^1 0", "Could not parse default value '1 0'"),
        ("attrs", "a: type = ^float", "Could not parse default value 'float'"),
        ("attrs", "a: type = ^99999999999", "Could not parse default value '99999999999'"),
        ("attrs", "a: list(int) = ^[1,2,]", "Could not parse default value '[1,2,]'"),
        ("attrs", "a: shape = ^[1]", "Could not parse default value '[1]'"),
        ("attrs", "a: shape = ^{ dims {} }", "Could not parse default value '{ dims {} }'"),
        ("inputs", "^X: float", "Trouble parsing 'name:'"),
        ("inputs", "x: N * ^Q", "Reference to unknown attr 'Q'"),
        ("outputs", "x: Ref(float^", "Did not find closing ')' for 'Ref(', instead found: ''"),
    ],
)
def test_errors_point_at_the_place(role, marked, complaint):
    spec = marked.replace("^", "")
    with pytest.raises(errors.InvalidArgumentError) as caught:
        ops.define_op("Op", **{role: [spec]})
    assert str(caught.value).split("\n") == [
        f'{complaint} from {role[:-1].title()}("{spec}") for Op Op',
        "    " + spec,
        "    " + " " * marked.index("^") + "^",
    ]


def test_every_bad_spec_is_reported_once():
    with pytest.raises(ValueError, match="flaot") as caught:
        ops.define_op("Op", attrs=["T: {flaot}"], inputs=["x: T", "y: U"])
    assert re.findall(r'from \w+\("(\w+)', str(caught.value)) == ["T", "y"]


@pytest.mark.parametrize(
    ("specs", "fault"),
    [
        ({"name": "lower"}, "CamelCase"),
        ({"attrs": ["x: int"], "inputs": ["x: float"]}, "'x' is used 2 times"),
        ({"attrs": ["float: int"]}, "named like a dtype"),
        ({"attrs": ["a: int >= 2 = 1"]}, "default that must be at least 2"),
        ({"attrs": ["a: list(int) >= -1"]}, "negative minimum"),
        ({"inputs": ["x: N * float"]}, "attribute 'N' of type int"),
        ({"attrs": ["N: int >= -1"], "inputs": ["x: N * float"]}, "minimum of 0 or more"),
        ({"attrs": ["N: int", "L: list(type)"], "inputs": ["x: N * L"]}, "both a length and a list"),
        ({"outputs": ["x: float_ref"]}, r"Ref\(dtype\)"),
    ],
)
def test_specs_that_tensorflow_would_not_register(specs, fault):
    with pytest.raises(errors.InvalidArgumentError, match=fault):
        ops.define_op(**{"name": "Op"} | specs)


@pytest.mark.parametrize("inputs", ["x: float", [3], {"x": None}])
def test_specs_of_the_wrong_python_type(inputs):
    with pytest.raises(errors.InvalidTypeError):
        ops.define_op("Op", inputs=inputs)
