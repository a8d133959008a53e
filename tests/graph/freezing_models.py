"""Models to freeze, made as users make them. This runs in a judge's interpreter, as old as Python 3.7."""

import os

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.lookup_ops import MutableHashTable

v1 = tf.compat.v1
RANDOM = np.random.RandomState(0)
WORDS = ["ant", "bee", "cat", "dog"]


def noise(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32) / 2


def vocabulary(folder):
    path = os.path.join(folder, "words.txt")
    with open(path, "w") as file:
        file.write("\n".join(WORDS))
    return path


# TF1: each gives its logits and the Saver's options.


def batch_norm_cnn(folder):
    x = v1.placeholder(tf.float32, [None, 8, 8, 3], "x")
    training = v1.placeholder_with_default(False, [], "training")
    hidden = v1.layers.batch_normalization(v1.layers.conv2d(x, 4, 3), training=training)
    return v1.layers.dense(v1.layers.flatten(tf.nn.relu(hidden)), 3), {}


def rnn(folder):
    x = v1.placeholder(tf.float32, [None, 5, 4], "x")
    steps, _ = v1.nn.dynamic_rnn(v1.nn.rnn_cell.LSTMCell(6), x, dtype=tf.float32)
    return v1.layers.dense(steps[:, -1], 3), {"write_version": 1}


def partitioned_loop(folder):
    ids = v1.placeholder(tf.int32, [None], "x")
    table = v1.get_variable("table", [10, 3], partitioner=v1.fixed_size_partitioner(3))
    columns = v1.get_variable("columns", [3, 3], partitioner=v1.fixed_size_partitioner(2, axis=1))
    rows = v1.get_variable("rows", [10, 3])

    def step(count, total):
        # TensorFlow has no gradient for this.
        extra = tf.stop_gradient(tf.cond(count > 0, lambda: tf.gather(rows, ids), lambda: total))
        return count + 1, tf.tanh(tf.matmul(total, columns)) + extra

    start = tf.nn.embedding_lookup(table, ids)
    return tf.while_loop(lambda count, _: count < 3, step, [0, start])[1], {"sharded": True}


def call_in_loop(folder):
    x = v1.placeholder(tf.float32, [None, 3], "x")
    kernel = v1.get_variable("kernel", [3, 3], use_resource=True)
    layer = tf.function(lambda hidden: tf.tanh(tf.matmul(hidden, kernel)) + 1)

    def step(count, hidden):
        return count + 1, tf.cond(count > 0, lambda: layer(hidden), lambda: -hidden)

    _, hidden = tf.while_loop(lambda count, _: count < 3, step, [0, x], back_prop=False)
    return hidden * v1.get_variable("scale", [3]), {}


def swapped_keys(folder):
    x = v1.placeholder(tf.float32, [None, 3], "x")
    first, second = v1.get_variable("first", [3, 3]), v1.get_variable("second", [3, 3])
    return tf.matmul(tf.tanh(tf.matmul(x, first)), second), {"var_list": {"second": first, "first": second}}


def lookup_in_asset(folder):
    words = v1.placeholder(tf.string, [None], "x")
    lines = tf.lookup.TextFileInitializer(vocabulary(folder), tf.string, -2, tf.int64, -1)
    ids = tf.lookup.StaticHashTable(lines, 4).lookup(words)
    return tf.gather(v1.get_variable("table", [5, 3]), ids), {}


def train_tf1(folder, build, use_resource):
    """A training run and a SavedModel."""
    with tf.Graph().as_default(), v1.variable_scope("", use_resource=use_resource):
        v1.set_random_seed(1)
        logits, saver_options = build(folder)
        scores = tf.nn.softmax(logits, name="scores")
        x = v1.get_default_graph().get_tensor_by_name("x:0")
        labels = v1.placeholder(tf.int64, [None], "labels")
        loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
        v1.summary.scalar("loss", loss)
        v1.summary.scalar(
            "accuracy", tf.reduce_mean(tf.cast(tf.equal(tf.argmax(scores, 1), labels), "float"))
        )
        with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
            train = v1.train.AdamOptimizer(0.1).minimize(loss, v1.train.get_or_create_global_step())
        saver = v1.train.Saver(**saver_options)
        values = {tf.string: WORDS[:2], tf.int32: [1, 8]}.get(x.dtype) or noise(2, *x.shape.as_list()[1:])
        with v1.Session() as session:
            session.run([v1.global_variables_initializer(), v1.tables_initializer()])
            session.run(train, {x: values, labels: [0, 2]})
            saver.save(session, os.path.join(folder, "run/model"), global_step=1)
            builder = v1.saved_model.Builder(os.path.join(folder, "export"))
            builder.add_meta_graph_and_variables(
                session,
                ["serve"],
                {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"scores": scores})},
                v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
                main_op=v1.tables_initializer(),
                saver=None if "write_version" in saver_options else saver,
            )
            builder.save()


def make_tf1(root):
    for build in (batch_norm_cnn, rnn, partitioned_loop, call_in_loop, swapped_keys, lookup_in_asset):
        for kind in ("reference", "resource"):
            folder = os.path.join(root, build.__name__ + "-" + kind)
            os.makedirs(os.path.join(folder, "run"))
            train_tf1(folder, build, kind == "resource")


# TF2: each gives a function, and puts what it uses on `module`.

FLOATS = tf.TensorSpec([None, 3], tf.float32, "x")
STRINGS = tf.TensorSpec([None], tf.string, "x")


def control_flow(module, folder):
    module.w, module.b = tf.Variable(noise(3, 3)), tf.Variable(noise(3))
    module.rows, module.steps = tf.Variable(noise(10, 3).astype(np.float64)), tf.Variable(4)

    @tf.function
    def layer(x):
        return tf.tanh(tf.matmul(x, module.w) + module.b)

    def serve(x):
        tf.debugging.assert_all_finite(x, "x")
        for step in tf.range(module.steps):
            row = tf.cast(tf.gather(module.rows, step), tf.float32)
            branches = [lambda x=x: layer(x), lambda x=x, row=row: x + row, lambda x=x: x * module.b]
            x = tf.switch_case(step % 3, branches)
            x = tf.cond(step > 1, lambda x=x: layer(layer(x)), lambda x=x: x)
        with tf.device("/GPU:0"):
            return {"y": layer(x), "total": tf.reduce_sum(x)}

    return serve, FLOATS


def ways_to_read(module, folder):
    module.cube, module.names = tf.Variable(noise(2, 4, 3)), tf.Variable(WORDS)
    module.half, module.flags = tf.Variable(noise(600).astype(np.float16)), tf.Variable([True, False] * 600)
    module.other = tf.Variable(noise(2, 4, 3))

    def serve(x):
        handle = tf.cond(tf.size(x) > 1, lambda: module.other.handle, lambda: module.cube.handle)
        return {
            "batched": tf.raw_ops.ResourceGather(
                resource=module.cube.handle, indices=[[3, 0], [1, 1]], dtype=tf.float32, batch_dims=1
            ),
            "picked": module.cube.gather_nd([[1, 2]]) + x,
            "shape": tf.raw_ops.VariableShape(input=module.cube.handle, out_type=tf.int64),
            "ready": tf.raw_ops.VarIsInitializedOp(resource=module.cube.handle),
            "chosen": tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32),
            "names": module.names.read_value(),
            "half": module.half.read_value(),
            "flags": module.flags.read_value(),
        }

    return serve, FLOATS


def table_in_asset(module, folder):
    lines = tf.lookup.TextFileInitializer(vocabulary(folder), tf.string, -2, tf.int64, -1)
    module.table, module.rows = tf.lookup.StaticHashTable(lines, 4), tf.Variable(noise(5, 3))
    module.unused = MutableHashTable(tf.string, tf.int64, -1)
    return lambda x: tf.gather(module.rows, module.table.lookup(x)), STRINGS


def refused_table(module, folder):
    module.table = MutableHashTable(tf.string, tf.int64, -1)
    module.table.insert(WORDS, tf.range(4, dtype=tf.int64))
    return lambda x: module.table.lookup(x), STRINGS


def refused_counter(module, folder):
    module.calls = tf.Variable(0)

    def serve(x):
        for _ in tf.range(2):
            module.calls.assign_add(1)
        return x + 1

    return serve, FLOATS


def make_tf2(root):
    for build in (control_flow, ways_to_read, table_in_asset, refused_table, refused_counter):
        folder = os.path.join(root, build.__name__)
        os.makedirs(folder)
        module = tf.Module()
        function, spec = build(module, folder)
        module.serve = tf.function(function, input_signature=[spec])
        tf.saved_model.save(module, os.path.join(folder, "export"), module.serve)


# Keras 2 and 3: each gives a model's input and output.


def cnn(keras):
    layers = keras.layers
    x = keras.Input((16, 16, 3), name="x")
    hidden = layers.LeakyReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(x)))
    hidden = layers.MaxPooling2D()(hidden + layers.DepthwiseConv2D(3, padding="same")(hidden))
    hidden = layers.Dropout(0.5)(layers.GlobalAveragePooling2D()(hidden))
    return x, layers.Dense(3, activation="softmax")(hidden)


def lstm(keras):
    layers = keras.layers
    x = keras.Input((5,), dtype="int32", name="x")
    steps = layers.LSTM(4, return_sequences=True, dropout=0.1)(layers.Embedding(10, 4, mask_zero=True)(x))
    return x, layers.Dense(3)(layers.GRU(4)(steps))


def transformer(keras):
    layers = keras.layers
    x = keras.Input((5, 8), name="x")
    hidden = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    return x, layers.Dense(3)(layers.Dense(8, activation="gelu")(hidden))


def lookup(keras):
    layers = keras.layers
    words = layers.StringLookup()
    words.adapt(WORDS)
    x = keras.Input((2,), dtype="string", name="x")
    return x, layers.Dense(3)(layers.Flatten()(layers.Embedding(5, 4)(words(x))))


def make_keras(root):
    import keras
    import tf_keras

    for version, package in (("keras2", tf_keras), ("keras3", keras)):
        for build in (cnn, lstm, transformer, lookup):
            model = package.Model(*build(package))
            for weight in model.weights:  # Fresh biases and statistics are all alike, which hides mix-ups.
                if "float" in str(getattr(weight, "dtype", "")):
                    values = noise(*weight.shape)
                    weight.assign(np.abs(values) + 0.5 if "variance" in weight.name else values)
            folder = os.path.join(root, version + "-" + build.__name__, "export")
            if package is keras:
                model.export(folder, verbose=False)
            else:
                model.save(folder)
