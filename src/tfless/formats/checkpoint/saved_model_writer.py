"""Writing tensors as the variables of a copy of their SavedModel."""

from __future__ import annotations

from tfless.errors import InvalidArgumentError
from tfless.formats.base import Job, WriteOptions
from tfless.formats.checkpoint.files import model_file
from tfless.formats.checkpoint.opening import open_checkpoint
from tfless.formats.checkpoint.saved_model import ModelCopy, pour
from tfless.formats.checkpoint.writer import BundleWriter
from tfless.formats.tensorflow import find_checkpoint, model_folder
from tfless.storage.location import Location
from tfless.storage.publish import Publication
from tfless.tensors.file import TensorFile
from tfless.tensors.units import some


class SavedModelWriter(BundleWriter):
    title = "SavedModel"

    def __init__(self, target: Location, tensors: TensorFile, options: WriteOptions) -> None:
        assert options.saved_model is not None
        self._model = _model_of(options.saved_model)
        self._copy = ModelCopy(self._model, target)
        super().__init__(self._copy.target, tensors.restorable(), options)
        self.folder, self.prefix = self._copy.folder, self._copy.prefix
        self.main_suffix = ""
        self._variables = find_checkpoint(model_file(self._model))
        if self._variables is None:
            raise InvalidArgumentError("this SavedModel has no variables to change.", path=str(self._model))
        with open_checkpoint(self._variables) as original:
            _require_same_variables(original, self.tensors, self._model)
            self.keep_slices_of(original, {name: name for name in original})

    def existing(self) -> list[str]:
        return self._copy.existing()

    def stage(self, job: Job, publication: Publication) -> None:
        graph = model_file(self._model)

        def write_variables(folder: Location) -> None:
            old_index = self.target / "variables/variables.index"
            with Publication(folder, "variables", ".index", like=old_index) as variables:
                self.stage_bundle(job, variables)
                variables.commit()

        self._copy.stage(publication, graph.name, lambda sink: pour(graph, sink), write_variables)


def _model_of(location: Location) -> Location:
    model = model_folder(location) or model_folder(location.parent)
    if model is None:
        raise InvalidArgumentError("--saved-model needs a SavedModel as the source.", path=str(location))
    return model


def _require_same_variables(original: TensorFile, tensors: TensorFile, model: Location) -> None:
    old = {name: (spec.dtype, spec.shape) for name, spec in original.specs().items()}
    new = {name: (spec.dtype, spec.shape) for name, spec in tensors.specs().items()}
    if differing := sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name)):
        raise InvalidArgumentError(
            "a SavedModel's graph fixes its variables' names, dtypes and shapes, so only values can change. "
            f"These differ: {some(differing)}. Write a checkpoint instead; or, for a model that only "
            "predicts, run `tfless freeze`.",
            path=str(model),
        )
