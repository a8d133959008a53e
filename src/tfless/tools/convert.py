"""Open, edit and save in one call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from tfless.api import Openable
from tfless.saving import Saved, record_flushed, save
from tfless.storage.paths import PathLike, StorageOptions
from tfless.tensors.checksums import PendingChecks, Progress
from tfless.tensors.chunks import local_mapper, plan_batches, run_batches
from tfless.tensors.derived import DerivedFile
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.threads import Mapper
from tfless.tools.edit import edit
from tfless.tools.edited import Edited
from tfless.tools.naming import Naming, Patterns, Renames
from tfless.tools.new_values import Transforms


@dataclass
class Change:
    """What became of one tensor. `name` is None if it was dropped, and `source` if it was added."""

    source: str | None
    name: str | None
    how: list[str]


@dataclass
class Converted(Saved):
    changes: list[Change] = field(default_factory=list)


def convert(
    source: Openable,
    destination: PathLike,
    *,
    names: Naming = "key",
    include: Patterns = (),
    exclude: Patterns = (),
    use_ema: bool = False,
    ema_name: str | Iterable[str] = (),
    drop_optimizer: bool = False,
    replace: Openable | None = None,
    resize: bool = False,
    transform: Transforms | None = None,
    layout: str | None = None,
    kinds: Mapping[str, str] | None = None,
    forget_bias: float | None = None,
    rename: Renames = (),
    add: Openable | list[Openable] | None = None,
    cast: object = None,
    overwrite: bool = False,
    max_shard_size: int | None = None,
    saved_model: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    mapper: Mapper | None = None,
    verify: bool = True,
    constants: bool = False,
    padding: bool = False,
    dequantize: bool = False,
    storage_options: StorageOptions = None,
) -> Converted:
    """Stream a file's tensors to `destination`, with the arguments of `edit`, `save` and `open`.

    With `saved_model`, the source is a SavedModel and the destination becomes a copy of it. A dry run writes
    nothing, but reads the tensors that are computed, to find any value that would not fit.
    """
    view = edit(
        source,
        names=names,
        include=include,
        exclude=exclude,
        use_ema=use_ema,
        ema_name=ema_name,
        drop_optimizer=drop_optimizer,
        replace=replace,
        resize=resize,
        transform=transform,
        layout=layout,
        kinds=kinds,
        forget_bias=forget_bias,
        rename=rename,
        add=add,
        cast=cast,
        verify=verify,
        constants=constants,
        padding=padding,
        dequantize=dequantize,
        storage_options=storage_options,
    )
    with view:
        model = None
        if saved_model:
            original = (view.draft.before_layout or view.draft).source.provenance().original
            model = original.location or original.path
            view.draft.restores_by_key = not rename
            for average, weight in view.draft.used_averages.items():  # The graph still has them.
                if weight in view.draft.tensors:
                    view.draft.needed_to_restore[average] = view.draft.tensors[weight]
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
        has_indexes = bool(view.index_names) and set(view.index_names) <= set(saved.names)
        written = view.restorable() if has_indexes else view
        if dry_run:
            record_flushed(saved, _rehearse(written, mapper, progress))
        return Converted(**vars(saved), changes=_changes(written, set(saved.left_out)))


def _rehearse(view: Edited, mapper: Mapper | None, progress: Progress | None) -> PendingChecks:
    names = [name for name in view if view.tensors[name].compute and name not in view.index_names]
    checks = PendingChecks()
    batches = plan_batches([view], names)
    for _ in run_batches(partial(_read, view), batches, checks, mapper or local_mapper(view), progress):
        pass
    checks.settle(mapper)
    return checks


def _read(file: TensorFile, parts: list[Part], checks: PendingChecks) -> None:
    file.read(parts, checks)


def _changes(view: Edited, left_out: set[str]) -> list[Change]:
    changes = _layout_changes(view) if view.draft.before_layout else _plain_changes(view, left_out)
    for name, origin in view.draft.added_from.items():
        if name not in left_out:
            changes.append(Change(None, name, [f"added from {origin.file.path or 'arrays'}"]))
    return changes


def _plain_changes(view: Edited, left_out: set[str]) -> list[Change]:
    changes = []
    kept, tensors, described = view.kept, view.tensors, view.draft.how
    old_spec = view.source.spec
    for key in view.source:
        name = kept.get(key)
        if name is None or name in left_out:
            changes.append(Change(key, None, ["dropped"]))
            continue
        how = [f"renamed to {name}"] if name != key else []
        if key in described:
            how += described[key]
        old, new = old_spec(key).dtype, tensors[name].spec.dtype
        if new is not old:
            how.append(f"{old.name} to {new.name}")
        if how:
            changes.append(Change(key, name, how))
    return changes


def _layout_changes(view: Edited) -> list[Change]:
    """Each tensor of the source, once for each that is made from it."""
    before, laid_out = view.draft.before_layout, view.source
    assert before is not None and isinstance(laid_out, DerivedFile)
    changes = []
    for made, name in view.kept.items():
        spec = view.spec(name)
        for key in dict.fromkeys(source.name for source in laid_out.tensors[made].inputs):
            if key in before.names:
                how = [*before.how.get(key, ()), f"into {name}, {spec.dtype.name} {list(spec.shape)}"]
                changes.append(Change(key, name, how))
    used = {change.source for change in changes}
    changes += [Change(key, None, ["dropped"]) for key in before.source if key not in used]
    return sorted(changes, key=lambda change: change.source or "")
