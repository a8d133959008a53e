"""The read engine: pieces in, arrays out. A call is planned whole, and each piece goes one of three ways.

- Small pieces are fetched in merged runs, checked and copied out (small.py).
- A larger one that is a whole local tensor is read directly into its result, and checked there (direct.py).
- The rest (regions, partitions, remote or shared spans) are cut into extents, which threads read into the
  result, entering their CRCs in the pending checks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tfless.errors import Error, ResourceExhaustedError
from tfless.storage.source import Source
from tfless.tensors.checksums import Account, Checked, PendingChecks
from tfless.tensors.crc import crc_function
from tfless.tensors.direct import SharedRead, fill, read_direct
from tfless.tensors.direct import byte_view as byte_view
from tfless.tensors.memory import POOLED_FROM, allocate, scratch
from tfless.tensors.pieces import BIG_ENDIAN_HOST, Array, Part, Piece, Region, SimplePiece, Spec, whole
from tfless.tensors.readable import Readable
from tfless.tensors.regions import Extent, extents, intersect, take
from tfless.tensors.runs import TINY_PIECE, Wanted, group_runs, run_limit
from tfless.tensors.small import Group, SmallPieces
from tfless.tensors.threads import WORTH_THREADS, gather, threads_for
from tfless.tensors.tiles import Tiles

# One tensor's span is read along with it, every time, only if it is no more than this much longer.
_SMALL_SURPLUS = 64 << 10


def read_parts(file: Readable, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]:
    plan = _Plan(file, parts, checks, threaded)
    plan.run()
    if not file.has_checksums:
        file.require_unchanged(plan.sources)
    return plan.results


class _Direct(NamedTuple):
    offset: int
    size: int
    position: int  # In the results.
    piece: SimplePiece


class _Large(NamedTuple):
    name: str
    spec: Spec
    piece: Piece
    region: Region
    target: Array


class _Task(NamedTuple):
    tensor: str | None
    perform: Callable[[], None]


class _Plan:
    """The work for one call: gathered first, so that it can be merged, split and shared out."""

    def __init__(self, file: Readable, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> None:
        self.results: list[Any] = [None] * len(parts)
        self.sources: set[Source] = set()
        self._file = file
        self._names = [name for name, _ in parts]
        self._checks = checks
        self._threaded = threaded  # If not, a streaming tool is reading, and soon drops the results.
        self._is_local = file.tuning.threads is None
        self._small_limit = TINY_PIECE if self._is_local else file.tuning.request
        self._small = SmallPieces(self._names, self.results, file.verifies)
        self._direct: list[_Direct] = []
        self._large: list[_Large] = []
        self._large_bytes = 0  # Of all that is not small.
        self._tasks: list[_Task] = []
        self._add(parts)

    def _add(self, parts: Sequence[Part]) -> None:
        specs, limit, is_local = self._small.specs, self._small_limit, self._is_local
        last_source = None
        members: list[Wanted] = []
        for position, simple in enumerate(self._file.simple_pieces(self._names)):
            if simple is None or parts[position][1] is not None:
                self._add_part(position, *parts[position])
                continue
            source, start, crc, spec = simple
            size = spec.nbytes
            if size <= limit:
                if source is not last_source:
                    last_source, members = source, self._small.groups[Group(source)]
                members.append((start, start + size, crc, start, position))
                specs[position] = spec
            elif is_local:
                self._add_direct(position, simple)
            else:
                self._add_part(position, *parts[position])

    def _add_part(self, position: int, name: str, region: Region | None) -> None:
        spec, pieces = self._file.layout(name)
        if region is None and len(pieces) == 1 and pieces[0].is_whole():
            piece = pieces[0]
            crc = piece.crc if self._file.verifies else None
            is_own_span = crc is None or piece.span is None
            if self._is_local and is_own_span and piece.size > TINY_PIECE and not piece.decoder:
                self._add_direct(position, (piece.source, piece.offset, crc, spec))
                return
            # What the pool can serve is better read in place than copied out of a run.
            limit = POOLED_FROM if self._is_local and not piece.decoder else piece.source.tuning.request
            if piece.size <= limit and self._add_small(position, spec, piece, crc):
                return
        try:
            self._add_large(position, name, spec, pieces, region)
        except Error as error:
            raise self._file.explain(error.about(tensor=name)) from None

    def _add_direct(self, position: int, piece: SimplePiece) -> None:
        source, offset, _, spec = piece
        self._direct.append(_Direct(offset, spec.nbytes, position, piece))
        self._large_bytes += spec.nbytes
        self.sources.add(source)

    def _add_small(self, position: int, spec: Spec, piece: Piece, crc: int | None) -> bool:
        """Returns whether the piece can be read in a run."""
        source, span = piece.source, piece.span
        start, size = piece.offset, piece.size
        if crc is None or span is None:
            group = Group(source)
        elif span.size <= self._longest_span(piece):
            group = Group(source, span.is_zip)
            start, size = span.offset, span.size
        elif piece.decoder:
            return False  # It must be checked before it is decoded.
        else:
            account = self._checks.account(piece, self._names[position], self._file.explain)
            group, crc = Group(source, span.is_zip, account), None
        self._small.groups[group].append((start, start + size, crc, piece.offset, position))
        self._small.specs[position] = spec
        if piece.decoder:
            self._small.encoded[position] = piece
        return True

    def _longest_span(self, piece: Piece) -> int:
        """A longer one gets an account, which a loop over its tensors settles only once."""
        limit = run_limit(piece.source)
        if len(self._names) > 1 or piece.decoder:
            return limit
        return min(limit, piece.size + max(_SMALL_SURPLUS, piece.source.tuning.gap))

    def _add_large(
        self, position: int, name: str, spec: Spec, pieces: Sequence[Piece], region: Region | None
    ) -> None:
        region = whole(spec.shape) if region is None else region
        shape = tuple(map(len, region))
        origin = (0,) * len(shape)
        if isinstance(pieces, Tiles):
            pieces.require_stored(region)
            pieces = pieces.near(region)
        met = []
        for piece in pieces:
            meeting = intersect(region, piece.start or origin, piece.shape_in(spec))
            if meeting:
                piece.source.require(piece.offset + piece.size)
                self.sources.add(piece.source)
                met.append((piece, meeting))
        self._large_bytes += spec.nbytes * math.prod(shape) // max(math.prod(spec.shape), 1)
        if len(met) == 1 and shape == spec.shape:
            piece, _ = met[0]
            if piece.decoder and piece.shape is None:
                self._add_decoding(name, spec, piece, region, partial(self.results.__setitem__, position))
                return
        for piece, _ in met:
            stored_shape = piece.shape_in(spec)
            if piece.decoder and piece.size < math.prod(stored_shape):
                # Under a byte an element may be a false claim: let the decoder object before we allocate.
                piece.decoder.check(piece.stored(), spec.dtype, stored_shape)
        result = allocate(spec.dtype, shape, math.prod(shape) * spec.dtype.size, not self._threaded)
        self.results[position] = result
        for piece, meeting in met:
            target = take(result, meeting.placed)
            if piece.decoder:
                self._add_decoding(name, spec, piece, meeting.inside, partial(target.__setitem__, ...))
            else:
                self._large.append(_Large(name, spec, piece, meeting.inside, target))

    def _add_decoding(
        self, name: str, spec: Spec, piece: Piece, region: Region, deliver: Callable[[Array], None]
    ) -> None:
        def decode() -> None:
            assert piece.decoder
            shape, verifies = piece.shape_in(spec), self._file.verifies
            is_whole = region == whole(shape)
            if verifies and piece.crc is not None:
                # First, so that damage is reported as damage and not as whatever the decoder trips over.
                checks = PendingChecks()
                checks.account(piece, name, self._file.explain)
                checks.excuse_passed(is_partial=not is_whole, unread=piece.size)
                checks.settle()
            if is_whole:
                deliver(piece.decoder.decode(piece.stored(), spec.dtype, shape, verifies))
            else:
                deliver(piece.decoder.decode_region(piece.stored(), spec.dtype, shape, region, verifies))

        self._tasks.append(_Task(name, decode))

    def run(self) -> None:
        tuning = self._file.tuning
        total = self._add_runs() + self._large_bytes
        threads = threads_for(total, tuning.threads) if self._threaded else 1
        step = min(tuning.task, max(2 * tuning.request, -(-total // threads)))
        for job in self._large:
            self._add_extents(job, step)
        shared = self._share_out_directs(total, threads)
        try:
            gather(self._perform, self._tasks, threads)
        finally:
            self._tasks.clear()  # They refer back to this plan, and a cycle would keep the results alive.
        for position, read in shared.items():
            self.results[position] = read.verified()

    def _add_runs(self) -> int:
        """Returns the size of those that became tasks.

        Runs of tiny pieces are read here and now: beside them, other threads would only wait for the GIL.
        """
        tiny, total = [], 0
        for group, members in self._small.groups.items():
            self.sources.add(group.source)
            for run in group_runs(group.source, members):
                if self._is_local and run.is_tiny():
                    tiny.append((group, run))
                else:
                    total += run.end - run.start
                    self._tasks.append(_Task(None, partial(self._small.read, [(group, run)])))
        if tiny:
            self._perform(_Task(None, partial(self._small.read, tiny)))
        return total

    def _share_out_directs(self, total: int, threads: int) -> dict[int, SharedRead]:
        """Make tasks of them, in file order. Returns, by position, those too long to leave to one thread."""
        longest = max(min(total // (4 * threads), self._file.tuning.task), WORTH_THREADS)
        shared = {}
        batch: list[_Direct] = []
        size = 0
        for direct in sorted(self._direct, key=attrgetter("offset")):
            if threads > 1 and direct.size > longest:
                name, count = self._names[direct.position], -(-direct.size // longest)
                read = shared[direct.position] = SharedRead(self._file, name, direct.piece, count)
                self._tasks += [_Task(name, partial(read.fill, start)) for start in read.starts]
                continue
            if not batch or size >= WORTH_THREADS:
                batch, size = [], 0
                self._tasks.append(_Task(None, partial(self._read_directs, batch)))
            batch.append(direct)
            size += direct.size
        return shared

    def _add_extents(self, job: _Large, step: int) -> None:
        name, spec, piece, region, target = job
        checked = self._file.verifies and piece.crc is not None
        account = self._checks.account(piece, name, self._file.explain) if checked else None
        width = spec.dtype.size // (2 if spec.dtype.is_complex else 1)
        swap = width if piece.big_endian != BIG_ENDIAN_HOST and width > 1 else 0
        shape = piece.shape_in(spec)
        batch: list[Extent] = []
        size = 0
        for extent in extents(piece.offset, shape, piece.order, region, target, piece.source.tuning, step):
            if not batch or size >= step:
                batch, size = [], 0
                self._tasks.append(_Task(name, partial(_read_extents, piece.source, batch, account, swap)))
            batch.append(extent)
            size += extent.size + piece.source.tuning.gap

    def _perform(self, task: _Task) -> None:
        try:
            task.perform()
        except Error as error:
            raise self._file.explain(error.about(tensor=task.tensor)) from None
        except MemoryError:
            reason = "the values do not fit in memory. Read fewer tensors at a time."
            raise ResourceExhaustedError(reason, path=self._file.path, tensor=task.tensor) from None

    def _read_directs(self, batch: Iterable[_Direct]) -> None:
        for direct in batch:
            name = self._names[direct.position]
            self.results[direct.position] = read_direct(self._file, name, direct.piece, not self._threaded)


def _read_extents(source: Source, batch: list[Extent], account: Account | None, swap: int) -> None:
    checksum = crc_function(account.is_zip) if account else None
    for offset, size, target, strides in batch:
        data = byte_view(target) if strides is None else scratch(size).data
        crc = fill(source, offset, data, checksum)
        if account:
            account.parts.append(Checked(offset, offset + size, crc))
        if swap:
            np.frombuffer(data, f"u{swap}").byteswap(inplace=True)
        if strides is not None:
            target[...] = np.ndarray(target.shape, target.dtype, data, 0, strides)
