"""Slabs of huge pages for large results, and a bounded, short-lived pool of those that have been freed.

A freed block normally goes straight back to the kernel. A program that then reads more has to fault the same
pages in again, which can cost several times the read. So each time that happens, as much again may be kept.
The pool is emptied, and the allowance forgotten, a few seconds after the last read.
"""

from __future__ import annotations

import mmap
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from tfless.tensors.pieces import Array

MAX_POOLED_BYTES = 512 << 20
_IDLE_SECONDS = 3.0
_SLAB = 32 << 20  # A block of more than half this has a slab to itself.
_EMPTYING_SLABS = 2


class _Slab:
    """Blocks are carved from it in order. It can start again once they have all been freed."""

    def __init__(self, size: int) -> None:
        self.pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with suppress(OSError):  # A kernel built without them.
            self.pages.madvise(mmap.MADV_HUGEPAGE)
        self.size = size
        self.carver: int | None = None  # A slab a thread, so that two do not fault in the same huge page.
        self.used = 0
        self.touched = 0
        self.blocks = 0
        self.freed: list[range] = []  # Still in memory, as is all from `used` to `touched`.
        self.has_holes = False


class _Lease(weakref.ref["Array"]):
    """Tells when the last view of a block has gone. It costs a fifth of a `weakref.finalize`."""

    __slots__ = ("block", "slab")
    slab: _Slab
    block: range


class Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._leases: dict[int, _Lease] = {}
        self._ended: deque[_Lease] = deque()
        self._carving: dict[int, _Slab] = {}  # By thread.
        self._idle: dict[_Slab, int] = {}  # The bytes of each that are in memory but unused, oldest first.
        self._idle_bytes = 0
        self._allowance = 0
        self._given_back = 0
        self._was_used = False
        self._is_watched = False

    def take(self, size: int) -> Array:
        """Page-aligned bytes."""
        span = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            slab = self._slab_for(span)
            start = slab.used
            slab.used += span
            slab.blocks += 1
            reused = min(slab.touched, slab.used) - start
            if reused:
                self._count_idle(slab, -reused)
            if reused < span:
                slab.touched = slab.used
                self._note_faults(span - reused)
            self._was_used = True
            # Last, so that Ctrl-C can at worst lose a block, and never have it handed out twice.
            memory = np.frombuffer(slab.pages, np.uint8, size, start)  # Every view of it keeps it alive.
            lease = _Lease(memory, self._end)
            lease.slab, lease.block = slab, range(start, start + span)
            self._leases[id(lease)] = lease
        self._collect()
        return memory

    def empty(self) -> None:
        """Give back all that is pooled."""
        with self._lock:
            self._shrink_to(0)
            self._allowance = self._given_back = 0
        self._collect()

    def after_fork(self) -> None:
        """Only the forking thread lives on, and another may have been half way through a step."""
        if self._lock.locked():
            Pool.__init__(self)
        self._is_watched = False
        self.empty()

    def _slab_for(self, span: int) -> _Slab:
        if span > _SLAB // 2:
            return self._free_slab(span)
        thread = threading.get_ident()
        slab = self._carving.get(thread)
        if slab is None or slab.used + span > slab.size:
            full, slab = slab, self._free_slab(_SLAB)
            if full:
                full.carver = None
            self._carving[thread], slab.carver = slab, thread
        return slab

    def _free_slab(self, size: int) -> _Slab:
        free = [slab for slab in self._idle if not slab.used]
        for slab in reversed(free):
            if size <= slab.size <= size + size // 8:
                return slab
        unwanted = size  # Slabs of other sizes make way, so that the pool does not add to the peak.
        for slab in free:
            if unwanted > 0:
                unwanted -= self._idle[slab]
                self._give_back(slab)
        # So do those that a few kept blocks hold, which cannot start again. The newest may soon be let go.
        held = [slab for slab, idle in self._idle.items() if slab.blocks and idle > slab.size // 2]
        for slab in held[:-_EMPTYING_SLABS]:
            self._give_back(slab)
        return _Slab(size)

    def _note_faults(self, size: int) -> None:
        regretted = min(size, self._given_back)
        if not regretted:
            return
        self._given_back -= regretted
        if not self._is_watched:
            try:
                threading.Thread(target=self._watch, name="tfless", daemon=True).start()
            except RuntimeError:  # No thread can start, so nothing would empty the pool.
                return
            self._is_watched = True
        self._allowance = min(self._allowance + regretted, MAX_POOLED_BYTES)

    def _watch(self) -> None:
        self._was_used = True
        while self._was_used:
            self._was_used = False
            time.sleep(_IDLE_SECONDS)
        self._is_watched = False
        self.empty()

    def _end(self, lease: _Lease, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # This module's names may be gone; only the default is sure to be left.
            return
        # An array can be freed on any thread, even in the middle of `take`: never wait for the lock here.
        self._ended.append(lease)
        self._collect()

    def _collect(self) -> None:
        while self._ended and self._lock.acquire(blocking=False):
            try:
                while self._ended:
                    self._free(self._ended.popleft())
                self._shrink_to(self._allowance)
            finally:
                self._lock.release()

    def _free(self, lease: _Lease) -> None:
        if self._leases.pop(id(lease), None) is None:  # From before a fork.
            return
        slab = lease.slab
        slab.blocks -= 1
        slab.freed.append(lease.block)
        self._count_idle(slab, len(lease.block))
        if slab.blocks:
            return
        if slab.carver is not None:
            self._carving.pop(slab.carver, None)
            slab.carver = None
        if slab.has_holes:  # Its huge pages have been split.
            self._give_back(slab)
        slab.freed.clear()
        slab.used = 0

    def _count_idle(self, slab: _Slab, change: int) -> None:
        self._idle[slab] = self._idle.get(slab, 0) + change
        self._idle_bytes += change
        if not self._idle[slab]:
            del self._idle[slab]

    def _shrink_to(self, size: int) -> None:
        while self._idle_bytes > size:
            self._give_back(next(iter(self._idle)))

    def _give_back(self, slab: _Slab) -> None:
        """Its idle pages. With no blocks in use, it is unmapped when the last reference goes."""
        idle = self._idle.pop(slab)
        self._idle_bytes -= idle
        self._given_back += idle
        if not slab.blocks:
            return
        for block in filter(None, [*slab.freed, range(slab.used, slab.touched)]):
            with suppress(OSError):  # Locked pages stay until the whole slab goes.
                slab.pages.madvise(mmap.MADV_DONTNEED, block.start, len(block))
        slab.freed.clear()
        slab.touched = slab.used
        slab.has_holes = True


pool = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.after_fork)
