"""What a port did, or why it could not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tfless.errors import InvalidArgumentError, printable
from tfless.tensors import html
from tfless.tensors.pieces import Shape
from tfless.tensors.units import counted

_HEADER = ("parameter", "shape", "source", "matched by", "how")


class Pairing(NamedTuple):
    """One parameter of the model, and where its value came from."""

    parameter: str
    shape: Shape
    sources: tuple[str, ...]  # The weights' names in the source, before `rename`.
    matched_by: str  # "name", "shape" or "order".
    how: str  # "transposed", say.


@dataclass(repr=False)
class Report:
    """Prints as a table, in a terminal or a notebook."""

    pairings: list[Pairing]
    unfilled: list[str]  # The model's parameters that keep their old values.
    unused: list[str]  # The keys of the source's weights that went nowhere.
    ignored: list[str]  # The keys of optimizer state, bookkeeping and what was excluded.
    problems: list[str]  # Each would be an error under `strict`.
    notes: list[str]  # What the model's own code must get right.

    def __repr__(self) -> str:
        rows = [_HEADER, *self._rows()]
        widths = [min(max(len(row[column]) for row in rows), 80) for column in range(len(_HEADER))]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(map(printable, [*table, *self._remarks()]))

    def _repr_html_(self) -> str:
        rows = ([f"<code>{html.text(cell)}</code>" for cell in row] for row in self._rows())
        remarks = "".join(f"\n<p><code>{html.text(remark)}</code></p>" for remark in self._remarks())
        return html.table(_HEADER, rows) + remarks

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (it.parameter, str(list(it.shape)), ", ".join(it.sources), it.matched_by, it.how)
            for it in self.pairings
        ]

    def _remarks(self) -> list[str]:
        summary = f"Filled {counted(len(self.pairings), 'parameter')}"
        if self.unfilled or self.unused:
            summary += (
                f"; left {len(self.unfilled):,} unfilled and {counted(len(self.unused), 'weight')} unused"
            )
        if self.ignored:
            summary += f"; ignored {counted(len(self.ignored), 'other tensor')}"
        problems = [f"Problem: {problem}" for problem in self.problems]
        return [f"{summary}.", *problems, *(f"Note: {note}" for note in self.notes)]


class PortError(InvalidArgumentError):
    """The source and the model do not go together. `report` has the pairings that were found."""

    report: Report | None = None
