"""TensorFlow trains and saves; tfless edits; TensorFlow restores."""

import os
from pathlib import Path

import numpy as np
import pytest

import tfless
from tfless import errors

from support import ROOT, ask_judge

WITH_TFLESS = {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(Path(__file__).parent)])}


def test_random_models_and_edits():
    """Set TFLESS_EDIT_SEEDS=FIRST:END for a longer run."""
    seeds = range(*map(int, os.environ.get("TFLESS_EDIT_SEEDS", "0:25").split(":")))
    script = """
        import traceback
        import random_edits

        answer = {}
        for seed in given:
            try:
                answer[seed] = random_edits.run(seed)
            except Exception:
                answer[seed] = traceback.format_exc()
    """
    outcomes = ask_judge("TF", script, list(seeds), WITH_TFLESS)
    if failures := [f"seed {seed}: {it}" for seed, it in outcomes.items() if isinstance(it, str)]:
        pytest.fail("\n".join(failures), pytrace=False)
    edits = [edit for outcome in outcomes.values() for edit in outcome]
    assert edits.count(None) < len(edits) / 10
    for option in ("use_ema", "drop_optimizer", "replace"):
        assert sum(bool(edit and edit.get(option)) for edit in edits) > len(edits) / 5


@pytest.fixture(scope="module")
def tf1(tmp_path_factory):
    """Checkpoints from TensorFlow 1.15, and each one's trainable variables."""
    folder = tmp_path_factory.mktemp("tf1")
    script = """
        import os
        import tensorflow as tf

        train, contrib = tf.train, tf.contrib.opt
        optimizers = {
            "add_sign": contrib.AddSignOptimizer,
            "power_sign": contrib.PowerSignOptimizer,
            "loss_scale": lambda: train.experimental.MixedPrecisionLossScaleOptimizer(
                train.AdamOptimizer(name="mine"), "dynamic"
            ),
            "keras": lambda: tf.keras.optimizers.Adam(name="mine"),
            "swapping": lambda: contrib.MovingAverageOptimizer(train.MomentumOptimizer(0.1, 0.9), 0.5),
            "scoped_average": lambda: train.GradientDescentOptimizer(0.1),
        }
        answer = {}
        for name, make in optimizers.items():
            with tf.Graph().as_default(), tf.Session() as session:
                partitioner = tf.fixed_size_partitioner(2) if name == "scoped_average" else None
                weight = tf.get_variable("net/w", [4, 2], partitioner=partitioner, use_resource=True)
                misleading = tf.get_variable("net/w/Momentum_9", [4, 2], use_resource=name == "keras")
                loss = tf.reduce_sum(tf.square(misleading * tf.convert_to_tensor(weight) - 1))
                optimizer = make()
                weights = tf.trainable_variables()
                steps = [optimizer.apply_gradients(list(zip(tf.gradients(loss, weights), weights)))]
                expected = weights
                if name == "scoped_average":
                    ema = train.ExponentialMovingAverage(0.5)
                    with tf.variable_scope("model"):
                        steps.append(ema.apply(weights))
                    expected = [ema.average(it) for it in weights]
                if name == "swapping":
                    expected = [optimizer._ema.average(it) for it in weights]
                for variable in tf.global_variables():
                    session.run(variable.initializer)
                for step in steps * 2:
                    session.run(step)
                saver = optimizer.swapping_saver() if name == "swapping" else train.Saver()
                os.mkdir("%s/%s" % (given, name))
                saver.save(session, "%s/%s/model" % (given, name))
                *parts, other = [it.tolist() for it in session.run(expected)]
                answer[name] = {"net/w": sum(parts, []), "net/w/Momentum_9": other}

        columns = [tf.feature_column.numeric_column("x", shape=[4])]
        estimator = tf.estimator.DNNLinearCombinedClassifier(
            given + "/estimator", columns, dnn_feature_columns=columns, dnn_hidden_units=[3]
        )
        estimator.train(lambda: ({"x": tf.ones([2, 4])}, tf.constant([0, 1])), steps=2)
    """
    return folder, ask_judge("TF115", script, str(folder))


@pytest.mark.parametrize(
    "name", ["add_sign", "power_sign", "loss_scale", "keras", "swapping", "scoped_average"]
)
def test_only_the_weights_are_left(tf1, name):
    folder, expected = tf1
    with tfless.edit(folder / name, drop_optimizer=True, use_ema=name == "scoped_average") as view:
        assert {key: array.tolist() for key, array in view.items()} == expected[name]


@pytest.mark.parametrize("has_meta", [True, False])
def test_an_estimators_partitioned_slots(tf1, tmp_path, has_meta):
    source = tf1[0] / "estimator"
    if not has_meta:
        source = tfless.convert(source, tmp_path / "export.npz").path
    with tfless.edit(source, drop_optimizer=True) as view:
        assert list(view) == [
            "dnn/hiddenlayer_0/bias",
            "dnn/hiddenlayer_0/kernel",
            "dnn/logits/bias",
            "dnn/logits/kernel",
            "global_step",
            "linear/linear_model/bias_weights",
            "linear/linear_model/x/weights",
        ]


@pytest.fixture(scope="module")
def tf2(tmp_path_factory):
    """Models from Keras, and what TensorFlow made of some edits of them."""
    folder = tmp_path_factory.mktemp("tf2")
    script = """
        import os
        import keras, numpy as np, tensorflow as tf, tf_keras, tfless

        home = os.getcwd()
        os.chdir(given)
        x, y = np.random.rand(8, 3).astype("f"), np.ones((8, 1), "f")
        answer = {}

        def build(library):
            def tower(name):
                layers = [library.Input((3,)), library.layers.Dense(3, name="proj")]
                return library.Sequential(layers, name=name)

            inputs = library.Input((3,))
            hidden = library.layers.Dropout(0.1, seed=1)(tower("a")(inputs) * tower("b")(inputs))
            return library.Model(inputs, library.layers.Dense(1, name="head")(hidden))

        tf_keras.backend.experimental.enable_tf_random_generator()
        for name, library in (("keras2", tf_keras), ("keras3", keras)):
            model = build(library)
            model.compile(library.optimizers.Adam(0.1, use_ema=True), "mse", metrics=["mae"])
            model.fit(x, y, verbose=0)
            model.train_on_batch(x, y)  # `fit` ends by giving the weights their averages.
            (model.save if library is tf_keras else model.export)(name)
            tfless.convert(name, name + ".npz", names="variable", include="^(\\\\w/)?proj/kernel$")
            np.savez(name + "-new.npz", **{it: array * 0 for it, array in np.load(name + ".npz").items()})
            tfless.convert(name, name + "-new", names="variable", replace=name + "-new.npz", saved_model=True)
            for weight in model.weights[0:4:2]:
                weight.assign(weight * 0)
            loaded = tf.saved_model.load(name + "-new")
            (found,) = loaded.signatures["serving_default"](tf.constant(x)).values()
            answer[name] = found.numpy().tolist(), model(x).numpy().tolist()
            if library is tf_keras:
                tfless.convert(name, "slim/model", drop_optimizer=True, use_ema=True)
                tfless.convert(name, "served", use_ema=True, saved_model=True)
                served = tf.saved_model.load("served").signatures["serving_default"]
                answer["served"] = [it.numpy().tolist() for it in served(tf.constant(x)).values()]
                fresh = build(library)
                tf.train.Checkpoint(fresh).read("slim/model").expect_partial().assert_existing_objects_matched()
                answer["served"].append(fresh(x).numpy().tolist())

        model = build(tf_keras)
        optimizer = tf_keras.optimizers.Adam(0.01, use_ema=True)
        model.compile(optimizer, "mse")
        weights = model.trainable_variables
        optimizer.build(weights[2:4] + weights[:2] + weights[4:])
        model.train_on_batch(x, y)
        tf.train.Checkpoint(model=model).write("reordered/model")
        tfless.convert("reordered", "reordered-ema/model", use_ema=True, drop_optimizer=True)
        optimizer.finalize_variable_values(weights[2:4] + weights[:2] + weights[4:])
        fresh = build(tf_keras)
        tf.train.Checkpoint(model=fresh).read("reordered-ema/model").expect_partial()
        answer["reordered"] = [[it.tolist() for it in own.get_weights()] for own in (fresh, model)]

        class Affine(tf.Module):
            def __init__(self, width):
                self.w = tf.Variable(tf.random.normal((width, 8)), name="w")
                self.b = tf.Variable(tf.zeros(8), name="b")

        class Net(tf.Module):
            def __init__(self):
                self.stem, self.hidden = Affine(3), [Affine(8), Affine(8)]  # Its variables list hidden first.

        net, ema = Net(), tf.train.ExponentialMovingAverage(0.9)
        weights = net.trainable_variables
        for step in range(3):
            ema.apply(weights)
            for weight in weights:
                weight.assign_add(tf.random.normal(weight.shape) / 10)
        averages = list(map(ema.average, weights))
        checkpoint = tf.train.Checkpoint(net=net, averages=averages)
        checkpoint.write("module/model")
        answer["module"] = [[it.numpy().tolist() for it in averages]]
        tfless.convert("module", "module-ema/model", use_ema=True)
        tf.train.Checkpoint(net=net).read("module-ema/model").assert_consumed()
        answer["module"].append([it.numpy().tolist() for it in weights])
        tfless.convert("module", "module-new/model", replace={"net/stem/b": np.full(8, 7.0)})
        checkpoint.read("module-new/model").assert_consumed()
        answer["sevens"] = [bool(np.all(it == 7)) for it in (ema.average(net.stem.b), *averages[:4])]

        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adafactor(use_ema=True), "mse")
        model.train_on_batch(x, y)
        tf.train.Checkpoint(model=model).write("adafactor/model")
        model.save_weights("adafactor.weights.h5")

        class Towers(tf_keras.Model):
            def __init__(self):
                super().__init__()
                self.z, self.a = (tf_keras.Sequential([tf_keras.layers.Dense(3, name="proj")]) for _ in "za")

            def call(self, inputs):
                return self.a(inputs) * self.z(inputs)

        model = Towers()
        model.compile(tf_keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5), "mse")
        callback = tf_keras.callbacks.ModelCheckpoint("subclass/model", save_weights_only=True)
        model.fit(x, y, epochs=3, callbacks=[callback], verbose=0)
        answer["subclass"] = [[weight.tolist() for weight in model.get_weights()]]
        tfless.convert("subclass", "subclass-ema/model", use_ema=True, drop_optimizer=True)
        for prefix in ("subclass/model", "subclass-ema/model"):
            model.load_weights(prefix).expect_partial()
            answer["subclass"].append([weight.tolist() for weight in model.get_weights()])

        for name, library in (("tracker2", tf_keras), ("tracker3", keras)):
            model = library.Sequential([library.Input((3,)), library.layers.Dense(1)])
            model.compile("sgd", "mse")
            model.train_on_batch(x, y)
            model.tracker = library.metrics.Mean()
            tf.train.Checkpoint(model=model, auc=tf_keras.metrics.AUC()).write(name + "/model")

        for name, order in (("table-1", 1), ("table-2", -1)):
            table = tf.lookup.experimental.DenseHashTable(tf.string, tf.float32, 0.0, "", "-", 64)
            keys = [str(number) for number in range(40)]
            table.insert(keys[::order], (np.arange(40, dtype="f") * (2 + order))[::order])
            tf.train.Checkpoint(table=table).write(name)
        tfless.average("table-*", "mean/table")
        tf.train.Checkpoint(table=table).read("mean/table").assert_consumed()
        answer["table"] = table.lookup(tf.constant(keys)).numpy().tolist()
        os.chdir(home)
    """
    return folder, ask_judge("TF", script, str(folder), WITH_TFLESS)


@pytest.mark.parametrize("name", ["keras2", "keras3"])
def test_values_go_back_into_a_saved_model_by_variable_name(tf2, name):
    np.testing.assert_allclose(*tf2[1][name], rtol=1e-5)


@pytest.mark.parametrize(("name", "count"), [("keras2", 6), ("keras3", 6), ("tracker2", 2), ("tracker3", 2)])
def test_an_export_has_no_metrics_or_seeds(tf2, tmp_path, name, count):
    source = tf2[0] / name
    saved = tfless.convert(
        source, tmp_path / "a.npz", names="variable", drop_optimizer=True, use_ema=name == "keras2"
    )
    assert [name.rpartition("/")[2] in ("kernel", "bias") or "@" in name for name in saved.names] == [
        True
    ] * count
    with tfless.open(source) as file:
        assert sum(file.info(key).role == "weight" for key in file) == count


@pytest.mark.parametrize("name", ["reordered", "module"])
def test_averages_in_another_order_than_the_models_find_their_weights(tf2, name):
    first, second = tf2[1][name]
    assert first == second


def test_a_new_value_reaches_its_own_average_whatever_their_order(tf2):
    assert tf2[1]["sevens"] == [True, False, False, False, False]


def test_a_saved_model_serves_its_averages(tf2):
    np.testing.assert_allclose(*tf2[1]["served"], rtol=1e-5)


def test_adafactors_unused_slots_are_dropped(tf2, tmp_path):
    saved = tfless.convert(tf2[0] / "adafactor", tmp_path / "a.npz", use_ema=True, drop_optimizer=True)
    assert len(saved.names) == 2


def test_unmarked_optimizer_state_is_not_said_to_have_no_averages(tf2):
    with pytest.raises(errors.InvalidArgumentError, match=r"optimizer/vars.*finalize_variable_values"):
        tfless.edit(tf2[0] / "adafactor.weights.h5", use_ema=True)


def test_a_dense_table_is_averaged_by_key(tf2):
    assert tf2[1]["table"] == [2.0 * number for number in range(40)]


def test_a_checkpoint_from_fit_gives_the_weights_that_fit_ends_with(tf2):
    final, raw, swapped = tf2[1]["subclass"]
    assert swapped == final != raw


def test_a_path_goes_through_layers_rather_than_a_flat_list(tf2):
    with tfless.open(tf2[0] / "keras2") as file:
        path = file.labels()["variables/0/.ATTRIBUTES/VARIABLE_VALUE"].path
    assert path == ("layer_with_weights-0", "layer_with_weights-0", "kernel")
