"""Finding the few pieces that a region meets among a partitioned tensor's thousands."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from tfless.tensors.pieces import Array, Piece, Region

_FEW = 16


class Tiles(list[Piece]):
    """A tensor's pieces, each with its `start` and `shape`. A format keeps this from one read to the next."""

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
