"""Tensors as read-only views of a mapped file."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfless.errors import Error
from tfless.storage.source import BytesSource, Source
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.crc import crc32c
from tfless.tensors.pieces import Array, Piece
from tfless.tensors.readable import Readable
from tfless.tensors.runs import TINY_PIECE


def map_tensors(file: Readable, names: Sequence[str]) -> dict[str, Array]:
    """Verified views of those of `names` that are stored whole as native elements."""
    checks = PendingChecks()
    maps: dict[Source, BytesSource | None] = {}
    views = {}
    for name, simple in zip(names, file.simple_pieces(names), strict=True):
        if simple:
            source, offset, crc, spec = simple
            span = None
        else:
            spec, pieces = file.layout(name)
            if len(pieces) != 1 or not pieces[0].is_whole() or pieces[0].decoder:
                continue
            source, offset, crc, span = pieces[0].source, pieces[0].offset, pieces[0].crc, pieces[0].span
        try:
            source.require(offset + spec.nbytes)
        except Error as error:
            raise file.explain(error.about(tensor=name)) from None
        if source not in maps:
            memory = source.map()
            maps[source] = None if memory is None else BytesSource(memory, source.name)
        mapped = maps[source]
        if mapped is None:
            continue
        data = mapped.map()[offset : offset + spec.nbytes]
        # Unlike np.ndarray, np.frombuffer keeps the map from being closed under the array.
        views[name] = np.frombuffer(data, spec.dtype.numpy).reshape(spec.shape)
        if crc is None or not file.verifies:
            continue
        is_tiny = span is None and spec.nbytes < TINY_PIECE  # Too small to repay an account.
        if not is_tiny or crc32c(data, 0) != crc:
            checks.account(Piece(mapped, offset, spec.nbytes, crc, span), name, file.explain)
    checks.settle()
    if not file.has_checksums:
        file.require_unchanged(maps)
    return views
