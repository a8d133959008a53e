from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import defaultdict

from tfless.cli import options
from tfless.cli.output import FINDING, FINE, note, progress_bar, say, say_json
from tfless.errors import printable
from tfless.tensors.units import byte_size, counted, some
from tfless.tools.verify import Verification, verify


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", help=options.PATH_HELP)
    options.add_reading(parser, no_verify=False)
    options.add_scheduler(parser)


def run(args: Namespace) -> int:
    with progress_bar("verify") as progress, options.mapper(args) as mapper:
        report = verify(args.path, progress=progress, mapper=mapper, **options.open_options(args))
    if args.json:
        problems = [
            {
                "file": error.path,
                "tensor": error.tensor,
                "error": type(error).__name__,
                "message": error.reason,
            }
            for error in report.problems
        ]
        say_json(report._asdict() | {"ok": report.ok, "problems": problems})
    else:
        _say(report)
    if report.leftovers:
        note(f"an interrupted or running write has left files beside it: {some(report.leftovers)}")
    return FINE if report.ok else FINDING


def _say(report: Verification) -> None:
    by_cause = defaultdict(list)
    for error in report.problems:
        by_cause[error.path, error.reason].append(error.tensor)
    for (path, reason), names in by_cause.items():
        say(
            "\n".join(
                [
                    f"{printable(str(path))}: {reason}",
                    *(f"  {printable(name)}" for name in names if name is not None),
                ]
            )
        )
    checked = f"{report.format}, {counted(report.tensors, 'tensor')}, {byte_size(report.nbytes)}"
    if not report.ok:
        hurt = sum(error.tensor is not None for error in report.problems)
        count = f": {hurt:,} of {report.tensors:,} listed tensors are unreadable" if report.tensors else ""
        say(f"DAMAGED: {report.path}{count}")
    elif report.has_checksums:
        say(f"OK: {report.path}: {checked}; every checksum matches")
    else:
        say(f"OK: {report.path}: {checked}; structure only, as this format has no checksums")
