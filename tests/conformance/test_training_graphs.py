"""The graph that trained a checkpoint, frozen, gives the model's predictions, or else is refused."""

import numpy as np
import pytest

import tfless
from tfless import errors, graph

from support import ask_judge

# Each model is saved in training, and answers with its predictions for X.
TRAIN = """
import numpy as np
import tensorflow as tf

def dropout(x, training):
    return tf.layers.dropout(x, training=training)

def old_dropout(x, training):  # As tf.nn.dropout built it before 1.14.
    return x / 0.5 * tf.floor(0.5 + tf.random_uniform(tf.shape(x))) if training else x

def fused_norm(x, training):
    return tf.layers.batch_normalization(tf.reshape(x, [-1, 2, 2, 1]), training=training)

def dense_norm(x, training):
    return tf.layers.batch_normalization(x, training=training)

def dropout_in_loop(x, training):
    cell = tf.nn.rnn_cell.DropoutWrapper(tf.nn.rnn_cell.GRUCell(3), output_keep_prob=0.5 if training else 1.0)
    return tf.nn.dynamic_rnn(cell, tf.reshape(x, [-1, 2, 2]), dtype=tf.float32)[0]

def dropout_after_switch(x, training):
    return dropout(dense_norm(x, tf.placeholder_with_default(False, [])), training)

def saved_flag(x, training):  # As in TFLearn.
    flag = tf.get_variable("is_training", initializer=True, trainable=False)
    return dropout(x, flag if training else False)

def switched(x, training):
    flag = tf.placeholder_with_default(False, [], "training")
    return dropout(fused_norm(dense_norm(x, flag), flag), flag)

def fed_rate(x, training):
    return tf.nn.dropout(x, keep_prob=tf.placeholder_with_default(1.0, [], "keep"))

def layer_norm(x, training):
    return tf.contrib.layers.layer_norm(x)

root, names, X = given
answer = {}
for name in names:
    for training in (True, False):
        with tf.Session(graph=tf.Graph()) as session:
            x = tf.placeholder(tf.float32, [None, 4], "x")
            hidden = globals()[name](tf.layers.dense(x, 4), training)
            y = tf.identity(tf.layers.dense(tf.layers.flatten(hidden), 2), "y")
            if training:
                with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
                    step = tf.train.GradientDescentOptimizer(0.01).minimize(tf.reduce_mean(y * y))
                session.run(tf.global_variables_initializer())
                session.run(step, {x: X})
                tf.train.Saver().save(session, f"{root}/{name}/model")
            else:
                tf.train.Saver().restore(session, f"{root}/{name}/model")
                tf.train.write_graph(session.graph_def, root, f"{name}.pbtxt")
                answer[name] = session.run(y, {x: X}).tolist()
"""
RUN = """
import tensorflow as tf

paths, X = given
answer = {}
for name, path in paths.items():
    with tf.Session(graph=tf.Graph()) as session, open(path, "rb") as file:
        tf.import_graph_def(tf.GraphDef.FromString(file.read()), name="")
        answer[name] = session.run("y:0", {"x:0": X}).tolist()
"""
X = np.random.default_rng(0).normal(size=(16, 4)).tolist()
DROPOUTS = ("dropout", "old_dropout", "dropout_in_loop", "dropout_after_switch", "saved_flag")
IN_TRAINING = dict.fromkeys(DROPOUTS, "is always on")
IN_TRAINING |= dict.fromkeys(("fused_norm", "dense_norm"), "uses each batch's statistics")
SOUND = ("switched", "fed_rate", "layer_norm")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return root, ask_judge("TF115", TRAIN, (str(root), [*IN_TRAINING, *SOUND], X))


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(("name", "fault"), IN_TRAINING.items())
def test_a_graph_in_training_mode_is_refused(runs, name, fault, plain):
    with pytest.raises(errors.InvalidArgumentError, match=f"in training mode.*{fault}.*--as-trained"):
        graph.freeze(runs[0] / name, "y", plain=plain)


def test_what_is_refused_is_wrong_and_the_advice_is_right(runs):
    root, predictions = runs
    frozen = {(name, "right"): graph.freeze(root / name, "y") for name in SOUND}
    for name in IN_TRAINING:
        frozen[name, "wrong"] = graph.freeze(root / name, "y", as_trained=True)
        frozen[name, "advised"] = graph.freeze(root / f"{name}.pbtxt", "y", checkpoint=root / name)
    with pytest.raises(errors.InvalidArgumentError, match="'is_training': False"):
        graph.freeze(root / "saved_flag", "y")
    switched_off = tfless.edit(root / "saved_flag", replace={"is_training": False})
    frozen["saved_flag", "off"] = graph.freeze(root / "saved_flag", "y", checkpoint=switched_off)
    paths = {key: str(root / f"{'-'.join(key)}.pb") for key in frozen}
    for key, model in frozen.items():
        model.save(paths[key])
    found = ask_judge("TF115", RUN, (paths, X))
    differing = {key for key in frozen if not np.allclose(found[key], predictions[key[0]], atol=1e-5)}
    assert differing == {(name, "wrong") for name in IN_TRAINING}


def test_the_command_shows_what_an_input_is_unless_fed(runs, cli, tmp_path):
    for name, line in ("switched", "training:0  False unless fed"), ("fed_rate", "keep:0  1.0 unless fed"):
        assert line in cli("freeze", runs[0] / name, tmp_path / f"{name}.pb", "--outputs", "y").out
    command = "freeze", runs[0] / "dropout", tmp_path / "random.pb", "--outputs", "y"
    assert (cli(*command).status, cli(*command, "--as-trained").status) == (2, 0)


ESTIMATORS = """
import tensorflow as tf

layers, v1 = tf.keras.layers, tf.compat.v1
for name, arguments in ("BatchNormalization", []), ("Dropout", [0.5]), ("LayerNormalization", []):
    def model(features, mode):
        layer = getattr(layers, name)(*arguments)
        y = tf.identity(layer(layers.Conv2D(2, 1)(features), training=mode == "train"), "y")
        loss = tf.reduce_mean(y * y)
        with tf.control_dependencies(layer.updates):
            step = v1.train.GradientDescentOptimizer(0.01).minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    estimator = tf.estimator.Estimator(model, f"{given}/{name}")
    estimator.train(lambda: tf.data.Dataset.from_tensors(tf.ones([2, 2, 2, 2])))
"""


def test_keras_layers_in_an_estimator_of_tensorflow_2(tmp_path):
    ask_judge("TF213", ESTIMATORS, str(tmp_path))
    for name in ("BatchNormalization", "Dropout"):
        with pytest.raises(errors.InvalidArgumentError, match="in training mode"):
            graph.freeze(tmp_path / name, "y")
    assert graph.freeze(tmp_path / "LayerNormalization", "y").outputs == {"y": "y:0"}
