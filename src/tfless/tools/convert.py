"""Open, edit and save in one call."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tfless.api import Openable, opened, take_open_options
from tfless.saving import Saved, record_flushed, save
from tfless.storage.paths import PathLike, StorageOptions
from tfless.tensors.checksums import PendingChecks, Progress
from tfless.tensors.chunks import local_mapper, plan_batches, run_batches
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.threads import Mapper
from tfless.tools.edit import Edited, edit


@dataclass
class Change:
    """What became of one tensor of the source. `name` is None if it was dropped."""

    source: str
    name: str | None
    how: list[str]


@dataclass
class Converted(Saved):
    changes: list[Change] = field(default_factory=list)


def convert(
    source: Openable,
    destination: PathLike,
    *,
    overwrite: bool = False,
    max_shard_size: int | None = None,
    saved_model: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    mapper: Mapper | None = None,
    storage_options: StorageOptions = None,
    **edits: Any,
) -> Converted:
    """Stream a file's tensors to `destination`, with the arguments of `edit`, `open` and `save`.

    With `saved_model`, the source is a SavedModel and the destination becomes a copy of it. A dry run writes
    nothing, but reads the tensors that are cast, to find any that would not fit.
    """
    with opened(source, storage_options=storage_options, **take_open_options(edits)) as file:
        view = edit(file, **edits)
        model = (file.location or file.path) if saved_model else None
        saved = save(
            destination,
            view,
            overwrite=overwrite,
            max_shard_size=max_shard_size,
            saved_model=model,
            dry_run=dry_run,
            progress=progress,
            mapper=mapper,
            storage_options=storage_options,
        )
        if dry_run:
            checks = PendingChecks()
            batches = plan_batches([view], [name for name in saved.names if view.tensors[name].convert])
            list(
                run_batches(partial(_rehearse, view), batches, checks, mapper or local_mapper(view), progress)
            )
            checks.settle(mapper)
            record_flushed(saved, checks)
        return Converted(**vars(saved), changes=_changes(view, set(saved.names)))


def _rehearse(file: TensorFile, parts: list[Part], checks: PendingChecks) -> None:
    file.read(parts, checks)


def _changes(view: Edited, written: set[str]) -> list[Change]:
    changes = []
    for key in view.source:
        name = view.kept.get(key)
        if name is None or name not in written:
            changes.append(Change(key, None, ["dropped"]))
            continue
        tensor, old = view.tensors[name], view.source.spec(key)
        how = [f"renamed to {name}"] if name != key else []
        if tensor.file is view.source and tensor.name != key:
            how.append(f"values of {tensor.name}")
        elif tensor.file is not view.source and key not in view.index_names:
            how.append("new values")
        if tensor.spec.dtype is not old.dtype:
            how.append(f"{old.dtype.name} to {tensor.spec.dtype.name}")
        if how:
            changes.append(Change(key, name, how))
    return changes
