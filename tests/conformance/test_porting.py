"""TensorFlow writes models and their outputs; PyTorch and Flax port them and must compute the same.

The scripts that the judges run are in `porting/`.
"""

from pathlib import Path

import pytest

import tfless

from support import ask_judge, judge_python

TOLERANCE = 1e-5
CALL = """
import importlib, pathlib, sys
scripts, function, folder = given
sys.path.insert(0, scripts)
module, name = function.split(".")
answer = getattr(importlib.import_module(module), name)(pathlib.Path(folder))
"""


def call(judge, function, folder):
    return ask_judge(judge, CALL, (str(Path(__file__).with_name("porting")), function, str(folder)))


def assert_all_pass(outcomes, at_least):
    """An outcome is a difference from TensorFlow, None from a check that only asserts, or a traceback."""
    failures = [
        f"{name}: {outcome}"
        for name, outcome in outcomes.items()
        if isinstance(outcome, str) or not (outcome is None or outcome < TOLERANCE)
    ]
    assert not failures, "\n".join(failures)
    assert len(outcomes) >= at_least


@pytest.fixture(scope="module")
def keras_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    call("TF", "write_keras.write_all", folder)
    return folder


def test_keras_to_torch_and_back(keras_models):
    assert_all_pass(call("TORCH", "check_torch.check_keras", keras_models), 140)
    assert_all_pass(call("TF", "write_keras.tuned_errors", keras_models), 70)


def test_keras_to_flax(keras_models):
    assert_all_pass(call("JAX", "check_flax.check_keras", keras_models), 40)


def test_tf1_to_torch_and_back(tmp_path):
    judge_python("TORCH")
    call("TF115", "write_tf1.write_all", tmp_path)
    assert_all_pass(call("TORCH", "check_torch.check_tf1", tmp_path), 37)
    assert_all_pass(call("TF115", "write_tf1.tuned_errors", tmp_path), 9)


def test_what_only_a_graph_records(tmp_path):
    judge_python("TORCH")
    call("TF115", "from_graphs.write_cells", tmp_path)
    call("TF", "from_graphs.write_exports", tmp_path)
    assert_all_pass(call("TORCH", "check_graphs.check_all", tmp_path), 10)


def test_layers_whose_order_the_file_hides(tmp_path):
    judge_python("TORCH")
    call("TF", "hidden_order.write_all", tmp_path)
    assert_all_pass(call("TORCH", "check_hidden_order.check_all", tmp_path), 8)
    bare = tmp_path / "transformer2.weights.h5"
    tfless.convert(bare, tmp_path / "back.weights.h5", replace=tmp_path / "back.safetensors")
    for source, name in ((tmp_path / "transformer2.keras", "moved"), (bare, "moved-bare")):
        with pytest.raises(tfless.Error, match=r"--kind \. sequential"):
            tfless.convert(source, tmp_path / f"{name}.weights.h5")
        tfless.convert(source, tmp_path / f"{name}.weights.h5", kinds={"ffn": "sequential"})
    assert_all_pass(call("TF", "hidden_order.load_errors", tmp_path), 3)


def test_promises(tmp_path):
    assert_all_pass(call("TORCH", "check_promises.check_all", tmp_path), 13)
