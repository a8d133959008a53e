"""Checking checksums when a span is read in parts: by several threads, chunk by chunk, or only partly.

Each read enters the CRC of the bytes that it fetched. Settling fetches whatever no read covered, joins
the CRCs in order and compares. So each byte is read once, however the work was divided.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tfless.errors import ChecksumError, Error, MissingPackageError, StorageError
from tfless.storage.source import Source
from tfless.tensors.crc import combine, crc_function
from tfless.tensors.pieces import Piece, Span
from tfless.tensors.runs import Run, Wanted, group_runs, run_limit
from tfless.tensors.threads import Mapper, gather, threads_for

Progress = Callable[[int, int], None]  # Called with the bytes done and the total.
Explain = Callable[[Error], Error]

ZERO_RUN = 64  # Zero bytes in a row that suggest an unwritten range.
FLIPPED = "They changed after saving, probably by a flipped bit on disk or in transfer."
_passed: WeakKeyDictionary[Source, set[tuple[int, int, int]]] = WeakKeyDictionary()


class Checked(NamedTuple):
    """A part of a span that has been read."""

    start: int
    end: int
    crc: int


class _Gap(NamedTuple):
    """A part of a span that has not."""

    start: int
    end: int
    is_zip: bool
    account: int  # Its place among those being settled.


class Account:
    """One checksummed span, and the parts of it that have been read."""

    def __init__(self, source: Source, span: Span, crc: int, explain: Explain) -> None:
        self.source = source
        self.start = span.offset
        self.end = span.offset + span.size
        self.is_zip = span.is_zip
        self.crc = crc
        self.explain = explain
        self.tensors: set[str] = set()
        self.parts: list[Checked] = []


class PendingChecks:
    """Values read under these checks are unverified until `settle` has returned."""

    def __init__(self) -> None:
        # Keyed by text rather than by object, so that checks from other processes merge.
        self._accounts: dict[tuple[str, int, int, int], Account] = {}

    @cached_property
    def flushed(self) -> Counter[str]:
        """How many of each tensor's values a cast turned to zero."""
        return Counter()

    def account(self, piece: Piece, tensor: str, explain: Explain) -> Account:
        """The account for the checksum of `piece`, which must have one."""
        assert piece.crc is not None
        span = piece.span or Span(piece.offset, piece.size)
        key = piece.source.key, span.offset, span.size, piece.crc
        account = self._accounts.get(key)
        if account is None:
            account = self._accounts.setdefault(key, Account(piece.source, span, piece.crc, explain))
        account.tensors.add(tensor)
        return account

    def has_accounts(self) -> bool:
        return bool(self._accounts)

    def merge(self, other: PendingChecks) -> None:
        self.flushed.update(other.flushed)
        for key, account in other._accounts.items():
            mine = self._accounts.setdefault(key, account)
            if mine is not account:
                mine.tensors.update(account.tensors)
                mine.parts.extend(account.parts)

    def excuse_passed(self, is_partial: bool = True, unread: int = 0) -> None:
        """Drop the spans that have passed since their file was opened, so that a loop does not reread them.

        Unless only parts of tensors were wanted, a span is checked again if that at most doubles the reading:
        of its parts, and of `unread` bytes to come.
        """
        for key, account in list(self._accounts.items()):
            size = account.end - account.start
            if (account.start, size, account.crc) not in _passed.get(account.source, ()):
                continue
            wanted = unread + sum(part.end - part.start for part in account.parts)
            if (is_partial or 2 * wanted < size) and not account.source.has_changed():
                del self._accounts[key]

    def settle(self, mapper: Mapper | None = None) -> None:
        """Raise the first failure, if there is one."""
        if self._accounts:
            for failure in self.failures(mapper):
                raise failure

    def failures(self, mapper: Mapper | None = None, progress: Progress | None = None) -> Iterator[Error]:
        """An error for each tensor in a span that does not match, or cannot be read."""
        accounts = list(self._accounts.values())
        unreadable = _fill_gaps(accounts, mapper, progress)
        for index, account in enumerate(accounts):
            source, start, size = account.source, account.start, account.end - account.start
            failure = unreadable.get(index)
            if failure is None:
                crc = 0
                for part in account.parts:
                    crc = combine(crc, part.crc, part.end - part.start, account.is_zip)
                if crc == account.crc:
                    _passed.setdefault(source, set()).add((start, size, crc))
                    continue
                # Finding the cause reads the span again, so that too is done where the data is.
                (failure,) = (mapper or map)(_mismatch_of, [(source, start, size)])
            for tensor in sorted(account.tensors):
                yield account.explain(type(failure)(failure.reason, path=failure.path, tensor=tensor))


def shares_passed_span(piece: Piece) -> bool:
    """Whether its checksum covers more than itself, and has passed since its file was opened."""
    span = piece.span
    return span is not None and (span.offset, span.size, piece.crc) in _passed.get(piece.source, ())


def require_damage(error: Error) -> Error:
    """`error`, if it tells of the file. One that does not (a refusal or an outage, say) is raised."""
    if isinstance(error, StorageError | MissingPackageError):
        raise error
    return error


def mismatch(source: Source, offset: int, size: int, whose: str = "") -> ChecksumError:
    """The error for a span that fails its checksum, with the likely cause."""
    where = (whose or f"bytes {offset:,} to {offset + size:,}") + " do not match their checksum."
    if _has_zero_run(source, offset, size):
        cause = "They hold a zero-filled range, as after an unfinished download or a crash."
    else:
        cause = FLIPPED
    return ChecksumError(f"{where} {cause} Fetch the file again or restore a backup.", path=source.name)


def _mismatch_of(span: tuple[Source, int, int]) -> Error:
    return mismatch(*span)


def _has_zero_run(source: Source, offset: int, size: int) -> bool:
    zeros = bytes(max(min(size, ZERO_RUN), 4))
    return any(zeros in bytes(part) for part in source.scan(offset, size))


def _fill_gaps(accounts: list[Account], mapper: Mapper | None, progress: Progress | None) -> dict[int, Error]:
    """Make each account's parts tile its span. Returns the errors of those that cannot be read, by index."""
    gaps: dict[Source, list[Wanted]] = defaultdict(list)
    for index, account in enumerate(accounts):
        step = account.source.tuning.task
        for start, end in _take_gaps(account):
            for at in range(start, end, step):
                gaps[account.source].append(_Gap(at, min(at + step, end), account.is_zip, index))
    runs = [run for source, wanted in gaps.items() for run in group_runs(source, wanted)]
    if not runs:
        return {}
    unreadable: dict[int, Error] = {}
    done, total = 0, sum(run.end - run.start for run in runs)
    mapper = mapper or partial(gather, threads=threads_for(total, runs[0].source.tuning.threads))
    for run, crcs in zip(runs, mapper(_checksum_run, runs), strict=True):
        for gap, crc in zip(run.members, crcs, strict=True):
            assert isinstance(gap, _Gap)
            if isinstance(crc, Error):
                unreadable[gap.account] = crc
            else:
                accounts[gap.account].parts.append(Checked(gap.start, gap.end, crc))
        done += run.end - run.start
        if progress:
            progress(done, total)
    for account in accounts:
        account.parts.sort()
    return unreadable


def _take_gaps(account: Account) -> Iterator[tuple[int, int]]:
    """The ranges that no part covers. Parts that overlap an earlier one are dropped."""
    parts = sorted(account.parts)
    account.parts.clear()
    position = account.start
    for part in parts:
        if part.start >= position:
            if part.start > position:
                yield position, part.start
            account.parts.append(part)
            position = part.end
    if position < account.end:
        yield position, account.end


def _checksum_run(run: Run) -> list[int | Error]:
    source, first, last, members = run
    try:
        if len(members) == 1:
            _, _, is_zip, _ = members[0]
            crc, function = 0, crc_function(is_zip)
            for part in source.scan(first, last - first):
                crc = function(part, crc)
            return [crc]
        assert last - first <= run_limit(source)
        data = memoryview(source.read(first, last - first))
        return [
            crc_function(is_zip)(data[start - first : end - first], 0) for start, end, is_zip, _ in members
        ]
    except Error as error:
        return [require_damage(error)] * len(members)
