"""Small models that Keras 2 and Keras 3 can both build. A judge imports this, and gives its `keras`."""

import numpy as np


def classifier(keras):
    layers = keras.layers
    stack = [
        keras.Input((4,)),
        layers.Dense(5, activation="relu", name="hidden"),
        layers.BatchNormalization(name="norm"),
        layers.Dense(5, name="encoder"),
        layers.Dropout(0.1, name="drop"),
        layers.Dense(2, use_bias=False, name="head"),
    ]
    return keras.Sequential(stack, name="classifier")


def convolutions(keras):
    layers = keras.layers
    image = keras.Input((6, 6, 3))
    x = layers.Conv2D(3, 3, padding="same", name="second")(image)
    x = layers.BatchNormalization(scale=False, name="no_scale")(x) + image
    x = layers.Add()([x, layers.Conv2D(3, 3, padding="same", name="first")(x)])
    x = layers.DepthwiseConv2D(3, padding="same", name="depthwise")(x)
    x = layers.SeparableConv2D(4, 3, use_bias=False, name="separable")(x)
    x = layers.Conv2DTranspose(4, 2, name="up")(x)
    x = layers.GroupNormalization(2, name="groups")(x)
    x = layers.PReLU(name="slope")(x)
    x = layers.Reshape((5, 5, 2, 2))(x)
    x = layers.Conv3DTranspose(2, 2, name="up3")(layers.Conv3D(2, 2, name="volume")(x))
    x = layers.Reshape((25, 4))(x)
    x = layers.Conv1DTranspose(4, 2, name="up1")(layers.Conv1D(4, 2, name="line")(x))
    x = layers.SeparableConv1D(3, 2, name="separable1")(layers.DepthwiseConv1D(2, name="depthwise1")(x))
    x = layers.Normalization(name="standard")(x)
    return keras.Model(image, layers.LayerNormalization(center=False, name="no_center")(x))


def sequences(keras):
    layers = keras.layers
    tokens = keras.Input((5,))
    x = layers.Embedding(7, 4, name="words")(tokens)
    x = layers.LSTM(4, return_sequences=True, name="lstm")(x)
    x = layers.GRU(4, return_sequences=True, name="gru")(x)
    x = layers.SimpleRNN(4, return_sequences=True, use_bias=False, name="plain")(x)
    x = layers.Bidirectional(layers.LSTM(2, return_sequences=True, name="inner"), name="both")(x)
    x = layers.RNN([layers.GRUCell(4), layers.GRUCell(4)], return_sequences=True, name="stack")(x)
    x = layers.MultiHeadAttention(2, 2, name="attention")(x, x)
    x = layers.AdditiveAttention(name="additive")([x, x])
    x = layers.Attention(use_scale=True, name="dot")([x, x])
    x = layers.TimeDistributed(layers.Dense(4, name="step"), name="each")(x)
    x = layers.EinsumDense("abc,cd->abd", (5, 4), bias_axes="d", name="einsum")(x)
    # Its default, hard_sigmoid, is another function in each release.
    x = layers.ConvLSTM1D(2, 1, recurrent_activation="sigmoid", name="moving")(layers.Reshape((5, 2, 2))(x))
    return keras.Model(tokens, x)


def recurrent(keras):
    """What TensorFlow 2.4 has of the above. Its default names and its cells get counters."""
    layers = keras.layers
    tokens = keras.Input((5,))
    x = layers.Embedding(7, 4)(tokens)
    x = layers.LSTM(4, return_sequences=True)(layers.LSTM(4, return_sequences=True)(x))
    x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(x)
    x = layers.MultiHeadAttention(2, 2)(x, x)
    x = layers.DepthwiseConv2D(1)(layers.Reshape((5, 2, 2))(layers.TimeDistributed(layers.Dense(4))(x)))
    return keras.Model(tokens, layers.Dense(2)(layers.Dropout(0.1)(layers.Dense(2)(x))))


def nested(keras, frozen=()):
    layers = keras.layers
    deep = keras.Sequential(
        [keras.Input((4,)), layers.BatchNormalization(name="n2"), layers.Dense(4, name="c")], name="deep"
    )
    start = keras.Input((4,))
    x = layers.BatchNormalization(name="n1")(layers.Dense(4, name="a")(start))
    base = keras.Model(start, layers.Dense(4, name="d")(deep(layers.Dense(4, name="b")(x))), name="base")
    for name in frozen:
        (base if name == "base" else base.get_layer(name)).trainable = False
    features = keras.Input((4,))
    return keras.Model(features, layers.Dense(2, name="head")(base(features)))


def frozen(keras):
    return nested(keras, ["base"])


def partly_frozen(keras):
    return nested(keras, ["a", "deep"])


def shared(keras):
    layers = keras.layers
    twice = layers.Dense(4, name="twice")
    start = keras.Input((4,))
    inner = keras.Model(start, layers.Dense(4, name="own")(twice(start)), name="inner")
    features = keras.Input((4,))
    return keras.Model(features, layers.Dense(4, name="head")(inner(twice(twice(features)))))


def custom_classes(keras):
    layers = keras.layers

    class Scale(layers.Layer):
        def build(self, shape):
            self.offset = self.add_weight(name="offset", shape=shape[-1:], trainable=False)
            self.gain = self.add_weight(name="gain", shape=shape[-1:])

        def call(self, x):
            return x * self.gain + self.offset

    class Block(layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.widen = layers.Dense(4)
            self.attend = layers.MultiHeadAttention(1, 2)
            self.tail = layers.Dense(4)
            self.rest = [layers.Dense(4), layers.LayerNormalization(), self.tail]

        def call(self, x):
            x = self.widen(x)
            x = self.attend(x, x)
            for layer in self.rest:
                x = layer(x)
            return x

    class Net(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.stem = layers.Dense(4)
            self.body = layers.Dense(4)
            self.stages = [Block(), layers.Dense(4)]
            self._head = layers.Dense(2)
            self.tracker = keras.metrics.Mean(name="loss")

        def call(self, x):
            return self._head(self.stages[1](self.stages[0](self.body(self.stem(x)))))

    class Interleaved(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.convs, self.gates = [], []
            for _ in range(2):
                self.convs.append(layers.Dense(4))
                self.gates.append(layers.Dense(4))

        def call(self, x):
            for conv, gate in zip(self.convs, self.gates):  # noqa: B905
                x = gate(conv(x))
            return x

    return {"Scale": Scale, "Block": Block, "Net": Net, "Interleaved": Interleaved}


def scaled(keras):
    scale = custom_classes(keras)["Scale"](name="scale")
    return keras.Sequential([keras.Input((4,)), scale, keras.layers.Dense(2, name="head")])


def blocks(keras):
    features = keras.Input((3, 4))
    x = custom_classes(keras)["Block"](name="block")(features)
    return keras.Model(features, keras.layers.Dense(2, name="head")(x))


def subclassed(keras):
    model = custom_classes(keras)["Net"](name="net")
    model(np.zeros((1, 3, 4), "float32"))
    return model


def inputs_of(name):
    shapes = {"convolutions": (6, 6, 3), "sequences": (5,), "blocks": (3, 4), "subclassed": (3, 4)}
    shapes["recurrent"] = shapes["sequences"]
    return np.random.RandomState(1).uniform(0, 3, (8, *shapes.get(name, (4,)))).astype("float32")


def randomise(model):
    """Give every weight values of its own, so that no two can be swapped unnoticed."""
    random = np.random.RandomState(2)
    for weight in model.weights:
        if "float" in str(weight.dtype) and not weight.name.startswith(("total", "count")):
            low = 0.2 if "variance" in weight.name else -0.7
            weight.assign(random.uniform(low, 0.7, tuple(weight.shape)).astype("float32"))
    for layer in model.layers:
        if type(layer).__name__ == "Normalization":
            layer.finalize_state()


def train(model, optimizer, name):
    """Two steps that leave the moving averages unlike the weights, as `fit` would not."""
    inputs = inputs_of(name)
    model.compile(optimizer, "mse", run_eagerly=True)  # Tracing would take longer than the steps.
    for _ in range(2):
        model.train_on_batch(inputs, np.ones(model(inputs).shape, "float32"))
