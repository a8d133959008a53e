"""Shapes, literals and metadata against jaxlib, which prints and parses them as the constants of a module."""

import re
from pathlib import Path

import numpy as np

from tfless.proto.schema import parse
from tfless.proto.wire import Scanner, bytes_header
from tfless.storage.source import BytesSource
from tfless.xla import Layout, Literal, OpMetadata, PrimitiveType, Shape

from support import ROOT, ask_judge
from xla_cases import ELEMENT_TYPES, assert_same, random_array_shape, random_shape, random_value

# A constant of either 6-bit type aborts jaxlib, and it cannot read back the 1-bit literals that it writes.
TYPES = [member for member in ELEMENT_TYPES if member.bits != 6]
READABLE_TYPES = [member for member in TYPES if member.name not in ("S1", "U1")]
HLO = "from jaxlib import _hlo\nimport numpy as np\n"


def cases(seed, types):
    rng = np.random.default_rng(seed)
    shapes = [random_array_shape(rng, member) for member in types for _ in range(15)]
    shapes += [random_shape(rng, types) for _ in range(300)]
    return [(shape, random_value(rng, shape)) for shape in shapes]


def field(number, payload):
    return bytes_header(number, len(payload)) + payload


def module_of(literal, metadata=b""):
    """An HloModuleProto whose root is this constant."""
    shape, one = literal.shape.to_bytes(), b"\x01"
    instruction = field(1, b"c") + field(2, b"constant") + field(3, shape) + field(7, metadata)
    instruction += field(8, literal.to_bytes()) + b"\x98\x02" + one
    computation = field(1, b"e") + field(2, instruction) + field(4, field(2, shape)) + b"\x28\x01\x30\x01"
    return field(1, b"m") + field(2, b"e") + field(3, computation) + field(4, field(2, shape)) + b"\x30\x01"


def literal_in(module):
    """The bytes of the first instruction's literal, just as XLA wrote them."""
    for number in (3, 2, 8):
        found = next(field for field in Scanner(BytesSource(module)).fields() if field.number == number)
        module = module[found.start : found.end]
    return module


def reread(modules):
    """For each module, its text and its bytes once XLA has parsed it."""
    script = """
options = _hlo.HloPrintOptions()
options.print_large_constants = True
modules = map(_hlo.HloModule.from_serialized_hlo_module_proto, given)
answer = [(module.to_string(options), module.as_serialized_hlo_module_proto()) for module in modules]
"""
    return ask_judge("JAX", HLO + script, modules)


def values_in(module_text):
    return re.sub(r"\s", "", re.search(r" constant\((.*)\)", module_text)[1])


def printed_values(literal):
    """Our text, without the shapes and spaces that a constant does not have."""
    return re.sub(r"\w+\[[^]]*\](\([\d,]*\))?|\s", "", str(literal))


def test_xla_reads_our_literals_and_writes_the_same_bytes():
    literals = [Literal.from_numpy(value, shape) for shape, value in cases(1, READABLE_TYPES)]
    for literal, (text, module) in zip(literals, reread(list(map(module_of, literals))), strict=True):
        assert values_in(text) == printed_values(literal), literal.shape
        assert literal_in(module) == literal.to_bytes(), literal.shape


def constant_text(value):
    """HLO text for finite values, by way of Python's numbers and not of our printer."""
    if isinstance(value, tuple):
        return f"({', '.join(map(constant_text, value))})"
    if value.ndim:
        return "{" + ", ".join(constant_text(value[index, ...]) for index in range(len(value))) + "}"
    number = value.item()
    return f"({number.real!r}, {number.imag!r})" if isinstance(number, complex) else repr(number).lower()


def finite(value):
    if isinstance(value, tuple):
        return tuple(map(finite, value))
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(value.astype(complex)), value, np.ones((), value.dtype))


def test_we_read_the_literals_that_xla_writes():
    made = [(shape, finite(value)) for shape, value in cases(2, TYPES)]
    texts = [f"HloModule m\nENTRY e {{ ROOT c = {s} constant({constant_text(v)}) }}" for s, v in made]
    script = "answer = [_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto() for text in given]"
    for (shape, value), module in zip(made, ask_judge("JAX", HLO + script, texts), strict=True):
        literal = Literal.from_bytes(literal_in(module))
        assert literal.shape == shape
        assert_same(literal.to_numpy(), value)
        assert Literal.from_numpy(value, shape).to_bytes() == literal_in(module)


def test_every_narrow_value_and_many_wide_ones_print_as_in_xla():
    rng = np.random.default_rng(3)
    arrays = [
        np.arange(1 << member.bits, dtype=f"u{member.dtype.size}").view(member.dtype.numpy)
        for member in READABLE_TYPES
        if member.bits <= 16
    ]
    decimals = rng.integers(-(10**6), 10**6, 20_000) * 10.0 ** rng.integers(-45, 32, 20_000)
    arrays += [decimals, decimals.astype("f4")]
    arrays += [random_value(rng, Shape.array(dtype, [20_000])) for dtype in ("f4", "f8", "c8")]
    literals = list(map(Literal.from_numpy, arrays))
    for literal, (text, _) in zip(literals, reread(list(map(module_of, literals))), strict=True):
        pairs = zip(values_in(text).split(","), printed_values(literal).split(","), strict=True)
        assert [pair for pair in pairs if pair[0] != pair[1]][:5] == [], literal.shape


def test_lines_and_spaces_are_those_of_xla():
    rng = np.random.default_rng(4)
    shapes = [random_shape(rng, [PrimitiveType.S8]) for _ in range(300)]
    shapes += map(Shape.parse, ["s8[2,0,2,2]", "s8[0,2,2,2]", "s8[2,2,0,2]"])
    texts = ask_judge(
        "JAX", HLO + "answer = [repr(_hlo.Literal(_hlo.Shape(s))) for s in given]", list(map(str, shapes))
    )
    for shape, text in zip(shapes, texts, strict=True):
        # A new Literal in jaxlib holds whatever was in memory.
        ours = str(Literal.from_numpy(random_value(rng, shape), shape))
        assert re.sub(r"(?<=[ {])-?\d+", "x", ours) == re.sub(r"(?<=[ {])-?\d+", "x", text)


def test_dynamic_literals():
    values = [np.arange(6, dtype=dtype).reshape(2, 3) for dtype in ("f4", "i8", "u1")]
    shapes = ["f32[<=4,<=3]{0,1}", "s64[<=2,<=5]", "u8[<=3,<=4]{0,1}"]
    literals = list(map(Literal.from_numpy, values, shapes))
    for value, (text, module) in zip(values, reread(list(map(module_of, literals))), strict=True):
        assert values_in(text).endswith("{{0,1,2},{3,4,5}}")
        assert_same(Literal.from_bytes(literal_in(module)).to_numpy(), value)


def decorated(rng, shape, in_tuple=False):
    """The shape with dynamic dimensions, device layouts and tokens here and there."""
    if shape.is_tuple:
        return Shape.tuple_of(decorated(rng, member, True) for member in shape.tuple_shapes)
    extras = {
        "tiles": ((None, 8), (2,)),
        "tail_padding_alignment_in_elements": 4,
        "element_size_in_bits": 32,
        "memory_space": 5,
        "dynamic_shape_metadata_prefix_bytes": 8,
    }
    if not in_tuple:  # There, XLA's parser refuses these.
        extras["split_configs"] = ((0, (1, 2)),)
        extras |= {"index_primitive_type": PrimitiveType.U32, "pointer_primitive_type": PrimitiveType.U8}
    layout = Layout(shape.minor_to_major, **{name: v for name, v in extras.items() if rng.random() < 0.2})
    sizes = [None if rng.random() < 0.1 else size for size in shape.dimensions]
    dynamic = [size is None or rng.random() < 0.2 for size in sizes]
    return Shape.token() if rng.random() < 0.05 else Shape.array(shape.element_type, sizes, layout, dynamic)


def test_shapes_as_text_and_proto():
    rng = np.random.default_rng(5)
    shapes = [decorated(rng, random_shape(rng, TYPES)) for _ in range(500)]
    texts = [*map(str, shapes), "f32[ 2 , 3 ]", "f32[2]{0:D(C+~)}", "f32[]{:}", "b(s8[2])", "opaque[]"]
    script = "answer = [(str(shape), shape.to_serialized_proto()) for shape in map(_hlo.Shape, given)]"
    for text, (printed, data) in zip(texts, ask_judge("JAX", HLO + script, texts), strict=True):
        shape = Shape.parse(text)
        assert (str(shape), shape.to_bytes()) == (printed, data)
        assert Shape.from_bytes(data) == shape
    assert list(map(Shape.parse, texts[:500])) == shapes


def test_types():
    script = "answer = [_hlo.Shape(f'{name}[]').numpy_dtype().name for name in given]"
    names = ask_judge("JAX", HLO + script, [member.text for member in TYPES])
    assert names == [member.dtype.numpy.name for member in TYPES]


def test_the_objects_of_jaxlib_convert():
    # Protobuf is the one package that this needs and jaxlib's environment may lack.
    import google.protobuf

    script = """
import sys
sys.path += given["paths"]
import jax.numpy as jnp
from tfless import xla
answer = [str(xla.Shape.from_object(_hlo.Shape(text))) for text in given["texts"]]
answer.append(str(xla.Literal.from_numpy((jnp.arange(2),))))
"""
    texts = ["f32[2,<=3]{0,1:T(2,2)}", "(bf16[], (token[], ()))"]
    paths = [str(ROOT / "src"), str(Path(google.protobuf.__file__).parents[2])]
    assert ask_judge("JAX", HLO + script, {"paths": paths, "texts": texts}) == [*texts, "(\ns32[2] {0, 1}\n)"]


def test_metadata():
    metadata = OpMetadata("Add", "scope/é", "m.py", 7, 8, 2, 9, deduplicated_name="d", scheduling_name="s")
    [(text, module)] = reread([module_of(Literal.from_numpy(np.int8(1)), metadata.to_bytes())])
    assert 'op_type="Add"' in text and 'source_file="m.py" source_line=7 source_end_line=8' in text
    written = parse("xla", "HloModuleProto", module).computations[0].instructions[0].metadata
    assert OpMetadata.from_proto(written) == metadata


def test_the_generated_classes_convert_and_agree_with_our_schema():
    script = """
import numpy as np
from tensorflow.compiler.xla import xla_data_pb2 as theirs
from tensorflow.compiler.xla.service import hlo_pb2
from tfless import xla
from tfless.proto.schema import message_class

literal = theirs.LiteralProto.FromString(xla.Literal.from_numpy(np.int32([-1, 300])).to_bytes())
answer = [str(xla.Literal.from_proto(literal)), str(xla.Shape.from_proto(literal.shape))]
answer.append(xla.OpMetadata.from_proto(theirs.OpMetadata(source_column=3)).source_column)

def compare(ours, other):
    for field in ours.fields:
        twin = other.fields_by_name[field.name]
        assert (field.number, field.type) == (twin.number, twin.type), field.full_name
        if field.message_type and field.message_type != ours:
            compare(field.message_type, twin.message_type)

for name in ("HloSnapshot", "HloUnoptimizedSnapshot"):
    compare(message_class("xla", name).DESCRIPTOR, getattr(hlo_pb2, name).DESCRIPTOR)
"""
    assert ask_judge("TF", script) == ["s32[2] {-1, 300}", "s32[2]{0}", 3]
