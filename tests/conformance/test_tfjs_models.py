"""TF.js judges what we read from its models. It needs `node` and $TFLESS_TFJS_MODULES."""

import json
import os
import subprocess

import numpy as np
import pytest

import tfless

from support import DATA, SHARED, ask_judge

PUBLIC = SHARED / "corpus-keras-lite"

PRELUDE = """
const tf = require("@tensorflow/tfjs"), fs = require("fs"), path = require("path");
const given = JSON.parse(fs.readFileSync(0));
const say = answer => fs.writeFileSync("answer.json", JSON.stringify(answer));
function artifacts(file) {
  const model = JSON.parse(fs.readFileSync(file)), groups = model.weightsManifest || model;
  const shards = groups.flatMap(group => group.paths)
    .map(name => fs.readFileSync(path.join(file, "..", name)));
  const weightData = new Uint8Array(Buffer.concat(shards)).buffer;
  return {weightSpecs: groups.flatMap(group => group.weights), weightData};
}
"""

DECODE = """
const hex = view => Buffer.from(view.buffer, view.byteOffset, view.byteLength).toString("hex");
say(given.map(file => {
  const {weightData, weightSpecs} = artifacts(file);
  const decoded = tf.io.decodeWeights(weightData, weightSpecs);
  return Object.fromEntries(Object.entries(decoded).map(([name, tensor]) => {
    const values = tf.backend().readSync(tensor.dataId);
    return [name, [tensor.dtype, tensor.shape, tensor.dtype == "string" ? values.map(hex) : hex(values)]];
  }));
}));
"""


def ask_tfjs(folder, script, given):
    if "TFLESS_TFJS_MODULES" not in os.environ:
        pytest.skip("set TFLESS_TFJS_MODULES to a node_modules folder that has @tensorflow/tfjs")
    done = subprocess.run(
        ["node", "-e", PRELUDE + script],
        input=json.dumps(given),
        cwd=folder,
        env=os.environ | {"NODE_PATH": os.environ["TFLESS_TFJS_MODULES"]},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "answer.json").read_text())


def every_code(folder):
    """A manifest with each 8- and 16-bit code, under ranges that show any difference in rounding."""
    weights, data = [], b""
    for dtype, stored, scale, minimum in [
        ("float32", "uint8", 0.009007044399485869, -1.2069439495311063),
        ("float32", "uint16", 3.1e-5, -1 / 3),
        ("float32", "uint16", 1e36, 0),
        ("float32", "float16", 1, 0),
        ("int32", "uint8", 0.5, -64),
        ("int32", "uint16", 99999.3, -3e9),
    ]:
        codes = np.arange(256, dtype="u1") if stored == "uint8" else np.arange(65536, dtype="<u2")
        if stored == "float16":  # Processors differ in what they keep of a signalling NaN.
            codes = codes[(codes & 0x7E00 != 0x7C00) | (codes & 0x3FF == 0)]
        quantization = {"dtype": stored, "scale": scale, "min": minimum}
        weights.append(
            {"name": f"w{len(weights)}", "shape": codes.shape, "dtype": dtype, "quantization": quantization}
        )
        data += codes.tobytes()
    (folder / "a.bin").write_bytes(data[:70001])
    (folder / "b.bin").write_bytes(data[70001:])
    (folder / "codes.json").write_text(json.dumps([{"paths": ["a.bin", "b.bin"], "weights": weights}]))
    return folder / "codes.json"


def test_weights_are_decoded_to_the_bit(tmp_path):
    paths = [every_code(tmp_path), *(DATA / "tfjs").glob("*/*.json"), *PUBLIC.glob("tfjs-*/*.json")]
    for path, judged in zip(paths, ask_tfjs(tmp_path, DECODE, list(map(str, paths))), strict=True):
        arrays = tfless.load(path)
        assert arrays.keys() == judged.keys()
        for name, array in arrays.items():
            if array.dtype == object:
                ours = ["string", list(array.shape), [item.hex() for item in array.ravel()]]
            else:
                ours = [array.dtype.name, list(array.shape), array.tobytes().hex()]
            is_same = ours == judged[name]  # Apart, or pytest would spend minutes on the difference.
            assert is_same, (path, name)


TRAIN = """
const inner = tf.sequential({name: "head", layers: [
  tf.layers.dense({units: 4, inputShape: [4], activation: "tanh"}),
  tf.layers.batchNormalization(),
  tf.layers.dense({units: 4}),
]});
const ids = tf.input({shape: [5]});
const result = [
  tf.layers.embedding({inputDim: 9, outputDim: 3}),
  tf.layers.bidirectional({
    layer: tf.layers.lstm({units: 2, returnSequences: true, recurrentActivation: "sigmoid"}),
  }),
  tf.layers.conv1d({filters: 4, kernelSize: 2}),
  tf.layers.gru({units: 4, recurrentActivation: "sigmoid"}),
  inner,
].reduce((tensor, layer) => layer.apply(tensor), ids);
const model = tf.model({inputs: ids, outputs: result}), x = tf.tensor(given);
model.compile({optimizer: tf.train.adam(0.05), loss: "meanSquaredError"});
model.fit(x, tf.ones([given.length, 4]), {epochs: 3, verbose: 0}).then(() => model.save(
  tf.io.withSaveHandler(async ({weightSpecs, weightData, ...rest}) => {
    fs.writeFileSync("weights.bin", Buffer.from(weightData));
    const weightsManifest = [{paths: ["weights.bin"], weights: weightSpecs}];
    fs.writeFileSync("model.json", JSON.stringify({...rest, weightsManifest}));
    say(model.predict(x).arraySync());
  }),
  {includeOptimizer: true},
));
"""

LOAD_IN_KERAS = """
import keras, numpy as np
from keras import layers
path, ids = given
inner = keras.Sequential(
    [keras.Input((4,)), layers.Dense(4, activation="tanh"), layers.BatchNormalization(), layers.Dense(4)]
)
x = start = keras.Input((5,))
for layer in (
    layers.Embedding(9, 3),
    layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
    layers.Conv1D(4, 2),
    layers.GRU(4, reset_after=False),
    inner,
):
    x = layer(x)
model = keras.Model(start, x)
model.load_weights(path)
answer = np.array(model(np.array(ids))).tolist()
"""


def test_a_layers_model_converts_to_weights_that_keras_runs(tmp_path):
    ids = np.random.default_rng(0).integers(0, 9, (6, 5)).tolist()
    expected = ask_tfjs(tmp_path, TRAIN, ids)
    with tfless.open(tmp_path / "model.json") as file:
        assert {file.info(name).role for name in file} == {"weight", "optimizer"}
    tfless.convert(tmp_path / "model.json", tmp_path / "model.weights.h5")
    outputs = ask_judge("TF", LOAD_IN_KERAS, (str(tmp_path / "model.weights.h5"), ids))
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
