"""In the TF judge: models with random weights, each with an input and its output in NAME.npz."""

import keras
import numpy as np
import tensorflow as tf
from checking import error_against
from layer_cases import variants
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

RANDOM = np.random.default_rng(0)


def randomize(model):
    """A new model's biases are zeros and its scales are ones, which would hide mistakes."""
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance", "scale"):
            weight.assign(RANDOM.uniform(0.5, 1.0, weight.shape))
        elif "kernel" not in weight.name:
            weight.assign(RANDOM.normal(0, 0.2, weight.shape))


def record(folder, name, model, x):
    np.savez(folder / f"{name}.npz", x=x, y=np.asarray(model(x, training=False)))


def example(model):
    return RANDOM.normal(size=(2, *model.input_shape[1:])).astype(np.float32)


def layer_model(case, sizes):
    layers = eval(case.keras, vars(keras.layers) | sizes)
    x = inputs = keras.Input(eval(case.shape, dict(sizes)))
    for layer in layers if isinstance(layers, list) else [layers]:
        x = layer(x, x) if "Attention" in case.keras else layer(x)
    return keras.Model(inputs, x)


def write_layers(folder):
    for name, case, sizes in variants("keras"):
        model = layer_model(case, sizes)
        randomize(model)
        x = RANDOM.integers(sizes["i"], size=(2, 5)) if "Embedding" in case.keras else example(model)
        record(folder, name, model, x)
        model.save(folder / f"{name}.keras")


def small_cnn(keras=keras):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.Conv2D(4, 3, strides=2, padding="same", name="stem"),
            layers.BatchNormalization(name="norm"),
            layers.ReLU(),
            layers.DepthwiseConv2D(3, padding="same", use_bias=False, name="mix"),
            layers.Flatten(),
            layers.Dense(6, name="hidden"),
            layers.LayerNormalization(name="tidy"),
            layers.Dropout(0.5),
            layers.Dense(6, name="head"),
        ],
        name="net",
    )


def write_every_format(folder):
    """One trained model, in each kind of file."""
    import tf_keras

    model = small_cnn()
    randomize(model)
    x = example(model)
    model.compile("adam", "mse", run_eagerly=True)
    model.train_on_batch(x, np.ones((2, 6)))
    record(folder, "cnn", model, x)
    model.save(folder / "cnn.keras")
    model.save(folder / "cnn.h5")
    model.save_weights(folder / "cnn.weights.h5")
    tf.train.Checkpoint(model=model).write(str(folder / "cnn-checkpoint"))
    model.export(str(folder / "cnn-export"), verbose=False)
    function = tf.function(lambda x: model(x, training=False)).get_concrete_function(tf.TensorSpec(x.shape))
    frozen = convert_variables_to_constants_v2(function).graph.as_graph_def()
    (folder / "cnn-frozen.pb").write_bytes(frozen.SerializeToString())
    older = small_cnn(tf_keras)
    older.set_weights(model.get_weights())
    older.save(str(folder / "cnn-keras2"))
    older.save(str(folder / "cnn-keras2.h5"))
    older.save_weights(str(folder / "cnn-keras2-checkpoint"))


def write_subclassed(folder):
    """Its attributes, dense1 and dense2, hold the layers dense and dense_1."""
    import tf_keras

    def build(keras):
        class Net(keras.Model):
            def __init__(self):
                super().__init__(name="net")
                self.dense1 = keras.layers.Dense(4, "tanh", name="dense")
                self.dense2 = keras.layers.Dense(4, name="dense_1")

            def call(self, inputs):
                return self.dense2(self.dense1(inputs))

        model = Net()
        model(x)
        return model

    x = noise((2, 4))
    model, older = build(keras), build(tf_keras)
    randomize(model)
    record(folder, "subclassed", model, x)
    model.save_weights(folder / "subclassed.weights.h5")
    tf.train.Checkpoint(model=model).write(str(folder / "subclassed-checkpoint"))
    model.export(str(folder / "subclassed-export"), verbose=False)
    older.set_weights(model.get_weights())
    older.save_weights(str(folder / "subclassed-keras2-checkpoint"))
    older.save(str(folder / "subclassed-keras2"))


def write_module(folder):
    """Its variables' names say nothing, so only its graph tells the kernel from the embedding."""
    module = tf.Module()
    module.a, module.b, module.c = (tf.Variable(noise(shape)) for shape in ((4, 4), (4,), (4, 4)))
    module.__call__ = tf.function(
        lambda x: tf.gather(module.c, x) @ module.a + module.b, [tf.TensorSpec([2, 5], tf.int64)]
    )
    x = RANDOM.integers(4, size=(2, 5))
    np.savez(folder / "module.npz", x=x, y=module.__call__(x))
    tf.saved_model.save(module, str(folder / "module"), module.__call__)


def write_applications(folder):
    for name in ("ResNet50", "MobileNetV2"):
        model = getattr(keras.applications, name)(
            weights=None, input_shape=(64, 64, 3), classes=10, classifier_activation=None
        )
        randomize(model)
        x = example(model)
        record(folder, name, model, x)
        model.save(folder / f"{name}.keras")


def write_refusals(folder):
    layers = {
        "reset_before": keras.layers.GRU(4, reset_after=False),
        "hard_sigmoid": keras.layers.LSTM(4, recurrent_activation="hard_sigmoid"),
    }
    for name, layer in layers.items():
        keras.Sequential([keras.Input((5, 3)), layer]).save(folder / f"{name}.keras")


def write_bert(folder):
    """transformers' TensorFlow BERT computes the output. The checkpoint has the names of Google's release."""
    import transformers

    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=4, intermediate_size=24
    )
    config.save_pretrained(folder / "bert")
    model = transformers.TFBertModel(config)
    ids = RANDOM.integers(50, size=(2, 7))
    model(ids)
    values = {}
    for weight in model.weights:
        weight.assign(RANDOM.normal(0, 0.3, weight.shape))
        name = weight.name.partition("/")[2].removesuffix(":0").replace("_._", "_")
        values[name.replace("_embeddings/weight", "_embeddings").replace("s/embeddings", "s")] = (
            weight.numpy()
        )
    output = model(ids)
    y = np.concatenate([output.last_hidden_state, output.pooler_output[:, None]], 1)
    np.savez(folder / "bert.npz", x=ids, y=y)
    heads = {
        "predictions/output_bias": (50,),
        "predictions/transform/dense/kernel": (16, 16),
        "predictions/transform/dense/bias": (16,),
        "predictions/transform/LayerNorm/gamma": (16,),
        "predictions/transform/LayerNorm/beta": (16,),
        "seq_relationship/output_weights": (2, 16),
        "seq_relationship/output_bias": (2,),
    }
    with_heads = values | {f"cls/{name}": noise(shape) for name, shape in heads.items()}
    for prefix, tensors in (("encoder.ckpt", values), ("bert_model.ckpt", with_heads)):
        slots = {f"{name}/adam_{slot}": noise(it.shape) for name, it in tensors.items() for slot in "mv"}
        save_named(folder / "bert" / prefix, tensors | slots | {"global_step": np.int64(9)})


def write_gpt2_and_t5(folder):
    gpt2 = {"wte": (20, 8), "wpe": (6, 8), "ln_f/g": (8,), "ln_f/b": (8,)}
    for name, (inputs, outputs) in {
        "attn/c_attn": (8, 24), "attn/c_proj": (8, 8), "mlp/c_fc": (8, 32), "mlp/c_proj": (32, 8)
    }.items():  # fmt: skip
        gpt2 |= {f"h0/{name}/w": (1, inputs, outputs), f"h0/{name}/b": (outputs,)}
    gpt2 |= {f"h0/ln_{number}/{leaf}": (8,) for number in (1, 2) for leaf in "gb"}
    save_named(folder / "gpt2.ckpt", {f"model/{name}": noise(shape) for name, shape in gpt2.items()})
    t5 = {"shared/embedding": (20, 8)}
    for stack, parts in (("encoder", ["SelfAttention"]), ("decoder", ["SelfAttention", "EncDecAttention"])):
        block = f"{stack}/block_000/layer_00"
        t5 |= {f"{block}{at}/{part}/{leaf}": (8, 8) for at, part in enumerate(parts) for leaf in "qkvo"}
        t5 |= {f"{block}{at}/layer_norm/scale": (8,) for at in range(len(parts) + 1)}
        t5[f"{block}0/SelfAttention/relative_attention_bias"] = (2, 32)
        t5[f"{block}{len(parts)}/DenseReluDense/wi/kernel"] = (8, 12)
        t5[f"{block}{len(parts)}/DenseReluDense/wo/kernel"] = (12, 8)
        t5[f"{stack}/final_layer_norm/scale"] = (8,)
    save_named(folder / "t5.ckpt", {name: noise(shape) for name, shape in t5.items()})


def noise(shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def save_named(prefix, tensors):
    """Write a checkpoint, and beside it what TensorFlow reads from it."""
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=[tf.constant(value) for value in tensors.values()],
    )
    reader = tf.train.load_checkpoint(str(prefix))
    np.savez(f"{prefix}-read.npz", **{name: reader.get_tensor(name) for name in tensors})


def write_hard_sigmoid(folder):
    import tf_keras

    model = tf_keras.Sequential(
        [tf_keras.layers.LSTM(4, recurrent_activation="hard_sigmoid", return_sequences=True)]
    )
    x = RANDOM.normal(size=(2, 5, 4)).astype(np.float32)
    np.savez(folder / "hard.npz", x=x, y=model(x))
    model.save(str(folder / "hard.h5"))


def write_all(folder):
    for write in (write_layers, write_every_format, write_applications, write_refusals, write_bert):
        write(folder)
    write_subclassed(folder)
    write_module(folder)
    write_hard_sigmoid(folder)
    write_gpt2_and_t5(folder)


def tuned_errors(folder):
    """For each file that `port_back` wrote, the difference between what Keras and PyTorch compute with it."""
    import tf_keras

    def error(name, model):
        return error_against(folder, f"{name}-tuned", lambda x: model(x, training=False))

    errors = {}
    for name, _, _ in variants("torch"):
        errors[name] = error(name, keras.saving.load_model(folder / f"{name}-tuned.keras"))
    errors["h5"] = error("cnn", keras.saving.load_model(folder / "cnn-tuned.h5", compile=False))
    model, older = small_cnn(), small_cnn(tf_keras)
    tf.train.Checkpoint(model=model).read(str(folder / "cnn-tuned")).expect_partial()
    older.load_weights(str(folder / "cnn-keras2-tuned")).assert_consumed()
    return errors | {"checkpoint": error("cnn", model), "Keras 2 checkpoint": error("cnn", older)}
