import os
import shutil

import ml_dtypes
import numpy as np
import pytest

import tfless
from tfless import errors

from builders import CHECKPOINTS, bundle, patch
from samples import assert_same


def test_means_in_float64(tmp_path):
    rng = np.random.default_rng(0)
    kinds = {
        "large": (np.float32, 1_500_000),
        "half": (np.float16, 9),
        "brain": (ml_dtypes.bfloat16, 9),
        "scalar": (np.float64, ()),
    }
    runs = [
        {name: np.asarray(rng.uniform(5e4, 6e4, shape)).astype(kind) for name, (kind, shape) in kinds.items()}
        for _ in range(3)
    ]
    limit = np.array([np.finfo(np.float64).max / 2 * 1.5])
    for step, run in enumerate(runs):
        tfless.save(tmp_path / f"m-{step}", run | {"step": step, "note": f"run {step}", "limit": limit})
    tfless.average([tmp_path / f"m-{step}" for step in range(3)], tmp_path / "mean")
    expected = {
        name: (sum(run[name].astype(np.float64) for run in runs) / 3).astype(kind)
        for name, (kind, _) in kinds.items()
    }
    found = tfless.load(tmp_path / "mean")
    assert found.pop("limit") == pytest.approx(limit)
    assert_same(found, expected | {"step": np.array(2), "note": np.array(b"run 2", object)})


def test_the_object_graph_is_kept(tmp_path):
    tfless.convert(CHECKPOINTS / "objects", tmp_path / "copy")
    tfless.average([tmp_path / "copy", CHECKPOINTS / "objects"], tmp_path / "mean")
    assert_same(tfless.load(tmp_path / "mean"), tfless.load(CHECKPOINTS / "objects"))


@pytest.mark.parametrize("other", [{"b": np.ones(2)}, {"a": np.ones(3)}, {"a": np.ones(2, np.float32)}])
def test_mismatched_inputs(tmp_path, other):
    sources = [bundle(tmp_path / "in/1", {"a": np.ones(2)}), bundle(tmp_path / "in/2", other)]
    with pytest.raises(errors.InvalidArgumentError, match="'a'"):
        tfless.average(sources, tmp_path / "mean")
    assert os.listdir(tmp_path) == ["in"]


def test_a_damaged_input_publishes_nothing(tmp_path):
    sources = [bundle(tmp_path / f"in/{step}", {"a": np.ones(2_000_000)}) for step in range(2)]
    patch(f"{sources[0]}.data-00000-of-00001", 9_000_000, 1)
    with pytest.raises(errors.ChecksumError, match=r"0\.data"):
        tfless.average(sources, tmp_path / "mean")
    assert os.listdir(tmp_path) == ["in"]


def test_an_infinite_part_leaves_the_other_part_alone(tmp_path):
    sources = [{"z": np.array([[complex(np.inf, 1), 2j], [4, 6]]).T}, {"z": np.full((2, 2), 2 + 3j)}]
    tfless.average(sources, tmp_path / "mean")
    assert tfless.load(tmp_path / "mean")["z"].tolist() == [
        [complex(np.inf, 2), 3 + 1.5j],
        [1 + 2.5j, 4 + 1.5j],
    ]


@pytest.fixture
def run(tmp_path):
    """Steps 8 to 11, whose weights are their steps. Only the first has a .meta."""
    for step in range(8, 12):
        tfless.save(tmp_path / f"run/ckpt-{step}", {"w": float(step), "global_step": step, "size": 5})
    (tmp_path / "run/ckpt-8.meta").touch()
    (tmp_path / "run/checkpoint").write_text('model_checkpoint_path: "ckpt-11"')
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("sources", "last", "mean"),
    [
        (lambda run: run, None, 9.5),
        (lambda run: run / "ckpt-*", None, 9.5),
        (lambda run: sorted(run.glob("ckpt-*")), None, 9.5),
        (lambda run: run, 2, 10.5),
        (lambda run: [run / "ckpt-*"], 3, 10),
        (lambda run: sorted(run.glob("ckpt-*.index")), 2, 10.5),
        (lambda run: sorted(run.glob("ckpt-*.index")), None, 9.5),
        (lambda run: [run / "ckpt-8", run], None, 9.5),
    ],
)
def test_each_checkpoint_counts_once(run, tmp_path, sources, last, mean):
    result = tfless.average(sources(run), tmp_path / "mean", last=last)
    assert tfless.load(tmp_path / "mean") == {"w": mean, "global_step": 11, "size": 5}
    assert (result.sources[-1], result.differing) == (str(run / "ckpt-11"), ["global_step"])


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        ("step_{step}/model", "step_*"),
        ("step_{step}/model", "*/model"),
        ("runs/{step}/best/model", "*/*/best"),
        ("loss{loss:.3f}-epoch{step}.npz", "loss*"),
        ("weights.{step:02}-{loss:.3f}.npz", "*.npz"),
    ],
)
def test_the_latest_are_found_wherever_the_step_is_written(tmp_path, layout, pattern):
    for step in (8, 9, 10):
        tfless.save(tmp_path / "run" / layout.format(step=step, loss=1 / step), {"w": float(step)})
    from_shell = sorted(tmp_path.glob(f"run/{pattern}".replace("/model", "/model.index")))
    for sources in (tmp_path / "run" / pattern, from_shell):
        tfless.average(sources, tmp_path / "mean", last=2, overwrite=True)
        assert tfless.load(tmp_path / "mean") == {"w": 9.5}


def test_a_state_file_that_lags_is_named_as_the_cause(run, tmp_path):
    (run / "checkpoint").write_text('model_checkpoint_path: "ckpt-8"')
    for last in (None, 2):
        with pytest.raises(errors.InvalidArgumentError, match=r"ends with .*ckpt-8: .*ckpt-11"):
            tfless.average(run, tmp_path / "mean", last=last)


def test_the_command_says_what_it_did(run, tmp_path, cli):
    outcome = cli("average", run, "--last", 2, "-o", tmp_path / "mean")
    assert all(
        text in outcome.err for text in ("2 sources", "ckpt-10", "ckpt-11", "last source's: 'global_step'")
    )


def test_a_folder_gives_only_its_current_run(run):
    tfless.average(run, run / "mean")
    tfless.save(run / "ckpt-900", {"w": 900.0, "global_step": 900, "size": 5})
    result = tfless.average(run, run / "mean", last=2, overwrite=True)
    assert tfless.load(run / "mean")["w"] == 10.5
    assert "ckpt-900" in result.notes[-3]
    (run / "checkpoint").unlink()
    with pytest.raises(errors.InvalidArgumentError, match="more than one run"):
        tfless.average(run, run / "other")


@pytest.mark.parametrize(
    ("names", "last", "message"),
    [
        (["ckpt-8"], None, "only source"),
        (["ckpt-8.index", "ckpt-8.meta"], None, "only source"),
        (["ckpt-*"], 1, "only source"),
        (["ckpt-*"], 5, "only 4 checkpoints"),
        (["ckpt-*"], 0, "positive"),
        ([], None, "nothing to average"),
    ],
)
def test_too_few_sources(run, tmp_path, names, last, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        tfless.average([run / name for name in names], tmp_path / "mean", last=last)


def test_hash_tables_are_averaged_by_key(tmp_path):
    first = {"t-keys": np.array([5, 1, 3]), "t-values": np.float32([50, 10, 30])}
    second = {"t-keys": np.array([3, 5, 1]), "t-values": np.float32([32, 52, 12])}
    assert tfless.average([first, second], tmp_path / "a").differing == []
    assert_same(tfless.load(tmp_path / "a"), second | {"t-values": np.float32([31, 51, 11])})
    with pytest.raises(errors.InvalidArgumentError, match=r"'t-values'.*other keys"):
        tfless.average([first | {"t-keys": np.array([5, 1, 4])}, second], tmp_path / "b")


def test_a_zipped_run_folder(tmp_path):
    for step in (1, 2, 10):
        tfless.save(tmp_path / f"run/ckpt-{step}", {"w": float(step)})
    (tmp_path / "run/checkpoint").write_text('model_checkpoint_path: "ckpt-10"')
    archive = shutil.make_archive(tmp_path / "run", "zip", tmp_path, "run")
    tfless.average(archive, tmp_path / "mean.npz", last=2)
    assert tfless.load(tmp_path / "mean.npz")["w"] == 6
