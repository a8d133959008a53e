"""Writing a Keras file: a copy of one with other values, or any Keras model's weights for Keras 3."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Collection, Sequence
from typing import BinaryIO, Protocol, runtime_checkable

from tfless.dtypes import DType
from tfless.errors import InvalidArgumentError
from tfless.formats.base import FileWriter, Job, WriteOptions
from tfless.formats.keras import containers, plans
from tfless.formats.keras.file import KerasFile
from tfless.formats.keras.hdf5 import writing
from tfless.formats.keras.hdf5.contents import text_attribute
from tfless.formats.keras.hdf5.library import require_h5py
from tfless.formats.keras.model import Layers, Model
from tfless.formats.keras.numbered import VARIABLES, steps_of
from tfless.storage.location import Location
from tfless.tensors.derived import DerivedFile, borrowed
from tfless.tensors.file import TensorFile
from tfless.tensors.units import counted, some

_NUMBERED_KEY = re.compile(rf"(?:[^/\\]+/)*{VARIABLES}/[^/\\]+")


@runtime_checkable
class Edit(Protocol):
    """What an edited view knows of the user's aim."""

    has_new_values: bool
    sequential: Sequence[re.Pattern[str]]  # For the names of models that are not subclassed.


class KerasWriter(FileWriter):
    """The suffix chooses the layout, as it does for Keras. Plans are made in the original's keys."""

    def __init__(self, target: Location, tensors: TensorFile, options: WriteOptions) -> None:
        super().__init__(target, tensors, options)
        self._original, keys = tensors.provenance()
        self._names = {key: name for name, key in keys.items()}
        self._notes: list[str] = []
        self._transient: Collection[str] = ()
        self._package: containers.Package | None = None
        suffix = target.name.lower()
        is_archive = suffix.endswith(".keras") and not self._is_older_keras_file()
        self._is_numbered = is_archive or suffix.endswith(".weights.h5")
        try:
            if is_archive:
                self._plan = self._plan_archive()
            else:
                self._plan = self._plan_numbered() if self._is_numbered else self._plan_named()
            self._leave_out_the_rest()
        except InvalidArgumentError as error:
            raise error.about(path=str(target)) from None
        require_h5py("writing a Keras file", str(target))

    def _is_older_keras_file(self) -> bool:
        """Up to Keras 2.11, a `.keras` file was HDF5."""
        is_named = isinstance(self._original, KerasFile) and self._original.meaning.layout == "named"
        return is_named and self._original.path.lower().endswith(".keras")

    def holds(self, dtype: DType) -> bool:
        if dtype == "bfloat16":
            return self._is_numbered  # Keras cannot read it back from the older layout.
        return not dtype.is_ml_dtype and not dtype.is_object

    def notes(self) -> list[str]:
        return self._notes

    def write(self, job: Job, sink: BinaryIO) -> None:
        for path, name in self._plan.datasets.items():
            attributes = {
                key: it for key, it in self._plan.attributes.get(path, {}).items() if key != "dtype"
            }
            if job.file.spec(name).dtype == "bfloat16":
                attributes["dtype"] = text_attribute("bfloat16")
            self._plan.attributes[path] = attributes
        if self._package is None:
            return writing.write(self._plan, job, sink)
        with zipfile.ZipFile(sink, "w") as archive:
            for name, content in self._package.others():
                with archive.open(name, "w", force_zip64=name not in containers.MEMBERS) as member:
                    member.writelines(content)
            with archive.open(containers.WEIGHTS, "w", force_zip64=True) as member:
                writing.write(self._plan, job, member)

    # Choosing.

    def _plan_archive(self) -> writing.Plan:
        self.title = "Keras archive"
        if not isinstance(self._original, KerasFile) or self._original.package is None:
            raise InvalidArgumentError(
                "a .keras file holds a model's config, so it can only be a copy of another .keras file. To "
                "give these weights to a model, write a .weights.h5 file for its load_weights; or put them "
                "into its .keras file with --values-from."
            )
        self._package = self._original.package
        return self._copy(self._original, is_whole=True)

    def _plan_numbered(self) -> writing.Plan:
        self.title = "Keras weights file"
        original, tensors = self._original, self.tensors
        is_keras = isinstance(original, KerasFile)
        are_paths = len(tensors) > 0 and all(map(_NUMBERED_KEY.fullmatch, tensors))
        is_renamed = any(self._names.get(name) != name for name in tensors)
        if are_paths and (is_renamed or not is_keras):
            return writing.Plan({name: name for name in tensors}, {VARIABLES})
        sequential = tensors.sequential if isinstance(tensors, Edit) else ()
        if isinstance(original, KerasFile):
            meaning = original.meaning
            is_bare = meaning.layout == "numbered" and original.package is None
            if is_bare and isinstance(tensors, Edit) and tensors.has_new_values and not sequential:
                if meaning.model.generation == 2 or any(it.doubt for it in meaning.model.root.walk()):
                    self._notes.append(
                        "The copy has the source's paths, for the Keras that saved it. To move it from "
                        "Keras 2 to Keras 3, convert it again with no new values."
                    )
                return self._copy(original, is_whole=False)
            if meaning.layout == "numbered" and meaning.model.generation == 3:
                plans.require_keras_3_order(meaning.model, sequential)
                return self._copy(original, is_whole=False)
        return self._in_names(plans.numbered_plan(self._model(), sequential), needs_all=False)

    def _plan_named(self) -> writing.Plan:
        self.title = "Keras HDF5 file"
        original = self._original
        if isinstance(original, KerasFile) and original.meaning.layout != "numbered" and not original.index:
            return self._copy(original, is_whole=True)
        plan = self._in_names(plans.named_plan(self._model()), needs_all=True)
        self._notes.append(
            "The file has weights only. Keras's load_weights matches them by position, so build the model as "
            "it was saved, with the same layers frozen."
        )
        return plan

    def _model(self) -> Model:
        layers = self._original.layers()
        if not isinstance(layers, Layers) or not layers.model.root.all_keys():
            raise InvalidArgumentError(
                "Keras matches weights to layers by class or position, and the source records no Keras "
                "layers. Convert a Keras file, or what Keras 2's model.save or save_weights wrote (not "
                "model.export); or give these tensors to one with --values-from."
            )
        model = layers.model
        names = [it.name for it in model.root.walk() if "hard_sigmoid" in it.config.values()]
        if names and model.generation < 3:
            self._notes.append(
                f"Keras 3's hard_sigmoid is not Keras 2's, so for the same outputs give {some(names)} "
                "clip(0.2 * x + 0.5, 0, 1) in its place."
            )
        self._transient = model.transient
        return model

    # Copying.

    def _copy(self, original: KerasFile, is_whole: bool) -> writing.Plan:
        """The original's groups and attributes. Keras takes an optimizer's state whole or not at all."""
        meaning = original.meaning
        state = {key for key in original if original.roles.of(key) in ("optimizer", "ema")}
        is_kept = all(key in self._names and self._has_its_shape(key) for key in state)
        dropped = set() if is_kept else set(meaning.optimizer_groups)
        if not original.roles.metrics.issubset(self._names):
            dropped.update(steps_of(key)[0] for key in original.roles.metrics)
        plan = writing.Plan()
        for contents in original.contents:
            keys = sorted([*contents.specs, *contents.unreadable])
            paths = [path for path in (*contents.groups, *keys) if steps_of(path)[0] not in dropped]
            plan.groups.update(path for path in paths if path in contents.groups)
            plan.datasets.update((path, path) for path in paths if path in original)
            for path in paths:
                attributes = contents.attributes(path)
                if unknown := [name for name, it in attributes.items() if not it.kind]:
                    raise InvalidArgumentError(
                        f"the attributes {some(unknown)} of {path!r} cannot be copied."
                    )
                if attributes and (path in contents.groups or path in self._names):
                    plan.attributes[path] = attributes
        if meaning.config and is_whole:
            self._require_same_shapes(plan.datasets)
        return self._in_names(plan, needs_all=is_whole and bool(meaning.layout))

    def _has_its_shape(self, key: str) -> bool:
        return self.tensors.spec(self._names[key]).shape == self._original.spec(key).shape

    def _require_same_shapes(self, keys: Collection[str]) -> None:
        if reshaped := [
            self._names[key] for key in keys if key in self._names and not self._has_its_shape(key)
        ]:
            raise InvalidArgumentError(
                f"the model's config fixes the shapes of {some(reshaped)}, so Keras could not load the copy. "
                "Write a .weights.h5 file instead, for a model with the new shapes."
            )

    # From the original's keys to the names of the tensors that are saved.

    def _in_names(self, plan: writing.Plan, needs_all: bool) -> writing.Plan:
        if missing := [key for key in plan.datasets.values() if key not in self._names]:
            if needs_all:
                raise InvalidArgumentError(
                    f"Keras could not load the file without {some(missing)}. Keep them, or write a "
                    ".weights.h5 file, for load_weights with skip_mismatch=True."
                )
            self._notes.append(f"The file lacks {some(missing)}, so load it with skip_mismatch=True.")
        plan.datasets = {path: self._names[key] for path, key in plan.datasets.items() if key in self._names}
        if any(name != key for key, name in self._names.items()):
            self._notes.append(
                "Keras decides what a file's tensors are called, so the new names are not stored."
            )
        return plan

    def _leave_out_the_rest(self) -> None:
        tensors, written = self.tensors, set(self._plan.datasets.values())
        rest = [name for name in tensors if name not in written]
        transient = {self._names.get(key) for key in self._transient}
        if strays := [name for name in rest if tensors.roles.of(name) == "weight" and name not in transient]:
            raise InvalidArgumentError(
                f"no layer of the model has a place for {some(strays)}. Leave them out with --exclude "
                "PATTERN, or write another format."
            )
        if state := [name for name in rest if tensors.roles.of(name) in ("optimizer", "ema")]:
            self._notes.append(
                f"Left out {counted(len(state), 'tensor')} of the optimizer: Keras takes its state only "
                "whole, and in the layout that it was saved in."
            )
        if counters := [name for name in rest if name in transient]:
            self._notes.append(f"Left out state that is no weight of the model: {some(counters)}.")
        if rest:
            self._notes[:0] = tensors.notes()
            self.tensors = DerivedFile(tensors.path, {name: borrowed(tensors, name) for name in written})
