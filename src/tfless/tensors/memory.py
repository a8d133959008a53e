"""Memory for results. Reading a large tensor costs more in page faults and copying than in checksums.

`np.empty` does badly on both. It starts 16 bytes into a page, where the kernel's copy from a page-aligned
file offset runs five times slower on AMD processors; and most of it is faulted in 4 KiB at a time. So large
results are carved, page-aligned, from slabs of huge pages. Each gives its pages back when it is freed.
"""

from __future__ import annotations

import math
import mmap
import threading
import weakref
from contextlib import suppress

import numpy as np

from tfless.errors import ResourceExhaustedError
from tfless.tensors.pieces import Array, Shape, Spec

_LARGE = 256 << 10
_SLAB = 64 << 20
_PAGE = mmap.PAGESIZE
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")


class _Slab(threading.local):
    pages: mmap.mmap | None = None
    used = 0


_slab = _Slab()


def allocate(spec: Spec, shape: Shape, is_transient: bool) -> Array:
    """An uninitialised array. A transient one comes from the heap, which reuses pages without a fault."""
    size = math.prod(shape) * spec.dtype.size
    try:
        if size < _LARGE:
            return np.empty(shape, spec.dtype.numpy)
        memory = _from_slab(size) if _HAS_HUGE_PAGES and not is_transient else scratch(size)
        return memory.view(spec.dtype.numpy).reshape(shape)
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
    if _slab.pages is None or _slab.used + span > _SLAB:
        _slab.pages, _slab.used = _huge_pages(_SLAB), 0
    pages, start = _slab.pages, _slab.used
    _slab.used += span
    block = np.frombuffer(pages, np.uint8, size, start)  # Every view of it keeps it alive.
    weakref.finalize(block, _give_back, pages, start, span).atexit = False
    return block


def _huge_pages(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(OSError):  # A kernel built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _give_back(pages: mmap.mmap, start: int, size: int) -> None:
    with suppress(OSError):  # Locked pages stay until the whole slab goes.
        pages.madvise(mmap.MADV_DONTNEED, start, size)
