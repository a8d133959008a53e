"""The view that an edit gives, and how what its source knows follows the tensors."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from tfless.errors import InvalidArgumentError
from tfless.tensors.derived import Derived, DerivedFile, Input
from tfless.tensors.file import Followup, Label, Provenance, TensorFile
from tfless.tensors.pieces import Array
from tfless.tensors.roles import Roles
from tfless.tensors.units import some

if TYPE_CHECKING:
    from tfless.tensors.layers import Layer
    from tfless.tensors.scales import Quantization


@dataclass
class Draft:
    """An edit in the making. Its steps change it in turn. Keys are the source's."""

    source: TensorFile
    names: dict[str, str]  # What each tensor that is kept is called.
    tensors: dict[str, Derived]  # By key.
    how: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # For a dry run.
    notes: list[str] = field(default_factory=list)
    rewritten: set[str] = field(default_factory=set)  # Given new values, by the user.
    quantized_as: dict[str, Input] = field(default_factory=dict)  # Where not as in the source.
    added: dict[str, Derived] = field(default_factory=dict)  # By name, as are `added_from`.
    added_from: dict[str, Input] = field(default_factory=dict)
    restores_by_key: bool = False  # Whether the names only served to find the tensors.
    needed_to_restore: dict[str, Derived] = field(default_factory=dict)  # Dropped from exports only.
    used_averages: dict[str, str] = field(default_factory=dict)  # Swapped in and dropped; and their weights.
    sequential: Sequence[re.Pattern[str]] = ()  # For the names of Keras models that are not subclassed.
    opened: list[TensorFile] = field(default_factory=list)  # To close with the view.
    before_layout: Draft | None = None  # If there is one, `source` was computed from it.

    def drop(self, keys: Collection[str]) -> None:
        for key in keys:
            self.names.pop(key, None)
            self.tensors.pop(key, None)


def require_unquantized(file: TensorFile, name: str) -> None:
    if file.quantization(name) is not None:
        raise InvalidArgumentError(
            "it is quantized, so its stored integers are not its values. Add --dequantize (dequantize=True).",
            path=file.path,
            tensor=name,
        )


class Edited(DerivedFile):
    """The result of `edit`. `kept` maps the source's names to the view's."""

    format = "edited view"

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.source = source = draft.source
        self.kept = draft.names | {name: name for name in source.index_names}
        tensors = {name: draft.tensors[key] for key, name in draft.names.items()} | draft.added
        # The indexes are made only for a target that holds them, so a damaged one hinders no other export.
        self._indexes = _Indexes(source, self.kept, draft.tensors)
        for name in source.index_names:
            tensors[name] = Derived(source.spec(name), (), partial(self._indexes.array, name))
        super().__init__(source.path, tensors)
        self.metadata = source.metadata
        # For the writer of Keras files.
        self.has_new_values: bool = bool(draft.rewritten)
        self.sequential: Sequence[re.Pattern[str]] = draft.sequential
        if isinstance(source, Edited):
            self.has_new_values |= source.has_new_values
            self.sequential = [*source.sequential, *draft.sequential]

    @property
    def index_names(self) -> Collection[str]:
        return self.source.index_names

    def restorable(self) -> Edited:
        return self._restorable or self

    @cached_property
    def _restorable(self) -> Edited | None:
        draft = self.draft
        is_renamed = draft.restores_by_key and any(key != name for key, name in draft.names.items())
        if not is_renamed and not draft.needed_to_restore:
            return None
        names = {key: key for key in draft.names} if is_renamed else dict(draft.names)
        names |= {key: key for key in draft.needed_to_restore}
        if clashes := sorted(draft.added.keys() & names.values()):
            reason = f"the added tensors have the keys of the source's own: {some(clashes)}."
            raise InvalidArgumentError(reason, path=self.path)
        tensors = draft.tensors | draft.needed_to_restore
        return Edited(replace(draft, names=names, tensors=tensors, needed_to_restore={}, opened=[]))

    def notes(self) -> list[str]:
        return [*self.source.notes(), *self.draft.notes]

    def restore_notes(self) -> list[str]:
        notes = list(self._indexes.followup.notes)
        if self.draft.added and self.index_names:
            notes.append(
                f"A TF2 restore finds only the source's objects, so it ignores {some(self.draft.added)}. "
                "They can be read by key."
            )
        return notes

    def follow_edit(self, kept: Mapping[str, str], altered: Collection[str]) -> Followup:
        both = {key: kept[name] for key, name in self.kept.items() if name in kept}
        either = self._indexes.altered() | {key for key in both if self.kept[key] in altered}
        return self.source.follow_edit(both, either)

    @cached_property
    def roles(self) -> Roles:
        roles = self.source.roles.renamed(self.kept)
        names_by_file: dict[TensorFile, dict[str, str]] = defaultdict(dict)
        for name, origin in self.draft.added_from.items():
            names_by_file[origin.file][origin.name] = name
        for file, names in names_by_file.items():
            roles.update(file.roles.renamed(names))
        return roles

    def provenance(self) -> Provenance:
        original, keys = self.source.provenance()
        return Provenance(original, {name: keys[key] for key, name in self.kept.items() if key in keys})

    def labels(self) -> Mapping[str, Label]:
        return {self.kept[key]: label for key, label in self.source.labels().items() if key in self.kept}

    def layers(self) -> Sequence[Layer]:
        layers = []
        for layer in self.source.layers():
            weights = {own: self.kept[key] for own, key in layer.weights.items() if key in self.kept}
            layers.append(layer._replace(weights=weights))
        return tuple(layers)

    def quantization(self, name: str) -> Quantization | None:
        key = self._keys.get(name)
        if key is not None and key not in self.draft.quantized_as:
            return self.source.quantization(key)
        origin = self.draft.added_from[name] if key is None else self.draft.quantized_as[key]
        return origin.file.quantization(origin.name)

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {name: key for key, name in self.kept.items()}

    def release(self) -> None:
        super().release()
        self.source.release()

    def close(self) -> None:
        super().close()
        for file in self.draft.opened:
            file.close()


class _Indexes:
    """The source's index tensors as they must be after an edit."""

    def __init__(self, source: TensorFile, kept: Mapping[str, str], tensors: Mapping[str, Derived]) -> None:
        self._source = source
        self._kept = kept
        self._tensors = tensors

    def altered(self) -> set[str]:
        """The keys whose dtype or shape changed."""
        altered = set()
        for key, tensor in self._tensors.items():
            old = self._source.spec(key)
            if tensor.spec.dtype is not old.dtype or tensor.spec.shape != old.shape:
                altered.add(key)
        return altered

    @cached_property
    def followup(self) -> Followup:
        return self._source.follow_edit(self._kept, self.altered() if self._source.index_names else ())

    def array(self, name: str) -> Array:
        return np.array(self.followup.indexes[name], object)
