"""Have TensorFlow 2.22 write tests/data/checkpoints and examples/tiny-gpt."""

import os
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
import samples  # noqa: E402

v1 = tf.compat.v1


def tensor(array, dtype):
    if dtype.startswith("q"):
        return tf.bitcast(array, tf.as_dtype(dtype))
    return tf.convert_to_tensor(array, tf.as_dtype(dtype))


def write(version, path, entries):
    """Each entry is a name, a slice string and a tensor."""
    names, slices, tensors = zip(*entries, strict=True)
    if version == 1:
        tf.raw_ops.SaveSlices(filename=path, tensor_names=names, shapes_and_slices=slices, data=tensors)
    else:
        tf.raw_ops.SaveV2(prefix=path, tensor_names=names, shape_and_slices=slices, tensors=tensors)


def dtypes_and_partitions():
    for version, dtypes in ((1, samples.V1_DTYPES), (2, samples.V2_DTYPES)):
        tensors = sorted(samples.every_dtype(dtypes).items())
        write(
            version,
            f"v{version}-dtypes",
            [(name, "", tensor(array, name.split("/")[0])) for name, array in tensors],
        )
    pieces = [
        (
            name,
            " ".join([*map(str, shape), extents]),
            tensor(samples.sample(dtype, shape)[samples.region(extents)], dtype),
        )
        for name, (dtype, shape, slices) in samples.PARTITIONS.items()
        for extents in slices
    ]
    for shard in range(2):
        write(1, f"v1-partitioned-{shard:05d}-of-00002", pieces[shard::2])
        write(2, f"part{shard}", pieces[shard::2])
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=["part0", "part1"], destination_prefix="v2-partitioned")


def shard_policy():
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=100)
    variables = {name: tf.Variable(samples.sample(name, (6, 7))) for name in ("float32", "float16")}
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(**variables).write("shard-policy", options)


def objects():
    """Optimizer slots, a hash table, an iterator (a variant) and names that need escaping."""
    net = tf.Module()
    net.kernel = tf.Variable([[1.0, 2.0], [3.0, 4.0]], name="kernel")
    net.layers = [tf.Variable([5.0]), tf.Variable([6.0])]
    net.odd = {"a/b.c": tf.Variable(7.0, name="odd")}
    net.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    net.table.insert(["x"], [8])
    optimizer = v1.train.AdamOptimizer()
    optimizer.apply_gradients([(tf.ones((2, 2)), net.kernel)])
    iterator = iter(tf.data.Dataset.range(10))
    next(iterator)
    checkpoint = tf.train.Checkpoint(net=net, optimizer=optimizer, iterator=iterator)
    checkpoint.save_counter.assign(1)
    checkpoint.write("objects")


def keras_training():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4, name="hidden"), keras.layers.BatchNormalization(name="norm")]
    model = keras.Sequential([keras.Input((3,)), *layers], name="net")
    model.compile(keras.optimizers.Adam(0.1, use_ema=True), "mse")
    for _ in range(3):
        model.train_on_batch(np.arange(12.0).reshape(4, 3), np.eye(4))
    tf.train.Checkpoint(model=model, opt=model.optimizer).write("keras")


def saved_model():
    module = tf.Module()
    module.scale = tf.Variable([2.0, 3.0], name="scale")
    Path("words.txt").write_text("one\ntwo\n")
    module.words = tf.saved_model.Asset("words.txt")
    module.apply = tf.function(lambda x: x * module.scale, input_signature=[tf.TensorSpec([2])])
    tf.saved_model.save(module, "model")
    os.remove("words.txt")


def tiny_gpt():
    """A name-based training checkpoint with GPT-2's variable names, Adam slots and moving averages."""
    width = 8
    shapes = {"wte": (32, width), "wpe": (16, width), "ln_f/g": (width,), "ln_f/b": (width,)}
    shapes |= {"h0/attn/c_attn/w": (1, width, 3 * width), "h0/attn/c_attn/b": (3 * width,)}
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        initializer = v1.random_normal_initializer(stddev=0.02)
        weights = [
            v1.get_variable(f"model/{name}", shape, initializer=initializer) for name, shape in shapes.items()
        ]
        step = v1.train.get_or_create_global_step()
        train = v1.train.AdamOptimizer().minimize(sum(tf.reduce_sum(tf.cos(9 * w)) for w in weights), step)
        average = tf.train.ExponentialMovingAverage(0.9).apply(weights)
        session.run(v1.global_variables_initializer())
        for _ in range(10):
            session.run(train)
            session.run(average)
        v1.train.Saver(save_relative_paths=True).save(session, "./model.ckpt", step, write_meta_graph=False)


for folder, makers in (
    ("tests/data/checkpoints", (dtypes_and_partitions, shard_policy, objects, keras_training, saved_model)),
    ("examples/tiny-gpt", (tiny_gpt,)),
):
    shutil.rmtree(ROOT / folder, ignore_errors=True)
    (ROOT / folder).mkdir(parents=True)
    os.chdir(ROOT / folder)
    for make in makers:
        make()
