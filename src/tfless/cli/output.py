"""Printing: results to stdout, messages and progress to stderr. Text from files is escaped here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tfless.errors import printable

FINE, FINDING, FAILED = 0, 1, 2


def say(text: str = "") -> None:
    """Print a result."""
    print(printable(text, keep="\n"))


def note(text: str) -> None:
    """Print a message that is not part of the result."""
    print("tfless: " + printable(text, keep="\n"), file=sys.stderr)


def say_json(value: object) -> None:
    """Print strict JSON. NaN and the infinities become the strings "nan", "inf" and "-inf"."""
    import json

    try:
        text = json.dumps(value, allow_nan=False)
    except ValueError:
        spelling = {"NaN": "nan", "Infinity": "inf", "-Infinity": "-inf"}
        text = json.dumps(json.loads(json.dumps(value), parse_constant=spelling.__getitem__))
    print(text)


def say_table(rows: Iterable[Sequence[str]], align: str) -> None:
    """Print aligned columns; `align` has a `<` or `>` for each."""
    columns = [list(map(printable, column)) for column in zip(*rows, strict=True)]
    if columns:
        # One huge cell must not pad every other row.
        widths = [min(max(map(len, column)), 120) for column in columns]
        line = "  ".join(f"{{:{side}{width}}}" for side, width in zip(align, widths, strict=True) if width)
        filled = [column for column, width in zip(columns, widths, strict=True) if width]
        print("\n".join(map(str.rstrip, map(line.format, *filled))))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A `progress(done, total)` callback, in bytes, that draws a bar; None when stderr is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    bars: list[Any] = []

    def progress(done: int, total: int) -> None:
        if not bars and done < total:
            from tqdm import tqdm

            bars.append(tqdm(desc=label, unit="B", unit_scale=True, delay=0.3, leave=False))
        for bar in bars:
            bar.total = total
            bar.update(done - bar.n)

    try:
        yield progress
    finally:
        for bar in bars:
            bar.close()
