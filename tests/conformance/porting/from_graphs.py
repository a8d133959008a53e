"""In the TF115 and TF judges: models whose settings or names are in their graphs alone."""

import numpy as np
import tensorflow as tf

RANDOM = np.random.RandomState(0)


def write_cells(folder):
    cells = tf.nn.rnn_cell
    makers = {
        "sharded": lambda: cells.LSTMCell(4, forget_bias=0.5, num_unit_shards=2),
        "relu_lstm": lambda: cells.LSTMCell(4, activation=tf.nn.relu),
        "clipped": lambda: cells.LSTMCell(4, cell_clip=0.1),
        "relu_rnn": lambda: cells.BasicRNNCell(4, activation=tf.nn.relu),
    }
    x = RANDOM.normal(size=(2, 5, 4)).astype(np.float32)
    for name, make in makers.items():
        with tf.Graph().as_default(), tf.Session() as session:
            outputs, _ = tf.nn.dynamic_rnn(make(), tf.constant(x), dtype=tf.float32)
            session.run(tf.global_variables_initializer())
            np.savez(f"{folder}/{name}.npz", x=x, y=session.run(outputs))
            tf.train.Saver().save(session, f"{folder}/{name}", write_state=False)


def encoder(keras):
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.attention = keras.layers.MultiHeadAttention(2, 4)
            self.norm = keras.layers.LayerNormalization()

        def call(self, x):
            return self.norm(x + self.attention(x, x))

    class Encoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [Block(), Block()]

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    return Encoder()


def write_exports(folder):
    import keras
    import tf_keras

    x = RANDOM.normal(size=(2, 5, 8)).astype(np.float32)
    features = keras.Input(x.shape[1:])
    models = {
        "export": encoder(keras),
        "functional_export": keras.Model(features, encoder(keras)(features)),
        "numbered": encoder(tf_keras),
        "relu_export": keras.Sequential([keras.layers.LSTM(8, activation="relu")]),
    }
    for name, model in models.items():
        model(x)
        model.set_weights([RANDOM.uniform(-0.5, 0.5, it.shape) for it in model.get_weights()])
        np.savez(folder / f"{name}.npz", x=x, y=model(x))
        if name == "numbered":
            model.save_weights(str(folder / "numbered.weights.h5"))
        else:
            model.export(str(folder / name), verbose=False)
