"""What V1 and V2 share in joining a partitioned tensor's slices, some of which may be elsewhere or unsaved.

A TF1 optimizer that is made inside a variable scope saves each part of a partitioned variable's slot under
a name of its own, with the whole variable's shape: `model/emb/rt_0/Adam`, `model/emb/rt_1/Adam`. TensorFlow
restores each one's slice, so nothing is lost. Each of those names reads as the whole slot.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from tfless.errors import DataLossError, Error
from tfless.formats.checkpoint.slices import Slice, find_gaps
from tfless.tensors.checksums import require_damage
from tfless.tensors.pieces import Piece, Region, Spec
from tfless.tensors.stored import StoredFile
from tfless.tensors.tiles import Tiles, describe

# After the variable's name comes the end of its part's name, as long as the scope, and then the slot's.
_PART_END = re.compile(r"/(?:part_|art_|rt_|t_|_)?\d+(?=/)")
_DEEPEST_SCOPE = 64


class _Slot(NamedTuple):
    variable: str
    slot: str
    name_length: int  # Tells apart the slots of optimizers in different scopes.


class SlicedFile(StoredFile):
    """A checkpoint gives the four abstract methods, and calls `_join`."""

    def gaps(self) -> Mapping[str, str]:
        found = {}
        for name in self._partitioned_names():
            try:
                if gaps := self._gaps_of(name):
                    found[name] = describe(gaps)
            except Error as error:  # Damage of another kind, which reading or verifying it reports.
                require_damage(error)
        return found

    def stored_slices(self, name: str) -> Sequence[Region]:
        if name not in self._partitioned:
            return ()
        shape = self._stated_spec(name).shape
        slices = self._slices(name)
        if len(slices) == 1 and slices[0].shape == shape:
            return ()
        return [part.region() for part in slices]

    @abstractmethod
    def _partitioned_names(self) -> Iterable[str]:
        """At least the tensors that are stored as slices smaller than themselves."""

    @abstractmethod
    def _slices(self, name: str) -> Sequence[Slice]:
        """Those that are listed under this name."""

    @abstractmethod
    def _slice_pieces(self, name: str, spec: Spec, slices: Sequence[Slice]) -> list[Piece]:
        """A piece for each of them."""

    def _join(self, name: str, spec: Spec) -> Tiles:
        slices = self._slices(name)
        gaps = find_gaps(spec.shape, slices)
        if gaps and (slot := self._slot_of(name)) and slot in self._whole_slots:
            if slot not in self._joined_slots:
                parts = [self._slice_pieces(it, spec, self._slices(it)) for it in self._whole_slots[slot]]
                self._joined_slots[slot] = Tiles(chain.from_iterable(parts))
            return self._joined_slots[slot]
        tiles = Tiles(self._slice_pieces(name, spec, slices))
        tiles.gaps = gaps
        return tiles

    def _gaps_of(self, name: str) -> Sequence[Region]:
        gaps = find_gaps(self._stated_spec(name).shape, self._slices(name))
        if gaps and self._slot_of(name) in self._whole_slots:
            return ()
        return gaps

    def _slot_of(self, name: str) -> _Slot | None:
        """The variable is the longest partitioned tensor's name that leads this one."""
        part_ends = list(_PART_END.finditer(name))
        if not part_ends:
            return None
        part_end = part_ends[-1]
        variable = name[: part_end.start()]
        for _ in range(_DEEPEST_SCOPE):
            if variable in self._partitioned:
                return _Slot(variable, name[part_end.end() :], len(name))
            variable = variable.rpartition("/")[0]
        return None

    @cached_property
    def _joined_slots(self) -> dict[_Slot, Tiles]:
        return {}

    @cached_property
    def _partitioned(self) -> set[str]:
        return set(self._partitioned_names())

    @cached_property
    def _whole_slots(self) -> dict[_Slot, list[str]]:
        """The slots whose parts fill their variable's shape exactly, each with the names of those parts."""
        parts: dict[_Slot, list[str]] = defaultdict(list)
        for name in sorted(self._partitioned):
            if slot := self._slot_of(name):
                parts[slot].append(name)
        return {slot: names for slot, names in parts.items() if self._is_whole(slot, names)}

    def _is_whole(self, slot: _Slot, names: Sequence[str]) -> bool:
        try:
            specs = {self._stated_spec(name) for name in names}
            shape = self._stated_spec(slot.variable).shape
            if len(specs) != 1 or specs.pop().shape != shape:
                return False
            return not find_gaps(shape, [part for name in names for part in self._slices(name)])
        except DataLossError:
            return False

    @abstractmethod
    def _stated_spec(self, name: str) -> Spec:
        """Its dtype and shape, without the stored size of strings, which takes a join to find."""
