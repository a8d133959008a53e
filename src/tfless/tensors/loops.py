"""Reading ahead of a loop that asks for a file's tensors one by one, in the order that they are listed.

Alone, most tensors are too small to share between threads or to repay a system call. So once a few have been
asked for in turn, the next ones are read together, as `load` would read them.
"""

from __future__ import annotations

from bisect import bisect_left

from tfless.errors import Error
from tfless.tensors.checksums import shares_passed_span
from tfless.tensors.pieces import Array, Spec
from tfless.tensors.readable import Readable
from tfless.tensors.threads import WORTH_THREADS

MAX_READ_AHEAD_BYTES = 32 << 20
_MOST_TENSORS = 2048
_IN_TURN = 4  # This many look-ups make a loop.
WORTH_READING_AHEAD = 32  # Tensors. Fewer are quicker one by one, unless they are large.
# No more is read ahead than this many times what the loop has taken, so one that stops has wasted little.
_GROWTH = 16


class Loop:
    """It takes no lock. Threads that race can waste a read, but no array is ever given out twice."""

    def __init__(self) -> None:
        self.ready: dict[str, Array] = {}
        self._specs: list[Spec] = []  # In the order of the names.
        self._in_turn = _IN_TURN
        self._first = 0  # Positions in the file's names.
        self._next = 0
        self._single_until = 0
        self._taken_bytes = 0

    def read_from(self, file: Readable, name: str) -> Array | None:
        """For a name that was not `ready`. None if it should be read alone."""
        names, position = file.names, self._next
        if self.ready or position >= len(names) or names[position] != name:
            if self.ready:  # It skips, so it must go further in turn before it is trusted again.
                self._in_turn *= _GROWTH
                self.ready = {}
            position = self._first = bisect_left(names, name)
            self._taken_bytes = 0
        self._next = position + 1
        if position < self._first + self._in_turn or position < self._single_until:
            return None
        try:
            self._read_batch(file, position)
        except Error:  # It belongs to one tensor, and is raised when that is asked for.
            self._single_until = len(names)
        return self.ready.pop(name, None)

    def _read_batch(self, file: Readable, position: int) -> None:
        _, pieces = file.layout(file.names[position])
        if any(map(shares_passed_span, pieces)):
            return  # Alone, it is spared that checksum. A batch might read all that it covers again.
        self._specs = self._specs or list(file.specs().values())
        count = min(_GROWTH * (position - self._first), _MOST_TENSORS)
        room = min(_GROWTH * max(self._taken_bytes, WORTH_THREADS // 4), MAX_READ_AHEAD_BYTES)
        end, size = position, 0
        for dtype, _, nbytes in self._specs[position : position + count]:
            if size + nbytes > room or not dtype.size:  # Strings take an unknown amount of memory.
                break
            end += 1
            size += nbytes
        self._taken_bytes += size or self._specs[position].nbytes
        batch = file.names[position:end]
        if len(batch) < 2 or (len(batch) < WORTH_READING_AHEAD and size < WORTH_THREADS):
            self._single_until = end
            return
        self.ready = dict(zip(batch, file.read([(name, None) for name in batch]), strict=True))
        self._next = end
