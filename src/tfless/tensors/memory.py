"""Memory for results. Reading a large tensor costs more in page faults and copying than in checksums.

`np.empty` does badly on both. It starts 16 bytes into a page, where the kernel's copy from a page-aligned
file offset runs five times slower on AMD processors; and most of it is faulted in 4 KiB at a time. So large
results are carved, page-aligned, from slabs of huge pages. Each gives its pages back when it is freed,
but for a few spares: a loop that drops its arrays would otherwise fault the same pages in again and again.
"""

from __future__ import annotations

import mmap
import threading
import weakref
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tfless.dtypes import DType
from tfless.errors import ResourceExhaustedError
from tfless.tensors.pieces import Array, Shape

# Freed results that are kept for the next of the same size: at most one of each size, and this much in all.
MAX_SPARE_BYTES = 32 << 20
_LARGE = 64 << 10
_SLAB = 64 << 20
_PAGE = mmap.PAGESIZE
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")


class _Slab(threading.local):
    pages: mmap.mmap | None = None
    used = 0


class _Block(NamedTuple):
    pages: mmap.mmap
    start: int
    size: int


class _Lease(weakref.ref["Array"]):
    """Tells when the last view of a block has gone. It costs a fifth of a `weakref.finalize`."""

    __slots__ = ("block",)
    block: _Block


_slab = _Slab()
_leases: dict[int, _Lease] = {}
# By size, oldest first. An array can be freed on any thread at any moment, so each use is one atomic step.
_spares: dict[int, _Block] = {}


def allocate(dtype: DType, shape: Shape, size: int, is_transient: bool) -> Array:
    """An uninitialised array of `size` bytes. A transient one comes from the heap, which reuses its pages."""
    try:
        if size < _LARGE:
            return np.empty(shape, dtype.numpy)
        memory = _from_slab(size) if _HAS_HUGE_PAGES and not is_transient else scratch(size)
        return np.ndarray(shape, dtype.numpy, memory)
    except (MemoryError, OSError):
        raise ResourceExhaustedError(
            f"an array of shape {list(shape)} does not fit in memory. Read it in slices with `lazy`."
        ) from None


def scratch(size: int) -> Array:
    """Bytes from the heap, page-aligned unless they are few."""
    if size < 16 * _PAGE:
        return np.empty(size, np.uint8)
    memory = np.empty(size + _PAGE, np.uint8)
    start = -memory.__array_interface__["data"][0] % _PAGE
    return memory[start : start + size]


def _from_slab(size: int) -> Array:
    span = -(-size // _PAGE) * _PAGE
    if span > _SLAB // 4:
        return np.frombuffer(_huge_pages(span), np.uint8, size)
    block = _spares.pop(span, None) or _carve(span)
    memory = np.frombuffer(block.pages, np.uint8, size, block.start)  # Every view of it keeps it alive.
    lease = _Lease(memory, _end_lease)
    lease.block = block
    _leases[id(lease)] = lease
    return memory


def _carve(size: int) -> _Block:
    if _slab.pages is None or _slab.used + size > _SLAB:
        _slab.pages, _slab.used = _huge_pages(_SLAB), 0
    _slab.used += size
    return _Block(_slab.pages, _slab.used - size, size)


def _end_lease(lease: _Lease) -> None:
    if _leases is None:  # The interpreter is shutting down.
        return
    del _leases[id(lease)]
    block = lease.block
    if _spares.setdefault(block.size, block) is not block:
        _give_back(block)
        return
    sizes = list(_spares)
    excess = sum(sizes) - MAX_SPARE_BYTES
    for size in sizes:
        if excess <= 0:
            break
        if oldest := _spares.pop(size, None):
            _give_back(oldest)
        excess -= size


def _huge_pages(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(OSError):  # A kernel built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _give_back(block: _Block) -> None:
    with suppress(OSError):  # Locked pages stay until the whole slab goes.
        block.pages.madvise(mmap.MADV_DONTNEED, block.start, block.size)
