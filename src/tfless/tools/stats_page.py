"""`stats` as one self-contained HTML page. It fetches nothing, and runs no script but its own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tfless.tensors.html import text
from tfless.tensors.roles import ROLES, Role
from tfless.tensors.units import byte_size, counted, figure
from tfless.tools.stats import TensorStats

_TITLES: dict[Role | None, str] = {
    None: "Arguments and results",
    "weight": "Weights",
    "optimizer": "Optimizer state",
    "ema": "Moving averages",
    "bookkeeping": "Bookkeeping",
}
_COLUMNS = "tensor dtype shape size min histogram max mean std zeros NaN Inf".split()  # noqa: SIM905


class Entry(NamedTuple):
    """One row. `title` is the name that people know the tensor by, and `key` the file's."""

    title: str
    key: str
    role: Role | None  # None in the record of a run.
    stats: TensorStats


def stats_page(title: str, entries: Sequence[Entry], remarks: Iterable[str] = ()) -> str:
    # Here, as `stats` without a page has no use for them.
    import base64
    import hashlib
    from importlib.resources import files

    style, script = (
        files("tfless.tools").joinpath(f"stats_page.{kind}").read_text("utf-8") for kind in ("css", "js")
    )
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'"
    not_finite = [entry for entry in entries if entry.stats.nans or entry.stats.infs]
    not_finite.sort(key=lambda entry: not entry.stats.nans)
    sections = [_section("NaNs and infinities", not_finite, is_open=True)]
    for role in (None, *ROLES):
        members = [entry for entry in entries if entry.role == role]
        is_open = role == "weight" or len(members) == len(entries)
        sections.append(_section(_TITLES[role], members, is_open))
    notes = " ".join(map(text, ["Figures and histograms are of the finite values.", *remarks]))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{text(title)}</title>
<style>{style}</style>
<h1>{text(title)}</h1>
<p id="summary">{_summary(entries)}</p>
<p class="faint">{notes}</p>
<p><input type="search" placeholder="Filter by name" aria-label="Filter by name"> <output></output></p>
{"".join(sections)}
<script>{script}</script>
</html>
"""


def _summary(entries: Sequence[Entry]) -> str:
    weights = sum(entry.stats.size for entry in entries if entry.role == "weight")
    amount = _amount(entries)
    sentences = [f"{amount}; {counted(weights, 'value')} in weights." if weights else f"{amount}."]
    for kind, count in (
        ("NaNs", sum(entry.stats.nans > 0 for entry in entries)),
        ("Infs", sum(entry.stats.infs > 0 for entry in entries)),
    ):
        sentences.append(
            f"<strong>{kind} in {counted(count, 'tensor')}.</strong>" if count else f"No {kind}."
        )
    return " ".join(sentences)


def _amount(entries: Sequence[Entry]) -> str:
    return f"{counted(len(entries), 'tensor')}, {byte_size(sum(entry.stats.nbytes for entry in entries))}"


def _section(title: str, entries: Sequence[Entry], is_open: bool) -> str:
    if not entries:
        return ""
    largest = max(entry.stats.nbytes for entry in entries) or 1
    head = "".join(
        f"<th>{name}</th>" if name == "histogram" else f"<th><button>{name}</button></th>"
        for name in _COLUMNS
    )
    rows = "\n".join(_row(entry, largest) for entry in entries)
    return (
        f"<details{' open' if is_open else ''}><summary><h2>{title}</h2> {_amount(entries)}</summary>\n"
        f"<table><thead><tr>{head}</tr></thead>\n<tbody>\n{rows}\n</tbody></table></details>\n"
    )


def _row(entry: Entry, largest: int) -> str:
    tensor = entry.stats
    bar = f'<span class="size" style="width:{tensor.nbytes / largest:.1%}"></span>'
    cells = [
        f'<td title="{text(entry.key)}">{text(entry.title).replace("/", "/<wbr>")}</td>',
        f"<td>{tensor.dtype.name}</td>",
        _cell(tensor.size, str(list(tensor.shape))),
        _cell(tensor.nbytes, byte_size(tensor.nbytes) + bar),
        _cell(tensor.min, figure(tensor.min)),
        f"<td>{_histogram(tensor.counts) if tensor.min != tensor.max else ''}</td>",
        *(_cell(value, figure(value)) for value in (tensor.max, tensor.mean, tensor.std)),
    ]
    if tensor.dtype.is_object:
        cells += ["<td></td>"] * 3
    else:
        cells.append(_cell(tensor.zeros, f"{tensor.zeros:,}"))
        cells += [_cell(n, f"<strong>{n:,}</strong>" if n else "0") for n in (tensor.nans, tensor.infs)]
    return f"<tr>{''.join(cells)}</tr>"


def _cell(value: float | None, shown: str) -> str:
    """The page sorts by `value`."""
    return "<td></td>" if value is None else f'<td data-value="{value}">{shown}</td>'


def _histogram(counts: list[int]) -> str:
    peak = max(counts)
    # Any bin with a value shows, since outliers are what people look for.
    heights = [max(1, round(28 * count / peak)) if count else 0 for count in counts]
    steps = "".join(f"V{28 - height}h1" for height in heights)
    margin = max(0, 8 - len(counts)) / 2
    return (
        f'<svg width="128" height="28" viewBox="{-margin} 0 {len(counts) + 2 * margin} 28" '
        f'preserveAspectRatio="none" role="img" aria-label="histogram"><path d="M0 28{steps}V28z"/></svg>'
    )
