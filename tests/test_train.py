import sys

import numpy as np
import pytest

import tfless as tf
from tfless.formats.checkpoint.v1 import SliceTables

from builders import CHECKPOINTS, bundle, copy_fixture
from support import ROOT, run_python

V2 = CHECKPOINTS / "v2-dtypes"


def test_return_types():
    reader = tf.compat.v1.train.NewCheckpointReader(str(V2))
    assert type(reader) is tf.train.CheckpointReader
    assert type(reader.get_tensor("float32/scalar")) is np.float32
    assert type(reader.get_tensor(b"string/scalar")) is bytes
    assert reader.get_tensor("qint8/matrix").dtype == np.int8
    assert reader.get_variable_to_shape_map()["int4/matrix"] == [3, 5]
    assert reader.get_variable_to_dtype_map()["qint8/matrix"] == tf.qint8 != tf.int8
    assert reader.has_tensor(b"bool/empty") and not reader.has_tensor("bool")
    assert b"float16/matrix (DT_HALF) [3,5]\n" in reader.debug_string()
    assert tf.train.list_variables(V2)[0] == ("bfloat16/empty", [2, 0])
    assert tf.train.load_variable(V2, "bool/matrix:0").shape == (3, 5)


def test_exceptions_keep_their_class(tmp_path):
    (tmp_path / "graph.pbtxt").write_text('node { name: "x" op: "NoOp" }')
    with pytest.raises(ValueError, match="not a checkpoint"):
        tf.train.load_checkpoint(tmp_path)
    with pytest.raises(tf.errors.NotFoundError):
        tf.train.load_checkpoint(tmp_path / "absent")
    with pytest.raises(tf.errors.NotFoundError):
        tf.train.load_variable(V2, "absent")
    with pytest.raises(tf.errors.DataLossError):
        tf.train.NewCheckpointReader(tmp_path / "graph.pbtxt")
    assert tf.train.latest_checkpoint(tmp_path) is tf.train.get_checkpoint_state(tmp_path / "absent") is None
    (tmp_path / "checkpoint").write_text('all_model_checkpoint_paths: "a"')
    with pytest.raises(ValueError, match="model_checkpoint_path"):
        tf.train.get_checkpoint_state(tmp_path)


def test_a_script_can_raise_tensorflows_errors():
    assert tf.errors.NotFoundError(None, None, "no weights").message == "no weights"


def test_latest_checkpoint(tmp_path):
    example = ROOT / "examples/tiny-gpt"
    assert tf.train.latest_checkpoint(example) == str(example / "model.ckpt-10")
    bundle(tmp_path / "model", {})
    assert tf.train.latest_checkpoint(tmp_path) is None
    (tmp_path / "best").write_text('model_checkpoint_path: "model"\nlast_preserved_timestamp: 1.5')
    assert tf.train.latest_checkpoint(tmp_path, latest_filename="best") == str(tmp_path / "model")
    assert tf.train.get_checkpoint_state(tmp_path, "best").last_preserved_timestamp == 1.5


@pytest.mark.parametrize("module", [tf, tf.train, tf.compat, tf.compat.v1, tf.compat.v1.train, tf.errors])
def test_other_names_say_what_is_offered(module):
    with pytest.raises(AttributeError, match=r"no 'Session'.*offers"):
        module.Session  # noqa: B018


def test_the_compat_import():
    assert run_python("-c", "import tfless.compat.v1 as tf; print(tf.float32, tf.train.__name__)").stdout == (
        "<dtype: 'float32'> tfless.train\n"
    )


def test_load_variable_opens_v1_once_but_sees_changes(tmp_path, monkeypatch):
    path = copy_fixture("v1-dtypes", tmp_path)
    names = [name for name, _ in tf.train.list_variables(path)]
    opened, original = [], SliceTables.__init__
    monkeypatch.setattr(SliceTables, "__init__", lambda *args: (opened.append(1), original(*args))[1])
    for name in names:
        tf.train.load_variable(path, name)
    assert len(opened) == 1
    path.write_bytes((CHECKPOINTS / "v1-partitioned-00000-of-00002").read_bytes())
    with pytest.raises(KeyError):
        tf.train.load_variable(path, names[0])


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_paths_that_are_not_utf_8(tmp_path):
    odd = "caf\udce9"
    tf.save(tmp_path / "prefix" / odd, {"a": np.int8(1)})
    assert tf.train.list_variables(tmp_path / "prefix") == [("a", [])]
    tf.save(tmp_path / odd / "model", {"a": np.int8(1)})
    assert tf.train.latest_checkpoint(tmp_path / odd) == str(tmp_path / odd / "model")
    with pytest.raises(tf.errors.InvalidArgumentError, match="only UTF-8"):
        tf.train.get_checkpoint_state(tmp_path / odd)


def test_checkpoint_exists(tmp_path):
    exists = tf.train.checkpoint_exists
    tf.save(tmp_path / "model.ckpt", {"x": np.ones(2)})
    (tmp_path / "notes.txt").write_text("not a checkpoint")
    assert exists(tmp_path / "model.ckpt") and exists(str(V2))
    assert exists(CHECKPOINTS / "v1-dtypes") and exists(CHECKPOINTS / "v1-partitioned-?????-of-00002")
    for name in ("", "model", "model.ckpt.index.bak", "notes.txt", "absent/model.ckpt"):
        assert not exists(tmp_path / name)
    (tmp_path / "model.ckpt.index").unlink()
    assert not exists(tmp_path / "model.ckpt")
