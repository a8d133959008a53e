"""In the TF115 judge: a slim network, raw variables and each cell, with and without their graphs."""

import numpy as np
import tensorflow as tf
from checking import error_against

slim = tf.contrib.slim
cells = tf.nn.rnn_cell
RANDOM = np.random.RandomState(0)


def slim_cnn(x):
    with tf.variable_scope("Net"):
        options = {"normalizer_fn": slim.batch_norm, "normalizer_params": {"is_training": False}}
        x = slim.conv2d(x, 4, 3, scope="conv1", **options)
        x = slim.conv2d(x, 4, 3, scope="conv2", **options)
        x = slim.separable_conv2d(x, 5, 3, depth_multiplier=2, stride=2, padding="VALID", scope="sep")
        x = slim.fully_connected(tf.reduce_mean(x, [1, 2]), 5, scope="fc1")
        return slim.fully_connected(x, 5, activation_fn=None, scope="fc2")


def raw_variables(x):
    for width in (4, 4, 2):
        kernel = tf.Variable(tf.random.normal([int(x.shape[1]), width], stddev=0.5))
        x = tf.tanh(tf.matmul(x, kernel) + tf.Variable(tf.zeros([width])))
    return x


def unrolled(make_cell):
    return lambda x: tf.nn.dynamic_rnn(make_cell(), x, dtype=tf.float32)[0]


def both_ways(x):
    forward, backward = ([cells.LSTMCell(4) for _ in range(2)] for _ in range(2))
    return tf.contrib.rnn.stack_bidirectional_dynamic_rnn(forward, backward, x, dtype=tf.float32)[0]


MODELS = {
    "slim": (slim_cnn, (2, 7, 7, 3)),
    "raw": (raw_variables, (2, 4)),
    "basic_lstm": (unrolled(lambda: cells.BasicLSTMCell(4)), (2, 5, 3)),
    "forgetful": (unrolled(lambda: cells.LSTMCell(4, forget_bias=0.25)), (2, 5, 3)),
    "block_lstm": (unrolled(lambda: tf.contrib.rnn.LSTMBlockCell(4, forget_bias=0.5)), (2, 5, 3)),
    "projected": (unrolled(lambda: cells.LSTMCell(4, num_proj=2)), (2, 5, 3)),
    "multi": (unrolled(lambda: cells.MultiRNNCell([cells.LSTMCell(4) for _ in range(3)])), (2, 5, 4)),
    "both_ways": (both_ways, (2, 5, 3)),
    "basic_rnn": (unrolled(lambda: cells.BasicRNNCell(4)), (2, 5, 3)),
    "tf1_gru": (unrolled(lambda: cells.GRUCell(4)), (2, 5, 3)),
    "peepholes": (unrolled(lambda: cells.LSTMCell(4, use_peepholes=True)), (2, 5, 3)),
}


def randomize(session, variables):
    for variable in variables:
        low = 0.5 if "variance" in variable.name else -0.5
        variable.load(RANDOM.uniform(low, low + 1, variable.shape.as_list()), session)


def write(folder, name):
    build, shape = MODELS[name]
    x = RANDOM.normal(size=shape).astype(np.float32)
    inputs = tf.placeholder(tf.float32, shape)
    outputs = tf.identity(build(inputs), "outputs")
    weights = tf.global_variables()
    if name == "slim":
        tf.train.AdamOptimizer().minimize(tf.reduce_sum(outputs), tf.train.create_global_step())
        averager = tf.train.ExponentialMovingAverage(0.9)
        averager.apply(weights)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        randomize(session, tf.trainable_variables() if name != "slim" else weights)
        if name == "slim":
            randomize(session, map(averager.average, weights))
        np.savez(f"{folder}/{name}.npz", x=x, y=session.run(outputs, {inputs: x}))
        saver = tf.train.Saver()
        saver.save(session, f"{folder}/{name}", write_state=False)
        saver.save(session, f"{folder}/{name}-bare", write_state=False, write_meta_graph=False)
        frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["outputs"])
        tf.io.write_graph(frozen, str(folder), f"{name}-frozen.pb", as_text=False)
        if name == "slim":
            tf.train.Saver(averager.variables_to_restore(weights)).restore(session, f"{folder}/{name}")
            np.savez(f"{folder}/slim-ema.npz", x=x, y=session.run(outputs, {inputs: x}))


def write_all(folder):
    for name in MODELS:
        with tf.Graph().as_default():
            write(folder, name)


def tuned_error(folder, name):
    with tf.Graph().as_default(), tf.Session() as session:
        tf.train.import_meta_graph(f"{folder}/{name}.meta").restore(session, f"{folder}/{name}-tuned")
        return error_against(
            folder, f"{name}-tuned", lambda x: session.run("outputs:0", {"Placeholder:0": x})
        )


def tuned_errors(folder):
    """For each checkpoint that `port_back` wrote, how far TensorFlow's output is from PyTorch's."""
    return {name: tuned_error(folder, name) for name in MODELS if name not in ("tf1_gru", "peepholes")}
