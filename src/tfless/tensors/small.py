"""Small pieces: fetched in merged runs, checked, and copied out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfless.errors import Error, TruncatedError
from tfless.storage.source import BytesSource, Source
from tfless.tensors.checksums import Account, Checked, mismatch
from tfless.tensors.crc import crc_function
from tfless.tensors.memory import PADDING
from tfless.tensors.pieces import Array, Piece
from tfless.tensors.runs import Run, Wanted


class Group(NamedTuple):
    """Small pieces that can be fetched together. With an `account`, its one checksum covers them all."""

    source: Source
    is_zip: bool = False
    account: Account | None = None


class SmallPieces:
    """Those of one call. A piece is known by its position in the call's `names` and `results`."""

    def __init__(self, names: Sequence[str], results: list[Any], verifies: bool) -> None:
        # A member is (start, end, CRC of that range, offset of the values, position). The collector ignores
        # a plain tuple of numbers; with named ones it triples the time of a large call.
        self.groups: dict[Group, list[Wanted]] = defaultdict(list)
        self.specs: list[Any] = [None] * len(names)
        self.encoded: dict[int, Piece] = {}
        self._names = names
        self._results = results
        self._verifies = verifies

    def read(self, runs: Iterable[tuple[Group, Run]]) -> None:
        results, specs, encoded, ndarray = self._results, self.specs, self.encoded, np.ndarray
        for group, run in runs:
            buffer = bytearray(PADDING + run.end - run.start)
            data = memoryview(buffer)[PADDING:]
            self._fetch(run, data)
            if group.account:
                crc = crc_function(group.is_zip)(data, 0)
                group.account.parts.append(Checked(run.start, run.end, crc))
            elif self._verifies:
                for start, end, _, _, position in run.failing(data, group.is_zip):
                    raise mismatch(run.source, start, end - start).about(tensor=self._names[position])
            shift = PADDING - run.start
            for _, _, _, offset, position in run.members:
                if position in encoded:
                    results[position] = self._decode(position, data[offset - run.start :])
                else:
                    # Slicing a bytearray copies in half the time that NumPy takes.
                    dtype, shape, size = specs[position]
                    offset += shift
                    results[position] = ndarray(shape, dtype.numpy, buffer[offset : offset + size])

    def _decode(self, position: int, data: memoryview) -> Array:
        piece, spec = self.encoded[position], self.specs[position]
        assert piece.decoder
        stored = BytesSource(data[: piece.size], piece.source.name)
        try:
            return piece.decoder.decode(stored, spec.dtype, spec.shape, self._verifies)
        except Error as error:
            raise error.about(path=piece.source.name, tensor=self._names[position]) from None

    def _fetch(self, run: Run, data: memoryview) -> None:
        try:
            run.source.read_into(run.start, data)
        except Error as error:
            # A file that was cut while it was open still reports its old size.
            reached = min(run.source.size, run.end - 1) if isinstance(error, TruncatedError) else 0
            positions = [position for _, end, _, _, position in run.members if end > reached]
            raise error.about(tensor=self._names[positions[0]] if positions else None) from None
