"""One network in every format, at any size: `python growing.py MAKER FOLDER ...`.

A folder's name is its size, BLOCKSxWIDTH. A block is four layers, with one WIDTH x WIDTH kernel. The real
tools write every file but TF.js's and the index of shards.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

TFJS_SHARD_BYTES = 4 << 20


def residual_network(keras, blocks, width):
    """With Adam's slots and moving averages, and the names that Keras gives."""
    keras.backend.clear_session()
    hidden = inputs = keras.Input((width,))
    for _ in range(blocks):
        branch = keras.layers.Dense(width)(hidden)
        branch = keras.layers.BatchNormalization(epsilon=1e-5)(branch)
        hidden = keras.layers.Add()([hidden, keras.layers.ReLU()(branch)])
    model = keras.Model(inputs, hidden)
    model.compile(keras.optimizers.Adam(use_ema=True), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def keras3(folder, blocks, width):
    import keras
    import tensorflow as tf

    model = residual_network(keras, blocks, width)
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    model.export(folder / "export", verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "export"))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    (folder / "model.tflite").write_bytes(converter.convert())


def keras2(folder, blocks, width):
    import tensorflow as tf
    import tf_keras

    model = residual_network(tf_keras, blocks, width)
    model.save(folder / "model.h5")
    tf.train.Checkpoint(model=model).save(folder / "checkpoint/ckpt")
    weights = {weight.name.removesuffix(":0"): weight.numpy() for weight in model.weights}
    write_tfjs(folder / "tfjs", json.loads(model.to_json()), weights)
    write_shards(folder / "shards", weights, blocks)
    np.savez(folder / "resized.npz", **{name: array[1:] for name, array in weights.items()})
    model.save(folder / "saved", include_optimizer=False)


def write_tfjs(folder, config, weights):
    """As tensorflowjs_converter does with --quantize_uint8."""
    folder.mkdir()
    entries, parts = [], []
    for name, array in weights.items():
        low, scale = float(array.min()), float(np.ptp(array)) / 255 or 1.0
        quantization = {"dtype": "uint8", "min": low, "scale": scale, "original_dtype": "float32"}
        entries.append({"name": name, "shape": array.shape, "dtype": "float32", "quantization": quantization})
        parts.append(np.round((array - low) / scale).astype(np.uint8).tobytes())
    data = b"".join(parts)
    starts = range(0, len(data), TFJS_SHARD_BYTES)
    paths = [f"group1-shard{number + 1}of{len(starts)}.bin" for number in range(len(starts))]
    for path, start in zip(paths, starts, strict=True):
        (folder / path).write_bytes(data[start : start + TFJS_SHARD_BYTES])
    model = {
        "format": "layers-model",
        "modelTopology": {"keras_version": "2.15.0", "backend": "tensorflow", "model_config": config},
        "weightsManifest": [{"paths": paths, "weights": entries}],
    }
    (folder / "model.json").write_text(json.dumps(model))


def write_shards(folder, weights, count):
    """As transformers lays them out."""
    import safetensors.numpy

    folder.mkdir()
    weight_map = {}
    for number, names in enumerate(np.array_split(list(weights), count)):
        shard = f"model-{number + 1:05d}-of-{count:05d}.safetensors"
        safetensors.numpy.save_file({str(name): weights[name] for name in names}, folder / shard)
        weight_map |= dict.fromkeys(map(str, names), shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def tf1(folder, blocks, width):
    """A training run, with its graph and three checkpoints."""
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default():
        hidden = inputs = tf.placeholder(tf.float32, [None, width], "x")
        for number in range(blocks):
            with tf.variable_scope(f"block_{number}", use_resource=False):
                kernel, bias = tf.get_variable("kernel", [width, width]), tf.get_variable("bias", [width])
                hidden += tf.nn.relu(tf.nn.bias_add(hidden @ kernel, bias))
        loss = tf.reduce_mean(tf.square(tf.identity(hidden, "y") - inputs))
        tf.train.AdamOptimizer().minimize(loss, tf.train.get_or_create_global_step())
        saver = tf.train.Saver()
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for step in range(3):
                saver.save(session, str(folder / "run/model.ckpt"), step)


def steps(folder, blocks, width):
    """A checkpoint for each block."""
    import tensorflow as tf

    checkpoint = tf.train.Checkpoint(kernel=tf.Variable(tf.random.normal((width, width))))
    manager = tf.train.CheckpointManager(checkpoint, folder / "steps", max_to_keep=None)
    for _ in range(blocks):
        manager.save()


def xla(folder, blocks, width):
    """Two snapshots for each block. XLA reads its flags once, so a process can fill only one folder."""
    os.environ["XLA_FLAGS"] = f"--xla_dump_to={folder / 'dump'} --xla_dump_hlo_snapshots"
    import jax

    dense, squash = jax.jit(jax.numpy.matmul), jax.jit(jax.numpy.tanh)
    hidden = kernel = np.random.default_rng(0).normal(size=(width, width)).astype(np.float32)
    for _ in range(blocks):
        hidden = squash(dense(hidden, kernel)).block_until_ready()


MAKERS = {maker.__name__: maker for maker in (keras2, keras3, tf1, steps, xla)}

if __name__ == "__main__":
    sys.setrecursionlimit(100_000)  # Keras walks a model's layers by recursion.
    for folder in map(Path, sys.argv[2:]):
        blocks, width = map(int, folder.name.split("x"))
        MAKERS[sys.argv[1]](folder, blocks, width)
