"""Finding the few pieces that a region meets among a partitioned tensor's thousands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

from tfless.errors import DataLossError
from tfless.tensors.pieces import Array, Piece, Region
from tfless.tensors.regions import intersect

_FEW = 16
_DESCRIBED = 3


class Tiles(list[Piece]):
    """A tensor's pieces, each with its `start` and `shape`. A format keeps this from one read to the next."""

    gaps: Sequence[Region] = ()  # What no piece holds, where the tensor was saved only in part.

    def require_stored(self, region: Region | None = None) -> None:
        """Raise if `region`, by default the whole tensor, reaches into a gap."""
        for gap in self.gaps:
            start, shape = tuple(axis.start for axis in gap), tuple(map(len, gap))
            if region is None or intersect(region, start, shape):
                held = sum(math.prod(piece.shape or ()) for piece in self)
                wanted = held + sum(math.prod(map(len, gap)) for gap in self.gaps)
                raise DataLossError(
                    f"its stored slices hold only {held:,} of its {wanted:,} elements, and lack "
                    f"{describe(self.gaps)}. It was saved in part, or a file with the rest is missing. What "
                    "is stored can be read in slices, with `lazy` or `show --slice`."
                )

    def near(self, region: Region) -> Sequence[Piece]:
        """The pieces that reach into the box around `region`."""
        if len(self) <= _FEW or not region:
            return self
        met: Array = True  # type: ignore[assignment]
        for wanted, starts, ends in zip(region, *self._edges, strict=True):
            if not wanted:
                return ()
            met &= (starts <= wanted[-1]) & (ends > wanted[0])
        return [self[index] for index in met.nonzero()[0].tolist()]

    @cached_property
    def _edges(self) -> tuple[Array, Array]:
        """For each axis, where each piece starts and ends."""
        import numpy as np

        starts = np.array([piece.start for piece in self], np.int64)
        ends = starts + np.array([piece.shape for piece in self], np.int64)
        return starts.T.copy(), ends.T.copy()


def describe(regions: Sequence[Region]) -> str:
    """The first few, as "[40:80, 0:4]"."""
    texts = [", ".join(f"{axis.start}:{axis.stop}" for axis in region) for region in regions[:_DESCRIBED]]
    shown = ", ".join(f"[{text}]" for text in texts)
    if len(regions) > _DESCRIBED:
        return f"{shown} and {len(regions) - _DESCRIBED:,} more"
    return shown
