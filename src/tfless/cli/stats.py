from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from typing import NamedTuple

from tfless import locate
from tfless.cli import options
from tfless.cli.output import FINDING, FINE, progress_bar, say, say_json, say_table
from tfless.errors import InvalidArgumentError, UnimplementedError, printable
from tfless.formats.base import Options, Series
from tfless.formats.choices import natural_order
from tfless.storage.location import Location
from tfless.storage.publish import publish_file, refuse_existing
from tfless.tensors.file import TensorFile
from tfless.tensors.units import counted, figure, some
from tfless.tools.naming import select
from tfless.tools.stats import Run, TensorStats, choose, file_stats, series_stats
from tfless.tools.stats_page import Entry, stats_page

_WIDTH = 16
_HEADER = ("name", "dtype", "shape", "min", "histogram", "max", "mean", "std", "zeros", "NaN", "Inf")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", help=f"{options.PATH_HELP}; or a folder of XLA snapshots")
    parser.add_argument("tensors", nargs="*", metavar="name", help="only these tensors")
    parser.add_argument("--html", metavar="FILE", help="also write a self-contained page")
    parser.add_argument("--force", action="store_true", help="replace an existing page")
    options.add_selection(parser)
    options.add_reading(parser)
    options.add_scheduler(parser)


class _Findings(NamedTuple):
    path: str
    entries: list[Entry]
    remarks: list[str]  # Sentences that belong with the figures.
    facts: dict[str, object]  # The same, for --json.


def run(args: Namespace) -> int:
    page = _page_location(args) if args.html else None
    place = options.location(args, args.path)
    series = locate.find_series(place)
    path, entries, remarks, facts = _of_file(args) if series is None else _of_series(args, str(place), series)
    if page:
        by_name = sorted(entries, key=lambda entry: natural_order(entry.title))
        content = stats_page(path, by_name if series is None else entries, remarks).encode()
        publish_file(page, lambda sink: sink.write(content), overwrite=args.force)
    report = [entry.stats for entry in entries]
    with_nans = [tensor.name for tensor in report if tensor.nans]
    if args.json:
        keys = [field.name for field in fields(TensorStats)]
        records = [{key: getattr(it, key) for key in keys} | {"dtype": it.dtype.name} for it in report]
        say_json({"path": path, "tensors": records, "with_nans": with_nans, **facts})
    else:
        say_table([_HEADER, *map(_row, report)], "<<<><>>>>>>")
        with_infs = [tensor.name for tensor in report if tensor.infs]
        for what, names in (("NaNs", with_nans), ("Infs", with_infs)):
            say(f"{what} in {counted(len(names), 'tensor')}: {some(names)}" if names else f"No {what}.")
        if series is not None:
            say("\n".join(map(printable, remarks)))
    return FINDING if with_nans else FINE


def _of_file(args: Namespace) -> _Findings:
    with (
        options.open_path(args, args.path) as file,
        progress_bar("stats") as progress,
        options.mapper(args) as mapper,
    ):
        chosen = choose(file, args.tensors or None, args.names, args.include, args.exclude)
        report = file_stats(file, chosen, progress, mapper)
        if args.html:
            titles = select(file, "variable") if args.names == "key" else chosen
            entries = [Entry(titles[key], key, file.roles.of(key), report[it]) for key, it in chosen.items()]
        else:
            entries = [Entry(name, key, "weight", report[name]) for key, name in chosen.items()]
        is_quantized = any(_is_quantized(file, key) for key in chosen)
    remark = options.note_values(args, is_quantized)
    return _Findings(file.path, entries, [remark], {"dequantized": args.dequantize} if remark else {})


def _is_quantized(file: TensorFile, key: str) -> bool:
    try:
        return file.quantization(key) is not None
    except UnimplementedError:  # A scheme of the model's own.
        return True


def _of_series(args: Namespace, path: str, series: Series) -> _Findings:
    reading = Options(args.verify, padding=args.padding)
    runs = list(series_stats(series, args.tensors or None, args.include, args.exclude, reading))
    entries = [Entry(name, name, None, tensor) for run in runs for name, tensor in run.report.items()]
    with_nans = [run for run in runs if any(tensor.nans for tensor in run.report.values())]
    makers = [run for run in with_nans if not run.takes_nans]
    order = "in the order that they ran"
    if not series.is_ordered:
        order = "module by module, as the files' times no longer tell how the modules alternated"
        # A run that was given NaNs came after the one that made them.
        with_nans = makers or with_nans
    remarks = [f"{counted(len(runs), 'snapshot')}, {order}."]
    firsts = with_nans[:1] if series.is_ordered else _first_of_each_module(with_nans)
    if len(firsts) > 1:
        remarks.append("Any of these may be the first with a NaN:")
        remarks += [f"  {_place_of_nans(run)}." for run in firsts]
    elif firsts:
        remarks.append(f"The first with a NaN is {_place_of_nans(firsts[0])}.")
        if makers and makers[0] is not firsts[0]:
            remarks.append(f"The first that makes one from arguments with none is {makers[0].path}.")
    facts: dict[str, object] = {
        "snapshots": [run.path for run in runs],
        "first_with_nans": firsts[0].path if len(firsts) == 1 else None,
        "candidates_for_first": [run.path for run in firsts],
    }
    return _Findings(path, entries, remarks, facts)


def _first_of_each_module(runs: list[Run]) -> list[Run]:
    firsts: dict[str, Run] = {}
    for run in runs:
        module = run.path.rsplit(".", 3)[0]  # Before `.snapshot.NUMBER.pb`.
        firsts.setdefault(module, run)
    return list(firsts.values())


def _place_of_nans(run: Run) -> str:
    names = [name.rpartition("/")[2] for name, tensor in run.report.items() if tensor.nans]
    return f"{run.path}, in {some(names)}"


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
