"""TensorFlow restores float16 only by the slices that it is stored in, so a copy must have the right ones."""

import numpy as np

import tfless

from support import ask_judge

SCRIPT = """
import numpy as np, tensorflow as tf, tfless
from tensorflow.python.distribute.sharded_variable import ShardedVariable
policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=3000)
values = np.arange(1010, dtype="float32").reshape(101, 10)
def checkpoint(rows, is_sharded):
    parts = [tf.Variable(part) for part in np.array_split(rows, 3 if is_sharded else 1)]
    return tf.train.Checkpoint(w=ShardedVariable(parts) if is_sharded else parts[0]), parts
answer = {}
for kind in ("sharded", "cut"):
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy if kind == "cut" else None)
    source = checkpoint(values, kind == "sharded")[0].write(f"{given}/{kind}/m", options=options)
    tfless.convert(source, f"{given}/{kind}-half/m", cast="float16")
    restored, parts = checkpoint(np.zeros((101, 10), "float16"), kind == "sharded")
    restored.read(f"{given}/{kind}-half/m").assert_consumed()
    answer[kind] = np.concatenate([part.numpy() for part in parts]).tolist()
"""
KEY = "w/.ATTRIBUTES/VARIABLE_VALUE"


def test_a_sharded_variable_keeps_its_slices_and_a_policys_cuts_are_joined(tmp_path):
    values = np.arange(1010).reshape(101, 10).tolist()
    assert ask_judge("TF", SCRIPT, str(tmp_path)) == {"sharded": values, "cut": values}
    names = ("sharded", "sharded-half", "cut", "cut-half")
    assert [len(tfless.open(tmp_path / name / "m").layout(KEY)[1]) for name in names] == [3, 3, 4, 1]
