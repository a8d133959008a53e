"""Train and save the small models in tests/data/training. Needs TensorFlow 2 and tf_keras.

Each has an npz of the values that TensorFlow holds as its weights' moving averages.
"""

import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras

FOLDER = Path(__file__).parent.parent / "tests/data/training"
v1 = tf.compat.v1


def named():
    """TF1, with an optimizer and two averages that the user named, and a sparse update."""
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        table, scale = v1.get_variable("table", [4, 2]), v1.get_variable("scale", [2])
        loss = tf.reduce_sum(tf.square(tf.gather(table, [0, 1, 2, 3]) * scale - 1))
        steps = [v1.train.AdamOptimizer(0.1, name="trainer").minimize(loss)]
        slow, usual = (
            tf.train.ExponentialMovingAverage(0.5, name="slow"),
            tf.train.ExponentialMovingAverage(0.5),
        )
        steps += [slow.apply([table]), usual.apply([scale])]
        session.run(v1.global_variables_initializer())
        for step in steps * 2:
            session.run(step)
        v1.train.Saver().save(session, str(FOLDER / "named"), write_state=False)
        np.savez(
            FOLDER / "named-averages.npz",
            **session.run({"table": slow.average(table), "scale": usual.average(scale)}),
        )


def towers():
    """Keras 2, with two layers of the same name."""
    tf_keras.utils.set_random_seed(0)
    inputs = tf_keras.Input((3,))
    first, second = (
        tf_keras.Sequential([tf_keras.Input((3,)), tf_keras.layers.Dense(2, name="proj")], name=name)
        for name in "ab"
    )
    model = tf_keras.Model(inputs, first(inputs) * second(inputs))
    model.compile(tf_keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5), "mse")
    for _ in range(3):
        model.train_on_batch(np.random.rand(8, 3), np.ones((8, 2)))
    tf.train.Checkpoint(model).write(str(FOLDER / "towers"))
    model.optimizer.finalize_variable_values(model.trainable_variables)
    averages = {
        f"layer_with_weights-{at}/layer_with_weights-0/{name}": getattr(tower.layers[0], name).numpy()
        for at, tower in enumerate((first, second))
        for name in ("kernel", "bias")
    }
    np.savez(FOLDER / "towers-averages.npz", **averages)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    named()
    towers()
