"""Attributes, spec strings and ApiInfo against TensorFlow 2.13, the last wheel that ships the originals."""

import decimal
import fractions
import random
import re

import numpy as np
import pytest

from tfless import errors, ops

from support import ask_judge

# Python source, evaluated on both sides.
VALUES = r"""
None; True; False; 0; 1; 3; -5; 99; 101; 2**70; 10**400; 1.0; 3.9; -3.9; 1e300; float('nan'); float('inf'); 1j
''; 'ab'; '12'; b''; b'ab'; b'12'; bytearray(b'12'); bytearray(b'1.5'); decimal.Decimal('2.5')
fractions.Fraction(7, 2); object(); type('Mine', (), {})(); np.bool_(False); np.int8(3); np.float32(2.5)
np.float64(2.5); np.array(4); np.array([4]); np.array([1, 2]); np.array([[1, 2], [3, 4]]); np.array([1.5, 2])
np.str_('x'); 'float32'; 'float'; 'double'; 'half'; 'int32_ref'; 'bfloat16'; 'qint8'; 'int'; 'f4'; 'DT_FLOAT'
float; bool; object; int; str; bytes; complex; np.int16; np.float16; np.dtype('u8'); np.dtype('U3')
np.dtype('S3'); np.dtype('O'); np.dtype('M8[s]'); []; (); [1, None]; [1, 2]; (1, 2.0); [-1]; [1.0]; ['3']
[[1]]; [[1, 2], None, []]; [True, False]; [1, 'a']; ['a', b'b']; ['int32', float]; range(3); iter([1, 2])
{'a': 1}; {3}; 'dtype: DT_INT32 int_val: 1'; b'dtype: DT_FLOAT'; 'dtype: 12 oops'; ['', 'dtype: DT_BOOL']
TensorShape(None); TensorShape([2, None]); [TensorShape([])]; TensorProto(dtype=3); [TensorProto()]
TensorShape([None, 3]).as_proto(); TensorShape(None).as_proto()
"""
TYPES = [*map(str, ops.AttrType), "func", "list(func)", "Int"]

SHOW = """
def show(value):
    if isinstance(value, list):
        return [show(item) for item in value]
    if hasattr(value, "SerializeToString"):
        return value.SerializeToString()
    if isinstance(value, TensorShape):
        return value.rank, [size if size is None else int(size) for size in value or ()]
    return repr(value.item() if isinstance(value, np.generic) else value)
"""
CONVERT_ALL = f"""
{SHOW}
def outcome(source, attr_type):
    try:
        value = eval(source)
        result = convert(value, attr_type)
        return "kept" if result is value else show(result) if "any" not in attr_type else len(result)
    except TypeError as error:
        text = re.match(r"Failed to convert value of type '.*?' to type '.*?'\\.", str(error))[0]
        return re.sub(r"(numpy.bool|numpy.dtype)[^']*", r"\\1", text)  # NumPy 2 renamed these types
answer = {{(source, attr_type): outcome(source, attr_type) for source, attr_type in given}}
"""


def test_convert_attr_agrees_on_every_value_and_type():
    given = [(source.strip(), name) for source in re.split("[;\n]", VALUES.strip()) for name in TYPES]
    theirs = ask_judge(
        "TF213",
        "import decimal, fractions, re, numpy as np\n"
        "from tensorflow import TensorShape\n"
        "from tensorflow.core.framework.tensor_pb2 import TensorProto\n"
        "from tensorflow.python.framework._op_def_util import ConvertPyObjectToAttributeType as convert\n"
        + CONVERT_ALL,
        given,
    )
    ours = {"decimal": decimal, "fractions": fractions, "re": re, "np": np, "given": given}
    ours |= {"TensorShape": ops.TensorShape, "TensorProto": ops.TensorProto, "convert": ops.convert_attr}
    exec(CONVERT_ALL, ours)
    assert len(theirs) > 1500
    assert {key for key, outcome in ours["answer"].items() if outcome != theirs[key]} <= {
        ("np.bool_(False)", "shape")  # an integer to NumPy 1, and not to NumPy 2
    }


def test_attr_to_python_agrees_on_every_default_and_allowed_list():
    values = {
        value.SerializeToString()
        for op in ops.registry("2.13").values()
        for attr in op.attr
        for value in (attr.default_value, attr.allowed_values)
        if value.WhichOneof("value") and "tensor" not in attr.type and "func" not in attr.type
    }
    theirs = ask_judge(
        "TF213",
        """
        from tensorflow.python.framework._op_def_util import SerializedAttrValueToPyObject
        answer = {value: repr(SerializedAttrValueToPyObject(value)) for value in given}
        """,
        values,
    )
    assert len(theirs) > 200
    assert {value: repr(ops.attr_to_python(value)) for value in values} == theirs


# TensorFlow keeps pointers into interned strings without owning them.
API_INFO = """
import sys
import tensorflow
from tensorflow.python.framework._pywrap_python_api_info import PythonAPIInfo
alive = [sys.intern(name) for name in given["names"]]
def debug_info(name, initialize):
    api = PythonAPIInfo(name)
    try:
        initialize(api)
        return True, api.DebugInfo()
    except (ValueError, SystemError) as error:
        return False, str(error).replace("INVALID_ARGUMENT: ", "")
"""


def test_debug_info_is_identical_on_every_op_that_tensorflow_accepts():
    registry = ops.registry("2.13")
    names = {part.name for op in registry.values() for part in (op, *op.input_arg, *op.attr)}
    theirs = ask_judge(
        "TF213",
        API_INFO + "answer = {op: debug_info(op, lambda api: api.InitializeFromRegisteredOp(op))"
        " for op in given['ops']}",
        {"names": [*names, "name"], "ops": list(registry)},
    )
    ours = {name: ops.ApiInfo.from_op(name, "2.13").debug_info() for name in registry}
    accepted = {name: text for name, (is_accepted, text) in theirs.items() if is_accepted}
    assert (len(accepted), len(ours)) == (1671, 1671 + 179)
    assert {name: ours[name] for name in accepted} == accepted


ATTR_SPECS = r"""
int; int = 3; int >= 2; int>=-3=-1; int >= 2 = 1; float = 1; float = -inf; float = 1e-3; bool = True; string
string = 'a'; string = "\x41\n\101"; {'a', "b",} = 'a'; type; type = DT_HALF; {int32, float} = DT_FLOAT
{numbertype, bool, float}; numerictype; realnumbertype; quantizedtype; {realnumerictype}; list(type)
list({int32, float}) = [DT_INT32]; list(type) >= 0 = []; list (int) >= 2 = [1, 2]; list(float) = [1, 2.5]
list(string) = ['a', "]"]; list({'x', 'y'}); list(bool) = [true, False]; shape = { dim { size: 1 } }
shape = { unknown_rank: true }; list(shape) = [{}, { dim { size: 2 } }]; any; list(any)
tensor = { dtype: DT_INT32 int_val: 1 }; list(tensor) = []
"""
BAD_ATTR_SPECS = r"""
int32; {}; {float_ref}; {'a' 'b'}; {'a', b}; {float int32}; {flaot}; list(int; list(list(int)); float >= 1
int >= x; int >=; int = 0x10; float = 1e-3f; list(int) = [1,2,]; string = a; type = float; shape = [1]
list(int) = 1; int = 1.5; int = 99999999999999999999; int >= 99999999999999999999; bool = yes; any = 1; int =
"""
INPUT_SPECS = "T; T; N*T; N * T; M*int32; L; float; float32; half; resource; float_ref; N*L; N*float; U"
BAD_INPUT_SPECS = "3; N; N*; T T; Ref(T; N*N*T; ; Q*T; list(T)"


def split(specs):
    return [spec.strip() for spec in re.split("[;\n]", specs.strip())]


def mutated(spec, chooser):
    at = chooser.randrange(len(spec) + 1)
    return spec[:at] + chooser.choice(["", "", *" ,(){}[]=>*'-_01aT"]) + spec[at + chooser.randrange(2) :]


def generated_apis(chooser):
    attr_specs, input_specs = split(ATTR_SPECS), split(INPUT_SPECS)
    for spec in attr_specs + split(BAD_ATTR_SPECS):
        yield {}, {"a": spec}, ["a"], ()
    for spec in input_specs + split(BAD_INPUT_SPECS):
        yield {"x": spec}, {"T": "type", "N": "int"}, ["x"], ()
    for name in ("name", "X", "x y", "_x", "", "x1_"):
        yield {name: "float"}, {}, [name], ()
        yield {}, {name: "int"}, [name], ()
    # Not those whose default is a message: protobuf's parser reads these, and takes a little more.
    plain = [spec for spec in attr_specs if not spec.startswith(("shape", "tensor", "list(shape"))]
    for _ in range(3000):
        yield {}, {"a": mutated(chooser.choice(plain), chooser)}, ["a"], ()
    for _ in range(500):
        yield {"x": mutated(chooser.choice(input_specs), chooser)}, {"T": "type", "N": "int"}, ["x"], ()
    for _ in range(1500):
        inputs = {name: chooser.choice(input_specs) for name in chooser.sample("xyzb", chooser.randrange(4))}
        attrs = {
            "T": chooser.choice(["type", "{int32, float} = DT_FLOAT", "numbertype"]),
            "U": "realnumbertype = DT_INT64",
            "L": chooser.choice(["list(type)", "list({int32, float}) = [DT_INT32]"]),
            "N": chooser.choice(["int", "int = 3", "int >= 0 = 0"]),
            "M": chooser.choice(["int"] * 9 + ["float"]),
            "a": chooser.choice(attr_specs),
        }
        params = [name for name in (*inputs, "a") if chooser.random() < 0.95]
        params += [name for name in (*"TULNM", "name") if chooser.random() < 0.3]
        params += [name for name in ("x", "stray") if chooser.random() < 0.04]
        chooser.shuffle(params)
        yield inputs, attrs, params, chooser.choice([(), (5,), (None, "a"), [1]])


def test_from_specs_agrees_on_generated_specs_and_their_errors():
    apis = list(generated_apis(random.Random(1)))
    names = {name for inputs, attrs, params, _ in apis for name in (*inputs, *attrs, *params)}
    theirs = ask_judge(
        "TF213",
        API_INFO + "answer = [debug_info('Api', lambda api: api.InitializeFromParamSpecs(*specs))"
        " for specs in given['apis']]",
        {"names": [*names, "Api"], "apis": apis},
    )
    differences = []
    for specs, (is_accepted, text) in zip(apis, theirs, strict=True):
        try:
            ours = True, ops.ApiInfo.from_specs("Api", *specs).debug_info()
        except errors.InvalidArgumentError as error:
            ours = False, first_complaint(str(error))
        # TensorFlow ignores a word after a default, so that "int = 1 0" is 1. We refuse it on purpose.
        is_stray_word = is_accepted and re.match(
            r"Could not parse default value '.+['\" _]\w*' from", ours[1]
        )
        if ours != (is_accepted, text if is_accepted else first_complaint(text)) and not is_stray_word:
            differences.append((specs, ours, text))
    assert differences == []
    assert 1000 < sum(is_accepted for is_accepted, _ in theirs) < len(apis) - 1000


def first_complaint(text):
    return text.splitlines()[0].partition(", got error")[0]


@pytest.mark.parametrize("judge", ["TF213", "TF"])
def test_define_op_builds_the_op_def_that_tensorflow_registers(judge):
    specs = [spec for spec in split(ATTR_SPECS) if "any" not in spec and spec != "int >= 2 = 1"]
    attrs = [f"a{n}: {spec}" for n, spec in enumerate([*specs, "func", "list(func) = []", "int = 010"])]
    attrs += ["T: type", "N: int", "M: int >= 0", "L: list(type)"]
    inputs = ["x: N*T", "y: Ref(M * float)", "z: L", "handle: resource"]
    outputs = ["u: Ref(T)", "v: N * double"]
    theirs = ask_judge(
        judge,
        """
        import ctypes, glob, os
        import tensorflow as tf
        from tensorflow.python.framework import op_def_registry
        c = ctypes.CDLL(glob.glob(os.path.dirname(tf.__file__) + "/libtensorflow_framework.so*")[0])
        c.TF_NewOpDefinitionBuilder.restype = c.TF_NewStatus.restype = ctypes.c_void_p
        builder = ctypes.c_void_p(c.TF_NewOpDefinitionBuilder(b"Custom"))
        for role, specs in given.items():
            for spec in specs:
                getattr(c, "TF_OpDefinitionBuilderAdd" + role)(builder, spec.encode())
        c.TF_RegisterOpDefinition(builder, ctypes.c_void_p(c.TF_NewStatus()))
        answer = op_def_registry.get("Custom").SerializeToString()
        """,
        {"Attr": attrs, "Input": inputs, "Output": outputs},
    )
    assert ops.define_op("Custom", inputs=inputs, outputs=outputs, attrs=attrs) == ops.OpDef.FromString(
        theirs
    )
