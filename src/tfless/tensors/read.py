"""The read engine: pieces in, arrays out.

Small pieces are fetched in merged runs and checked on the spot. Large ones are cut into extents that
threads read straight into the result, entering their CRCs in the pending checks.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tfless.errors import Error, ResourceExhaustedError, TruncatedError
from tfless.storage.source import BytesSource, Source
from tfless.tensors.checksums import Account, PendingChecks, mismatch
from tfless.tensors.crc import crc32c, crc_function
from tfless.tensors.memory import allocate, scratch
from tfless.tensors.pieces import BIG_ENDIAN_HOST, Array, Piece, Region, Spec, whole
from tfless.tensors.regions import Extent, extents, intersect, take
from tfless.tensors.runs import Run, Wanted, group_runs, run_limit
from tfless.tensors.threads import gather, thread_count
from tfless.tensors.tiles import Tiles

if TYPE_CHECKING:
    from tfless.tensors.file import Part
    from tfless.tensors.stored import StoredFile

# Below this mean size, a run's time goes on Python steps, and a second thread would only fight for the GIL.
_TINY_PIECE = 32 << 10
# What is read into a result at a time. It is still in the processor's cache when it is checksummed.
_CACHED_BYTES = 1 << 20


def byte_view(array: Array) -> memoryview:
    """The bytes of a C-contiguous array. ml_dtypes arrays cannot export a buffer themselves."""
    return array.reshape(-1).view(np.uint8).data


def read_parts(file: StoredFile, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]:
    plan = _Plan(file, checks, len(parts), threaded)
    plan.add(parts)
    plan.run()
    if not file.has_checksums:
        file.require_unchanged({*plan._small, *(job[2].source for job in plan._large)})
    return plan.results


def map_tensors(file: StoredFile, names: Sequence[str]) -> dict[str, Array]:
    """Verified, read-only views of those of `names` that are stored whole as native elements."""
    checks = PendingChecks()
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
            memory = piece.source.map()
            maps[piece.source] = None if memory is None else BytesSource(memory, piece.source.name)
        if mapped := maps[piece.source]:
            # Unlike np.ndarray, np.frombuffer keeps the map from being closed under the array.
            data = np.frombuffer(mapped.map(), dtype.numpy, piece.size // dtype.size, piece.offset)
            views[name] = data.reshape(shape)
            is_small = piece.span is None and piece.size < _TINY_PIECE  # Too small to repay an account.
            if (
                file.verifies
                and piece.crc is not None
                and not (is_small and crc32c(byte_view(data), 0) == piece.crc)
            ):
                checks.account(Piece(mapped, *piece[1:]), name, file.explain)
    checks.settle()
    return views


def _is_plain(piece: Piece) -> bool:
    """Whether the piece is the whole tensor, in this machine's order."""
    return (
        piece.shape is None and piece.order is None and piece.big_endian == BIG_ENDIAN_HOST and piece.size > 0
    )


class _Plan:
    """The work for one call: gathered first, so that it can be merged, split and shared out."""

    def __init__(self, file: StoredFile, checks: PendingChecks, count: int, threaded: bool) -> None:
        self.results: list[Any] = [None] * count
        self._file = file
        self._checks = checks
        self._threaded = threaded  # If not, a streaming tool is reading, and soon drops the results.
        # Members are (start, end, CRC, tensor name, Spec, index in the results, Piece unless it is simple).
        self._small: dict[Source, list[Wanted]] = defaultdict(list)
        self._large: list[tuple[str, Spec, Piece, Region, Array]] = []
        self._tasks: list[tuple[str | None, Callable[[], None]]] = []

    def add(self, parts: Sequence[Part]) -> None:
        small, limit = self._small, self._file.tuning.request
        simple_pieces = self._file.simple_pieces([name for name, _ in parts])
        for index, ((name, region), simple) in enumerate(zip(parts, simple_pieces, strict=True)):
            if simple and region is None and simple[3].nbytes <= limit:
                source, start, crc, spec = simple
                small[source].append((start, start + spec.nbytes, crc, name, spec, index, None))
            else:
                self._add_part(index, name, region)

    def _add_part(self, index: int, name: str, region: Region | None) -> None:
        spec, pieces = self._file.layout(name)
        if region is None and len(pieces) == 1 and _is_plain(piece := pieces[0]):
            start, size = piece.span[:2] if piece.span and self._file.verifies else (piece.offset, piece.size)
            if piece.size <= piece.source.tuning.request and size <= run_limit(piece.source):
                self._small[piece.source].append((start, start + size, piece.crc, name, spec, index, piece))
                return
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
        for piece in pieces.near(region) if isinstance(pieces, Tiles) else pieces:
            meeting = intersect(region, piece.start or origin, piece.shape_in(spec))
            if meeting:
                piece.source.require(piece.offset + piece.size)
                met.append((piece, *meeting))
        if len(met) == 1 and met[0][0].decoder and met[0][0].shape is None and shape == spec.shape:
            self._add_decoding(name, spec, met[0][0], partial(self.results.__setitem__, index))
            return
        for piece, _, _ in met:
            stored_shape = piece.shape_in(spec)
            if piece.decoder and piece.size < math.prod(stored_shape):
                # Under a byte an element may be a false claim: let the decoder object before we allocate.
                piece.decoder.check(piece.stored(), spec.dtype, stored_shape)
        result = self.results[index] = allocate(spec, shape, is_transient=not self._threaded)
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
                checks = PendingChecks()
                checks.account(piece, name, self._file.explain)
                checks.settle()
            deliver(self._decode(spec, piece, piece.stored()))

        self._tasks.append((name, decode))

    def _decode(self, spec: Spec, piece: Piece, stored: Source) -> Array:
        assert piece.decoder
        shape = piece.shape_in(spec)
        return piece.decoder.decode(stored, spec.dtype, shape, self._file.verifies)

    def run(self) -> None:
        tuning = self._file.tuning
        threads = tuning.threads if self._threaded else 1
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
            step = min(tuning.task, max(2 * tuning.request, -(-total // thread_count(threads))))
            for job in self._large:
                self._add_extents(*job, step)
        gather(self._perform, self._tasks, threads)
        self._tasks.clear()  # They refer back to this plan, and a cycle would keep the results alive.

    def _perform(self, task: tuple[str | None, Callable[[], None]]) -> None:
        try:
            task[1]()
        except Error as error:
            raise self._file.explain(error.about(tensor=task[0])) from None
        except MemoryError:
            reason = "the values do not fit in memory. Read fewer tensors at a time."
            raise ResourceExhaustedError(reason, path=self._file.path, tensor=task[0]) from None

    def _add_extents(
        self, name: str, spec: Spec, piece: Piece, region: Region, target: Array, step: int
    ) -> None:
        checked = self._file.verifies and piece.crc is not None
        account = self._checks.account(piece, name, self._file.explain) if checked else None
        width = spec.dtype.size // (2 if spec.dtype.is_complex else 1)
        swap = width if piece.big_endian != BIG_ENDIAN_HOST and width > 1 else 0
        shape = piece.shape_in(spec)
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
            for start, end, crc, name, spec, index, piece in run.members:
                stored = data[start - first : end - first]
                span = piece and piece.span
                if verifies and crc is not None and (span is None or (span, crc) != passed):
                    if (crc_function(span.is_zip) if span else crc32c)(stored, 0) != crc:
                        raise mismatch(source, start, end - start).about(tensor=name)
                    passed = span and (span, crc)
                if span:
                    stored = data[piece.offset - first : piece.offset - first + piece.size]
                if piece is None or piece.decoder is None:
                    results[index] = ndarray(spec.shape, spec.dtype.numpy, stored).copy()
                    continue
                try:
                    results[index] = self._decode(spec, piece, BytesSource(stored, source.name))
                except Error as error:
                    raise error.about(path=source.name, tensor=name) from None


def _copy_region(target: Array, region: Region, decoded: Array) -> None:
    target[...] = take(decoded, region)


def _fetch(run: Run) -> memoryview:
    data = scratch(run.end - run.start).data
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
    request = max(source.tuning.request, _CACHED_BYTES)
    for offset, size, target, strides in batch:
        data = byte_view(target) if strides is None else scratch(size).data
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
