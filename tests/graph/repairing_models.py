"""Models to repair, beyond those of freezing_models.py, whose text comes before this in a judge's script."""
# ruff: noqa: F821

import os

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def stateless_case(module):
    def serve(x):
        branches = [lambda: x + 1, lambda: x * 2, lambda: -x, lambda: x * x]
        size = tf.shape(x)[0]
        return tf.stack([tf.switch_case(size + offset, branches) for offset in range(-3, 3)])

    return serve


def case_that_only_writes(module):
    module.total = tf.Variable(0.0)

    def adding(amount):
        def branch():
            module.total.assign_add(amount)
            return tf.constant(0)

        return branch

    def serve(x):
        module.total.assign(0.0)
        for offset in range(-2, 1):
            tf.switch_case(tf.shape(x)[0] + offset, [adding(1.0), adding(10.0), adding(100.0)])
        return x + module.total

    return serve


def growing_list(module):
    def serve(x):
        steps = tf.TensorArray(tf.float32, size=0, dynamic_size=True)
        for step in tf.range(4):
            steps = steps.write(step, x * tf.cast(step, tf.float32))
        return steps.write(1, x).stack()

    return serve


def array_defaults(module):
    weights, bias, twice = noise(3, 3), tf.constant(noise(3)), np.int32([2])
    module.layer = tf.function(
        lambda x, w=weights, b=bias, times=twice: (x @ w + b) * tf.cast(times, x.dtype)
    )
    return lambda x: module.layer(x)


def newer_ops(module):
    kernel, right = noise(2, 2, 1, 2), noise(2, 3, 2)

    def serve(x):
        image = tf.reshape(x, [1, 2, 3, 1])
        mapped = tf.raw_ops.Conv(input=image, filter=kernel, strides=[1] * 4, padding="SAME")
        rows = tf.raw_ops.BatchMatMulV3(x=tf.reshape(mapped, [2, 2, 3]), y=right, Tout=tf.float32)
        return tf.where(rows > 0, rows, rows * 2)

    return serve


def custom_gradient(module):
    module.w = tf.Variable(noise(3, 3))
    return lambda x: tf.nn.silu(x @ module.w)  # Its gradient captures the product.


def stateless_draws(module):
    def serve(x):
        seed, shape = tf.shape(x), tf.shape(x, tf.int64)
        whole = tf.random.stateless_uniform(shape, tf.cast(seed, tf.int64), 0, 9, tf.int32)
        draws = tf.random.stateless_uniform, tf.random.stateless_normal, tf.random.stateless_truncated_normal
        return tf.stack([x + tf.cast(whole, x.dtype), *(draw([2, 3], seed) for draw in draws)])

    return serve


def make_for_old_releases(root):
    import tf_keras

    builds = (stateless_case, case_that_only_writes, growing_list, array_defaults, newer_ops, custom_gradient)
    for build in (*builds, stateless_draws):
        module = tf.Module()
        module.serve = tf.function(build(module), input_signature=[FLOATS])
        tf.saved_model.save(module, os.path.join(root, build.__name__, "export"), module.serve)
    model = tf_keras.Model(*cnn(tf_keras))
    model.compile(tf_keras.optimizers.legacy.Adam(), "mse")
    model.train_on_batch(noise(2, 16, 16, 3), noise(2, 3))
    model.save(os.path.join(root, "keras2-trained", "export"))


# TF1: batch norms that update their averages on the way to the output, and so freeze badly.


def slim_norm(x, training):
    return tf.contrib.layers.batch_norm(x, is_training=training, updates_collections=None, fused=False)


def debiased_norm(x, training):
    return tf.contrib.layers.batch_norm(
        x, is_training=training, updates_collections=None, zero_debias_moving_mean=True
    )


def own_norm(x, training):
    mean = tf.Variable(tf.zeros([3]), trainable=False)

    def learn():
        batch_mean = tf.reduce_mean(x, 0)
        with tf.control_dependencies([v1.assign(mean, mean * 0.9 + batch_mean * 0.1)]):
            return x - batch_mean

    return tf.cond(training, learn, lambda: x - mean)


def counter(x, training):
    calls = tf.Variable(0.0)
    return x + v1.assign_add(calls, 1.0)


def make_badly_frozen(root):
    """The output of each for ones, before it was frozen."""
    expected = {}
    for build in (slim_norm, debiased_norm, own_norm, counter):
        with v1.Session(graph=tf.Graph()) as running:
            x, training = v1.placeholder(tf.float32, [None, 3], "x"), v1.placeholder(tf.bool, [], "training")
            y = tf.identity(build(v1.layers.dense(x, 3), training), "y")
            running.run(v1.global_variables_initializer())
            running.run(y, {x: noise(4, 3), training: True})
            expected[build.__name__] = running.run(y, {x: np.ones((2, 3)), training: False}).tolist()
            frozen = v1.graph_util.convert_variables_to_constants(running, running.graph_def, ["y"])
        v1.train.write_graph(frozen, root, build.__name__ + ".pb", as_text=False)
    return expected
