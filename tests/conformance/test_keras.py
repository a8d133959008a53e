"""Keras writes what we read and judges the names; it loads what we write, and judges the outputs."""

import numpy as np
import pytest

import tfless

from support import ROOT, ask_judge

PLAIN = ["convolutions", "sequences", "nested", "frozen", "partly_frozen", "shared"]
CUSTOM = ["scaled", "blocks", "subclassed"]

SAVE = """
import keras, tf_keras

def layers_of(model, prefix=""):
    for layer in model.layers:
        if hasattr(layer, "layers"):
            yield from layers_of(layer, prefix + layer.name + "/")
        else:
            values = sorted(weight.numpy().tobytes() for weight in layer.weights)
            yield prefix + layer.name, type(layer).__name__, values

def record(path, model, inputs=None):
    names = {w.numpy().tobytes(): getattr(w, "path", w.name).split(":")[0] for w in model.weights}
    names = {value: name for value, name in names.items() if name not in ("total", "count")}
    outputs = None if inputs is None else np.asarray(model(inputs)).tolist()
    answer[path] = {"names": names, "layers": list(layers_of(model)), "outputs": outputs}

answer = {}
for name in given["names"]:
    for version, library in ((2, tf_keras), (3, keras)):
        model, path = getattr(models, name)(library), f"{name}{version}"
        models.randomise(model)
        if version == 2:
            model.save_weights(f"{path}-untrained/model")
        if "frozen" in name or name == "nested":
            optimizer = library.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5)
            models.train(model, optimizer, name)
        record(path, model, models.inputs_of(name))
        model.save(f"{path}.keras")
        model.save_weights(f"{path}.weights.h5")
        if name != "subclassed":
            model.save(f"{path}.h5")
        if version == 2:
            model.save_weights(f"{path}-weights.h5")
            model.save_weights(f"{path}-checkpoint/model")
            model.save(f"{path}-saved", save_traces=False)
        if getattr(model, "optimizer", None):
            model.optimizer.finalize_variable_values(model.trainable_variables)
            answer[path]["averaged"] = np.asarray(model(models.inputs_of(name))).tolist()

model = models.scaled(tf_keras)
model.layers[0].trainable = False
models.train(model, tf_keras.optimizers.Adam(), "scaled")
model.save_weights("frozen-scale/model")

inner = models.custom_classes(tf_keras)["Interleaved"](name="inner")
model = tf_keras.Sequential([tf_keras.Input((4,)), inner])
models.train(model, "adam", "interleaved")
inner.save("interleaved.keras")
model.save("holds-interleaved.keras")
model.save_weights("holds-interleaved.weights.h5")

model = keras.applications.MobileNetV3Small(weights=None, input_shape=(32, 32, 3), include_top=False)
models.randomise(model)
record("application", model)
model.save("application.keras")

model = models.classifier(keras)
models.randomise(model)
model.quantize("int8")
record("quantized", model)
model.save("quantized.keras")

import transformers
config = transformers.BertConfig(
    vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
)
model = transformers.TFBertModel(config)
model.build_in_name_scope()
models.randomise(model)
answer["bert"] = {"names": {w.numpy().tobytes(): w.name.split(":")[0] for w in model.weights}}
model.save_pretrained("bert")
model.save_pretrained("bert-sharded", max_shard_size="1KB")
"""

LOAD = """
import keras, tf_keras

answer, built = {}, {}
for path, name, how in given["jobs"]:
    try:
        if how == "weights":
            model = built[name] = built.get(name) or getattr(models, name)(keras)
            model.set_weights([np.zeros_like(value) for value in model.get_weights()])
            model.load_weights(path)
        else:
            model = {2: tf_keras, 3: keras}[how].models.load_model(path)
        answer[path] = np.asarray(model(models.inputs_of(name)), "float32").tolist()
    except Exception as error:
        answer[path] = repr(error)
"""


def judge(name, script, folder, **given):
    """Run a script in `folder`, with the models at hand."""
    before = f"""
import os, sys
import numpy as np
sys.path.insert(0, {str(ROOT / "tests")!r})
import keras_models as models
home = os.getcwd()
os.chdir({str(folder)!r})
"""
    return ask_judge(name, f"{before}{script}os.chdir(home)", given)


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    return folder, judge("TF", SAVE, folder, names=PLAIN + CUSTOM)


def wrong_names(path, names):
    """Keras may put the model's own name first."""
    ours = {value.tobytes(): name for name, value in weights_of(path).items()}
    ours = {value: name for value, name in ours.items() if name not in ("total", "count")}
    assert ours.keys() == names.keys()
    return {name: names[value] for value, name in ours.items() if not f"/{names[value]}".endswith(f"/{name}")}


@pytest.mark.parametrize("suffix", ["2.h5", "2.keras", "2-saved", "2-weights.h5", "3.h5", "3.keras"])
@pytest.mark.parametrize("name", PLAIN[:-1])
def test_names(zoo, name, suffix):
    folder, truth = zoo
    assert wrong_names(folder / (name + suffix), truth[name + suffix[0]]["names"]) == {}


@pytest.mark.parametrize(
    "path",
    [
        *("application.keras", "quantized.keras", "bert", "bert-sharded", "shared2.keras", "shared3.keras"),
        *("nested3.weights.h5", "shared3.weights.h5", "blocks2.h5", "blocks3.keras", "scaled2.h5"),
        *("subclassed3.keras", "subclassed3.weights.h5", "subclassed2-saved"),
    ],
)
def test_names_in_other_models(zoo, path):
    folder, truth = zoo
    assert wrong_names(folder / path, truth[path.split(".")[0].split("-")[0]]["names"]) == {}


@pytest.mark.parametrize("suffix", ["2.h5", "2.keras", "2-saved", "3.h5", "3.keras"])
@pytest.mark.parametrize("name", [*PLAIN, "scaled", "blocks"])
def test_layers(zoo, name, suffix):
    folder, truth = zoo
    with tfless.open(folder / (name + suffix)) as file:
        ours = [
            (layer.name, layer.kind, sorted(file[key].tobytes() for key in layer.weights.values()))
            for layer in file.layers()
        ]
    assert ours == truth[name + suffix[0]]["layers"]


def conversions():
    """Each source and target, the model, and how Keras is to load it."""
    for name in PLAIN + CUSTOM:
        sources = ["2-saved", "3.keras"]
        sources += ["2.keras"] if name != "subclassed" else []
        sources += ["2.weights.h5"] if name not in ("shared", "subclassed") else []
        sources += ["2.h5", "3.h5"] if name not in ("blocks", "subclassed") else []
        yield from ((name + source, ".weights.h5", name, "weights", ()) for source in sources)
        sources = ["2-saved", "2-checkpoint", "2-weights.h5"] if name != "scaled" else ["2-saved"]
        sources += ["2.keras", "3.keras"] if name in PLAIN else []
        if name == "subclassed":  # In this one, Keras 2 lists the metric as a layer.
            sources.remove("2-weights.h5")
        if name == "shared":  # Untrained, so nothing shows which of its like layers are frozen.
            sources.remove("2-checkpoint")
        yield from ((name + source, ".h5", name, "weights", ()) for source in sources)
    for source in ("2.h5", "2.keras", "3.h5", "3.keras"):
        for edits in ((), ("drop_optimizer",), ("use_ema",)):
            yield f"partly_frozen{source}", source[1:], "partly_frozen", int(source[0]), edits
    yield "nested2-saved", ".weights.h5", "nested", "weights", ("use_ema",)


def target_of(source, suffix, edits):
    return "-".join(("out/" + source.replace(".", "-"), *edits, "new")) + suffix


@pytest.fixture(scope="module")
def loaded(zoo):
    folder, _ = zoo
    jobs, refusals = [], {}
    for source, suffix, name, how, edits in conversions():
        target = target_of(source, suffix, edits)
        try:
            tfless.convert(folder / source, folder / target, **dict.fromkeys(edits, True))
            jobs.append((target, name, how))
        except tfless.Error as error:
            refusals[target] = str(error)
    for version in (2, 3):
        for suffix in (".h5", ".keras"):
            values = tfless.edit(folder / "nested2-saved", names="variable", drop_optimizer=True)
            replace = {name: values[name] for name in values if values.info(name).role == "weight"}
            target = f"out/values{version}{suffix}"
            tfless.convert(
                folder / f"frozen{version}{suffix}", folder / target, names="variable", replace=replace
            )
            jobs.append((target, "frozen", version))
    tfless.convert(folder / "nested2.h5", folder / "out/half.weights.h5", cast="bfloat16")
    jobs.append(("out/half.weights.h5", "nested", "weights"))
    return refusals | judge("TF", LOAD, folder, jobs=jobs)


def assert_same(outputs, expected, tolerance=1e-4):
    assert not isinstance(outputs, str), outputs
    np.testing.assert_allclose(outputs, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("source", "suffix", "name", "how", "edits"), list(conversions()), ids=str)
def test_keras_gives_the_same_outputs(zoo, loaded, source, suffix, name, how, edits):
    truth = zoo[1][source[: len(name) + 1]]
    assert_same(
        loaded[target_of(source, suffix, edits)], truth["averaged" if "use_ema" in edits else "outputs"]
    )


@pytest.mark.parametrize("target", ["values2.h5", "values2.keras", "values3.h5", "values3.keras"])
def test_a_whole_model_with_other_values(zoo, loaded, target):
    assert_same(loaded[f"out/{target}"], zoo[1]["nested2"]["outputs"])


def test_bfloat16(zoo, loaded):
    assert_same(loaded["out/half.weights.h5"], zoo[1]["nested2"]["outputs"], 0.05)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (
            "blocks2.h5",
            "new.weights.h5",
            "'block' holds layers, and the source does not record the attributes",
        ),
        ("subclassed2.keras", "new.weights.h5", "subclassed model"),
        ("interleaved.keras", "new.weights.h5", "is a subclassed model"),
        ("holds-interleaved.keras", "new.weights.h5", "is a subclassed model"),
        ("holds-interleaved.weights.h5", "new.weights.h5", "interleaved' is a subclassed model"),
        ("frozen-scale", "new.h5", "'scale' has weights whose order"),
        ("frozen2-untrained", "new.h5", "'layer-1' holds layers whose order .* frozen"),
        ("shared2-untrained", "new.h5", "whose order .* frozen"),
        ("blocks3.keras", "new.h5", "'block' holds layers whose order"),
        ("nested3.weights.h5", "new.h5", "'base'.* has no recorded place"),
    ],
)
def test_what_cannot_be_known_is_refused(zoo, tmp_path, source, target, message):
    with pytest.raises(tfless.errors.InvalidArgumentError, match=message):
        tfless.convert(zoo[0] / source, tmp_path / target)
    assert not list(tmp_path.iterdir())


OLDER = """
from tensorflow import keras

answer = {}
for name in ("recurrent", "partly_frozen"):
    model = getattr(models, name)(keras)
    models.randomise(model)
    models.train(model, keras.optimizers.Adam(0.1), name)
    answer[name] = np.asarray(model(models.inputs_of(name))).tolist()
    model.save(name + ".h5")
    model.save(name + ".keras")
    model.save(name + "-saved", save_traces=False)
    model.save_weights(name + "-checkpoint/model")
"""


def test_older_releases(tmp_path):
    """2.4 keeps its metadata in saved_model.pb, and its .keras is HDF5. 2.13 counts layers otherwise."""
    jobs, expected = [], {}
    for release in ("TF24", "TF213"):
        folder = tmp_path / release
        folder.mkdir()
        for name, outputs in judge(release, OLDER, folder).items():
            for source in (".h5", ".keras", "-saved", "-checkpoint"):
                target = f"{release}/{name}{source}-new" + (
                    ".h5" if source == "-checkpoint" else ".weights.h5"
                )
                tfless.convert(folder / (name + source), tmp_path / target)
                jobs.append((target, name, "weights"))
                expected[target] = outputs
            for source in (".keras", "-saved"):
                assert tfless.diff(
                    weights_of(folder / f"{name}.h5"), weights_of(folder / (name + source))
                ).same
    for target, outputs in judge("TF", LOAD, tmp_path, jobs=jobs).items():
        assert_same(outputs, expected[target])


def weights_of(path):
    with tfless.edit(path, names="variable") as view:
        return {name: view[name] for name in view if view.info(name).role == "weight"}
