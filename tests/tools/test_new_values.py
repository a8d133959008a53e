import os
import pickle

import numpy as np
import pytest

import tfless
from tfless import errors
from tfless.tools import new_values

from builders import CHECKPOINTS
from samples import assert_same, same
from support import ROOT

GPT = ROOT / "examples/tiny-gpt"
WPE = "model/wpe"
AVERAGE = "/ExponentialMovingAverage"


def test_another_shape_needs_resize():
    with pytest.raises(errors.InvalidArgumentError, match=r"\[16, 8\].*\[8, 16\].*transposed.*--resize"):
        tfless.edit(GPT, replace={WPE: np.zeros((8, 16), np.float32)}, drop_optimizer=True)


@pytest.mark.parametrize(
    ("edits", "stale"),
    [
        ({"replace": {WPE: np.zeros((20, 8))}, "resize": True}, "'model/wpe/Adam', 'model/wpe/Adam_1'\\."),
        ({"transform": {WPE: np.transpose}, "drop_optimizer": True}, f"one: '{WPE}{AVERAGE}'\\."),
    ],
)
def test_state_in_the_old_shape_is_named(edits, stale):
    with pytest.raises(errors.InvalidArgumentError, match=stale):
        tfless.edit(GPT, **edits)


def test_keras_slots_in_the_old_shape_are_named():
    with pytest.raises(errors.InvalidArgumentError, match="net_hidden_kernel_momentum"):
        tfless.edit(CHECKPOINTS / "keras", names="variable", transform={"net/hidden/kernel": np.ravel})


def test_a_dry_run_shows_the_shape_and_the_cast(cli, tmp_path):
    np.savez(tmp_path / "new.npz", **{WPE: np.full((20, 8), 0.1)})
    flags = ["--values-from", tmp_path / "new.npz", "--resize", "--drop-optimizer"]
    shown = cli("convert", GPT, tmp_path / "m", *flags, "--dry-run").out
    assert "shape [16, 8] to [20, 8], given as float64 and cast to float32" in shown
    assert os.listdir(tmp_path) == ["new.npz"]
    cli("convert", GPT, tmp_path / "m", *flags)
    expected = dict.fromkeys([WPE, WPE + AVERAGE], np.full((20, 8), 0.1, np.float32))
    assert_same(tfless.load(tmp_path / "m", expected), expected)


def test_an_average_that_is_given_keeps_its_own_value():
    view = tfless.edit(GPT, replace={WPE: np.zeros((16, 8)), WPE + AVERAGE: np.ones((16, 8))})
    assert (view[WPE].max(), view[WPE + AVERAGE].min()) == (0, 1)


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (np.float16(0), np.float32(1e6), "65504"),
        (np.int32(0), 2**40, "do not all fit"),
        (np.uint64(0), np.int64(-1), "do not all fit"),
        (np.int64(0), 1.5, "it is int64, but its new value is float64"),
        (np.float32(0), np.int8(1), "it is float32, but its new value is int8"),
        (np.float32(0), "text", "new value is string"),
        (np.complex64(0), 1e300j, "do not all fit"),
    ],
)
def test_a_value_that_does_not_fit_the_dtype(tmp_path, old, new, message, dry_run):
    with pytest.raises(errors.InvalidArgumentError, match=f"'w'.*{message}"):
        tfless.convert({"w": old}, tmp_path / "m", replace={"w": new}, dry_run=dry_run)
    assert not os.listdir(tmp_path)


def test_python_numbers_take_the_dtype():
    old = {"f": np.float32([0, 0]), "i": np.int32(0)}
    assert_same(
        tfless.edit(old, replace={"f": [1, 2], "i": 7}), {"f": np.float32([1, 2]), "i": np.array(7, np.int32)}
    )


@pytest.mark.parametrize("naming", ["key", "path", "variable"])
def test_values_go_back_under_the_original_keys(tmp_path, naming):
    source = CHECKPOINTS / "keras"
    result = tfless.convert(source, tmp_path / "m", names=naming, replace={"net/hidden/bias": [1, 2, 3, 4]})
    assert result.names == list(tfless.open(source))
    assert all(change.name == change.source for change in result.changes)
    assert tfless.edit(tmp_path / "m", names="variable")["net/hidden/bias"].tolist() == [1, 2, 3, 4]


def test_an_export_keeps_the_names_that_were_asked_for(tmp_path):
    edits = {"names": "variable", "replace": {"net/hidden/bias": [1, 2, 3, 4]}}
    tfless.convert(CHECKPOINTS / "keras", tmp_path / "a.npz", **edits)
    assert np.load(tmp_path / "a.npz")["net/hidden/bias"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_transforms_take_names_and_patterns_in_turn(tmp_path, monkeypatch, room):
    def double_in_place(array):
        array *= 2
        return array

    monkeypatch.setattr(new_values, "_KEPT_TRANSFORM_BYTES", room)
    source = {"a/k": np.ones((2, 3)), "b/k": np.ones((1, 2)), "b/k2": np.ones(2)}
    view = tfless.edit(source, transform={"k$": np.transpose, "b/k": double_in_place}, cast="float16")
    tfless.save(tmp_path / "m", view)
    expected = {"a/k": np.ones((3, 2), "e"), "b/k": np.full((2, 1), 2, "e"), "b/k2": np.ones(2, "e")}
    assert_same(tfless.load(tmp_path / "m"), expected)
    assert source["b/k"].max() == 1


def test_renaming_by_function():
    assert list(tfless.edit({"a": 1, "b": 2}, rename=str.upper)) == ["A", "B"]
    assert list(tfless.edit({"a": 1}, rename=[str.upper, ("A", "x")])) == ["x"]
    with pytest.raises(errors.InvalidTypeError, match="gave None"):
        tfless.edit({"a": 1}, rename={}.get)
    with pytest.raises(errors.InvalidArgumentError, match="both 'a' and 'b'"):
        tfless.edit({"a": 1, "b": 2}, rename=lambda name: "x")


def test_adding_a_file(cli, tmp_path):
    tfless.save(tmp_path / "head.npz", {"w": np.ones(2), "w/Adam": np.ones(2)})
    tfless.save(tmp_path / "body", {"w": np.zeros(2)})
    command = ["convert", tmp_path / "body", tmp_path / "all.npz", "--add", tmp_path / "head.npz"]
    clash = cli(*command)
    assert (clash.status, "are taken: 'w'" in clash.err) == (2, True)
    assert cli(*command, "--rename", "^", "body/", "--drop-optimizer", "--cast", "float16").status == 0
    assert_same(tfless.load(tmp_path / "all.npz"), {"body/w": np.zeros(2, "e"), "w": np.ones(2, "e")})


def test_a_tf2_restore_is_said_to_ignore_added_tensors(tmp_path):
    result = tfless.convert(CHECKPOINTS / "objects", tmp_path / "m", add={"extra": 1})
    assert "ignores 'extra'" in " ".join(result.notes)
    assert [(change.source, change.name) for change in result.changes] == [(None, "extra")]


def test_a_derived_tensor_reads_nothing_until_it_is_read(tmp_path, fetched):
    values = np.arange(3_000_000, dtype=np.float32).reshape(1000, -1)
    tfless.save(tmp_path / "m", {"a": values, "b": values[::-1]})
    sizes = []

    def add(first, second):
        sizes.append(first.size)
        return first + second

    with tfless.open(tmp_path / "m") as file:
        total = tfless.derive(
            add, [file.lazy("a"), file.lazy("b")], shape=values.shape, dtype="float32", elementwise=True
        )
        view = tfless.edit(file, exclude="b", add={"sum": total})
        assert (view.info("sum").shape, sizes, fetched) == (values.shape, [], [])
        tfless.save(tmp_path / "a.npz", view)
    assert max(sizes) < values.size == sum(sizes)
    assert same(np.load(tmp_path / "a.npz")["sum"], values + values[::-1])


def test_a_derived_tensor_must_be_as_stated():
    with pytest.raises(errors.InvalidArgumentError, match=r"float64 \[2\], but stated to be float64 \[3\]"):
        tfless.derive(np.negative, [np.ones(2)], shape=[3], dtype="float64")[...]


def test_a_view_with_every_edit_pickles():
    edits = {"replace": {"net/hidden/bias": [1, 2, 3, 4]}, "transform": {"hidden/kernel": np.negative}}
    view = tfless.edit(CHECKPOINTS / "keras", names="variable", add={"x": 1.0}, cast="float16", **edits)
    assert_same(dict(pickle.loads(pickle.dumps(view))), dict(view))


@pytest.mark.parametrize(
    "call",
    [
        lambda out: tfless.convert(tfless.open(GPT), out, cats="float16"),
        lambda out: tfless.edit({"a": 1}, exlude="a"),
        lambda out: tfless.average([{"a": 1}, {"a": 2}], out, overwite=True),
    ],
)
def test_a_misspelt_keyword(tmp_path, call):
    with pytest.raises(TypeError, match="unexpected keyword"):
        call(tmp_path / "m")


def test_a_value_for_a_tensor_that_is_dropped():
    with pytest.raises(errors.InvalidArgumentError, match="another edit drops it"):
        tfless.edit(GPT, drop_optimizer=True, replace={"beta1_power": 0.9})


@pytest.mark.parametrize("naming", ["key", "variable"])
@pytest.mark.parametrize("giver", ["keras2-weights.h5", "keras2.h5", "keras2-saved-model"])
def test_values_from_another_kind_of_model(giver, naming):
    models = ROOT / "tests/data/keras"
    view = tfless.edit(models / "keras3.keras", names=naming, drop_optimizer=True, replace=models / giver)
    given = tfless.edit(models / giver, names="variable")
    weights = {
        name: label.variable for name, label in view.labels().items() if view.info(name).role == "weight"
    }
    assert len(weights) > 5
    assert all(same(view[name], given[variable]) for name, variable in weights.items())
    if giver != "keras2-weights.h5":
        kernel = "head/kernel"
        swapped = tfless.edit(view, names="variable", use_ema=True)[kernel]
        assert same(swapped, tfless.edit(given, use_ema=True)[kernel])


def test_an_average_is_transformed_with_its_weight():
    source = {"w": np.float32([1, 2]), "w/ExponentialMovingAverage": np.float32([3, 4])}
    with tfless.edit(source, transform={"w": np.negative}) as view:
        assert tfless.edit(view, use_ema=True)["w"].tolist() == [-3, -4]
    with tfless.edit(source, transform={"^w": np.negative}) as view:
        assert view["w/ExponentialMovingAverage"].tolist() == [-3, -4]


@pytest.mark.parametrize("edits", [{"replace": {"w": [5, 6]}}, {"transform": {"w": np.negative}}])
def test_a_copy_that_may_be_an_average_is_not_left_behind(edits):
    source = {name: np.float32([1, 2]) for name in ("w", "w/slow", "v", "v/slow")}
    with pytest.raises(errors.InvalidArgumentError, match=r"may be moving averages.*'w/slow'"):
        tfless.edit(source, **edits)
    assert list(tfless.edit(source, exclude="w/slow", **edits)) == ["v", "v/slow", "w"]
    assert tfless.edit(source, replace={"w": [5, 6], "w/slow": [7, 8]})["w/slow"].tolist() == [7, 8]
