"""`stats` as one self-contained HTML page: no scripts, and nothing fetched."""

from __future__ import annotations

from collections.abc import Mapping

from tfless.tensors.html import table, text
from tfless.tensors.units import byte_size, counted, figure
from tfless.tools.stats import TensorStats

_STYLE = """
:root { color-scheme: light dark; --ink: #2f6fde; --line: #8884; --bad: #d92d20 }
body { font: 14px system-ui, sans-serif; margin: 2rem }
h1 { font-size: 1.3rem; overflow-wrap: anywhere }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th { position: sticky; top: 0; background: Canvas }
th, td { padding: .3rem .6rem; border-bottom: 1px solid var(--line); text-align: right; white-space: nowrap }
th:nth-child(-n+3), td:nth-child(-n+3) { text-align: left }
td:first-child { font-family: ui-monospace, monospace; white-space: normal; overflow-wrap: anywhere;
  min-width: 16rem }
svg { fill: var(--ink); vertical-align: middle }
strong { color: var(--bad) }
.size { display: block; height: 3px; margin-left: auto; background: var(--ink) }
"""
_COLUMNS = (
    "tensor",
    "dtype",
    "shape",
    "size",
    "min",
    "histogram",
    "max",
    "mean",
    "std",
    "zeros",
    "NaN",
    "Inf",
)


def stats_page(title: str, report: Mapping[str, TensorStats]) -> str:
    tensors = report.values()
    largest = max((tensor.nbytes for tensor in tensors), default=0) or 1
    with_nans = sum(tensor.nans > 0 for tensor in tensors)
    verdict = f"<strong>NaNs in {counted(with_nans, 'tensor')}.</strong>" if with_nans else "No NaNs."
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{text(title)}</title>
<style>{_STYLE}</style>
<h1>{text(title)}</h1>
<p>{counted(len(report), "tensor")}, {byte_size(sum(tensor.nbytes for tensor in tensors))}. {verdict}
Figures and histograms are of the finite values.</p>
{table(_COLUMNS, (_row(tensor, largest) for tensor in tensors))}
</html>
"""


def _row(tensor: TensorStats, largest: int) -> list[str]:
    size = f'{byte_size(tensor.nbytes)}<span class="size" style="width:{tensor.nbytes / largest:.1%}"></span>'
    return [
        text(tensor.name),
        tensor.dtype.name,
        str(list(tensor.shape)),
        size,
        figure(tensor.min),
        _histogram(tensor.counts),
        *map(figure, (tensor.max, tensor.mean, tensor.std)),
        *(
            ["", "", ""]
            if tensor.dtype.is_object
            else [f"{tensor.zeros:,}", _flag(tensor.nans), _flag(tensor.infs)]
        ),
    ]


def _flag(count: int) -> str:
    return f"<strong>{count:,}</strong>" if count else "0"


def _histogram(counts: list[int]) -> str:
    if not counts:
        return ""
    peak = max(counts)
    # Any bin with a value shows, since outliers are what people look for.
    steps = "".join(f"V{28 - (count and max(1, round(28 * count / peak)))}h1" for count in counts)
    margin = max(0, 8 - len(counts)) / 2
    return (
        f'<svg width="160" height="28" viewBox="{-margin} 0 {len(counts) + 2 * margin} 28" '
        f'preserveAspectRatio="none" role="img" aria-label="histogram"><path d="M0 28{steps}V28z"/></svg>'
    )
