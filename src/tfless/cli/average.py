from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

from tfless.cli import options
from tfless.cli.convert import DESTINATION_HELP
from tfless.cli.output import FINE, progress_bar, say_json
from tfless.tools.average import average


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="source",
        help="checkpoints with the same names, dtypes and shapes; a folder of them; or a quoted pattern",
    )
    parser.add_argument("-o", "--output", required=True, help=DESTINATION_HELP)
    parser.add_argument("--last", type=int, metavar="N", help="take only the latest N of a folder or pattern")
    options.add_writing(parser)
    options.add_reading(parser)
    options.add_scheduler(parser)


def run(args: Namespace) -> int:
    with ExitStack() as stack:
        saved = average(
            args.sources,
            args.output,
            last=args.last,
            progress=stack.enter_context(progress_bar("average")),
            mapper=stack.enter_context(options.mapper(args)),
            **options.open_options(args) | options.save_options(args),
        )
    if args.json:
        say_json(vars(saved) | {"dry_run": args.dry_run})
    else:
        options.say_saved(args, saved)
    return FINE
