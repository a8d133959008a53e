"""Laying out a model's description."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

_WIDEST_COLUMN = 60  # One long name should not push every row aside.


def section(title: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """A blank line, a title and aligned rows; nothing if there are no rows."""
    if not rows:
        return
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    yield ""
    yield title
    for row in rows:
        yield ("  " + "  ".join(map(str.ljust, row, widths))).rstrip()
