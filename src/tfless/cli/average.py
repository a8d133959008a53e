from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

from tfless.cli import options
from tfless.cli.output import FINE, progress_bar, say_json
from tfless.tools.average import average


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="source", help="files with the same names, dtypes and shapes"
    )
    parser.add_argument("-o", "--output", required=True, help="a .safetensors or .npz file, or a V2 prefix")
    options.add_writing(parser)
    options.add_reading(parser)
    options.add_scheduler(parser)


def run(args: Namespace) -> int:
    with ExitStack() as stack:
        files = [stack.enter_context(options.open_path(args, path)) for path in args.sources]
        progress = stack.enter_context(progress_bar("average"))
        mapper = stack.enter_context(options.mapper(args))
        saved = average(files, args.output, progress=progress, mapper=mapper, **options.save_options(args))
    if args.json:
        say_json(vars(saved) | {"dry_run": args.dry_run})
    else:
        options.say_saved(args, saved)
    return FINE
