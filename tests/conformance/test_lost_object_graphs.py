"""A TF2 checkpoint that left as an export, without its object graph, restores when it comes back."""

import pytest

from support import ask_judge

SCRIPT = """
import numpy as np, tensorflow as tf, tfless
from tensorflow.python.distribute.sharded_variable import ShardedVariable
import tf_keras, keras

def trained(library, optimizer, steps):
    layers = [library.layers.Dense(4), library.layers.BatchNormalization(), library.layers.Dense(2)]
    model = library.Sequential([library.Input((3,)), *layers])
    model.compile(optimizer, "mse")
    model.fit(np.random.rand(8, 3), np.random.rand(8, 2), epochs=steps, verbose=0)
    own = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    return model, [*model.weights, *own]

def slots(steps):
    model, variables = trained(tf_keras, tf_keras.optimizers.legacy.Adam(), steps)
    return tf.train.Checkpoint(model), variables

def keras_2(steps):
    model, variables = trained(tf_keras, tf_keras.optimizers.Adam(), steps)
    return tf.train.Checkpoint(model=model), variables

def keras_3(steps):
    model, variables = trained(keras, keras.optimizers.Adam(), steps)
    return tf.train.Checkpoint(model=model), variables

def keras_3_uncompiled(steps):
    model = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None)
    return tf.train.Checkpoint(model=model), model.weights

def odd_names(steps):
    v = [tf.Variable(np.random.rand(4, 2)) for _ in range(7)]
    named = {"a/b": v[0], "a.Sb": v[1], "..": [v[2], v[0]], "": v[3], "é": v[4]}
    return tf.train.Checkpoint(named=named, rows=ShardedVariable(v[5:])), v

def root_variable(steps):
    variable = tf.Variable(float(steps))
    return tf.train.Checkpoint(variable), [variable]

def table(steps):
    words = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    words.insert(tf.constant([1], tf.int64), [2.0])
    return tf.train.Checkpoint(words=words, step=tf.Variable(steps)), []

answer = {}
for name in given:
    saved, expected = globals()[name](2)
    tfless.convert(saved.write(f"{name}/m"), f"{name}/m.safetensors")
    try:
        tfless.convert(f"{name}/m.safetensors", f"{name}/back")
    except tfless.Error as error:
        answer[name] = str(error)
        continue
    fresh, found = globals()[name](1)
    def equal():
        return [np.array_equal(old.numpy(), new.numpy()) for old, new in zip(expected, found, strict=True)]
    before = equal()
    fresh.read(f"{name}/back").assert_consumed()
    answer[name] = all(before), all(equal())
"""
RESTORED = ["slots", "keras_2", "keras_3_uncompiled", "odd_names", "root_variable"]
REFUSED = {"keras_3": "which layers own", "table": "which kind of object saved"}


@pytest.fixture(scope="module")
def outcomes():
    return ask_judge("TF", SCRIPT, [*RESTORED, *REFUSED])


@pytest.mark.parametrize("name", RESTORED)
def test_every_variable_is_restored(outcomes, name):
    was_equal, is_equal = outcomes[name]
    assert is_equal and not was_equal


@pytest.mark.parametrize("name", REFUSED)
def test_keys_that_do_not_tell_their_object_are_refused(outcomes, name):
    assert REFUSED[name] in outcomes[name]
