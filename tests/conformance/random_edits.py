"""Runs in TensorFlow's interpreter: train a small random model, edit its checkpoint, and restore the result.

What is expected comes from the live variables, and never from tfless.
"""

import contextlib
import os
import random

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import tfless

v1 = tf.compat.v1
WIDTH = 4


class Graph:
    """A TF1 model. A weight is a variable, or the parts of a partitioned one."""

    def __init__(self, rng):
        self.has_meta = rng.random() < 0.7
        optimizer_name, ema_name = rng.choice([None, "trainer"]), rng.choice([None, "slow", False])
        self.may_refuse = not self.has_meta and bool(optimizer_name or ema_name)
        self.graph = tf.Graph()
        with self.graph.as_default():
            with v1.variable_scope("model", use_resource=rng.random() < 0.5):
                partitioner = v1.fixed_size_partitioner(2) if rng.random() < 0.6 else None
                table = v1.get_variable("table", [6, WIDTH], partitioner=partitioner)
                kernels = [v1.get_variable(f"layer{at}/kernel", [WIDTH, WIDTH]) for at in range(2)]
                frozen = v1.get_variable("frozen", [WIDTH, WIDTH], trainable=False)
            self.weights = [list(table) if partitioner else [table], *([it] for it in (*kernels, frozen))]
            rows = tf.nn.embedding_lookup(self.weights[0], [0, 1, 2, 3, 4, 5])
            loss = tf.reduce_sum(tf.square(rows @ kernels[0] @ frozen @ kernels[1] - 1))
            step = v1.train.get_or_create_global_step()
            before = {variable.ref() for variable in v1.global_variables()}
            with v1.variable_scope("train") if rng.random() < 0.4 else contextlib.nullcontext():
                self.steps = [self._optimizer(rng, optimizer_name).minimize(loss, step)]
            self.state = [variable for variable in v1.global_variables() if variable.ref() not in before]
            self.averages = {}
            if ema_name is not False:
                ema = tf.train.ExponentialMovingAverage(0.5, name=ema_name or "ExponentialMovingAverage")
                self.steps.append(ema.apply(v1.trainable_variables()))
                self.averages = {at: list(map(ema.average, self.weights[at])) for at in range(3)}
            self.saver = v1.train.Saver()
            self.session = v1.Session()
            self.reset()

    def reset(self):
        """One by one: an average starts from its weight, and would race with it."""
        for variable in v1.global_variables():
            self.session.run(variable.initializer)

    @staticmethod
    def _optimizer(rng, name):
        named = {"name": name} if name else {}
        kind = rng.choice(["Adam", "Momentum", "RMSProp", "Adagrad", "Ftrl"])
        momentum = {"momentum": 0.9} if kind == "Momentum" else {}
        return getattr(v1.train, f"{kind}Optimizer")(0.001, **momentum, **named)

    def train(self):
        for step in self.steps * 2:
            self.session.run(step)

    def save(self, prefix):
        with self.graph.as_default():
            self.saver.save(self.session, prefix, write_meta_graph=self.has_meta)

    def value(self, parts):
        return np.concatenate(self.session.run(parts))

    def state_values(self):
        return self.session.run(self.state)

    def restore(self, prefix, with_state, with_averages):
        variables = [part for parts in self.weights for part in parts]
        variables += self.state if with_state else []
        variables += [part for parts in self.averages.values() for part in parts] if with_averages else []
        with self.graph.as_default():
            self.reset()
            v1.train.Saver(variables).restore(self.session, prefix)


class Objects:
    """What the TF2 models share."""

    may_refuse = False

    def save(self, prefix):
        self.checkpoint.write(prefix)

    def value(self, variable):
        return variable.numpy()

    def state_values(self):
        return [variable.numpy() for variable in self.state]

    def restore(self, prefix, with_state, with_averages):
        for variable in (*self.weights, *self.state, *self.averages.values()):
            variable.assign(np.zeros_like(variable.numpy()))
        self.checkpoint.read(prefix).expect_partial()


class Keras(Objects):
    def __init__(self, rng, library):
        def tower(name):
            layer = library.layers.Dense(WIDTH, name="proj" if repeats_names else f"proj_{name}")
            return library.Sequential([library.Input((WIDTH,)), layer], name=name)

        repeats_names = rng.random() < 0.7
        inputs = library.Input((WIDTH,))
        hidden = library.layers.Multiply()([tower(name)(inputs) for name in rng.sample("abc", 3)])
        hidden = library.layers.BatchNormalization()(hidden)
        self.model = library.Model(inputs, library.layers.Dense(1)(hidden))
        kinds = ["Adam", "SGD", "RMSprop", "Adagrad", "Nadam", "Adafactor"]
        is_legacy = library is tf_keras and rng.random() < 0.25
        if is_legacy:
            inner = getattr(library.optimizers.legacy, rng.choice(kinds[:5]))(0.01)
        else:
            kind = getattr(library.optimizers, rng.choice(kinds))
            inner = kind(0.01, use_ema=rng.random() < 0.8, ema_momentum=0.5)
        optimizer = library.mixed_precision.LossScaleOptimizer(inner) if rng.random() < 0.25 else inner
        self.model.compile(
            optimizer, "mse", metrics=["mae"], run_eagerly=library is keras or rng.random() < 0.7
        )
        self.weights = self.model.weights
        for weight in self.weights:
            weight.assign(np.random.uniform(0.2, 1, weight.shape).astype(np.float32))
        self.train()
        averages = getattr(inner, "_model_variables_moving_average", None) or []
        places = [at for at, weight in enumerate(self.weights) if weight.trainable]
        self.averages = dict(zip(places, averages, strict=False))
        self.state = [it for it in _variables_of(inner) if all(it is not average for average in averages)]
        roots = {"optimizer": optimizer} if rng.random() < 0.5 else {}
        self.checkpoint = tf.train.Checkpoint(model=self.model, **roots)

    def train(self):
        for _ in range(2):
            self.model.train_on_batch(np.random.rand(8, WIDTH), np.random.rand(8, 1))


def _variables_of(optimizer):
    return optimizer.variables() if callable(optimizer.variables) else optimizer.variables


class Module(Objects):
    """Plain variables, tf.train.ExponentialMovingAverage and a hash table."""

    def __init__(self, rng):
        names = rng.choice([["w", "u", "b"], [None] * 3])
        shapes = [(WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH,)]
        self.weights = [
            tf.Variable(np.random.rand(*shape).astype(np.float32), name=name)
            for shape, name in zip(shapes, names, strict=True)
        ]
        self.optimizer = v1.train.AdamOptimizer(0.01)
        self.ema = tf.train.ExponentialMovingAverage(0.5)
        self.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0)
        self.keys = np.array(rng.sample(range(10**6), 30))
        self.train()
        self.averages = dict(enumerate(map(self.ema.average, self.weights)))
        self.state = self.optimizer.variables()
        self.checkpoint = tf.train.Checkpoint(
            net=list(self.weights),
            ema=list(self.averages.values()),
            optimizer=self.optimizer,
            table=self.table,
        )

    def train(self):
        first, second, bias = self.weights
        for _ in range(2):
            self.optimizer.minimize(
                lambda: tf.reduce_sum(tf.square(first @ second + bias)), var_list=self.weights
            )
            self.ema.apply(self.weights)
        # Filled afresh in another order, as after a restart.
        self.table.remove(self.keys)
        keys = np.random.permutation(self.keys)
        self.table.insert(keys, np.random.rand(len(keys)).astype(np.float32))

    def lookups(self):
        return self.table.lookup(self.keys).numpy()


MODELS = [Graph, lambda rng: Keras(rng, tf_keras), Graph, lambda rng: Keras(rng, keras), Module]


def snapshot(model):
    return {
        "weights": [model.value(weight) for weight in model.weights],
        "averages": {at: model.value(average) for at, average in model.averages.items()},
        "state": model.state_values(),
        "table": [model.lookups()] if isinstance(model, Module) else [],
    }


def mean(first, second):
    if isinstance(first, dict):
        return {key: mean(first[key], second[key]) for key in first}
    if isinstance(first, list):
        return list(map(mean, first, second))
    if first.dtype.kind != "f":
        return second
    return ((first.astype(np.float64) + second) / 2).astype(first.dtype)


def new_values(rng, source, expected, folder):
    """Export by variable name, and change some weights in the export, as a user would."""
    tfless.convert(source, f"{folder}/export.npz", names="variable", drop_optimizer=True)
    exported = dict(np.load(f"{folder}/export.npz"))
    changed, by_place = {}, {}
    for at, weight in enumerate(expected["weights"]):
        names = [name for name, array in exported.items() if np.array_equal(array, weight)]
        assert names, f"the export lacks weight {at}"
        if len(names) == 1 and rng.random() < 0.5:
            changed[names[0]] = np.random.rand(*weight.shape)
            by_place[at] = changed[names[0]].astype(np.float32)
    np.savez(f"{folder}/new.npz", **changed)
    return by_place


def check_edit(rng, model, source, expected, folder):
    """Returns the edits that were made, or None if they were refused."""
    edits = {"drop_optimizer": rng.random() < 0.5, "use_ema": bool(model.averages) and rng.random() < 0.6}
    weights, averages = list(expected["weights"]), dict(expected["averages"])
    if edits["use_ema"]:
        weights = [averages.get(at, weight) for at, weight in enumerate(weights)]
    if rng.random() < 0.5:
        edits |= {"replace": f"{folder}/new.npz", "names": rng.choice(["key", "variable"])}
        for at, value in new_values(rng, source, expected, folder).items():
            weights[at] = value
            if at in averages:
                averages[at] = value
    try:
        saved = tfless.convert(source, f"{folder}/edited", **edits)
    except tfless.errors.InvalidArgumentError:
        if model.may_refuse:
            return None
        raise
    model.restore(f"{folder}/edited", not edits["drop_optimizer"], not edits["use_ema"])
    found = snapshot(model)
    np.testing.assert_equal(found["weights"], weights, str(edits))
    np.testing.assert_equal(found["table"], expected["table"], str(edits))
    if not edits["drop_optimizer"]:
        np.testing.assert_equal(found["state"], expected["state"], str(edits))
    is_doubted = model.may_refuse and any("named like slots" in it or "may be" in it for it in saved.notes)
    if not edits["use_ema"] and not is_doubted:
        np.testing.assert_equal(found["averages"], averages, str(edits))
    if edits["drop_optimizer"] and not is_doubted:
        check_nothing_else_is_left(f"{folder}/edited", weights, {} if edits["use_ema"] else averages)
    return edits


def check_nothing_else_is_left(prefix, weights, averages):
    reader = tf.train.load_checkpoint(prefix)
    keys = [key for key, dtype in reader.get_variable_to_dtype_map().items() if dtype.is_floating]
    keys = [key for key in keys if not key.endswith("table-values")]
    assert len(keys) == len(weights) + len(averages), sorted(keys)


def check_resize_is_refused(model, source, expected, folder):
    """A grown weight must not be written beside its old slots."""
    weight = expected["weights"][0]
    if not any(array.shape == weight.shape for array in (*expected["state"], *expected["averages"].values())):
        return
    with tfless.open(source) as file:
        floats = [key for key in file if file.info(key).shape == weight.shape]
        (key, *_) = [key for key in floats if np.array_equal(file[key], weight)]
    try:
        tfless.convert(source, f"{folder}/grown", replace={key: np.tile(weight, (2, 1))}, resize=True)
    except tfless.errors.InvalidArgumentError as error:
        assert "would keep the old one" in str(error), error
    else:
        slots = [array for array in expected["state"] if array.shape == weight.shape]
        assert not slots, "stale slots were written"


def run(seed):
    """Returns each edit that was made, with None for one that was refused."""
    rng = random.Random(seed)
    keras.utils.set_random_seed(seed)
    model = MODELS[seed % len(MODELS)](rng)
    os.makedirs(f"{seed}/run")
    snapshots = []
    for step in (9, 10):
        model.train()
        model.save(f"{seed}/run/ckpt-{step}")
        snapshots.append(snapshot(model))
    outcomes = []
    for number in range(4):
        os.makedirs(folder := f"{seed}/{number}")
        outcomes.append(check_edit(rng, model, f"{seed}/run/ckpt-10", snapshots[1], folder))
    check_resize_is_refused(model, f"{seed}/run/ckpt-10", snapshots[1], str(seed))
    tfless.average(f"{seed}/run", f"{seed}/mean")
    model.restore(f"{seed}/mean", True, True)
    np.testing.assert_equal(snapshot(model), mean(*snapshots), "the mean")
    return outcomes
