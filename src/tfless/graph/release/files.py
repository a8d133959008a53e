"""Checking a SavedModel's variables and assets against what its graph expects. No weights are read."""

from __future__ import annotations

from tfless import dtypes
from tfless.errors import Error
from tfless.formats.checkpoint.bundle import Bundle
from tfless.formats.checkpoint.files import at_prefix
from tfless.formats.checkpoint.opening import open_checkpoint
from tfless.formats.tensorflow import find_checkpoint
from tfless.graph.census import count_ops
from tfless.graph.model import Model
from tfless.graph.release.loaders import FIRST_TO_LOAD_OBJECTS, top_level_loaders
from tfless.graph.release.problems import (
    FAILS_WHEN_RUN,
    LOADERS,
    PYTHON,
    STOPS_LOADING,
    Findings,
    Problem,
    before,
    since,
)
from tfless.graph.release.variables import (
    Expected,
    expected_by_objects,
    expected_by_top_level,
    has_top_level_variables,
)
from tfless.storage.location import Location
from tfless.tensors.stored import StoredFile

FIRST_TO_MATCH_NAMES = "2.5"


def check_files(model: Model, found: Findings) -> None:
    if model.folder is not None:
        for problem in _asset_problems(model, model.folder):
            found.add(problem)
        _check_variables(model, model.folder, found)
    elif model.place is not None and model.place.name in ("saved_model.pb", "saved_model.pbtxt"):
        importer = "tf.import_graph_def" if model.file.kind == "GraphDef" else "import_meta_graph"
        message = (
            f"{model.place.name} holds only a {model.kind}, so no loader takes its folder as a SavedModel. "
            f"Give the file another name, and load it with {importer}."
        )
        found.add(Problem("not-saved-model", message))


def _check_variables(model: Model, folder: Location, found: Findings) -> None:
    if has_top_level_variables(model):
        loaders: tuple[str, ...] = LOADERS
    elif model.has_objects:
        loaders = (PYTHON,)  # It always opens the checkpoint.
    else:
        return
    try:
        files = at_prefix(folder / "variables", "variables")
        if files is None:
            files = find_checkpoint(folder / "variables/variables")
            if files is None or not files.tables[0].is_file():
                message = "variables/variables.index is missing. Copy the model's whole folder again."
                found.add(Problem("variable", message, loaders=loaders))
                return
            message = (
                f"the variables are in variables/{files.name}, where no loader looks. Rewrite them with "
                "`tfless convert MODEL NEW/variables`, and put the folder NEW in place of `variables`."
            )
            found.add(Problem("variable", message, loaders=loaders))
        with open_checkpoint(files) as checkpoint:
            _compare_variables(model, checkpoint, found)
    except Error as error:
        # Without its tensor: a lost data file is one problem, and not one for each variable.
        error.tensor = None
        found.add(Problem("variable", f"the variables cannot be read: {error}", loaders=loaders))


def _compare_variables(model: Model, checkpoint: StoredFile, found: Findings) -> None:
    names = {}  # So that both loaders' problems call a variable the same.
    if model.has_objects:
        stored = checkpoint.object_graph() if isinstance(checkpoint, Bundle) else None
        able = since(FIRST_TO_LOAD_OBJECTS)
        if stored is None:
            message = "the checkpoint has no object graph, so it was not saved with this TF2 model."
            found.add(Problem("variable", message, loaders=(PYTHON,)), before(FIRST_TO_MATCH_NAMES))
        for expected in expected_by_objects(model, stored):
            names[expected.key] = expected.name
            if mismatch := _variable_problem(expected, checkpoint):
                found.add(mismatch._replace(loaders=(PYTHON,)), able)
    if has_top_level_variables(model):
        for expected in expected_by_top_level(model):
            named = expected._replace(name=names.get(expected.key, expected.name))
            if mismatch := _variable_problem(named, checkpoint):
                found.add(mismatch._replace(loaders=top_level_loaders(model)))


def _asset_problems(model: Model, folder: Location) -> list[Problem]:
    # A name that leaves the folder is not followed.
    missing = [
        name
        for name in model.assets
        if ".." in name.replace("\\", "/").split("/") or not (folder / "assets" / name).is_file()
    ]
    # Loading only passes on an asset's path, unless it fills a lookup table from the file.
    fills_table = bool(missing) and any(op.startswith("InitializeTableFrom") for op in count_ops(model))
    effect = STOPS_LOADING if fills_table else FAILS_WHEN_RUN
    return [
        Problem("asset", f"the asset {name!r} is not in the model's assets folder.", effect)
        for name in missing
    ]


def _variable_problem(expected: Expected, checkpoint: StoredFile) -> Problem | None:
    about = f"the variable {expected.name!r}"
    if expected.key is None or expected.key not in checkpoint:
        return Problem("variable", f"{about} is not in the model's checkpoint.")
    spec, pieces = checkpoint.layout(expected.key)
    for piece in pieces:
        piece.source.require(piece.offset + piece.size)
    dtype = dtypes.BY_ENUM.get(expected.dtype)
    if dtype and spec.dtype is not dtype.base_dtype:
        return Problem(
            "variable", f"{about} is {dtype.name} in the graph but {spec.dtype.name} in the checkpoint."
        )
    if not expected.shape.is_compatible_with(spec.shape):
        message = f"{about} has shape {expected.shape} in the graph but {spec.shape} in the checkpoint."
        return Problem("variable", message, STOPS_LOADING if expected.is_shape_checked else FAILS_WHEN_RUN)
    return None
