from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

from tfless.cli import options
from tfless.cli.output import FINE, progress_bar, say_json, say_table
from tfless.tools.convert import convert


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", help=options.PATH_HELP)
    parser.add_argument("destination", help="a .safetensors or .npz file, or else a V2 checkpoint's prefix")
    edits = parser.add_argument_group("edits, in the order that they apply")
    edits.add_argument(
        "--names",
        choices=("key", "path", "variable"),
        default="key",
        help="call a TF2 checkpoint's tensors by key (default), object path or variable name",
    )
    for flag, text in (("--include", "keep only matching names"), ("--exclude", "drop matching names")):
        edits.add_argument(flag, action="append", default=[], metavar="REGEX", help=f"{text}; repeatable")
    edits.add_argument("--drop-optimizer", action="store_true", help="drop optimizer state, never a weight")
    edits.add_argument("--use-ema", action="store_true", help="put moving averages in place of their weights")
    edits.add_argument("--values-from", metavar="PATH", help="take new values from the same names in PATH")
    edits.add_argument(
        "--rename",
        action="append",
        default=[],
        nargs=2,
        metavar=("OLD", "NEW"),
        help=r"replace the regular expression OLD by NEW, which may use \1; repeatable",
    )
    edits.add_argument("--cast", metavar="DTYPE", help="cast float tensors, to float16 or bfloat16, say")
    parser.add_argument("--saved-model", action="store_true", help="write a copy of the source SavedModel")
    options.add_writing(parser)
    options.add_reading(parser)
    options.add_scheduler(parser)


def run(args: Namespace) -> int:
    chosen = ("names", "include", "exclude", "drop_optimizer", "use_ema", "rename", "cast", "saved_model")
    with ExitStack() as stack:
        source = stack.enter_context(options.open_path(args, args.source))
        values = stack.enter_context(options.open_path(args, args.values_from)) if args.values_from else None
        result = convert(
            source,
            args.destination,
            replace=values,
            mapper=stack.enter_context(options.mapper(args)),
            progress=stack.enter_context(progress_bar("convert")),
            **{name: getattr(args, name) for name in chosen},
            **options.save_options(args),
        )
    if args.json:
        say_json(vars(result) | {"changes": list(map(vars, result.changes)), "dry_run": args.dry_run})
        return FINE
    if args.dry_run:
        say_table(((change.source, ", ".join(change.how)) for change in result.changes), "<<")
    options.say_saved(args, result)
    return FINE
