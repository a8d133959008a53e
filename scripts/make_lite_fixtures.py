"""Have TensorFlow's converter, LiteRT and TF.js write tests/data/lite and tests/data/tfjs.

Run it with the Python of an environment with TensorFlow, tf_keras and ai-edge-litert, with `node` on the
path and TFLESS_TFJS_MODULES set to a node_modules folder that has @tensorflow/tfjs.
"""

import os
import shutil
import struct
import subprocess
import tempfile
import zipfile
from pathlib import Path

import flatbuffers
import keras
import ml_dtypes
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

DATA = Path(__file__).resolve().parent.parent / "tests/data"
LITE, TFJS = DATA / "lite", DATA / "tfjs"
RANDOM = np.random.default_rng(0)

PLAIN_TYPES = (
    "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool complex64 complex128 "
    "bfloat16 float8_e4m3fn float8_e5m2"
)

TRAIN_IN_TFJS = """
const tf = require("@tensorflow/tfjs"), fs = require("fs"), SHARD = 250;
const seeded = seed => ({kernelInitializer: tf.initializers.glorotUniform({seed})});
const model = tf.sequential({name: "digits", layers: [
  tf.layers.conv2d({name: "conv", filters: 3, kernelSize: [3, 2], inputShape: [6, 5, 2], ...seeded(1)}),
  tf.layers.batchNormalization({name: "norm"}),
  tf.layers.flatten({name: "flatten"}),
  tf.layers.dense({name: "scores", units: 4, ...seeded(2)}),
]});
model.compile({optimizer: "adam", loss: "meanSquaredError"});
model.fit(tf.randomNormal([8, 6, 5, 2], 0, 1, "float32", 3), tf.ones([8, 4]), {shuffle: false, verbose: 0})
  .then(() => model.save(tf.io.withSaveHandler(async ({weightSpecs, weightData, ...rest}) => {
    // Shards this small cut tensors, and single elements, in two.
    const bytes = Buffer.from(weightData), count = Math.ceil(bytes.length / SHARD), paths = [];
    for (let n = 0; n < count; n++) {
      paths.push(`group1-shard${n + 1}of${count}.bin`);
      fs.writeFileSync(paths[n], bytes.subarray(n * SHARD, (n + 1) * SHARD));
    }
    const weightsManifest = [{paths, weights: weightSpecs}];
    fs.writeFileSync("model.json", JSON.stringify({...rest, weightsManifest}));
  })));
"""

ENCODE_IN_TFJS = """
const tf = require("@tensorflow/tfjs"), fs = require("fs");
tf.io.encodeWeights({
  words: tf.tensor([["a", ""], ["\\u00e9t\\u00e9", "last"]]),
  flags: tf.tensor([true, false, true]),
  ids: tf.tensor([-1, 70000], [2], "int32"),
  wave: tf.complex([1, 3], [2, -4]),
  rate: tf.scalar(0.5),
}).then(({data, specs}) => {
  const quantized = (name, dtype, quantization) => ({name, shape: [4], dtype, quantization});
  fs.writeFileSync("plain.bin", Buffer.from(data));
  fs.writeFileSync("quantized.bin", Buffer.concat([
    new Uint8Array([0, 1, 128, 255]),
    new Uint8Array(new Uint16Array([0, 1, 256, 65535, 0x3c00, 0xc000, 0x7c00, 0x0001]).buffer),
    new Uint8Array([0, 1, 2, 5]),
  ]));
  fs.writeFileSync("weights_manifest.json", JSON.stringify([
    {paths: ["plain.bin"], weights: specs},
    {paths: ["quantized.bin"], weights: [
      quantized("bytes", "float32", {dtype: "uint8", scale: 0.1, min: -12.8}),
      quantized("shorts", "float32", {dtype: "uint16", scale: 0.25, min: -1}),
      quantized("halves", "float32", {dtype: "float16"}),
      quantized("rounded", "int32", {dtype: "uint8", scale: 0.5, min: -1}),
    ]},
  ]));
});
"""


def trained_cnn():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8, 7, 2), batch_size=1, name="image"),
            layers.Conv2D(4, (3, 2), strides=(2, 1), activation="relu"),
            layers.DepthwiseConv2D((2, 3), depth_multiplier=2),
            layers.Conv2DTranspose(3, (2, 3), strides=2),
            layers.Flatten(),
            layers.Dense(5),
        ]
    )
    model.compile("adam", "mse")
    model.fit(RANDOM.normal(size=(4, 8, 7, 2)), RANDOM.normal(size=(4, 5)), batch_size=1, verbose=0)
    return model


def converted(model, **settings):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    for name, value in settings.items():
        setattr(converter, name, value)
    return converter.convert()


def write_converted():
    model = trained_cnn()
    default = [tf.lite.Optimize.DEFAULT]
    (LITE / "cnn.tflite").write_bytes(converted(model))
    halves = tf.lite.TargetSpec(supported_types=[tf.float16])
    (LITE / "cnn_float16.tflite").write_bytes(converted(model, optimizations=default, target_spec=halves))
    samples = RANDOM.normal(size=(16, 1, 1, 8, 7, 2)).astype(np.float32)
    (LITE / "cnn_int8.tflite").write_bytes(
        converted(
            model,
            optimizations=default,
            representative_dataset=lambda: map(list, samples),
            target_spec=tf.lite.TargetSpec([tf.lite.OpsSet.TFLITE_BUILTINS_INT8]),
            inference_input_type=tf.int8,
        )
    )
    # This is how the metadata writer attaches files.
    with zipfile.ZipFile(LITE / "cnn_int8.tflite", "a") as attached:
        attached.writestr(zipfile.ZipInfo("labels.txt"), "cat\ndog\nfox\nhen\nowl\n")

    pruned = keras.Sequential([keras.Input((16,), batch_size=1), keras.layers.Dense(8, use_bias=False)])
    kernel = np.arange(1, 129, dtype=np.float32).reshape(8, 16)
    kernel[np.arange(128).reshape(8, 16) // 4 % 5 != 0] = 0
    pruned.set_weights([kernel.T])
    sparse = converted(pruned, optimizations=[tf.lite.Optimize.EXPERIMENTAL_SPARSITY])
    (LITE / "sparse.tflite").write_bytes(sparse)


def write_unfused():
    """With a free batch size, the converter leaves these layers in pieces."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((7, 9, 4)),
            layers.Conv2D(4, 2, dilation_rate=(2, 3), groups=2, use_bias=False),
            layers.Reshape((30, 4)),
            layers.Conv1D(4, 2, dilation_rate=4, groups=2, use_bias=False),
            layers.Dense(4, activation="relu", bias_initializer="random_normal"),
            layers.Dense(3, bias_initializer="random_normal"),
        ]
    )
    (LITE / "unfused.tflite").write_bytes(converted(model))


def write_lstm():
    import tf_keras  # Only its LSTM becomes one op.

    model = tf_keras.Sequential([tf_keras.Input((5, 4), batch_size=1), tf_keras.layers.LSTM(3)])
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        (LITE / "lstm.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model(folder).convert())


def write_signatures():
    module = tf.Module()
    module.matrix = tf.Variable([[1.0, 2.0], [3.0, 5.0]])
    vector = tf.TensorSpec([None, 2], name="x")
    project = tf.function(lambda x: {"y": x @ module.matrix}).get_concrete_function(vector)
    error = tf.function(lambda x: {"y": tf.math.erf(x + [0.5, 1.5])}).get_concrete_function(vector)  # noqa: RUF005
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, signatures={"project": project, "error": error})
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, signature_keys=["project", "error"])
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
        (LITE / "signatures.tflite").write_bytes(converter.convert())


def write_types():
    """No converter makes all of these, so LiteRT's object API does. Each tensor is named after its type."""
    stored = {}
    for name in PLAIN_TYPES.split():
        stored[name] = (2, 3), np.arange(6).astype(getattr(ml_dtypes, name, name)).tobytes()
    stored["int4"] = (3, 3), bytes.fromhex("2143f87009")
    stored["uint4"] = (3,), bytes.fromhex("f108")
    stored["int2"] = (5,), bytes.fromhex("e403")
    stored["string"] = (3,), struct.pack("<5i", 3, 20, 22, 22, 25) + b"ab\xff\0c"
    model = schema.ModelT()
    model.version, model.buffers, model.subgraphs = 3, [schema.BufferT()], [schema.SubGraphT()]
    model.operatorCodes = []
    graph = model.subgraphs[0]
    graph.tensors, graph.inputs, graph.outputs, graph.operators = [], [], [], []
    for name, (shape, data) in stored.items():
        tensor, buffer = schema.TensorT(), schema.BufferT()
        tensor.name, tensor.shape, tensor.buffer = name, shape, len(model.buffers)
        tensor.type = getattr(schema.TensorType, name.upper())
        buffer.data = np.frombuffer(data, np.uint8)
        graph.tensors.append(tensor)
        model.buffers.append(buffer)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    (LITE / "types.tflite").write_bytes(builder.Output())


def write_tfjs():
    environment = os.environ | {"NODE_PATH": os.environ["TFLESS_TFJS_MODULES"]}
    for name, script in (("layers", TRAIN_IN_TFJS), ("manifest", ENCODE_IN_TFJS)):
        (TFJS / name).mkdir(parents=True)
        subprocess.run(["node", "-e", script], cwd=TFJS / name, env=environment, check=True)


if __name__ == "__main__":
    for folder in (LITE, TFJS):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    write_converted()
    write_unfused()
    write_lstm()
    write_signatures()
    write_types()
    write_tfjs()
