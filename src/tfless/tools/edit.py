"""Edits as a lazy view: nothing is read until the view is, and then it streams."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from tfless import api
from tfless.errors import Error, InvalidArgumentError, InvalidTypeError, did_you_mean
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.file import Followup, Label, Part, Provenance, TensorFile
from tfless.tensors.pieces import Array, Spec, make_spec
from tfless.tensors.roles import Roles
from tfless.tensors.units import some
from tfless.tensors.views import ArrayFile, Borrowed, View, as_tensor, as_tensor_file
from tfless.tools.cast import Cast, cast_target
from tfless.tools.naming import Naming, Patterns, Renames, filtered, lost_by_key, readable_names, renamed

_KEPT_TRANSFORM_BYTES = 64 << 20


def edit(
    source: api.Openable,
    *,
    names: Naming = "key",
    include: Patterns = (),
    exclude: Patterns = (),
    drop_optimizer: bool = False,
    use_ema: bool = False,
    replace: Mapping[str, Any] | None = None,
    transform: Mapping[str, Callable[[Array], Any]] | None = None,
    rename: Renames = (),
    cast: object = None,
    **options: Any,
) -> Edited:
    """A view of a file with edits applied, in the order of these arguments. Pass it to `save`.

    Args:
        source: Anything that `open` takes or returns.
        names: Call a TF2 checkpoint's tensors by "key", object "path", or "variable" name (the path where
            that is not unique). The other arguments then use those names.
        include: Keep only names in which one of these regular expressions is found.
        exclude: Drop names in which one of these is found.
        drop_optimizer: Drop optimizer state. Moving averages stay.
        use_ema: Give each weight the value of its moving average, and drop the average.
        replace: New values by name.
        transform: Functions from a whole tensor to its new value, by name. Each may be called twice.
        rename: Regular expressions and their replacements, applied in turn as by `re.sub`.
        cast: The new dtype of every float tensor. A value that would overflow is an error when it is read.
        options: Those of `open`.
    """
    file = api.as_file(source, **options)
    fixed = file.index_names
    include, exclude = (list(it) if isinstance(it, Iterator) else it for it in (include, exclude))
    kept = filtered(file, readable_names(file, names), include, exclude)
    notes = []
    if names == "key" and (lost := lost_by_key(file, kept, include, exclude)):
        notes.append(
            f"The filters drop weights that are keyed under another object, as Keras 3 keys them under its "
            f"optimizer: {some(lost)}. To keep them, use --drop-optimizer, or filter with --names path."
        )
    kept = {key: name for key, name in kept.items() if key not in fixed}
    stand_ins = _averages(file, kept) if use_ema else {}
    dropped = set(stand_ins.values())
    if drop_optimizer:
        dropped |= (state := {key for key in kept if file.roles.of(key) == "optimizer"})
        notes += [] if state else ["No optimizer state was recognised, so none was dropped."]
    kept = {key: name for key, name in kept.items() if key not in dropped}
    if not kept and len(file) > len(fixed):
        raise InvalidArgumentError("the edits leave no tensors.", path=file.path)

    tensors = {key: _borrow(file, stand_ins.get(key, key)) for key in kept}
    keys = {name: key for key, name in kept.items()}
    replacements = as_tensor_file({} if replace is None else replace)
    for name in replacements:
        if name not in fixed:
            tensors[_key_of(name, keys, file)] = _borrow(replacements, name)
    if transform:
        if not isinstance(transform, Mapping) or not all(map(callable, transform.values())):
            raise InvalidTypeError("give transform as {name: function}.")
        before = View(file.path, {name: tensors[_key_of(name, keys, file)] for name in transform})
        transformed = _Transformed(before, transform)
        tensors |= {keys[name]: _borrow(transformed, name) for name in transform}
    kept = renamed(file, kept, rename)
    if cast is not None:
        target = cast_target(cast)
        for key, tensor in tensors.items():
            if tensor.spec.dtype.is_floating and tensor.spec.dtype is not target:
                spec = make_spec(target, tensor.spec.shape)
                tensors[key] = tensor._replace(spec=spec, convert=Cast(target, file.path, kept[key]))
    return Edited(file, kept, tensors, notes, owns_source=file is not source)


class Edited(View):
    """The result of `edit`. `kept` maps the source's names to the view's."""

    format = "edited view"

    def __init__(
        self,
        source: TensorFile,
        kept: dict[str, str],
        tensors: dict[str, Borrowed],
        notes: list[str],
        owns_source: bool,
    ) -> None:
        self.source = source
        self.kept = kept | {name: name for name in source.index_names}
        self._altered = {key for key, tensor in tensors.items() if tensor.spec[:2] != source.spec(key)[:2]}
        self._owns_source = owns_source
        self._edited = {kept[key]: tensor for key, tensor in tensors.items()}
        self._notes = notes
        # The indexes are read only for a target that holds them, so a damaged one hinders no other export.
        indexes = _Indexes(self)
        super().__init__(
            source.path,
            self._edited | {name: Borrowed(indexes, name, source.spec(name)) for name in source.index_names},
        )
        self.metadata = source.metadata

    @property
    def index_names(self) -> Collection[str]:
        return self.source.index_names

    @cached_property
    def followup(self) -> Followup:
        return self.source.follow_edit(self.kept, self._altered)

    def notes(self) -> list[str]:
        return self._notes

    def restore_notes(self) -> list[str]:
        return self.followup.notes

    def follow_edit(self, kept: Mapping[str, str], altered: Collection[str]) -> Followup:
        both = {key: kept[name] for key, name in self.kept.items() if name in kept}
        return self.source.follow_edit(
            both, {key for key in both if key in self._altered or self.kept[key] in altered}
        )

    @cached_property
    def roles(self) -> Roles:
        kept, others, averages = self.kept, self.source.roles.others, self.source.roles.averages
        return Roles(
            {kept[key]: role for key, role in others.items() if key in kept},
            {kept[key]: kept[weight] for key, weight in averages.items() if key in kept and weight in kept},
        )

    def provenance(self) -> Provenance:
        original, keys = self.source.provenance()
        return Provenance(original, {name: keys[key] for key, name in self.kept.items() if key in keys})

    def labels(self) -> Mapping[str, Label]:
        return {self.kept[key]: label for key, label in self.source.labels().items() if key in self.kept}

    def close(self) -> None:
        super().close()
        if self._owns_source:
            self.source.close()


class _Indexes(TensorFile):
    """The source's index tensors as they must be after an edit."""

    def __init__(self, edited: Edited) -> None:
        super().__init__(edited.source.path)
        self._edited = edited

    def is_splittable(self, name: str) -> bool:
        return False

    def _names(self) -> Iterable[str]:
        return self._edited.index_names

    def _find(self, name: str) -> Spec | None:
        return self._edited.source.spec(name)

    def _read(self, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]:
        return ArrayFile(self._edited.followup.indexes).read(parts)


class _Transformed(TensorFile):
    """Only calling a function tells its result's shape. Small results are kept, large ones computed again."""

    def __init__(self, source: TensorFile, functions: Mapping[str, Callable[[Array], Any]]) -> None:
        super().__init__(source.path)
        self._source = source
        self._functions = functions
        self._specs: dict[str, Spec] = {}
        self._kept: dict[str, Array] = {}
        room = _KEPT_TRANSFORM_BYTES
        for name in functions:
            array, self._specs[name] = self._compute(name)
            if (room := room - self._specs[name].nbytes) >= 0:
                self._kept[name] = array

    def is_splittable(self, name: str) -> bool:
        return False

    def release(self) -> None:
        self._source.release()

    def _names(self) -> Iterable[str]:
        return self._specs

    def _find(self, name: str) -> Spec | None:
        return self._specs.get(name)

    def _compute(self, name: str) -> tuple[Array, Spec]:
        stored = self._source.spec(name).dtype
        try:
            array, spec = as_tensor(self._functions[name](self._source[name]))
        except Error as error:
            raise error.about(path=self.path, tensor=name) from None
        return array, spec._replace(
            dtype=stored
        ) if stored.is_quantized and array.dtype == stored.numpy else spec

    def _read(self, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]:
        results = []
        for name, region in parts:
            array, spec = (self._kept[name], self._specs[name]) if name in self._kept else self._compute(name)
            if spec[:2] != self._specs[name][:2]:
                reason = "its transform gave another dtype or shape the second time."
                raise InvalidArgumentError(reason, path=self.path, tensor=name)
            results += ArrayFile({name: array}).read([(name, region)], None if threaded else checks)
        return results


def _borrow(file: TensorFile, name: str) -> Borrowed:
    return Borrowed(file, name, file.spec(name))


def _key_of(name: str, keys: Mapping[str, str], file: TensorFile) -> str:
    if name not in keys:
        reason = f"there is no such tensor to change.{did_you_mean(name, keys)}"
        raise InvalidArgumentError(reason, path=file.path, tensor=name)
    return keys[name]


def _averages(file: TensorFile, kept: Collection[str]) -> dict[str, str]:
    """Each kept weight's moving average."""
    copies = defaultdict(list)
    for average, weight in file.roles.averages.items():
        if weight in kept:
            copies[weight].append(average)
    if not copies:
        raise InvalidArgumentError("no weight has a moving-average (EMA) copy to use.", path=file.path)
    chosen = {}
    for weight, averages in copies.items():
        fitting = averages if len(averages) == 1 else [average for average in averages if average in kept]
        if len(fitting) != 1:
            reason = f"it has several moving averages: {some(averages)}. Exclude all but one."
            raise InvalidArgumentError(reason, path=file.path, tensor=weight)
        chosen[weight] = fitting[0]
    return chosen
