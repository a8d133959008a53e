import shutil

import numpy as np
import pytest

import tfless
from tfless import errors

from samples import assert_same, same
from support import DATA

TRAINING = DATA / "training"
GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


@pytest.fixture
def without_meta(tmp_path):
    shutil.copytree(TRAINING, tmp_path / "run", ignore=shutil.ignore_patterns("*.meta"))
    return tmp_path / "run/named"


@pytest.mark.parametrize(("name", "naming"), [("named", "key"), ("towers", "path")])
def test_every_averaged_weight_is_swapped(name, naming):
    found = dict(tfless.edit(TRAINING / name, names=naming, use_ema=True, drop_optimizer=True))
    found.pop(GRAPH, None)
    assert_same(found, tfless.load(TRAINING / f"{name}-averages.npz"))


def test_keras_2_averages_are_still_paired_once_the_optimizer_is_dropped(tmp_path):
    tfless.convert(TRAINING / "towers", tmp_path / "slim", drop_optimizer=True)
    tfless.convert(tmp_path / "slim", tmp_path / "a.npz", names="path", use_ema=True)
    assert_same(tfless.load(tmp_path / "a.npz"), tfless.load(TRAINING / "towers-averages.npz"))


@pytest.mark.parametrize("filters", [{}, {"include": "^(table|scale)$"}])
def test_a_name_in_doubt_is_refused(without_meta, filters):
    with pytest.raises(errors.InvalidArgumentError, match=r"'table/slow'.*--ema-name"):
        tfless.edit(without_meta, use_ema=True, **filters)


def test_naming_the_average_settles_it(without_meta, cli, tmp_path):
    flags = ["--use-ema", "--ema-name", "slow", "--drop-optimizer", "--exclude", "trainer"]
    assert cli("convert", without_meta, tmp_path / "a.npz", *flags).status == 0
    assert_same(tfless.load(tmp_path / "a.npz"), tfless.load(TRAINING / "named-averages.npz"))
    with pytest.raises(errors.InvalidArgumentError, match=r"called 'fast'.*'slow'"):
        tfless.edit(without_meta, use_ema=True, ema_name="fast")


def test_a_name_chooses_between_two_averages():
    model = {"w": np.zeros(1), "w/EMA": np.ones(1), "w/EMA_1": np.full(1, 2.0)}
    assert [tfless.edit(model, use_ema=True, ema_name=name)["w"] for name in ("EMA", "EMA_1")] == [1, 2]


def test_what_looks_like_a_slot_but_is_kept_is_listed(without_meta):
    averages, note = tfless.edit(without_meta, drop_optimizer=True).notes()
    assert "--use-ema" in averages
    assert all(name in note for name in ("scale/trainer", "table/trainer_1", "table/slow"))


def test_an_average_that_two_weights_fit_is_refused(tmp_path):
    tfless.convert(TRAINING / "towers", tmp_path / "m", exclude="optimizer/_variables/1/")
    with pytest.raises(errors.InvalidArgumentError, match=r"which weights.*average/proj/kernel"):
        tfless.edit(tmp_path / "m", use_ema=True, exclude="^optimizer")
    with pytest.raises(errors.InvalidArgumentError, match="whose these are"):
        kernel = "layer_with_weights-0/layer_with_weights-0/kernel"
        tfless.edit(tmp_path / "m", replace={kernel: np.ones((3, 2))})


def rewritten_towers(folder, sources):
    """A copy of the towers in which each of the first four averages holds what `sources` gives for it."""
    keys = [f"optimizer/_variables/{at}/.ATTRIBUTES/VARIABLE_VALUE" for at in range(1, 5)]
    with tfless.open(TRAINING / "towers") as file:
        values = {key: file[keys[at]] for key, at in zip(keys, sources, strict=True)}
        return tfless.convert(file, folder / "m", replace=values).path


def test_averages_in_another_order_are_paired_by_their_kernels(tmp_path):
    source = rewritten_towers(tmp_path, [2, 3, 0, 1])
    tfless.convert(source, tmp_path / "a.npz", names="path", use_ema=True, drop_optimizer=True)
    assert_same(tfless.load(tmp_path / "a.npz"), tfless.load(TRAINING / "towers-averages.npz"))


def test_averages_that_neither_order_nor_values_settle_are_refused(tmp_path):
    key = "optimizer/_variables/1/.ATTRIBUTES/VARIABLE_VALUE"
    source = rewritten_towers(tmp_path, [2, 3, 0, 1])
    with tfless.open(source) as file:
        between = 0.55 * file[key] + 0.45 * file[key.replace("1", "3")]
    tfless.convert(source, tmp_path / "blurred", replace={key: between})
    with pytest.raises(errors.InvalidArgumentError, match=r"which is whose.*average/proj/kernel"):
        tfless.edit(tmp_path / "blurred", use_ema=True)


def test_an_average_of_another_shape_is_refused():
    model = {"a": np.ones(3), "a/EMA": np.ones(2), "b": np.ones(1), "b/EMA": np.zeros(1)}
    with pytest.raises(errors.InvalidArgumentError, match="a/EMA"):
        tfless.edit(model, use_ema=True)
    with pytest.raises(errors.InvalidArgumentError, match="another shape"):
        tfless.edit(model, use_ema=True, ema_name="EMA")


def test_a_repeated_variable_name_is_found_by_filters():
    view = tfless.edit(TRAINING / "towers", names="variable", include="^proj/kernel$", use_ema=True)
    expected = tfless.load(TRAINING / "towers-averages.npz")
    names = [name for name in view if name != GRAPH]
    assert names == [f"proj/kernel@{path}" for path in expected if path.endswith("kernel")]
    assert all(same(view[name], expected[name.partition("@")[2]]) for name in names)


def test_diff_finds_a_repeated_variable_name_too(cli):
    towers = TRAINING / "towers"
    assert cli("diff", towers, towers, "--names", "variable", "--include", "^proj/kernel$").status == 0


def test_an_added_files_averages_are_swapped_or_refused_too(without_meta):
    first = {"w": np.zeros(1), "w/EMA": np.ones(1), "w/slow": np.full(1, 2.0)}
    with pytest.raises(errors.InvalidArgumentError, match="table/slow"):
        tfless.edit(first, use_ema=True, add=without_meta)
    view = tfless.edit(first, use_ema=True, ema_name="slow", add=[without_meta, {"plain": 1.0}])
    assert view["w"] == 2
    assert same(view["table"], tfless.load(TRAINING / "named-averages.npz")["table"])


def test_a_refused_shape_names_the_slots_that_a_resize_would_strand():
    with pytest.raises(errors.InvalidArgumentError, match=r"--resize.*'table/trainer', 'table/trainer_1'"):
        tfless.edit(TRAINING / "named", replace={"table": np.ones((5, 2))})
