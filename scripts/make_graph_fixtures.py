"""Have TensorFlow write the models in tests/data/graphs.

Run it once with the Python of each of TensorFlow 1.15, 2.4, 2.13 and 2.22; each writes its own models, or
only those that are named as arguments.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

GRAPHS = Path(__file__).resolve().parent.parent / "tests/data/graphs"
WEIGHTS = np.arange(6, dtype=np.float32).reshape(2, 3)


def tf1_model(folder):
    """Two tag sets, a partitioned variable, an asset and a sparse input."""
    with tf.Session(graph=tf.Graph()) as session:
        x = tf.placeholder(tf.float32, [None, 2], name="x")
        ids = tf.sparse_placeholder(tf.int64, name="ids")
        w = tf.Variable(WEIGHTS, name="w")
        tf.get_variable("table", [4, 2], partitioner=tf.fixed_size_partitioner(2))
        y = tf.matmul(x, w, name="y")
        words = tf.constant("words.txt", name="words")
        tf.read_file(words, name="read_words")
        session.run(tf.global_variables_initializer())
        signature = tf.saved_model.predict_signature_def({"x": x, "ids": ids}, {"y": y})
        builder = tf.saved_model.Builder(folder)
        builder.add_meta_graph_and_variables(session, ["train"], assets_collection=[words])
        builder.add_meta_graph(["serve"], {"serving_default": signature}, assets_collection=[words])
        builder.save()


def frozen(path):
    """A constant in each of the ways that TensorFlow stores one. The tests know these values."""
    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, [None, 2], name="x")
        tf.matmul(x, tf.constant(WEIGHTS, name="dense/kernel"), name="y")
        tf.constant(np.arange(2048, dtype=np.float32).reshape(64, 32), name="large")
        tf.constant(0.5, shape=[3, 4], name="filled")
        tf.constant([1, 2], shape=[5], name="padded")
        tf.constant(np.arange(1000, dtype=np.float32).tolist(), shape=[1001], name="large_padded")
        tf.constant(np.arange(-700, 700).astype(np.float16), name="large_half")
        tf.constant([b"word%d" % number for number in range(500)], name="large_strings")
        tf.constant([b"a", b"\xff\0"], name="strings")
        tf.constant(True, name="flag")
        tf.constant(np.zeros((0, 3), np.int64), name="empty")
    Path(path).write_bytes(graph.as_graph_def().SerializeToString())


class Dense(tf.Module):
    def __init__(self):
        self.w = tf.Variable(WEIGHTS, name="w")

    @tf.function(input_signature=[tf.TensorSpec([None, 2], tf.float32, "x")])
    def serve(self, x):
        return {"y": tf.matmul(x, self.w)}


def save(module, folder):
    tf.saved_model.save(module, folder, signatures=module.serve)


def tf2_model(folder):
    """A variable, an asset, and a function with two traces."""
    module = Dense()
    module.words = tf.saved_model.Asset("words.txt")
    module.scale = tf.function(lambda x, twice=False: x * 2 if twice else x)
    module.scale.get_concrete_function(tf.TensorSpec([3], tf.int32), True)
    module.scale.get_concrete_function(tf.TensorSpec(None, tf.float32))
    save(module, folder)


def with_function(function, *specs):
    """A model without variables, whose saving would bring in new ops of its own."""

    def write(folder):
        module = tf.Module()
        module.call = tf.function(function, input_signature=specs)
        tf.saved_model.save(module, folder, signatures={})

    return write


def with_optimizer(make):
    def write(folder):
        module = Dense()
        module.optimizer = make()
        module.optimizer.apply_gradients([(tf.ones_like(module.w), module.w)])
        save(module, folder)

    return write


def with_probe(build):
    """`build` fills a module and returns the signature `probe`, which is true if the model works."""

    def write(folder):
        module = tf.Module()
        holds = build(module)
        module.probe = tf.function(lambda: {"ok": tf.reduce_all(holds())}, input_signature=[])
        tf.saved_model.save(module, folder, signatures={"probe": module.probe})

    return write


def case(module):
    """Each branch, and an index on either side of the range, which takes the last."""
    module.w = tf.Variable(10.0)
    branches = [lambda: module.w + 1, lambda: module.w + 2, lambda: module.w + 3]

    def holds():
        results = [tf.switch_case(tf.constant(index), branches) for index in (0, 1, 2, 3, -1)]
        return tf.equal(results, [11.0, 12.0, 13.0, 13.0, 13.0])

    return holds


def mutable_table(module):
    from tensorflow.python.ops.lookup_ops import MutableHashTable

    module.table = MutableHashTable(tf.string, tf.int64, default_value=-1)
    module.table.insert(["alpha"], tf.constant([7], tf.int64))
    return lambda: tf.equal(module.table.lookup(tf.constant(["alpha"])), 7)


def nchw_batch_norm(module):
    """As Keras 2's LayerNormalization calls it."""
    module.x = tf.Variable(np.arange(6, dtype=np.float32).reshape(1, 2, 3, 1))

    def holds():
        y, mean, _ = tf.compat.v1.nn.fused_batch_norm(module.x, [1.0, 2.0], [0.0, 0.0], data_format="NCHW")
        results = tf.concat([tf.reshape(y, [-1]), mean], 0)
        return tf.abs(results - [-1.224, 0.0, 1.224, -2.448, 0.0, 2.448, 1.0, 4.0]) < 0.01

    return holds


def grouped_conv(module):
    module.x = tf.Variable(tf.ones([1, 2, 2, 4]))
    return lambda: tf.equal(tf.nn.conv2d(module.x, tf.ones([1, 1, 2, 2]), 1, "SAME"), 2.0)


def with_default(default):
    return with_function(lambda x, weights=default: x * weights, tf.TensorSpec([2, 3]))


def extension_type(folder):
    class Masked(tf.experimental.ExtensionType):
        __name__ = "example.Masked"
        values: tf.Tensor

    with_function(lambda masked: masked.values, Masked.Spec(tf.TensorSpec([2])))(folder)


def registered_type(folder):
    from tensorflow.python.framework import type_spec_registry

    @type_spec_registry.register("example.BoxSpec")
    class BoxSpec(tf.TypeSpec):
        value_type = property(lambda self: Box)
        _component_specs = tf.TensorSpec([2])

        def _serialize(self):
            return ()

        def _to_components(self, box):
            return box.content

        def _from_components(self, content):
            return Box(content)

    class Box(tf.__internal__.CompositeTensor):
        _type_spec = BoxSpec()

        def __init__(self, content):
            self.content = content

    with_function(lambda box: box.content, BoxSpec())(folder)


def models():
    matrix, image = tf.TensorSpec([2, 2]), tf.TensorSpec([1, 2, 2, 1])
    return {
        "1.15": {"tf1": tf1_model, "frozen.pb": frozen},
        "2.4": {
            "tf2": tf2_model,
            "keras2-slots": with_optimizer(lambda: tf.keras.optimizers.Adam()),
            "keras2-no-slots": with_optimizer(lambda: tf.keras.optimizers.SGD()),
            "tf1-optimizer": with_optimizer(lambda: tf.compat.v1.train.AdamOptimizer()),
            "case": with_probe(case),
            "mutable-table": with_probe(mutable_table),
            "nchw-batch-norm": with_probe(nchw_batch_norm),
            "grouped-conv": with_probe(grouped_conv),
        },
        "2.13": {
            "keras2-new-optimizer": with_optimizer(lambda: tf.keras.optimizers.Adam()),
            "extension-type": extension_type,
            "registered-type": registered_type,
        },
        "2.22": {
            "newest": lambda folder: save(Dense(), folder),
            "ragged": with_function(lambda x: x.flat_values, tf.RaggedTensorSpec([2, None])),
            "new-op": with_function(
                lambda x: tf.raw_ops.Conv(input=x, filter=x[..., :1, :], strides=[1] * 4, padding="SAME"),
                image,
            ),
            "new-attribute": with_function(lambda x: tf.raw_ops.MatMul(a=x, b=x, grad_a=True), matrix),
            "new-dtype": with_function(lambda x: x + x, tf.TensorSpec([2], tf.uint64)),
            "new-mutable-table": with_probe(mutable_table),
            "array-default": with_default(WEIGHTS),
            "tensor-default": lambda folder: with_default(tf.constant(WEIGHTS))(folder),
        },
    }[".".join(tf.__version__.split(".")[:2])]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # The asset's path is stored, so keep it relative.
        Path("words.txt").write_text("alpha\nbeta\n")
        for name, write in models().items():
            if sys.argv[1:] and name not in sys.argv[1:]:
                continue
            shutil.rmtree(GRAPHS / name, ignore_errors=True)
            write(str(GRAPHS / name))
