import os

import ml_dtypes
import numpy as np
import pytest

import tfless
from tfless import errors

from builders import CHECKPOINTS, bundle, patch
from samples import assert_same, same
from support import ROOT

GPT = ROOT / "examples/tiny-gpt"
GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def test_filters_and_renames():
    view = tfless.edit(
        GPT,
        include=["wte", "wpe"],
        exclude="Adam|Average",
        rename=[(r"model/(w.e)", r"\1.weight"), ("wte", "tokens")],
    )
    original = tfless.load(GPT)
    assert_same(view, {"tokens.weight": original["model/wte"], "wpe.weight": original["model/wpe"]})


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"include": "model/wtf"}, "matches no tensor. Did you mean 'model/wte'"),
        ({"exclude": ["Adam", "nothing"]}, "'nothing' matches no tensor"),
        ({"rename": {"nothing": "x"}}, "matches no tensor"),
        ({"rename": {"w.e": "w"}}, "both 'model/wpe' and 'model/wte'"),
        ({"rename": {"wte": r"\3"}}, "not a valid replacement"),
        ({"include": "*Adam"}, "not a regular expression"),
        ({"exclude": "."}, "leave no tensors"),
        ({"replace": {"model/wtf": 1}}, "no such tensor"),
        ({"cast": "int8"}, "float types are"),
        ({"names": "pretty"}, "'variable'"),
    ],
)
def test_mistakes(edits, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        tfless.edit(GPT, **edits)


def test_drop_optimizer_and_use_ema():
    original = tfless.load(GPT)
    assert list(tfless.edit(GPT, drop_optimizer=True)) == [
        name for name in original if "Adam" not in name and "power" not in name
    ]
    suffix = "/ExponentialMovingAverage"
    expected = {name.removesuffix(suffix): array for name, array in original.items() if name.endswith(suffix)}
    assert not same(expected["model/wte"], original["model/wte"])
    assert_same(tfless.edit(GPT, drop_optimizer=True, use_ema=True), expected | {"global_step": np.array(10)})
    assert same(tfless.edit(GPT, use_ema=True, include="wte$")["model/wte"], expected["model/wte"])
    with pytest.raises(errors.InvalidArgumentError, match="no weight has a moving-average"):
        tfless.edit(CHECKPOINTS / "objects", use_ema=True)


def test_two_averages_of_one_weight(tmp_path):
    model = bundle(tmp_path / "m", {"w": np.array(0), "w/EMA": np.array(1), "w/EMA_1": np.array(2)})
    with pytest.raises(errors.InvalidArgumentError, match="several moving averages"):
        tfless.edit(model, use_ema=True)
    assert tfless.edit(model, use_ema=True, exclude="EMA$")["w"] == 2


def test_keras_averages_survive_dropping_the_optimizer(tmp_path):
    original = tfless.edit(CHECKPOINTS / "keras", names="variable")
    tfless.convert(CHECKPOINTS / "keras", tmp_path / "slim", drop_optimizer=True)
    final = tfless.edit(tmp_path / "slim", names="variable", use_ema=True)
    assert [name for name in final if name != GRAPH] == [name for name in original if name.startswith("net/")]
    assert same(final["net/hidden/kernel"], original["adam/net_hidden_kernel_average"])
    assert same(final["net/norm/moving_mean"], original["net/norm/moving_mean"])


def test_readable_names_are_unique():
    by_path = set(tfless.edit(CHECKPOINTS / "objects", names="path"))
    assert {
        "net/kernel",
        "net/kernel/optimizer/m",
        "net/layers/1",
        "net/odd/a/b.c",
        "net/table/table-keys",
    } < by_path
    by_variable = set(tfless.edit(CHECKPOINTS / "objects", names="variable"))
    assert {"kernel", "odd", "net/layers/0", "net/layers/1"} < by_variable
    assert len(by_path) == len(by_variable) == len(tfless.open(CHECKPOINTS / "objects"))


def test_replace_and_transform(tmp_path):
    edits = {"replace": {"global_step": 0}, "transform": {"^model/wte": np.transpose}, "cast": "float64"}
    tfless.save(tmp_path / "a.npz", tfless.edit(GPT, **edits))
    saved = np.load(tmp_path / "a.npz")
    assert same(saved["model/wte"], tfless.load(GPT)["model/wte"].T.astype(np.float64))
    assert same(saved["global_step"], np.array(0))


def test_edits_are_lazy(tmp_path):
    model = bundle(tmp_path / "m", {"a": np.ones(3)})
    os.remove(f"{model}.data-00000-of-00001")
    assert tfless.edit(model, rename={"a": "b"}, cast="bfloat16").info("b").nbytes == 6


def graph_of(path):
    graph = tfless.open(path).object_graph()
    return graph, sorted(
        key for node in graph.nodes for attribute in node.attributes for key in graph.keys_of(attribute)
    )


@pytest.mark.parametrize(
    "edits",
    [
        {"include": "layers/1"},
        {"exclude": "CHECKPOINTABLE|odd"},
        {"drop_optimizer": True},
        {"rename": {"^net/": "body/"}},
        {},
    ],
    ids=str,
)
def test_the_object_graph_follows(tmp_path, edits):
    saved = tfless.convert(CHECKPOINTS / "objects", tmp_path / "m", **edits)
    graph, keys = graph_of(tmp_path / "m")
    assert keys == [name for name in saved.names if name != GRAPH]
    assert all(graph.keys_of(attribute) for node in graph.nodes for attribute in node.attributes)
    assert ("optimizer" in graph.children[0]) == any(key.startswith("optimizer") for key in keys)


@pytest.mark.parametrize(
    ("edits", "note"),
    [
        ({"rename": {"^net/": "body/"}}, "matches by object path"),
        ({"names": "path"}, "cannot use"),
        ({"exclude": "table-keys"}, "cannot use 'net/table/.ATTRIBUTES/table-values'"),
        ({"include": "kernel"}, "save_counter"),
        ({"cast": "float16"}, "casts and reshapes nothing"),
    ],
)
def test_notes_on_a_tf2_restore(tmp_path, edits, note):
    assert note in " ".join(tfless.convert(CHECKPOINTS / "objects", tmp_path / "m", **edits).notes)


@pytest.mark.parametrize(
    ("target", "value", "message"),
    [
        ("float8_e4m3fn", 1000, "size 1000"),
        ("float4_e2m1fn", -7, "size 7"),
        ("float16", 1e5, "65504"),
        ("float32", 1e39, "size 1e"),
        ("float8_e4m3fn", np.inf, "infinities"),
        ("float4_e2m1fn", np.nan, "NaNs"),
    ],
)
@pytest.mark.parametrize("dry_run", [False, True])
def test_a_cast_that_would_lose_a_value(tmp_path, target, value, message, dry_run):
    model = bundle(
        tmp_path / "in/m", {"w": np.array([1.0, value, np.nan if target != "float4_e2m1fn" else 0])}
    )
    with pytest.raises(errors.InvalidArgumentError, match=rf"'w'.*{message}"):
        tfless.convert(model, tmp_path / "m", cast=target, dry_run=dry_run)
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize("target", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_a_cast_counts_what_it_flushes(tmp_path, target):
    tiny = float(ml_dtypes.finfo(target).smallest_subnormal)
    values = np.tile(np.float32([0, -0.0, tiny / 2, -tiny / 4, tiny * 0.75, np.nan, -np.inf, 3]), 200_000)
    saved = tfless.convert(
        bundle(tmp_path / "m", {"w": values, "n": np.array(2**60), "s": np.float32(2)[...]}),
        tmp_path / "out",
        cast=target,
    )
    assert saved.flushed == {"w": 400_000}
    assert_same(
        tfless.load(tmp_path / "out"),
        {"w": values.astype(target), "n": np.array(2**60), "s": np.array(2, target)},
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: tfless.load(GPT, names=5),
        lambda: tfless.stats(GPT, names=[["a"]]),
        lambda: tfless.edit(GPT, include=5),
        lambda: tfless.edit(GPT, rename=("model", "net")),
        lambda: tfless.edit(GPT, rename={"model": 5}),
        lambda: tfless.edit(GPT, transform={"model/wte": 5}),
        lambda: tfless.diff(GPT, GPT, atol="1"),
        lambda: tfless.convert(GPT, "out", max_shard_size="1GB", dry_run=True),
    ],
)
def test_arguments_of_the_wrong_type(call):
    with pytest.raises(tfless.Error):
        call()


def test_opening_options_reach_the_source(tmp_path):
    model = bundle(tmp_path / "m", {"a": np.uint8([1])})
    patch(f"{model}.data-00000-of-00001", 0, 2)
    tfless.convert(model, tmp_path / "a.npz", verify=False)
    tfless.average([{"a": np.uint8([0])}, model], tmp_path / "b.npz", verify=False)
    found = tfless.edit(model, verify=False), np.load(tmp_path / "a.npz"), np.load(tmp_path / "b.npz")
    assert [tensors["a"][0] for tensors in found] == [3, 3, 3]


@pytest.mark.parametrize(
    ("edits", "is_noted"),
    [
        ({"exclude": "^opt/"}, True),
        ({"include": "^model/"}, True),
        ({"exclude": "^opt/", "names": "path"}, False),
        ({"exclude": "^opt/_variables/"}, False),
    ],
)
def test_filters_keep_the_weights_that_keras_keys_under_its_optimizer(edits, is_noted):
    with tfless.edit(CHECKPOINTS / "keras", **edits) as view:
        assert any("keyed under another object" in note for note in view.notes()) == is_noted
        assert view.source.roles.expected_keys and view.source.roles.expected_keys.keys() <= view.kept.keys()


def test_such_a_weight_can_still_be_excluded_by_its_key():
    with tfless.edit(CHECKPOINTS / "keras", exclude="^opt/_trainable_variables/0/") as view:
        assert len(view) == len(view.source) - 1
