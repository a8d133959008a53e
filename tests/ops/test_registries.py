from itertools import pairwise
from pathlib import Path

import pytest

from tfless import errors, ops
from tfless.ops.registries import signature_only

from support import run_python

ZERO_OUT = ops.define_op("ZeroOut", inputs=["x: T"], outputs=["y: T"], attrs=["T: {int32, float}"])


def test_every_minor_release_is_there():
    newest = int(ops.releases()[-1].removeprefix("2."))
    assert newest >= 22
    assert ops.releases() == [f"1.{n}" for n in range(12, 16)] + [f"2.{n}" for n in range(newest + 1)]
    assert ops.registry() is ops.registry(ops.releases()[-1])


@pytest.mark.parametrize(
    ("release", "count", "graph_def_version"), [("1.15", 1393, 134), ("2.4", 1553, 561), ("2.13", 1850, 1482)]
)
def test_releases(release, count, graph_def_version):
    registry = ops.registry(release)
    assert (registry.release, len(registry), registry.graph_def_version) == (
        release,
        count,
        graph_def_version,
    )
    assert list(registry) == sorted(registry) == [op.name for op in registry.values()]


def test_the_data_is_small_shared_and_free_of_prose():
    assert Path(ops.__file__).with_name("registry.pb.gz").stat().st_size < 1_000_000
    assert ops.registry("2.4")["NoOp"] is ops.registry("2.5")["NoOp"]
    distinct = {id(op): op for release in ops.releases() for op in ops.registry(release).values()}
    assert all(ops.OpDef.FromString(signature_only(op)) == op for op in distinct.values())
    assert not ops.registry()["TensorArrayV2"].deprecation.explanation


@pytest.mark.parametrize("spelling", ["2.10", "2.10.0", "v2.10.1", " 2.10.0-rc1 ", "2.10.*"])
def test_spellings_of_a_release(spelling):
    assert ops.registry(spelling).version == "2.10.1"


def test_unknown_releases():
    with pytest.raises(errors.InvalidArgumentError, match=r"known are 1\.12 to 2\."):
        ops.registry("1.4")
    with pytest.raises(errors.InvalidTypeError, match="string"):
        ops.registry(2.10)


def test_a_missing_op_says_where_or_what_else():
    with pytest.raises(errors.OpNotFoundError, match=r"It is in 1\.12 to 2\.4\."):
        ops.registry()["Rpc"]
    with pytest.raises(KeyError, match="Did you mean 'Conv2D'"):
        ops.registry()["conv2d"]
    assert ops.registry().get("Rpc") is None
    assert "Rpc" not in ops.registry()


def test_release_ranges():
    assert ops.release_ranges(["1.15", "2.0", "2.1", "2.9"]) == "1.15 to 2.1, 2.9"


def test_custom_ops_in_each_form():
    op_list = ops.OpList(op=[ZERO_OUT])
    for source in (ZERO_OUT, op_list, op_list.SerializeToString(), str(op_list)):
        extended = ops.registry("2.4").with_ops(source)
        assert extended["ZeroOut"] == ZERO_OUT
        assert list(extended) == sorted([*ops.registry("2.4"), "ZeroOut"])
        assert ops.ApiInfo.from_op("ZeroOut", extended).bind([1]).output_dtypes == ["int32"]
    assert "ZeroOut" not in ops.registry("2.4")


def test_redefining_an_op_must_be_asked_for():
    other = ops.define_op("NoOp", attrs=["a: int"])
    with pytest.raises(errors.InvalidArgumentError, match="replace=True"):
        ops.registry().with_ops(other)
    assert ops.registry().with_ops(other, replace=True)["NoOp"] == other
    assert ops.registry().with_ops("op { name: 'NoOp' summary: 'Alike but for prose.' }")["NoOp"].summary


def test_a_bad_op_list():
    with pytest.raises(errors.InvalidArgumentError, match="exactly one of"):
        ops.registry().with_ops("op { name: 'Op' input_arg { name: 'x' } }")
    with pytest.raises(errors.InvalidArgumentError, match="not the text of"):
        ops.registry().with_ops("ops.pbtxt")


def test_history():
    assert ops.history("Rpc") == [("2.5", "removed")]
    assert ops.history("NoOp") == []
    assert ("2.16", "attribute grad_a added: bool = False") in ops.history("MatMul")
    assert ("1.14", "attribute padding now also allows 'EXPLICIT'") in ops.history("Conv2D")


def test_history_misses_no_change_of_signature():
    def essence(op):
        attrs = [
            (
                a.name,
                a.type,
                a.default_value,
                a.has_minimum,
                a.minimum,
                {*a.allowed_values.list.type, *a.allowed_values.list.s},
            )
            for a in op.attr
        ]
        args = [
            (a.name, a.type, a.type_attr, a.number_attr, a.type_list_attr)
            for a in (*op.input_arg, *op.output_arg)
        ]
        flags = [field.name for field, value in op.ListFields() if value is True]
        return attrs, args, flags, op.deprecation.version

    registries = list(map(ops.registry, ops.releases()))
    for name in ops.registry("1.15"):
        changed = {
            new.release
            for old, new in pairwise(registries)
            if old.get(name) is not new.get(name)
            if name not in old or name not in new or essence(old[name]) != essence(new[name])
        }
        assert {change.release for change in ops.history(name)} == changed, name


def test_numpy_loads_only_for_an_array():
    script = """
import sys
from tfless import ops
from tfless.cli import main
main(["op", "LeakyRelu"])
x = ops.TensorRef("x", "bfloat16")
call = ops.ApiInfo.from_op("Conv2D").bind(x, x, [1, 1, 1, 1], "SAME")
call.to_node_def(), call.attrs, call.outputs, ops.convert_attr([1, None], "shape")
assert not {"numpy", "ml_dtypes"} & set(sys.modules)
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr
