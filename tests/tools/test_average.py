import os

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
