"""TensorFlow restores float16 only by the slices that it is stored in, so a copy must have the right ones."""

import numpy as np
import pytest

from support import ask_judge

# The rows at which a ShardedVariable's shards start, and the most bytes in a data file.
CASES = {
    "sharded": ([34, 67], None),
    "sharded unevenly": ([10], None),
    "sharded, a file each": ([50], 2000),
    "cut": ([], 3000),
    "cut evenly": ([], 2000),
    "sharded and cut": ([50], 1200),
}
SCRIPT = """
import numpy as np, tensorflow as tf, tfless
from tensorflow.python.distribute.sharded_variable import ShardedVariable
values = np.arange(1000, dtype="float32").reshape(100, 10) % 256
def checkpoint(rows, starts):
    parts = [tf.Variable(part) for part in np.split(rows, starts)]
    return tf.train.Checkpoint(w=ShardedVariable(parts) if starts else parts[0]), parts
answer = {}
for name, (starts, size) in given.items():
    policy = size and tf.train.experimental.MaxShardSizePolicy(max_shard_size=size)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    source = checkpoint(values, starts)[0].write(f"{name}/m", options=options)
    for dtype in ("float16", "bfloat16", "float32"):
        try:
            tfless.convert(source, f"{name}/{dtype}", cast=dtype)
        except tfless.Error as error:
            answer[name, dtype] = str(error)
            continue
        restored, parts = checkpoint(tf.zeros((100, 10), dtype).numpy(), starts)
        restored.read(f"{name}/{dtype}").assert_consumed()
        answer[name, dtype] = np.concatenate([part.numpy() for part in parts]).astype("float32").tolist()
"""


@pytest.fixture(scope="module")
def restored():
    return ask_judge("TF", SCRIPT, CASES)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", CASES)
def test_a_copy_restores_or_is_refused(restored, name, dtype):
    if (name, dtype) == ("sharded and cut", "float16"):
        assert "shards or cuts of them" in restored[name, dtype]
    else:
        assert restored[name, dtype] == (np.arange(1000).reshape(100, 10) % 256).tolist()
