"""A copy of a SavedModel with other values in its variables."""

from __future__ import annotations

from collections.abc import Collection

from tfless.errors import InvalidArgumentError
from tfless.formats.base import Job
from tfless.formats.checkpoint import state, writer
from tfless.formats.checkpoint.find import find_checkpoint, is_saved_model, open_checkpoint
from tfless.formats.checkpoint.partitioned import Partitioned, partitions_of
from tfless.storage.location import Location
from tfless.storage.publish import Publication, is_leftover
from tfless.tensors.file import TensorFile
from tfless.tensors.threads import Mapper
from tfless.tensors.units import some

MAX_FOLDER_DEPTH = 16


def model_folder(location: Location) -> Location:
    """The SavedModel that a path names, or is a file of."""
    for folder in (location, location.parent, location.parent.parent):
        if is_saved_model(folder):
            return folder
    raise InvalidArgumentError("--saved-model needs a SavedModel as the source.", path=str(location))


def check_copy(model: Location, tensors: TensorFile, target: Location) -> None:
    """Refuse a copy that would not load, or a target whose replacement would destroy something else."""
    files = find_checkpoint(model / "saved_model.pb")
    if files is None:
        raise InvalidArgumentError("this SavedModel has no variables to change.", path=str(model))
    if not model.children():
        reason = "the folder cannot be listed, so a copy could lack files. Download the model first."
        raise InvalidArgumentError(reason, path=str(model))
    with open_checkpoint(files) as original:
        old, new = ({name: spec[:2] for name, spec in file.specs().items()} for file in (original, tensors))
    if differing := sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name)):
        raise InvalidArgumentError(
            "a SavedModel's graph fixes its variables' names, dtypes and shapes, so only values can change. "
            f"These differ: {some(differing)}. Write a checkpoint instead.",
            path=str(model),
        )
    source, destination = model.canonical() + "/", target.canonical() + "/"
    if source != destination and (source.startswith(destination) or destination.startswith(source)):
        raise InvalidArgumentError("the copy and its source cannot be inside one another.", path=str(target))
    if target.is_file() or (target.children() and not is_saved_model(target)):
        raise InvalidArgumentError(
            "it exists and is not a SavedModel, so it is never replaced.", path=str(target)
        )


def stage(
    job: Job, model: Location, publication: Publication, max_shard_size: int | None, mapper: Mapper | None
) -> None:
    files = find_checkpoint(model / "saved_model.pb")
    assert files
    with open_checkpoint(files) as original:
        # A TF2 model asks for whole variables, however their saver cut them.
        partitions = {} if original.index_names else partitions_of(original)
    parents = []
    if partitions:
        sliced = Partitioned(job.file, partitions)
        job, parents = job._replace(file=sliced, names=sliced.names), sliced.parents
    folder = publication.stage()
    with Publication(folder / "variables", "variables") as variables:
        writer.stage(job, variables, max_shard_size, mapper, parents)
        variables.commit()
    stale = ["variables" + suffix for suffix in writer.old_suffixes(model / "variables", "variables")]
    _copy(model / "variables", folder / "variables", [*stale, state.STATE_FILE])
    _copy(model, folder, ["variables", "fingerprint.pb"])  # The fingerprint hashes the old values.


def _copy(source: Location, target: Location, skipped: Collection[str] = (), depth: int = 0) -> None:
    if depth > MAX_FOLDER_DEPTH:
        raise InvalidArgumentError("its folders nest too deeply; is a link circular?", path=str(source))
    target.make_dir()
    for name in source.children():
        if name in skipped or is_leftover(name):
            continue
        if (source / name).is_dir():
            _copy(source / name, target / name, depth=depth + 1)
            continue
        file = (source / name).open()
        with (target / name).create() as sink:
            for part in file.scan(0, file.size):
                sink.write(part)
        file.close()
    target.sync_dir()
