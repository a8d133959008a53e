"""A bare .weights.h5 records neither its release nor its optimizer's settings. Keras shows the risk."""

import numpy as np
import pytest
from conformance.test_keras import judge

import tfless
from tfless.errors import InvalidArgumentError

OPTIMIZERS = {
    "adam": ("Adam", {}),
    "amsgrad": ("Adam", {"amsgrad": True}),
    "rmsprop": ("RMSprop", {}),
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "adafactor": ("Adafactor", {}),
}
# Without averages, these have the tensors of another optimizer with them.
LOOK_AVERAGED = {"momentum3", "adafactor2", "adafactor3"}
KERNEL = "layers/dense/vars/0"

BUILD = """
import keras, tf_keras

x = models.inputs_of("any")

def interleaved(library):
    model = models.custom_classes(library)["Interleaved"]()
    model(x)
    return model

def functional(library):
    features = library.Input((4,))
    return library.Model(features, library.layers.Dense(4)(library.layers.Dense(4)(features)))

def compiled(library, kind, **settings):
    model = library.Sequential([library.Input((4,)), library.layers.Dense(3), library.layers.Dense(2)])
    model.compile(getattr(library.optimizers, kind)(1e-5, **settings), "mse", run_eagerly=True)
    return model

def fit(model):
    model.fit(x, np.ones((len(x), 2)), verbose=0)

answer = {}
"""

SAVE = """
for version, library in ((2, tf_keras), (3, keras)):
    for build in (functional, interleaved):
        model, name = build(library), f"{build.__name__}{version}"
        models.randomise(model)
        model.save_weights(f"{name}.weights.h5")
        answer[name] = np.asarray(model(x)).tolist()
    if version == 2:
        model.save("interleaved-saved")
    for name, (kind, settings) in given["optimizers"].items():
        for ending in ("", "-ema"):
            model = compiled(library, kind, use_ema=bool(ending), **settings)
            fit(model)
            model.save_weights(f"{name}{version}{ending}.weights.h5")
model = compiled(keras, "Adam", use_ema=True)
fit(model)
model.save_weights("other.weights.h5")
model = compiled(tf_keras, "Adam", use_ema=True)
model.optimizer.build(model.trainable_variables)
models.train(model, model.optimizer, "any")
model.save("unscoped.h5")
model.optimizer.finalize_variable_values(model.trainable_variables)
answer["unscoped"] = sorted(value.tobytes() for value in model.get_weights())
"""

LOAD = """
for name in given["moved"]:
    model = (functional if name.startswith("functional") else interleaved)(keras)
    model.load_weights(f"{name}.weights.h5")
    answer[name] = np.asarray(model(x)).tolist()
for name in given["trained_on"]:
    model = compiled(keras, "Adam", use_ema=True)
    if name != "dropped":
        model.optimizer.build(model.trainable_variables)
    model.load_weights(f"{name}.weights.h5")
    fit(model)
    answer[name] = model.get_weights()[0].tolist()
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    return folder, judge("TF", BUILD + SAVE, folder, optimizers=OPTIMIZERS)


@pytest.fixture(scope="module")
def loaded(saved):
    folder, _ = saved
    moves = {name: f"{name}.weights.h5" for name in ("functional2", "functional3", "interleaved3")}
    moves["interleaved2"] = "interleaved-saved"
    for name, source in moves.items():
        tfless.convert(folder / source, folder / f"{name}-new.weights.h5")
    source, sevens = folder / "adam3-ema.weights.h5", {KERNEL: np.full((4, 3), 7, "f4")}
    tfless.convert(source, folder / "dropped.weights.h5", replace=sevens, drop_optimizer=True)
    tfless.save(folder / "stale.weights.h5", tfless.load(source) | sevens)
    tfless.average([source, folder / "other.weights.h5"], folder / "mean.weights.h5")
    moved = ["interleaved2", *(f"{name}-new" for name in moves)]
    return judge("TF", BUILD + LOAD, folder, moved=moved, trained_on=["dropped", "stale", "mean"])


def test_a_file_that_keras_3_would_load_in_the_wrong_order_is_refused(saved, loaded, tmp_path):
    folder, outputs = saved
    assert not np.allclose(loaded["interleaved2"], outputs["interleaved2"], atol=1e-2)
    with pytest.raises(InvalidArgumentError, match=r"(?s)'layers/dense_3'.*SavedModel"):
        tfless.convert(folder / "interleaved2.weights.h5", tmp_path / "new.weights.h5")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["functional2", "functional3", "interleaved2", "interleaved3"])
def test_where_the_order_is_known_the_outputs_are_the_same(saved, loaded, name):
    np.testing.assert_allclose(loaded[f"{name}-new"], saved[1][name], atol=1e-5)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_new_values_are_refused_where_there_may_be_averages(saved, name, version):
    def is_refused(ending):
        try:
            tfless.edit(
                saved[0] / f"{name}{version}{ending}.weights.h5", replace={KERNEL: np.ones((4, 3))}
            ).close()
        except InvalidArgumentError as error:
            assert "--drop-optimizer" in str(error)
            return True
        return False

    assert is_refused("-ema")
    assert is_refused("") == (f"{name}{version}" in LOOK_AVERAGED)


def test_new_values_last_through_training_only_without_the_old_averages(loaded):
    np.testing.assert_allclose(loaded["dropped"], 7, atol=1e-3)
    assert np.max(loaded["stale"]) < 2


def test_a_mean_lasts_through_training(saved, loaded):
    """Its averages are the mean of the sources' averages."""
    kernels = [tfless.load(saved[0] / f"{name}.weights.h5")[KERNEL] for name in ("adam3-ema", "other")]
    np.testing.assert_allclose(loaded["mean"], np.mean(kernels, axis=0), atol=1e-3)


def test_averages_of_an_optimizer_that_was_built_outside_fit(saved):
    with tfless.edit(saved[0] / "unscoped.h5", use_ema=True, drop_optimizer=True) as view:
        assert sorted(view[name].tobytes() for name in view) == saved[1]["unscoped"]
