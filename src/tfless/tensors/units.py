"""Counts, sizes and lists as people read them."""

from __future__ import annotations

from collections.abc import Collection
from itertools import islice


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.95 or unit == "TB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def some(names: Collection[str], most: int = 5) -> str:
    """The first few names, quoted, and how many more there are."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, islice(names, most))) + more


def figure(value: float | None) -> str:
    """A statistic: integers in full, floats to four digits."""
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.4g}"
