"""In the TF judge: everyday models whose files do not show the order of all their layers."""

import keras
import numpy as np
import tf_keras
from checking import error_against

RANDOM = np.random.default_rng(0)


def transformer(library):
    layers = library.layers

    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.embed = layers.Embedding(20, 8)
            self.att = layers.MultiHeadAttention(2, 4)
            self.ffn = library.Sequential([layers.Dense(8, activation="relu"), layers.Dense(8)])
            self.norm = layers.LayerNormalization(epsilon=1e-5)

        def call(self, tokens):
            x = self.embed(tokens)
            return self.norm(self.ffn(self.att(x, x)))

    tokens = library.Input((5,), dtype="int32")
    return library.Model(tokens, layers.Dense(8)(Block()(tokens)))


def gated(library):
    class Gate(library.layers.Layer):
        def __init__(self):
            super().__init__()
            self.up = library.layers.Dense(4, activation="relu")
            self.down = library.layers.Dense(4)

        def call(self, x):
            return self.down(self.up(x))

    return library.Sequential([library.Input((4,)), Gate()])


def tuned(first, second, norms=()):
    """Only the last half of its base is trained."""
    layers = [tf_keras.layers.Dense(4, name=first), tf_keras.layers.Dense(4, name=second)]
    for at, name in enumerate(norms):
        layers.insert(2 * at + 1, tf_keras.layers.BatchNormalization(name=name, epsilon=1e-5))
    for layer in layers[: len(layers) // 2]:
        layer.trainable = False
    return tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.Sequential(layers, name="base")])


def write_all(folder):
    def write(name, model, x, *suffixes):
        model(x)
        model.set_weights([it + RANDOM.uniform(0, 0.2, it.shape) for it in model.get_weights()])
        np.savez(folder / f"{name}.npz", x=x, y=np.asarray(model(x)))
        for suffix in suffixes:
            (model.save if suffix == ".keras" else model.save_weights)(str(folder / f"{name}{suffix}"))

    tokens, x = RANDOM.integers(20, size=(2, 5)), RANDOM.normal(size=(3, 4)).astype(np.float32)
    for version, library in ((2, tf_keras), (3, keras)):
        write(f"transformer{version}", transformer(library), tokens, ".keras", ".weights.h5")
        write(f"gated{version}", gated(library), x, ".keras")
    listed = [keras.layers.Dense(4, activation="relu", name="stem"), keras.layers.Dense(4, name="head")]
    write("listed", keras.Sequential(listed), x, ".weights.h5")
    write("numbered", tuned("fc1", "fc2"), x, ".h5")
    write("normed", tuned("low", "high", ("low_norm", "high_norm")), x, ".h5")


def load_errors(folder):
    errors = {}
    for name, library in (("moved", keras), ("moved-bare", keras), ("back", tf_keras)):
        model = transformer(library)
        model.load_weights(str(folder / f"{name}.weights.h5"))
        errors[name] = error_against(folder, "back" if name == "back" else "transformer2", model)
    return errors
