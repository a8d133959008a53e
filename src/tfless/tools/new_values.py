"""Edits that bring new values: replacing, transforming and adding tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tfless.dtypes import DType
from tfless.errors import Error, InvalidArgumentError, InvalidTypeError, did_you_mean
from tfless.tensors.derived import Derived, DerivedFile, Input, borrowed, same_regions
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Array, Spec, make_spec
from tfless.tensors.units import some
from tfless.tensors.views import ArrayFile, as_tensor
from tfless.tools.cast import BulkCast
from tfless.tools.edited import Draft, require_unquantized
from tfless.tools.namesakes import described, true_pairs
from tfless.tools.naming import compile_patterns, matching, readable_names

Transforms = Mapping[str, Callable[[Array], Any]]

_KEPT_TRANSFORM_BYTES = 64 << 20


def replace_values(draft: Draft, values: TensorFile, resize: bool, untyped: Collection[str]) -> None:
    """`untyped` are the names whose values were Python numbers, which have no dtype to disagree with."""
    given = _keys_of(draft, values)
    casts: dict[DType, BulkCast] = {}
    for key, name in given.items():
        old, new = draft.source.spec(key), values.spec(name)
        draft.how[key].append("new values")
        if new.shape != old.shape:
            if not resize:
                raise _other_shape(draft, key, old, new)
            draft.how[key].append(f"shape {list(old.shape)} to {list(new.shape)}")
        tensor = borrowed(values, name)
        is_widened = _follow_quantization(draft, key, Input(values, name))
        if new.dtype is not old.dtype and not is_widened:
            compute = _conversion(draft, key, new.dtype, name in untyped, casts)
            regions = None if isinstance(compute, BulkCast) else partial(same_regions, 1)
            tensor = Derived(make_spec(old.dtype, new.shape), tensor.inputs, compute, regions)
            if name not in untyped:
                draft.how[key].append(f"given as {new.dtype.name} and cast to {old.dtype.name}")
        draft.tensors[key] = tensor
    draft.rewritten.update(given)
    if given:
        _replace_averages(draft, given.keys())


def _keys_of(draft: Draft, values: TensorFile) -> dict[str, str]:
    """The key of each name. One that the edit does not use may be a key, a variable's name or a path."""
    indexes = {*draft.source.index_names, *values.index_names}
    names = [name for name in values if name not in indexes]
    keys = {name: key for key, name in draft.names.items()}
    if not keys.keys() >= set(names):
        for naming in ("key", "variable", "path"):
            keys = {name: key for key, name in readable_names(draft.source, naming).items()} | keys
        keys = _average_keys(draft, values, keys) | keys
    given: dict[str, str] = {}
    unused = []
    for name in names:
        if keys.get(name) not in draft.names and values.roles.of(name) in ("bookkeeping", "ema"):
            unused.append(name)
            continue
        if name not in keys:
            reason = f"there is no such tensor to change.{did_you_mean(name, keys)} To add one, use --add."
            raise InvalidArgumentError(reason, path=draft.source.path, tensor=name)
        if keys[name] not in draft.names:
            reason = "it is given a new value, but another edit drops it. Leave it out of the new values."
            raise InvalidArgumentError(reason, path=draft.source.path, tensor=name)
        if given.setdefault(keys[name], name) != name:
            reason = f"it is given new values twice, as {given[keys[name]]!r} and as {name!r}."
            raise InvalidArgumentError(reason, path=draft.source.path, tensor=keys[name])
    if unused:
        draft.notes.append(f"Not used, as the result has no such averages or bookkeeping: {some(unused)}.")
    return given


def _average_keys(draft: Draft, values: TensorFile, keys: Mapping[str, str]) -> dict[str, str]:
    """Each Keras has its own names for moving averages, so these are matched by their weights."""
    own = defaultdict(list)
    for average, weight in draft.source.roles.averages.items():
        own[weight].append(average)
    matched = {}
    for name, weight in values.roles.averages.items():
        fitting = own.get(keys.get(weight, ""), [])
        if len(fitting) == 1:
            matched[name] = fitting[0]
    return matched


def _other_shape(draft: Draft, key: str, old: Spec, new: Spec) -> Error:
    hint = " Is it transposed?" if sorted(new.shape) == sorted(old.shape) else ""
    owners = draft.source.roles.slots
    slots = [name for slot, name in draft.names.items() if owners.get(slot) == key]
    then = f" Its slots must then be replaced or dropped too: {some(slots)}." if slots else ""
    return InvalidArgumentError(
        f"its shape is {list(old.shape)}, but its new value's is {list(new.shape)}.{hint} To change the "
        f"shape, add --resize (resize=True).{then}",
        path=draft.source.path,
        tensor=draft.names[key],
    )


def _follow_quantization(draft: Draft, key: str, value: Input) -> bool:
    """Record what the new integers stand for. Returns whether floats take the place of integers."""
    old, new = draft.source.spec(key), value.file.spec(value.name)
    if old.dtype.is_floating or draft.source.quantization(key) is None:
        require_unquantized(value.file, value.name)
        return False
    if new.dtype.is_floating or value.file.quantization(value.name) is not None:
        draft.quantized_as[key] = value
        return True
    if (new.dtype, new.shape) != (old.dtype, old.shape):
        require_unquantized(draft.source, key)
    return False


def _conversion(
    draft: Draft, key: str, given: DType, is_untyped: bool, casts: dict[DType, BulkCast]
) -> BulkCast | Callable[[Array], Array]:
    wanted = draft.source.spec(key).dtype
    if wanted.is_floating and (given.is_floating or (is_untyped and given.is_integer)):
        advice = "A new value takes the dtype of the one that it replaces."
        return casts.setdefault(wanted, BulkCast(wanted, draft.source.path, advice))
    if wanted.kind in "iuq" and given.kind in "iuq":
        return partial(_same_integers, wanted)
    if wanted.is_complex and (given.is_complex or (is_untyped and given.is_numeric)):
        return partial(_finite_complex, wanted)
    raise InvalidArgumentError(
        f"it is {wanted.name}, but its new value is {given.name}. Convert the value first; to change the "
        "tensor's dtype, use `transform`.",
        path=draft.source.path,
        tensor=draft.names[key],
    )


def _same_integers(dtype: DType, array: Array) -> Array:
    result = array.astype(dtype.numpy)
    if not np.array_equal(result.astype(array.dtype), array) or ((result < 0) != (array < 0)).any():
        raise InvalidArgumentError(f"its new values do not all fit its dtype, {dtype.name}.")
    return result


def _finite_complex(dtype: DType, array: Array) -> Array:
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype.numpy)
    except FloatingPointError:
        raise InvalidArgumentError(f"its new values do not all fit its dtype, {dtype.name}.") from None


def _followers(draft: Draft, changed: Collection[str]) -> dict[str, str]:
    """The moving averages that must change with these tensors, and the weight of each.

    Left alone, an average would bring the old value back, with the next --use-ema or at the end of `fit`.
    """
    file, roles = draft.source, draft.source.roles
    shapes = {file.spec(key).shape for key in changed if roles.of(key) == "weight"}
    others = [key for key in draft.names if key not in changed and roles.of(key) == "ema"]
    averages = [key for key in others if file.spec(key).shape in shapes]
    pairs = true_pairs(file, averages)
    return {key: weight for key in averages if (weight := pairs.get(key)) and weight in changed}


def _replace_averages(draft: Draft, given: Collection[str]) -> None:
    file = draft.source
    followers = _followers(draft, given)
    for key, weight in followers.items():
        dtype = file.spec(key).dtype
        tensor = draft.tensors[weight]
        if tensor.spec.dtype is not dtype:
            tensor = Derived(make_spec(dtype, tensor.spec.shape), tensor.inputs, BulkCast(dtype, file.path))
        draft.tensors[key] = tensor
        draft.how[key].append(f"new values of {draft.names[weight]}")
    draft.rewritten.update(followers)
    if followers:
        names = [draft.names[key] for key in followers]
        draft.notes.append(f"Moving averages took their weights' new values too: {some(names)}.")


def require_no_hidden_averages(draft: Draft) -> None:
    """Refuse if a tensor that keeps its value may be the moving average of a weight that does not."""
    if not draft.rewritten:
        return
    file, roles, changed = draft.source, draft.source.roles, draft.rewritten
    shapes = {file.spec(key).shape for key in changed if roles.of(key) == "weight"}
    kept = [key for key in draft.names if key not in changed and file.spec(key).shape in shapes]
    if unpaired := [key for key in kept if roles.of(key) == "ema" and key not in roles.averages]:
        raise InvalidArgumentError(
            "a changed weight's moving average changes with it, but the file does not show whose these "
            f"are: {described(file, unpaired)}. Give them values, or drop them with --exclude.",
            path=file.path,
        )
    if unmarked := [draft.names[key] for key in kept if key in roles.possible_averages]:
        raise InvalidArgumentError(
            f"the file does not say whether there are moving averages among {some(unmarked)}. If there are, "
            "training would bring the old weights back. Add --drop-optimizer (drop_optimizer=True).",
            path=file.path,
        )
    copies = [key for key in kept if key in roles.lookalikes]
    weights = true_pairs(file, copies)
    if doubtful := [key for key in copies if weights[key] is None or weights[key] in changed]:
        raise InvalidArgumentError(
            "these are named after changed weights, and may be moving averages that would keep the old "
            f"values: {described(file, doubtful)}. Give them values too, drop them with --exclude, or put a "
            "TF1 checkpoint's .meta file beside it.",
            path=file.path,
        )


def transform_values(draft: Draft, transforms: Transforms) -> None:
    """Only a call tells a result's Spec. The first results are kept, and the rest computed again."""
    if not isinstance(transforms, Mapping) or not all(map(callable, transforms.values())):
        raise InvalidTypeError("give transform as {name or pattern: function}.")
    keys = {name: key for key, name in draft.names.items()}
    functions: dict[str, list[Callable[[Array], Any]]] = defaultdict(list)
    for wanted, function in transforms.items():
        if wanted in keys:
            chosen = [keys[wanted]]
        else:
            chosen = matching(draft.source, draft.names, compile_patterns([wanted])[0])
        for key in chosen:
            functions[key].append(function)
    followers = _followers(draft, functions.keys())
    room = _apply_all(draft, functions, _KEPT_TRANSFORM_BYTES)
    # A function that changes a shape may not suit an average, so `require_fitting_state` asks about those.
    alike = {
        average: functions[weight]
        for average, weight in followers.items()
        if draft.tensors[weight].spec.shape == draft.tensors[average].spec.shape
    }
    _apply_all(draft, alike, room)
    if names := [draft.names[key] for key in alike]:
        draft.notes.append(f"Moving averages were transformed as their weights were: {some(names)}.")


def _apply_all(draft: Draft, functions: Mapping[str, Sequence[Callable[[Array], Any]]], room: int) -> int:
    """Keeps up to `room` bytes of results, and returns the room that is left."""
    before = DerivedFile(draft.source.path, {draft.names[key]: draft.tensors[key] for key in functions})
    for key, chain in functions.items():
        name = draft.names[key]
        old = before.spec(name)
        require_unquantized(*(draft.quantized_as.get(key) or Input(draft.source, key)))
        try:
            array, spec = _apply(chain, before[name])
        except Error as error:
            raise error.about(path=before.path, tensor=name) from None
        if old.dtype.is_quantized and array.dtype == old.dtype.numpy:
            spec = spec._replace(dtype=old.dtype)
        room -= spec.nbytes
        if room >= 0:
            draft.tensors[key] = Derived(spec, [Input(ArrayFile({name: array}), name)])
        else:
            draft.tensors[key] = Derived(spec, [Input(before, name)], partial(_apply_to_copy, chain))
        draft.how[key].append("new values")
        if spec.shape != old.shape:
            draft.how[key].append(f"shape {list(old.shape)} to {list(spec.shape)}")
    draft.rewritten.update(functions)
    return room


def _apply(functions: Sequence[Callable[[Array], Any]], array: Array) -> tuple[Array, Spec]:
    for function in functions:
        result = function(array)
        if result is None:
            raise InvalidTypeError("its transform returned None. It must return the new value.")
        array, spec = as_tensor(result)
    return array, spec


def _apply_to_copy(functions: Sequence[Callable[[Array], Any]], array: Array) -> Array:
    return _apply(functions, array.copy())[0]  # A user's function may work in place.


def require_fitting_state(draft: Draft) -> None:
    """Refuse to write a weight in a new shape beside slots or an average in the old one."""
    file = draft.source
    reshaped = {key for key in draft.rewritten if draft.tensors[key].spec.shape != file.spec(key).shape}
    if not reshaped:
        return
    roles = file.roles
    reshaped = {key for key in reshaped if roles.of(key) == "weight" and key not in roles.lookalikes}
    old_shapes = {file.spec(key).shape for key in reshaped} - {()}
    unchanged = [key for key in draft.names if draft.tensors[key].spec.shape == file.spec(key).shape]
    pairs = true_pairs(file, [key for key in unchanged if file.spec(key).shape in old_shapes])
    stale = []
    for key, name in draft.names.items():
        is_state = roles.of(key) in ("optimizer", "ema") or key in roles.lookalikes
        shape = file.spec(key).shape
        if not is_state or draft.tensors[key].spec.shape != shape:
            continue
        weight = roles.slots.get(key) or pairs.get(key)
        if weight is None:
            is_stale = shape in old_shapes and key not in draft.rewritten
        else:
            is_stale = weight in reshaped and (key not in draft.rewritten or shape == file.spec(weight).shape)
        if is_stale:
            stale.append(name)
    if stale:
        weights = sorted(draft.names[key] for key in reshaped)
        raise InvalidArgumentError(
            f"the shape of {some(weights)} changes, but slots or moving averages would keep the old one: "
            f"{some(stale, 20)}. Give them new values too, or drop them with --drop-optimizer, --use-ema or "
            "--exclude.",
            path=file.path,
        )


def add_tensors(draft: Draft, other: TensorFile) -> None:
    """All of `other` but its indexes, which describe no other file."""
    names = [name for name in other if name not in other.index_names]
    taken = {*draft.names.values(), *draft.added, *draft.source.index_names}
    if clashes := [name for name in names if name in taken]:
        raise InvalidArgumentError(
            f"it cannot be added, as these names are taken: {some(clashes)}. Make room with --rename or "
            "--exclude, or replace their values with --values-from.",
            path=other.path or draft.source.path,
        )
    for name in names:
        draft.added[name] = borrowed(other, name)
        draft.added_from[name] = Input(other, name)
