"""The read engine: pieces in, arrays out.

Small pieces are fetched in merged runs and checked on the spot. Large ones are cut into extents that
threads read straight into the result, entering their CRCs in a ledger.
"""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tfless.errors import Error, ResourceExhaustedError, TruncatedError
from tfless.storage.source import BytesSource, Source, Window
from tfless.tensors.crc import crc32c, crc_function
from tfless.tensors.ledger import Account, Ledger, mismatch
from tfless.tensors.pieces import Array, Piece, Region, Shape, Spec, whole
from tfless.tensors.runs import Run, Wanted, group_runs, run_limit
from tfless.tensors.threads import gather, thread_count
from tfless.tensors.windows import Extent, extents, intersect, take

if TYPE_CHECKING:
    from tfless.tensors.file import Part
    from tfless.tensors.stored import StoredFile

_BIG_ENDIAN_HOST = sys.byteorder == "big"
# Below this mean size, a run's time goes on Python steps, and a second thread would only fight for the GIL.
_TINY_PIECE = 32 << 10
# Each map holds a file descriptor for as long as its arrays live.
MAX_MAPPED_FILES = 256
# Set by a caller that hands large results to a framework which adopts only aligned memory.
alignment = ContextVar("alignment", default=0)


def allocate(spec: Spec, shape: Shape) -> Array:
    try:
        if (boundary := alignment.get()) and not spec.dtype.is_object:
            size = math.prod(shape) * spec.dtype.size
            memory = np.empty(size + boundary, np.uint8)
            return np.ndarray(shape, spec.dtype.numpy, memory, -memory.ctypes.data % boundary)
        return np.empty(shape, spec.dtype.numpy)
    except MemoryError:
        raise ResourceExhaustedError(
            f"an array of shape {list(shape)} does not fit in memory. Read it in slices with `lazy`."
        ) from None


def byte_view(array: Array) -> memoryview:
    """The bytes of a C-contiguous array. ml_dtypes arrays cannot export a buffer themselves."""
    return array.reshape(-1).view(np.uint8).data


def read_parts(file: StoredFile, parts: Sequence[Part], ledger: Ledger, threaded: bool) -> list[Array]:
    plan = _Plan(file, ledger, len(parts))
    plan.add(parts)
    plan.run(threaded)
    return plan.results


def map_tensors(file: StoredFile, names: Sequence[str]) -> dict[str, Array]:
    """Verified, read-only views of those of `names` that are stored whole as native elements."""
    ledger = Ledger()
    maps: dict[Source, BytesSource | None] = {}
    views = {}
    for name in names:
        (dtype, shape, _), pieces = file.layout(name)
        if len(pieces) != 1 or not _is_plain(piece := pieces[0]) or piece.decoder:
            continue
        try:
            piece.source.require(piece.offset + piece.size)
        except Error as error:
            raise file.explain(error.about(tensor=name)) from None
        if piece.source not in maps:
            memory = piece.source.map() if len(maps) < MAX_MAPPED_FILES else None
            maps[piece.source] = None if memory is None else BytesSource(memory, piece.source.name)
        if mapped := maps[piece.source]:
            # Unlike np.ndarray, np.frombuffer keeps the map from being closed under the array.
            data = np.frombuffer(mapped.map(), dtype.numpy, piece.size // dtype.size, piece.offset)
            views[name] = data.reshape(shape)
            if file.verifies and piece.crc is not None:
                ledger.account(Piece(mapped, *piece[1:]), name, file.explain)
    ledger.settle()
    return views


def _is_plain(piece: Piece) -> bool:
    """Whether the piece is the whole tensor, in this machine's order."""
    return (
        piece.shape is None
        and piece.order is None
        and piece.big_endian == _BIG_ENDIAN_HOST
        and piece.size > 0
    )


class _Plan:
    """The work for one call: gathered first, so that it can be merged, split and shared out."""

    def __init__(self, file: StoredFile, ledger: Ledger, count: int) -> None:
        self.results: list[Any] = [None] * count
        self._file = file
        self._ledger = ledger
        # Members are (start, end, piece, tensor name, spec, index in the results).
        self._small: dict[Source, list[Wanted]] = defaultdict(list)
        self._large: list[tuple[str, Spec, Piece, Region, Array]] = []
        self._tasks: list[tuple[str | None, Callable[[], None]]] = []

    def add(self, parts: Sequence[Part]) -> None:
        layout, verifies, small = self._file.layout, self._file.verifies, self._small
        for index, (name, region) in enumerate(parts):
            spec, pieces = layout(name)
            if region is None and len(pieces) == 1 and _is_plain(piece := pieces[0]):
                source, start, size, _, span = piece[:5]
                if span and verifies:
                    start, size = span[:2]
                if size <= (run_limit(source) if span else source.tuning.request):
                    small[source].append((start, start + size, piece, name, spec, index))
                    continue
            try:
                self._add_large(index, name, spec, pieces, region)
            except Error as error:
                raise self._file.explain(error.about(tensor=name)) from None

    def _add_large(
        self, index: int, name: str, spec: Spec, pieces: Sequence[Piece], region: Region | None
    ) -> None:
        region = whole(spec.shape) if region is None else region
        shape = tuple(map(len, region))
        origin = (0,) * len(shape)
        met = []
        for piece in pieces:
            meeting = intersect(
                region, piece.start or origin, spec.shape if piece.shape is None else piece.shape
            )
            if meeting:
                piece.source.require(piece.offset + piece.size)
                met.append((piece, *meeting))
        if len(met) == 1 and met[0][0].decoder and met[0][0].shape is None and shape == spec.shape:
            self._add_decoding(name, spec, met[0][0], partial(self.results.__setitem__, index))
            return
        for piece, _, _ in met:
            stored_shape = spec.shape if piece.shape is None else piece.shape
            if piece.decoder and piece.size < math.prod(stored_shape):
                # Under a byte an element may be a false claim: let the decoder object before we allocate.
                piece.decoder.check(_stored(piece), spec.dtype, stored_shape)
        result = self.results[index] = allocate(spec, shape)
        for piece, placed, inside in met:
            target = take(result, placed)
            if piece.decoder:
                self._add_decoding(name, spec, piece, partial(_copy_region, target, inside))
            else:
                self._large.append((name, spec, piece, inside, target))

    def _add_decoding(self, name: str, spec: Spec, piece: Piece, deliver: Callable[[Array], None]) -> None:
        def decode() -> None:
            if self._file.verifies and piece.crc is not None:
                # First, so that damage is reported as damage and not as whatever the decoder trips over.
                ledger = Ledger()
                ledger.account(piece, name, self._file.explain)
                ledger.settle()
            deliver(self._decode(spec, piece, _stored(piece)))

        self._tasks.append((name, decode))

    def _decode(self, spec: Spec, piece: Piece, stored: Source) -> Array:
        assert piece.decoder
        shape = spec.shape if piece.shape is None else piece.shape
        return piece.decoder.decode(stored, spec.dtype, shape, self._file.verifies)

    def run(self, threaded: bool) -> None:
        tuning = self._file.tuning
        threads = thread_count(tuning.threads) if threaded else 1
        tiny = []
        for source, wanted in self._small.items():
            for run in group_runs(source, wanted):
                if tuning.threads is None and run.end - run.start < _TINY_PIECE * len(run.members):
                    tiny.append(run)
                else:
                    self._tasks.append((None, partial(self._read_runs, [run])))
        if tiny:
            self._tasks.append((None, partial(self._read_runs, tiny)))
        if self._large:
            total = sum(target.nbytes for *_, target in self._large)
            step = min(tuning.task, max(2 * tuning.request, -(-total // threads)))
            for job in self._large:
                self._add_extents(*job, step)
        gather(self._perform, self._tasks, threads)
        self._tasks.clear()  # They refer back to this plan, and a cycle would keep the results alive.

    def _perform(self, task: tuple[str | None, Callable[[], None]]) -> None:
        try:
            task[1]()
        except Error as error:
            raise self._file.explain(error.about(tensor=task[0])) from None

    def _add_extents(
        self, name: str, spec: Spec, piece: Piece, region: Region, target: Array, step: int
    ) -> None:
        checked = self._file.verifies and piece.crc is not None
        account = self._ledger.account(piece, name, self._file.explain) if checked else None
        width = spec.dtype.size // (2 if spec.dtype.is_complex else 1)
        swap = width if piece.big_endian != _BIG_ENDIAN_HOST and width > 1 else 0
        shape = spec.shape if piece.shape is None else piece.shape
        batch: list[Extent] = []
        size = 0
        for extent in extents(piece.offset, shape, piece.order, region, target, piece.source.tuning, step):
            batch.append(extent)
            size += extent.size + piece.source.tuning.gap
            if size >= step:
                self._tasks.append((name, partial(_read_extents, piece.source, batch, account, swap)))
                batch, size = [], 0
        if batch:
            self._tasks.append((name, partial(_read_extents, piece.source, batch, account, swap)))

    def _read_runs(self, runs: Iterable[Run]) -> None:
        results, verifies, ndarray = self.results, self._file.verifies, np.ndarray
        for run in runs:
            source, first = run.source, run.start
            data = _fetch(run)
            passed = None
            for start, end, piece, name, spec, index in run.members:
                _, offset, size, crc, span, _, decoder = piece[:7]
                if verifies and crc is not None and (span is None or (span, crc) != passed):
                    function = crc_function(span.is_zip) if span else crc32c
                    if function(data[start - first : end - first], 0) != crc:
                        raise mismatch(source, start, end - start).about(tensor=name)
                    passed = span, crc
                if decoder is None:
                    results[index] = ndarray(spec.shape, spec.dtype.numpy, data, offset - first).copy()
                    continue
                try:
                    stored = BytesSource(data[offset - first : offset - first + size], source.name)
                    results[index] = self._decode(spec, piece, stored)
                except Error as error:
                    raise error.about(path=source.name, tensor=name) from None


def _stored(piece: Piece) -> Source:
    return Window(piece.source, piece.offset, piece.size)


def _copy_region(target: Array, region: Region, decoded: Array) -> None:
    target[...] = take(decoded, region)


def _fetch(run: Run) -> memoryview:
    data = np.empty(run.end - run.start, np.uint8).data
    try:
        run.source.read_into(run.start, data)
    except TruncatedError as error:
        cut = (member for member in run.members if member[1] > run.source.size)
        raise error.about(tensor=next(cut, run.members[-1])[3]) from None
    except Error as error:
        raise error.about(tensor=run.members[0][3]) from None
    return data


def _read_extents(source: Source, batch: list[Extent], account: Account | None, swap: int) -> None:
    function = crc_function(account.is_zip) if account else None
    request = source.tuning.request
    for offset, size, target, strides in batch:
        data = byte_view(target) if strides is None else np.empty(size, np.uint8).data
        crc = 0
        for start in range(0, size, request):
            part = data[start : start + request]
            source.read_into(offset + start, part)
            if function:
                crc = function(part, crc)
        if account:
            account.parts.append((offset, offset + size, crc))
        if swap:
            np.frombuffer(data, f"u{swap}").byteswap(inplace=True)
        if strides is not None:
            target[...] = np.ndarray(target.shape, target.dtype, data, 0, strides)
