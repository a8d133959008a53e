"""Edits as a lazy view: nothing is read until the view is, and then it streams."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from importlib import import_module
from typing import Any

from tfless import api
from tfless.dtypes import DType
from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.formats.base import Options
from tfless.storage.paths import StorageOptions
from tfless.tensors.derived import Derived, DerivedFile, Input, borrowed
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import make_spec
from tfless.tensors.units import some
from tfless.tools import new_values, training_state
from tfless.tools.cast import BulkCast, cast_target
from tfless.tools.edited import Draft, Edited
from tfless.tools.naming import Naming, Patterns, Renames, compile_patterns, lost_by_key, renamed, select
from tfless.tools.new_values import Transforms


def edit(
    source: api.Openable,
    *,
    names: Naming = "key",
    include: Patterns = (),
    exclude: Patterns = (),
    use_ema: bool = False,
    ema_name: str | Iterable[str] = (),
    drop_optimizer: bool = False,
    replace: api.Openable | None = None,
    resize: bool = False,
    transform: Transforms | None = None,
    layout: str | None = None,
    kinds: Mapping[str, str] | None = None,
    forget_bias: float | None = None,
    rename: Renames = (),
    add: api.Openable | list[api.Openable] | None = None,
    cast: object = None,
    verify: bool = True,
    constants: bool = False,
    padding: bool = False,
    dequantize: bool = False,
    storage_options: StorageOptions = None,
) -> Edited:
    """A view of a file with edits applied, in the order of these arguments. Pass it to `save`.

    Args:
        source: Anything that `open` takes or returns. The last five arguments are those of `open`.
        names: Call tensors by "key", object "path", or "variable" name. The other arguments then use those.
        include: Keep only names in which one of these regular expressions is found.
        exclude: Drop names in which one of these is found.
        use_ema: Give each averaged weight the value of its moving average, and drop the average.
        ema_name: The last part of the averages' names, where the file leaves that in doubt.
        drop_optimizer: Drop optimizer state, metrics' counters and seeds. Moving averages stay.
        replace: New values by name, as a dict or a file. They take the dtypes of the old ones.
        resize: Let those have other shapes.
        transform: Functions from a whole tensor to its new value, by name or else by regular expression.
            Each may be called twice.
        layout: "torch" or "flax": the weights alone, with that framework's names and axes.
        kinds: For `layout`, what the weights that match each pattern are, where the file does not say.
            Without it, "sequential" marks the Keras models that are sequential or functional.
        forget_bias: For `layout`, that of TF1's LSTM cells, where no graph records it.
        rename: Regular expressions and their replacements, applied in turn as by `re.sub`; or a function.
        add: More tensors: a dict, a file, or a list of those.
        cast: The new dtype of every float tensor. A value that would overflow is an error when it is read.
    """
    ema_names = _ema_names(ema_name, use_ema)
    if resize and replace is None:
        raise InvalidArgumentError("--resize (resize=True) applies only with --values-from (replace=).")
    sequential = _sequential(kinds) if kinds and layout is None else []
    if forget_bias is not None and layout is None:
        raise InvalidArgumentError("--forget-bias (forget_bias=) applies only with --layout (layout=).")
    target = None if cast is None else cast_target(cast)
    opened: list[TensorFile] = []

    def as_file(given: api.Openable) -> TensorFile:
        file = api.as_file(given, Options(verify, constants, padding, dequantize), storage_options)
        if not isinstance(given, Mapping):
            opened.append(file)
        return file

    try:
        draft = _filtered(as_file(source), names, include, exclude)
        draft.sequential = sequential
        if use_ema or drop_optimizer or replace is not None or transform:
            draft.source.roles.require_evidence()
        _end_training(draft, use_ema, ema_names, drop_optimizer)
        if replace is not None:
            values = as_file(replace)
            untyped = _untyped(replace)
            if isinstance(replace, TensorFile) or not isinstance(replace, Mapping):
                naming = "variable" if names == "key" and _shares_no_key(values, draft.source) else names
                values = Edited(_other_file(values, naming, use_ema, ema_names, drop_optimizer))
            new_values.replace_values(draft, values, resize, untyped)
            draft.restores_by_key = not rename
        if transform:
            new_values.transform_values(draft, transform)
        if layout is None:
            new_values.require_fitting_state(draft)
            new_values.require_no_hidden_averages(draft)
        else:
            draft = _laid_out(draft, layout, kinds, forget_bias)
        draft.names = renamed(draft.source, draft.names, rename)
        for given in _listed(add):
            other = _other_file(as_file(given), names, use_ema, ema_names, drop_optimizer)
            new_values.add_tensors(draft, Edited(other))
            draft.notes += [f"{other.source.path or 'The added tensors'}: {note}" for note in other.notes]
        if target is not None:
            _cast(draft, target)
    except BaseException:
        for file in opened:
            file.close()
        raise
    draft.opened = opened
    return Edited(draft)


def _ema_names(given: str | Iterable[str] | None, use_ema: bool) -> list[str]:
    if given is None:
        return []
    names: list[Any] = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise InvalidTypeError("give ema_name as a str, or a list of them.")
    if names and not use_ema:
        raise InvalidArgumentError("--ema-name (ema_name=) applies only with --use-ema (use_ema=True).")
    return names


def _sequential(kinds: Mapping[str, str]) -> list[re.Pattern[str]]:
    if not isinstance(kinds, Mapping) or any(kind != "sequential" for kind in kinds.values()):
        raise InvalidArgumentError(
            "--kind (kinds=) applies only with --layout (layout=), but for the kind 'sequential'."
        )
    return compile_patterns(list(kinds))


def _listed(given: api.Openable | list[api.Openable] | None) -> list[api.Openable]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _untyped(values: api.Openable) -> set[str]:
    if isinstance(values, TensorFile) or not isinstance(values, Mapping):
        return set()
    return {name for name, value in values.items() if not hasattr(value, "dtype")}


def _filtered(file: TensorFile, naming: Naming, include: Patterns, exclude: Patterns) -> Draft:
    # Each is used twice.
    include = list(include) if isinstance(include, Iterator) else include
    exclude = list(exclude) if isinstance(exclude, Iterator) else exclude
    names = select(file, naming, include, exclude)
    if naming != "key":
        file.provenance().original.require_labels()
    spared = lost_by_key(file, names, include, exclude) if naming == "key" else []
    if spared:
        names = {key: key for key in sorted([*names, *spared])}
    for key in file.index_names:
        names.pop(key, None)
    if not include and not exclude:
        file.specs()  # All at once is quicker. With filters, a damaged entry can still be left out.
    draft = Draft(file, names, {key: borrowed(file, key) for key in names})
    if spared:
        draft.notes.append(
            "Kept weights that are keyed under another object, as Keras 3 keys them under its optimizer, and "
            f"whose own paths pass the filters: {some(spared)}. To filter by those, use --names path."
        )
    return draft


def _end_training(draft: Draft, use_ema: bool, ema_names: list[str], drop_optimizer: bool) -> None:
    file = draft.source
    if use_ema:
        training_state.use_averages(draft, ema_names, file.keys() - draft.names.keys())
    if drop_optimizer:
        training_state.drop_training_state(draft)
    if not draft.names and len(file) > len(file.index_names):
        raise InvalidArgumentError("the edits leave no tensors.", path=file.path)


def _other_file(
    file: TensorFile, naming: Naming, use_ema: bool, ema_names: list[str], drop_optimizer: bool
) -> Draft:
    """A file that gives values or tensors, named and trimmed as the source is."""
    other = _filtered(file, naming, (), ())
    if use_ema or drop_optimizer:
        file.roles.require_evidence()
    if use_ema:
        training_state.use_any_averages(other, ema_names)
    if drop_optimizer:
        training_state.drop_training_state(other)
    return other


def _shares_no_key(file: TensorFile, source: TensorFile) -> bool:
    return not any(key in source for key in file if key not in file.index_names)


def _laid_out(draft: Draft, layout: str, kinds: Mapping[str, str] | None, forget_bias: float | None) -> Draft:
    """A draft of a new file, as one weight may give several tensors, and several one."""
    relayout: Callable[..., Mapping[str, Derived]] = import_module("tfless.porting.layout").relayout
    values = Edited(dataclasses.replace(draft, names={key: key for key in draft.names}))
    notes = [*draft.source.notes(), *draft.notes]
    tensors = relayout(draft.source, draft.names, layout, kinds, values, forget_bias, notes)
    file = DerivedFile(draft.source.path, tensors)
    file.metadata = {**draft.source.metadata, "format": "flax" if layout == "flax" else "pt"}
    laid_out = _filtered(file, "key", (), ())
    laid_out.notes = notes
    laid_out.before_layout = draft
    return laid_out


def _cast(draft: Draft, target: DType) -> None:
    caster = _Caster(target, draft.source.path)
    spared = []
    for key, name in draft.names.items():
        tensor = draft.tensors[key]
        if not tensor.spec.shape and caster.must_spare(tensor, Input(draft.source, key)):
            spared.append(name)
        else:
            draft.tensors[key] = caster.cast(name, tensor)
    for name, tensor in draft.added.items():
        if not tensor.spec.shape and caster.must_spare(tensor, draft.added_from[name]):
            spared.append(name)
        else:
            draft.added[name] = caster.cast(name, tensor)
    if spared:
        draft.notes.append(f"The cast left alone the scalars that steer training: {some(spared)}.")


class _Caster:
    def __init__(self, target: DType, path: str) -> None:
        self._target = target
        self._path = path
        self._bulk = BulkCast(target, path)
        self._spec_for = cache(partial(make_spec, target))

    def must_spare(self, scalar: Derived, origin: Input) -> bool:
        """A decay rate of 0.999 is 1.0 in bfloat16, and a loss scale is past float16's range."""
        dtype = scalar.spec.dtype
        is_narrowed = dtype.is_floating and dtype is not self._target and self._target.size <= dtype.size
        if not is_narrowed:
            return False
        origin.file.roles.require_evidence()
        return origin.file.roles.of(origin.name) in ("optimizer", "bookkeeping")

    def cast(self, name: str, tensor: Derived) -> Derived:
        dtype, shape, _ = tensor.spec
        if not dtype.is_floating or dtype is self._target:
            return tensor
        inputs = tensor.inputs
        # A new value that would be cast twice is rounded only once.
        if tensor.compute is not None and not isinstance(tensor.compute, BulkCast):
            inputs = [Input(DerivedFile(self._path, {name: tensor}), name)]
        return Derived(self._spec_for(shape), inputs, self._bulk)
