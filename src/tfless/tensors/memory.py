"""Memory for results. Reading a large tensor costs more in page faults and copying than in checksums.

`np.empty` does badly on both. It starts 16 bytes into a page, where the kernel's copy from a page-aligned
file offset runs five times slower on AMD processors; and most of it is faulted in 4 KiB at a time. So large
results are carved, page-aligned, from slabs of huge pages.
"""

from __future__ import annotations

import mmap
from functools import cache

import numpy as np

from tfless.dtypes import DType
from tfless.errors import ResourceExhaustedError
from tfless.tensors.pieces import Array, Shape
from tfless.tensors.slabs import pool

PADDING = 48  # Before the bytes in a bytearray, to keep clear of that slow offset.
POOLED_FROM = 64 << 10
_KEPT_BY_THE_HEAP = 32 << 20
_PAGE = mmap.PAGESIZE
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")


def allocate(dtype: DType, shape: Shape, size: int, is_transient: bool) -> Array:
    """An uninitialised array of `size` bytes. A transient one comes from the heap, which reuses its pages."""
    try:
        if size < POOLED_FROM:
            return np.empty(shape, dtype.numpy)
        memory = pool.take(size) if _HAS_HUGE_PAGES and not is_transient else scratch(size)
        return np.ndarray(shape, dtype.numpy, memory)
    except (MemoryError, OSError):
        raise ResourceExhaustedError(
            f"an array of shape {list(shape)} does not fit in memory. Read it in slices with `lazy`."
        ) from None


def scratch(size: int) -> Array:
    """Bytes from the heap, page-aligned unless they are few."""
    if size < 16 * _PAGE:
        return np.empty(size, np.uint8)
    _let_the_heap_keep_batches()
    memory = np.empty(size + _PAGE, np.uint8)
    start = -memory.__array_interface__["data"][0] % _PAGE
    return memory[start : start + size]


@cache
def _let_the_heap_keep_batches() -> None:
    """glibc keeps twice as much free memory as the largest block that it has freed, so free a large one.

    Or it would give back each batch's pages, and fault them in for the next. These are never touched.
    """
    np.empty(_KEPT_BY_THE_HEAP // 2, np.uint8)
