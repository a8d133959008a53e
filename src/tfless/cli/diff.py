from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace

from tfless.cli import options
from tfless.cli.output import FINDING, FINE, note, progress_bar, say, say_json, say_table
from tfless.tensors.pieces import Spec
from tfless.tensors.units import counted, figure, some
from tfless.tools.diff import Difference, diff


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("a", help=options.PATH_HELP)
    parser.add_argument("b", help="the file to compare it with, of any format")
    parser.add_argument("--atol", type=float, default=0, help="absolute tolerance (default: exact)")
    parser.add_argument("--rtol", type=float, default=0, help="tolerance relative to the larger value")
    parser.add_argument("--ignore-dtype", action="store_true", help="compare only shapes and values")
    options.add_selection(parser)
    options.add_reading(parser)
    options.add_scheduler(parser)


def run(args: Namespace) -> int:
    with (
        options.open_path(args, args.a) as a,
        options.open_path(args, args.b) as b,
        progress_bar("diff") as progress,
        options.mapper(args) as mapper,
    ):
        report = diff(
            a,
            b,
            atol=args.atol,
            rtol=args.rtol,
            ignore_dtype=args.ignore_dtype,
            names=args.names,
            include=args.include,
            exclude=args.exclude,
            progress=progress,
            mapper=mapper,
        )
    options.note_values(args, report.is_quantized)
    if args.json:
        records = [vars(item) | {"a": _record(item.a), "b": _record(item.b)} for item in report.differences]
        say_json(
            {
                "a": a.path,
                "b": b.path,
                "same": report.same,
                "equal": report.equal,
                "ignored": report.ignored,
                "differences": records,
            }
        )
    else:
        say_table(map(_row, report.differences), "<<<<")
        verdict = "No differences" if report.same else counted(len(report.differences), "difference")
        within = " within the tolerance" if args.atol or args.rtol else ""
        say(f"{verdict}; {counted(report.equal, 'tensor')} equal{within}.")
        if report.ignored:
            note(f"ignored bookkeeping and state that only one of the formats keeps: {some(report.ignored)}")
    return FINE if report.same else FINDING


def _record(spec: Spec | None) -> dict[str, object] | None:
    return None if spec is None else {"dtype": spec.dtype.name, "shape": spec.shape}


def _row(item: Difference) -> tuple[str, str, str, str]:
    sides = dict.fromkeys(f"{spec.dtype.name} {list(spec.shape)}" for spec in (item.a, item.b) if spec)
    detail = ""
    if item.a and item.count is not None:
        detail = f"{item.count:,} of {counted(math.prod(item.a.shape), 'value')}"
        if item.max_abs is not None:
            detail += f", max abs {figure(item.max_abs)}, max rel {figure(item.max_rel)}"
    return item.kind, item.name, " -> ".join(sides), detail
