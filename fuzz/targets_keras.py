"""HDF5's structure, a Keras config, and a Keras 2 model's object graph and metadata."""

import io
import json
import random
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import h5py
import numpy as np

import tfless
from tfless import Error
from tfless.formats.checkpoint.object_graph import ObjectGraph
from tfless.formats.keras import named, plans
from tfless.formats.keras.config import carries_code, objects_in
from tfless.formats.keras.hdf5.contents import OutsideSubset
from tfless.formats.keras.hdf5.walker import Walker
from tfless.formats.keras.meaning import Meaning
from tfless.formats.keras.objects import layers_of
from tfless.storage.paths import as_location
from tfless.storage.source import BytesSource

from repair import SEPARATOR
from support import DATA
from targets import target

KERAS = DATA / "keras"
CLASSES = [
    "Dense",
    "LSTM",
    "RNN",
    "Bidirectional",
    "TimeDistributed",
    "StackedRNNCells",
    "Functional",
    "Lambda",
]
VALUES = [None, True, False, 0, "", "a/b", "hidden", [], {}, [[]], *CLASSES, "MultiHeadAttention", "SGD"]
FIELDS = ["class_name", "config", "name", "layers", "layer", "cell", "cells", "trainable", "shared_object_id"]


def _exercise(layers, specs):
    keys = layers.model.root.all_keys()
    assert {*keys, *layers.model.labels()} <= specs.keys()
    for layer in layers:
        carries_code(layer.kind, layer.config)
    for plan in (partial(plans.numbered_plan, sequential=()), plans.named_plan):
        with suppress(Error):
            assert set(plan(layers.model).datasets.values()) == set(keys), "a weight was left out"


def _hdf5_seeds():
    for is_named in (False, True):
        stream = io.BytesIO()
        with h5py.File(stream, "w") as file:
            group = file.create_group("dense" if is_named else "vars")
            group["0"], group["1"] = np.ones((2, 2), "f4"), np.int64(1)
            if is_named:
                file.attrs["layer_names"], group.attrs["weight_names"] = np.array([b"dense"]), ["0", "1"]
        yield stream.getvalue()


@target(seeds=_hdf5_seeds)
def hdf5(data):
    # The length in the superblock follows the input's, or nearly every mutation would be a cut file.
    data = data[:40] + len(data).to_bytes(8, "little") + data[48:]
    with suppress(OutsideSubset):
        contents = Walker(BytesSource(data))
        assert all(
            offset + contents.specs[key].nbytes <= len(data) for key, offset in contents.offsets.items()
        )
        _exercise(Meaning([contents], contents.specs, None, {}).layers, contents.specs)


class _Package:
    def __init__(self, documents):
        self.document = documents.__getitem__


@cache
def _sound():
    """Both layouts of one model, and its config without the settings that nothing reads."""
    numbered, listed = (
        Walker(BytesSource((KERAS / it).read_bytes())) for it in ("keras3.weights.h5", "keras3.h5")
    )
    config = json.loads((KERAS / "keras3-folder/config.json").read_bytes())
    for entry in objects_in(config):
        for key in entry.keys() - {*FIELDS, "use_bias", "compile_config", "optimizer", "use_ema"}:
            del entry[key]
    return numbered, listed, named.stored_layers(listed, "model_weights"), json.dumps(config)


@target(seeds=lambda: [bytes([number]) * 4 for number in range(8)])
def keras_config(data):
    """The input chooses changes to a sound config, since changed bytes are seldom JSON."""
    numbered, listed, stored, text = _sound()
    chance = random.Random(data)
    config = json.loads(text)
    for _ in range(1 + len(data) % 6):
        entries = list(objects_in(config))
        value = chance.choice(chance.choice([VALUES, entries[1:] or VALUES]))
        chance.choice(entries)[chance.choice(FIELDS)] = json.loads(
            json.dumps(chance.choice([value, value, [value]]))
        )
    generation = chance.choice([2, 3])
    route = chance.randrange(3)
    if route == 0:
        package = _Package({"config.json": config, "metadata.json": {"keras_version": str(generation)}})
        _exercise(Meaning([numbered], numbered.specs, package, {}).layers, numbered.specs)
    elif route == 1:
        _exercise(named.Layers.of(named.read_model(stored, config, listed.specs, generation)), listed.specs)
    else:
        weights = dict(weight for layer in stored.values() for weight in layer)
        _exercise(named.layers_from_config(config, weights, listed.specs, generation), listed.specs)


@cache
def _variables():
    return tfless.open(KERAS / "keras2-checkpoint")


def _object_seeds():
    metadata = (KERAS / "keras2-saved-model/keras_metadata.pb").read_bytes()
    graph = _variables().object_graph().data
    return [graph, graph + SEPARATOR + metadata]


@target(seeds=_object_seeds)
def keras_objects(data):
    graph, _, metadata = data.partition(SEPARATOR)
    if metadata:
        Path("saved_model.pb").touch()
        Path("keras_metadata.pb").write_bytes(metadata)
    file = _variables()
    folder = as_location(Path("variables" if metadata else "bare").absolute())
    _exercise(layers_of(file, ObjectGraph(graph, file.names), folder), file.specs())
