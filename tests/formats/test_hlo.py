import contextlib
import gzip
import json
import os
import shutil
import struct

import ml_dtypes
import numpy as np
import pytest

import tfless
from tfless.errors import DataLossError, Error, ResourceExhaustedError, TruncatedError, UnimplementedError
from tfless.formats import hlo
from tfless.formats.hlo.module import Computation
from tfless.proto.schema import message_class
from tfless.proto.wire import varint
from tfless.storage.source import BytesSource
from tfless.xla import Literal, Shape

from support import CORPUS, DATA, SHARED, needs_shared, run_python
from xla_cases import ELEMENT_TYPES, assert_same, named_arrays, random_shape, random_value

DUMPS = DATA / "xla"
SAMPLES = SHARED / "xla-samples"
FIXTURES = ["snapshot.pb", "unoptimized.pb", "unoptimized.txt", "framed.pb", "module.hlo.pb.gz"]
ARGUMENTS = {
    "arg0": np.float32([[1, 2, 3], [-4, 5, 6]]),
    "arg1": np.int32([-1, 300, 70000]),
    "arg2": np.array([1, 0, 0, 1, 1, 0, 0, 0, 1], bool),
    "arg3": np.array([-8, 7, -1], ml_dtypes.int4),
}


def opened(data, padding=False):
    return hlo.open_dump(BytesSource(data, "dump"), verify=True, padding=padding)


def build(name, /, **fields):
    return message_class("xla", name)(**fields).SerializeToString()


def literal(value, shape=None):
    return Literal.from_numpy(value, shape).to_proto()


def constant(name, value, **fields):
    return {"name": name, "opcode": "constant", "literal": literal(value), **fields}


def module(*instructions, others=(), **fields):
    """Its instructions get the ids 1, 2, ..., and the last is the root."""
    numbered = [{"id": id, "name": "i"} | instruction for id, instruction in enumerate(instructions, 1)]
    entry = {"name": "main", "instructions": numbered, "root_id": len(numbered)}
    return {"name": "m", "entry_computation_name": "main", "computations": [*others, entry], **fields}


def framed(*arguments, version=0):
    """Each argument is a shape's text and the bytes after its proto."""
    shapes = [(Shape.parse(text).to_bytes(), data) for text, data in arguments]
    bodies = [struct.pack("<Q", len(shape)) + shape + data for shape, data in shapes]
    descriptors = [{"version": version, "argument_size_bytes": len(body)} for body in bodies]
    head = build(
        "HloUnoptimizedSnapshot", hlo_module=module({}), partitions=[{"arguments_descriptors": descriptors}]
    )
    return varint(len(head)) + head + b"".join(bodies)


@pytest.mark.parametrize("name", FIXTURES[:4])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_arguments_in_every_form_under_any_name(name, pack, tmp_path):
    (tmp_path / "renamed").write_bytes(pack((DUMPS / name).read_bytes()))
    with tfless.open(tmp_path / "renamed") as dump:
        assert [key for key in dump if key.startswith("arg")] == list(ARGUMENTS)
        for key, expected in ARGUMENTS.items():
            assert_same(dump[key], expected)
        assert dump.origin("arg1") == "ids"


def test_results_and_where_they_came_from():
    with tfless.open(DUMPS / "snapshot.pb") as dump, np.errstate(invalid="ignore"):
        assert dump.format == "XLA snapshot"
        np.testing.assert_allclose(dump["result0"], np.log(ARGUMENTS["arg0"]), rtol=1e-6)
        assert_same(dump["result1"], np.int32([9, 320, 70030]))
        assert_same(dump["result2"], ~ARGUMENTS["arg2"])
        assert_same(dump["result3"], ARGUMENTS["arg3"][::-1])
        assert dump.origin("result0") == "jit(step)/head/log model.py:4"
        assert dump.origin("result3") == "jit(step)/rev model.py:8"


def test_a_module_has_its_constants():
    assert [array.tolist() for array in tfless.load(DUMPS / "module.hlo.pb.gz").values()] == [[10, 20, 30]]


def test_text_as_an_editor_saves_it():
    text = (DUMPS / "unoptimized.txt").read_bytes().replace(b" {", b": {").replace(b"\n", b"\r\n")
    assert_same(opened(b"\xef\xbb\xbf# a note\r\n" + text)["arg0"], ARGUMENTS["arg0"])


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("%s", "result0"),
        ("result { %s }", "result0"),
        ("arguments { %s }", "arg0"),
        ("partitions { arguments { %s } }", "arg0"),
        ('name: "m" entry_computation_name: "e" computations { name: "e" instructions { %%s } }', "c"),
    ],
)
def test_other_text_messages(text, key):
    text = text.replace("%%s", 'name: "c" opcode: "constant" literal { %s }')
    dump = opened(
        (
            text % "shape { element_type: S32 dimensions: 2 layout { minor_to_major: 0 } } s32s: [7, -1]"
        ).encode()
    )
    assert {name: array.tolist() for name, array in dump.items()} == {key: [7, -1]}


def test_any_nesting_type_and_layout_whole_and_in_slices():
    rng = np.random.default_rng(1)
    shapes = [random_shape(rng, ELEMENT_TYPES) for _ in range(120)]
    values = tuple(random_value(rng, shape) for shape in shapes)
    result = literal(values, Shape.tuple_of(shapes))
    dump = opened(build("HloSnapshot", arguments=result.tuple_literals, result=result))
    expected = named_arrays("arg", values) | named_arrays("result", values)
    assert list(dump) == sorted(expected)
    for arrays in (dump, dump.load(), dump.load(mmap=True)):
        for name, array in expected.items():
            assert_same(arrays[name], array)
    for name, array in expected.items():
        if array.ndim:
            assert_same(dump.lazy(name)[..., 1::2], array[..., 1::2])


@pytest.mark.parametrize("dtype", ["f4", "i8", "bool", "int4"])
def test_large_arrays(dtype, tmp_path):
    array = random_value(np.random.default_rng(2), Shape.array(dtype, (70, 80, 90)))
    by_column = literal(array, Shape.array(dtype, array.shape, (1, 0, 2)))
    source = module(constant("big", array, metadata={"op_name": "weights"}))
    (tmp_path / "dump").write_bytes(build("HloSnapshot", hlo={"hlo_module": source}, result=by_column))
    with tfless.open(tmp_path / "dump") as dump:
        for name in ("big", "result0"):
            assert_same(dump[name], array)
            assert_same(dump.lazy(name)[5:60, 3], array[5:60, 3])
            assert dump.origin(name) == "weights"


def test_keys():
    one = np.int8(1)
    assert list(opened(Literal.from_numpy(one).to_bytes())) == ["result0"]
    with_token = Literal.from_numpy((None, (one, (one,))), "(token[], (s8[], (s8[])))")
    assert list(opened(with_token.to_bytes())) == ["result1.0", "result1.1.0"]
    devices = [{"arguments": [literal((one,))]}] * 2
    assert list(opened(build("HloUnoptimizedSnapshot", partitions=devices))) == [
        "partition0/arg0.0",
        "partition1/arg0.0",
    ]


def test_constants_of_the_same_name_are_all_kept():
    inner = {"name": "body", "instructions": [constant("c", np.int8(3)), constant("c", np.int8(4))]}
    source = module(constant("arg0", np.int8(1)), constant("c", np.int8(2)), others=[inner])
    dump = opened(build("HloSnapshot", hlo={"hlo_module": source}, arguments=[literal(np.int8(0))]))
    assert dict(dump) == {"arg0": 0, "main/arg0": 1, "c": 2, "body/c": 3, "body/c~2": 4}


def test_each_result_of_a_fusion_has_its_own_origin():
    def step(id, opcode, name="", **fields):
        return {"id": id, "name": "i", "opcode": opcode, "metadata": {"op_name": name}, **fields}

    steps = [step(1, "add", "first"), step(2, "negate"), step(3, "tuple", operand_ids=[1, 2])]
    source = module(
        step(1, "fusion", "whole", called_computation_ids=[9]),
        step(2, "get-tuple-element", operand_ids=[1], tuple_index=0),
        step(3, "get-tuple-element", operand_ids=[1], tuple_index=1),
        step(4, "copy", operand_ids=[4]),
        step(5, "tuple", "XLA_Retvals", operand_ids=[2, 3, 4, 99]),
        others=[{"name": "fused", "id": 9, "root_id": 3, "instructions": steps}],
    )
    dump = opened(build("HloSnapshot", hlo={"hlo_module": source}, result=literal((np.int8(0),) * 5)))
    assert list(map(dump.origin, dump)) == ["first", "whole", "", "", ""]


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_dynamic_sizes_and_padding(dtype):
    array = np.array([[1, 2], [3, 4]], dtype)
    sized = literal(array, Shape.array(dtype, (3, 2), (0, 1), (True, False)))
    assert_same(opened(sized.SerializeToString(), padding=True)["result0"], array)

    sized.ClearField("dynamic_sizes")
    data = build("HloSnapshot", arguments=[literal(array)], result=sized)
    dump = opened(data)
    assert_same(dump["arg0"], array)
    assert "real size unknown" in dump.origin("result0")
    for read in (
        dump.load,
        lambda: dump.load(mmap=True),
        lambda: dump.get("result0"),
        lambda: dump.lazy("result0")[0],
    ):
        with pytest.raises(DataLossError, match=r"tensor 'result0'.*padding=True"):
            read()
    assert opened(data, padding=True)["result0"].tolist() == [[1, 2], [3, 4], [0, 0]]


def test_framed_tuples_layouts_and_dynamic_sizes():
    dump = opened(
        framed(
            ("(u2[5], (s16[2,2]{0,1}), s4[0])", b"\xe4\x01" + struct.pack("<4h", 1, 3, 2, -4)),
            ("s32[<=3]", struct.pack("<4i", 2, 7, 8, 999)),
        )
    )
    found = {name: array.tolist() for name, array in dump.items()}
    assert found == {"arg0.0": [0, 1, 2, 3, 1], "arg0.1.0": [[1, 2], [3, -4]], "arg0.2": [], "arg1": [7, 8]}


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (framed(("s16[2]", b"abc")), DataLossError, "'arg0': its shape needs more"),
        (framed(("s16[1]", b"abc")), DataLossError, "1 bytes more"),
        (framed(("s16[1]", b"ab")) + b"c", DataLossError, "follow the last argument"),
        (framed(("u8[<=1]", b"\2\0\0\0a")), DataLossError, "do not fit"),
        (framed(("f6e3m2fn[1]", b"a")), UnimplementedError, "F6E3M2FN"),
        (framed(("u8[1]", b"a"), version=1), UnimplementedError, "format 1"),
        (
            build("HloSnapshot", arguments=[{"shape": {"element_type": 60}}]),
            UnimplementedError,
            "'arg0'.* 60",
        ),
        (b"\x0a\x01a", DataLossError, "not an XLA"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_opened(data, error, message):
    with pytest.raises(error, match=f"^dump: .*{message}"):
        opened(data)


@pytest.mark.parametrize("fields", [{"f32s": [1, 2, 3]}, {"s32s": [300]}, {"s32s": [1, 2, 3]}])
def test_a_wrong_element_count(fields):
    shape = Shape.parse(next(iter(fields))[:3] + "[2]").to_proto()
    with pytest.raises(
        DataLossError, match=r"^dump: tensor 'arg0': .32\[2\] has 2 elements, but .* holds [13]$"
    ):
        opened(build("HloSnapshot", arguments=[{"shape": shape, **fields}])).load()


@pytest.mark.parametrize("name", FIXTURES)
def test_a_cut_file_is_explained(name):
    data = (DUMPS / name).read_bytes()
    for size in [*range(250, len(data) - 2, len(data) // 40), len(data) - 2]:
        assert hlo.recognise(BytesSource(data[:size]))
        with pytest.raises(TruncatedError, match=r"^dump: .*truncated"):
            opened(data[:size])


def test_a_cut_between_arguments_is_noticed():
    snapshot = message_class("xla", "HloSnapshot").FromString((DUMPS / "snapshot.pb").read_bytes())
    snapshot.ClearField("result")
    del snapshot.arguments[2:]
    with pytest.raises(TruncatedError, match="after 2 of the module's 4 arguments"):
        opened(snapshot.SerializeToString())


@pytest.mark.parametrize("name", FIXTURES)
def test_no_damage_is_a_traceback(name):
    rng = np.random.default_rng(3)
    data = (DUMPS / name).read_bytes()
    for at, byte in zip(rng.integers(len(data), size=150), rng.bytes(150), strict=True):
        damaged = data[:at] + bytes([byte]) + data[at + 1 :]
        hlo.recognise(BytesSource(damaged))
        with contextlib.suppress(Error):
            dump = opened(damaged)
            list(map(dump.origin, dump.load()))


def test_the_limit_on_unzipping(monkeypatch):
    monkeypatch.setattr("tfless.formats.hlo.file.MAX_UNZIPPED_BYTES", 100)
    with pytest.raises(ResourceExhaustedError, match="gunzip"):
        tfless.open(DUMPS / "module.hlo.pb.gz")


def test_no_other_file_is_claimed():
    files = [path for folder in (DATA, CORPUS) for path in folder.rglob("*") if path.is_file()]
    for path in files:
        is_dump = path.parent == DUMPS or path.parent.name.startswith("xla-")
        assert hlo.recognise(BytesSource(path.read_bytes())) == is_dump, path
    assert not any(
        hlo.recognise(BytesSource(data)) for data in (b"", b"\x1f\x8b", b"\x1f\x8b" + b"?" * 20, b"\x0a")
    )


def test_a_folder(tmp_path, cli):
    shutil.copytree(DUMPS / "unrelated", tmp_path, dirs_exist_ok=True)
    shutil.copy(DUMPS / "snapshot.pb", tmp_path)
    assert "result0" in tfless.load(tmp_path)
    shutil.copy(DUMPS / "framed.pb", tmp_path)
    outcome = cli("ls", tmp_path)
    listing = outcome.out + outcome.err
    assert "snapshot.pb" in listing and "framed.pb" in listing and "report" not in listing


def test_ls_shows_origins_without_numpy():
    program = "import sys; from tfless.cli import main; main(sys.argv[1:]); print('numpy' in sys.modules)"
    lines = run_python("-c", program, "ls", DUMPS / "snapshot.pb").stdout.splitlines()
    assert any("result0" in line and "jit(step)/head/log model.py:4" in line for line in lines)
    assert lines[-1] == "False"


def test_the_commands_work_on_dumps(cli, tmp_path):
    stats = cli("stats", DUMPS / "snapshot.pb")
    assert stats.status == 1 and "result0" in stats.out
    assert cli("stats", DUMPS / "framed.pb").status == 0
    assert cli("diff", DUMPS / "framed.pb", DUMPS / "unoptimized.txt").status == 0
    assert cli("diff", DUMPS / "framed.pb", DUMPS / "snapshot.pb").status == 1
    assert "70030" in cli("show", DUMPS / "snapshot.pb", "result1").out
    assert cli("verify", DUMPS / "snapshot.pb").status == 0
    assert cli("convert", DUMPS / "framed.pb", tmp_path / "out.npz", "--include", "arg[012]").status == 0
    assert_same(np.load(tmp_path / "out.npz")["arg0"], ARGUMENTS["arg0"])


@needs_shared
@pytest.mark.parametrize(
    "path", sorted(SAMPLES.glob("*/*snapshot.*")) + sorted(SAMPLES.glob("*/module.pb")), ids=str
)
def test_samples_from_jax_and_tensorflow(path):
    if path.parent.name == "text_constants" and not hasattr(ml_dtypes, "uint1"):
        pytest.skip("this ml_dtypes has no uint1")
    if path.with_name("expected.npz").exists():
        expected = dict(np.load(path.with_name("expected.npz")))
    else:
        entries = json.loads(path.with_name("expected.json").read_text()).items()
        expected = {
            k: np.frombuffer(bytes.fromhex(v["hex"]), v["dtype"]).reshape(v["shape"]) for k, v in entries
        }
    with tfless.open(path, padding=True) as dump:
        for name, array in expected.items():
            name = {"const_matrix": "constant.2", "const_bias": "constant.3"}.get(name, name)
            assert_same(dump[name][: len(array)] if "padded" in dump.origin(name) else dump[name], array)


@needs_shared
def test_an_old_dump_with_lost_sizes(cli):
    path = SAMPLES / "tf213_dynamic/hlo_snapshot.pb"
    assert "Unique model.py:10 [padded" in cli("ls", path).out
    refused = cli("show", path, "result0")
    assert (refused.status, refused.out) == (2, "") and "--padding" in refused.err
    assert cli("show", path, "result0", "--padding").status == 0


@needs_shared
@pytest.mark.parametrize(
    ("specimen", "name", "values"),
    [
        ("xla-hlo-proto-programl", "constant.12", -np.inf),
        ("xla-literals-pbtxt", "arg0", np.float32([[0.1, 0.2], [0.3, 0.4]]).tolist()),
        ("xla-snapshot-binary", "arg1", [[0], [7], [-5]]),
        ("xla-unoptimized-snapshot-pbtxt", "partition1/arg0", [[4], [5], [6], [7]]),
    ],
)
def test_public_files(specimen, name, values):
    assert tfless.load(CORPUS / specimen)[name].tolist() == values


def test_constants_are_not_paired_by_compiler_number():
    def program(*constants):
        steps = []
        for name, value, op_name in constants:
            user = {"opcode": "add", "operand_ids": [len(steps) + 1], "metadata": {"op_name": op_name}}
            steps += [constant(name, np.float32(value)), {"name": f"use{len(steps)}", **user}]
        return opened(build("HloModuleProto", **module(*steps)))

    old = program(("constant.1", 1, "f/shift"), ("constant.2", 2, "f/bias"))
    assert tfless.diff(old, program(("constant.2", 1, "f/shift"), ("constant.3", 2, "f/bias"))).same
    new = program(("constant.1", 9, "f/other"), ("constant.2", 1, "f/shift"), ("constant.3", 5, "f/bias"))
    found = [(it.name, it.kind, it.max_abs) for it in tfless.diff(old, new).differences]
    assert found == [("constant.1", "added", None), ("constant.2", "changed", 3)]


@pytest.mark.parametrize(
    "times",
    [[1, 3, 5, 2, 4, 6], [9, 8, 7, 3, 2, 1], [4, 5, 6, 1, 2, 3]],
    ids=["as written", "copied", "copied by name"],
)
def test_stats_of_a_dump_folder(tmp_path, cli, times):
    names = [f"module_0002.step.snapshot.{number}.pb" for number in (-10, -9, -8)]
    names += [f"module_0001.log.snapshot.{number}.pb" for number in (2**31 - 2, 2**31 - 1, -(2**31))]
    values = [(1, 1), (1, np.nan), (np.nan, np.nan), (1, 1), (np.nan, np.nan), (np.nan, np.nan)]
    program = {"hlo_module": module(constant("constant.1", np.float32(np.nan)))}
    for name, (given, result), seconds in zip(names, values, times, strict=True):
        fields = {"arguments": [literal(np.float32(given))], "result": literal(np.float32(result))}
        (tmp_path / name).write_bytes(build("HloSnapshot", hlo=program, **fields))
        os.utime(tmp_path / name, (seconds, seconds))
    outcome = cli("stats", tmp_path)
    assert (
        outcome.status == 1 and f"The first with a NaN is {tmp_path / names[1]}, in 'result0'." in outcome.out
    )
    order = [0, 3, 1, 4, 2, 5] if times[0] == 1 else [3, 4, 5, 0, 1, 2]
    assert list(tfless.stats(tmp_path, ["result0"])) == [f"{names[index]}/result0" for index in order]


def test_stats_does_not_look_for_each_snapshot_again(tmp_path, monkeypatch):
    for number in range(3):
        (tmp_path / f"module_0.snapshot.{number}.pb").write_bytes((DUMPS / "snapshot.pb").read_bytes())
    monkeypatch.delattr(tfless.locate, "find")
    assert len(tfless.stats(tmp_path, ["result0"])) == 3


def test_many_results_of_one_long_chain_cost_one_walk(monkeypatch):
    steps = [{"name": "p", "opcode": "parameter", "metadata": {"op_name": "x"}}]
    steps += [{"name": f"c{at}", "opcode": "copy", "operand_ids": [at]} for at in range(1, 1000)]
    steps += [{"name": "t", "opcode": "tuple", "operand_ids": [1000] * 100}]
    result = literal((np.float32(1),) * 100)
    file = opened(build("HloSnapshot", hlo={"hlo_module": module(*steps)}, result=result))
    looks, instruction = [], Computation.instruction
    monkeypatch.setattr(Computation, "instruction", lambda *args: looks.append(1) or instruction(*args))
    assert set(map(file.origin, file)) == {"x"} and len(looks) < 2000
