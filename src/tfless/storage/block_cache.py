"""For parsers whose structure is small and lies scattered between a file's tensors."""

from __future__ import annotations

from collections.abc import Iterable

from tfless.storage.read_ahead import overlapped
from tfless.storage.source import Source

BLOCK_BYTES = 4 << 10
# Reads no further apart than this many blocks are taken for one stretch of structure.
_NEAR_BLOCKS = 4
# A file of up to this many blocks is fetched whole: that takes less than a second round trip would.
_SMALL_FILE_BLOCKS = 64
_KEPT_BLOCKS = 16 << 10


class BlockCache(Source):
    """`read` fetches the blocks that it touches, once, and more while it is asked for neighbouring ones.

    A parser that knows several places before it needs them gives them to `prefetch`, which costs one round
    trip where `read` would cost one each. Tensors should be read from the source itself.
    """

    def __init__(self, source: Source) -> None:
        self.name = source.name
        self.tuning = source.tuning
        self._source = source
        self._blocks: dict[int, bytes] = {}
        self._stretches: dict[int, int] = {}  # From the block after a fetched stretch to its length.

    @property
    def key(self) -> str:
        return self._source.key

    @property
    def size(self) -> int:
        return self._source.size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def read(self, offset: int, size: int) -> bytes:
        number, skipped = divmod(offset, BLOCK_BYTES)
        block = self._blocks.get(number, b"")
        if skipped + size <= len(block):
            return block[skipped : skipped + size]
        if size > self.tuning.request or not size:
            return self._source.read(offset, size)
        self.require(offset + size)
        wanted = _blocks_of(offset, size)
        blocks = {number: self._blocks.get(number, b"") for number in wanted}
        missing = [number for number, block in blocks.items() if not block]
        if missing:
            fetched = self._fetch(self._widened(range(missing[0], missing[-1] + 1)))
            blocks.update((number, fetched[number]) for number in missing)
        return b"".join(blocks.values())[skipped : skipped + size]

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch these (offset, size) ranges side by side. Only a hint: what is past the end is left out."""
        if self.tuning.threads is None:
            return
        wanted: set[int] = set()
        for offset, size in ranges:
            if 0 <= offset < self.size and len(wanted) < _KEPT_BLOCKS // 2:
                wanted.update(_blocks_of(offset, min(size, self.size - offset, self.tuning.request)))
        runs: list[range] = []
        for number in sorted(wanted.difference(self._blocks)):
            if runs and number - runs[-1].stop <= _NEAR_BLOCKS and len(runs[-1]) < self._longest_run:
                runs[-1] = range(runs[-1].start, number + 1)
            else:
                runs.append(range(number, number + 1))
        overlapped(self._fetch, runs, self.tuning.threads)

    def has_changed(self) -> bool:
        return self._source.has_changed()

    def discard(self) -> None:
        self._blocks, self._stretches = {}, {}

    @property
    def _longest_run(self) -> int:
        return self.tuning.request // BLOCK_BYTES

    def _widened(self, missing: range) -> range:
        """Doubles a stretch that is continued, so that dense structure takes few requests."""
        in_file = _blocks_of(0, self.size)
        if len(in_file) <= _SMALL_FILE_BLOCKS:
            return in_file
        ahead = min(self._stretch_before(missing.start), self._longest_run)
        stop = missing.stop
        while stop < min(missing.start + ahead, in_file.stop) and stop not in self._blocks:
            stop += 1
        return range(missing.start, stop)

    def _stretch_before(self, number: int) -> int:
        return max(self._stretches.get(end, 0) for end in range(number - _NEAR_BLOCKS, number + 1))

    def _fetch(self, run: range) -> dict[int, bytes]:
        start = run.start * BLOCK_BYTES
        buffer = memoryview(bytearray(min(run.stop * BLOCK_BYTES, self.size) - start))
        self._source.read_into(start, buffer)  # Not `read`, which has its own way of fetching ahead.
        fetched = {
            number: bytes(buffer[index * BLOCK_BYTES : (index + 1) * BLOCK_BYTES])
            for index, number in enumerate(run)
        }
        if len(self._blocks) > _KEPT_BLOCKS:
            self.discard()
        self._blocks.update(fetched)
        self._stretches[run.stop] = self._stretch_before(run.start) + len(run)
        return fetched


def _blocks_of(offset: int, size: int) -> range:
    return range(offset // BLOCK_BYTES, (offset + size + BLOCK_BYTES - 1) // BLOCK_BYTES)
