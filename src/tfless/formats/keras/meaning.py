"""What the datasets of a Keras file mean: its layers, its weights' names, and its optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tfless.errors import DataLossError
from tfless.formats.keras import containers, named, numbered, releases
from tfless.formats.keras.classes import as_mapping, as_text
from tfless.formats.keras.hdf5.contents import Contents
from tfless.formats.keras.model import Layers, Model, Node
from tfless.formats.keras.optimizers import State
from tfless.tensors.file import Label
from tfless.tensors.pieces import Spec
from tfless.tensors.roles import Roles


class Meaning:
    def __init__(
        self,
        files: Sequence[Contents],
        specs: Mapping[str, Spec],
        package: containers.Package | None,
        index: Mapping[str, object],
    ) -> None:
        self._specs = specs
        self.layout = ""  # "named" or "numbered"; empty for HDF5 that is not Keras's.
        self._version = ""
        self.config: dict[str, Any] = {}
        self._optimizer: dict[str, Any] = {}  # Its class and config.
        self.optimizer_groups: list[str] = []
        self.model = Model(Node("", is_model=True, is_ordered=False), 3)
        self.roles = Roles()
        self.labels: dict[str, Label] = {}
        group = None if package else named.weights_group(files[0])
        if group is not None and index:
            self._read_transformers_shards(index)
        elif group is not None:
            self._read_named(files[0], group)
        elif package or any(map(numbered.is_numbered, files)):
            self._read_numbered(files, package)
        self.model.version = self._version
        self.model.optimizer = as_text(self._optimizer.get("class_name"))

    @cached_property
    def layers(self) -> Layers:
        return Layers.of(self.model)

    def _read_transformers_shards(self, index: Mapping[str, object]) -> None:
        for name in index:
            key = name if name in self._specs else name.partition("/")[2]
            variable = name.removesuffix(":0")
            self.labels[key] = Label(tuple(variable.split("/")), variable)

    def _read_named(self, contents: Contents, group: str) -> None:
        self.layout = "named"
        attributes = {**contents.attributes(group), **contents.attributes("")}
        texts = {name: attribute.text for name, attribute in attributes.items()}
        self._version = texts.get("keras_version", "")
        if texts.get("model_config"):
            self.config = containers.parse_json(texts["model_config"], "its model_config")
        if texts.get("training_config"):
            training = containers.parse_json(texts["training_config"], "its training_config")
            self._optimizer = as_mapping(training.get("optimizer_config"))
        layers = named.stored_layers(contents, group)
        weights = [weight for stored in layers.values() for weight in stored]
        state = named.stored_in(contents, named.OPTIMIZER_GROUP) if group else []
        for weight in (*weights, *state):
            if weight.key not in self._specs:
                reason = "the model lists it, but the file does not hold it. Fetch the file again."
                raise contents.unreadable.get(weight.key, DataLossError(reason)).about(tensor=weight.key)
        has_scopes = any("/" in weight.path for weight in weights)
        generation = _generation(self._version) or (2 if has_scopes else 1)
        self.model = named.read_model(layers, self.config, self._specs, generation)
        if generation == 1 or texts.get("backend") == "theano":
            self._doubt_convolutions()
        self.labels = self.model.labels()
        if group:
            self.optimizer_groups = [named.OPTIMIZER_GROUP]
            inside = [key for key in self._specs if key.startswith(f"{named.OPTIMIZER_GROUP}/")]
            self.roles.others.update(dict.fromkeys(inside, "optimizer"))
            State(self.model, self._specs, self.roles, self.labels).add_named(state, weights)

    def _doubt_convolutions(self) -> None:
        for node in self.model.root.walk():
            if any(len(self._specs[key].shape) > 2 for key in node.weights.values()):
                node.doubt = "is from Keras 1 or Theano, whose kernels may be flipped or have other axes"

    def _read_numbered(self, files: Sequence[Contents], package: containers.Package | None) -> None:
        self.layout = "numbered"
        if package:
            self._version = as_text(package.document(containers.METADATA).get("keras_version"))
            self.config = package.document(containers.CONFIG)
            self._optimizer = as_mapping(as_mapping(self.config.get("compile_config")).get("optimizer"))
        generation = _generation(self._version) or (2 if releases.shows_keras_2(files) else 3)
        root = numbered.folders_of(files, generation)
        optimizers = numbered.take_optimizers(root, self._specs)
        self.optimizer_groups = list(optimizers)
        self.roles.metrics.update(numbered.take_metrics(root))
        self.roles.others.update(dict.fromkeys(self.roles.metrics, "bookkeeping"))
        self.model = numbered.read_model(root, self.config, self._specs, generation)
        if generation == 2:
            releases.doubt_keras_2(self.model.root, root, self._specs)
        elif not self._version and not releases.shows_keras_3(root, optimizers.values(), self._specs):
            releases.doubt_like_layers(self.model.root, self._specs)
        self.labels = self.model.labels()
        state = State(self.model, self._specs, self.roles, self.labels)
        for step, folder in optimizers.items():
            self.roles.others.update(dict.fromkeys(folder.all_keys(), "optimizer"))
            state.add_numbered(folder, self._optimizer if step == "optimizer" else {})


def _generation(version: str) -> int | None:
    return {"0": 1, "1": 1, "2": 2}.get(version[0], 3) if version else None
