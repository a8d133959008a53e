"""Decoding a part of a large string tensor. As Python objects, short strings take six times their bytes."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from tfless.dtypes import DType
from tfless.storage.source import Source
from tfless.tensors.pieces import Array, Decoder, Region, Shape

Stretch = TypeVar("Stretch")
# A format keeps the decoder of a tensor that is larger than this from one read to the next.
KEPT_FROM_BYTES = 1 << 20


class Run(NamedTuple, Generic[Stretch]):
    """Consecutive strings, and what their decoder needs to find them."""

    length: int
    stretch: Stretch


class SeekingDecoder(Decoder, Generic[Stretch]):
    """Surveys its tensor once, and from then on decodes only the runs of strings that a region meets."""

    can_seek = True
    _surveyed: list[Run[Stretch]] | None = None

    @abstractmethod
    def _survey(self, stored: Source, count: int, verify: bool) -> Iterator[Run[Stretch]]:
        """Runs of a few megabytes that hold exactly `count` strings. Raises what `decode` would."""

    @abstractmethod
    def _decode_run(self, stored: Source, stretch: Stretch) -> Array: ...

    def decode_region(
        self, stored: Source, dtype: DType, shape: Shape, region: Region, verify: bool
    ) -> Array:
        import numpy as np

        if self._surveyed is None or stored.has_changed():
            self._surveyed = list(self._survey(stored, math.prod(shape), verify))
        wanted = np.zeros((), np.int64)
        for size, axis in zip(shape, region, strict=True):
            wanted = np.add.outer(wanted * size, np.arange(axis.start, axis.stop, axis.step))
        positions = wanted.reshape(-1)
        result = np.empty(len(positions), object)
        first = 0
        for run in self._surveyed:
            start, end = positions.searchsorted([first, first + run.length])
            if start < end:
                result[start:end] = self._decode_run(stored, run.stretch)[positions[start:end] - first]
            first += run.length
        return result.reshape(wanted.shape)
