from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import fields

from tfless.cli import options
from tfless.cli.output import FINDING, FINE, progress_bar, say, say_json, say_table
from tfless.errors import InvalidArgumentError
from tfless.storage.location import Location
from tfless.storage.publish import Publication, refuse_existing
from tfless.tensors.units import counted, figure, some
from tfless.tools.stats import TensorStats, stats
from tfless.tools.stats_page import stats_page

_WIDTH = 16
_HEADER = ("name", "dtype", "shape", "min", "histogram", "max", "mean", "std", "zeros", "NaN", "Inf")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", help=options.PATH_HELP)
    parser.add_argument("names", nargs="*", metavar="name", help="only these tensors")
    parser.add_argument("--html", metavar="FILE", help="also write a self-contained page")
    parser.add_argument("--force", action="store_true", help="replace an existing page")
    options.add_reading(parser)
    options.add_scheduler(parser)


def run(args: Namespace) -> int:
    page = _page_location(args) if args.html else None
    with (
        options.open_path(args, args.path) as file,
        progress_bar("stats") as progress,
        options.mapper(args) as mapper,
    ):
        report = stats(file, args.names or None, progress=progress, mapper=mapper)
    if page:
        with Publication(page.parent, page.name) as publication:
            with publication.stage().create(exclusive=not args.force) as sink:
                sink.write(stats_page(file.path, report).encode())
            publication.commit()
    with_nans = [name for name, tensor in report.items() if tensor.nans]
    if args.json:
        keys = [field.name for field in fields(TensorStats)]
        records = [
            {key: getattr(it, key) for key in keys} | {"dtype": it.dtype.name} for it in report.values()
        ]
        say_json({"path": file.path, "tensors": records, "with_nans": with_nans})
    else:
        say_table([_HEADER, *map(_row, report.values())], "<<<><>>>>>>")
        with_infs = [name for name, tensor in report.items() if tensor.infs]
        for what, names in (("NaNs", with_nans), ("Infs", with_infs)):
            say(f"{what} in {counted(len(names), 'tensor')}: {some(names)}" if names else f"No {what}.")
    return FINDING if with_nans else FINE


def _page_location(args: Namespace) -> Location:
    page = options.location(args, args.html)
    if page.is_dir() or not page.name:
        raise InvalidArgumentError("it is a folder. Name the page, such as stats.html.", path=str(page))
    if page.is_file() and not args.force:
        raise refuse_existing(page)
    return page


def _row(tensor: TensorStats) -> list[str]:
    counts = ["" if tensor.dtype.is_object else f"{n:,}" for n in (tensor.zeros, tensor.nans, tensor.infs)]
    figures = map(figure, (tensor.max, tensor.mean, tensor.std))
    described = tensor.name, tensor.dtype.name, str(list(tensor.shape))
    return [*described, figure(tensor.min), _sparkline(tensor.counts), *figures, *counts]


def _sparkline(counts: list[int]) -> str:
    if len(counts) < 2:
        return ""
    levels = " ▁▂▃▄▅▆▇█" if (sys.stdout.encoding or "").lower().startswith("utf") else " .:-=+*%#"
    step = -(-len(counts) // _WIDTH)
    bars = [sum(counts[at : at + step]) for at in range(0, len(counts), step)]
    peak = max(bars)
    return "".join([levels[-(-8 * bar // peak)] for bar in bars])
