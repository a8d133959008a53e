"""A view of a file with some tensors replaced or added. All that the file knows of the others still holds."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from tfless.tensors.derived import Derived, DerivedFile, borrowed
from tfless.tensors.file import Description, Followup, Label, Provenance, TensorFile
from tfless.tensors.pieces import Region
from tfless.tensors.roles import Roles

if TYPE_CHECKING:
    from tfless.tensors.layers import Layer
    from tfless.tensors.scales import Quantization


class Overlay(DerivedFile):
    def __init__(self, source: TensorFile, tensors: Mapping[str, Derived]) -> None:
        others = {name: borrowed(source, name) for name in source.names if name not in tensors}
        super().__init__(source.path, {**others, **tensors})
        self.source = source
        self.format = source.format
        self.location = source.location
        self.metadata = source.metadata
        self.holds_objects = source.holds_objects

    @property
    def index_names(self) -> Collection[str]:
        return self.source.index_names

    @cached_property
    def roles(self) -> Roles:
        return self.source.roles

    def labels(self) -> Mapping[str, Label]:
        return self.source.labels()

    def layers(self) -> Sequence[Layer]:
        return self.source.layers()

    def describe(self) -> Description | None:
        return self.source.describe()

    def provenance(self) -> Provenance:
        return self.source.provenance()

    def origin(self, name: str) -> str:
        return self.source.origin(name) if name in self.source else ""

    def quantization(self, name: str) -> Quantization | None:
        return self.source.quantization(name) if name in self.source else None

    def gaps(self) -> Mapping[str, str]:
        return self.source.gaps()

    def stored_slices(self, name: str) -> Sequence[Region]:
        return self.source.stored_slices(name) if name in self.source else ()

    def notes(self) -> list[str]:
        return self.source.notes()

    def restore_notes(self) -> list[str]:
        return self.source.restore_notes()

    def follow_edit(self, kept: Mapping[str, str], altered: Collection[str]) -> Followup:
        return self.source.follow_edit(kept, altered)
