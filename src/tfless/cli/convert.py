from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

from tfless.cli import options
from tfless.cli.output import FINE, progress_bar, say_json, say_table
from tfless.formats.table import written_suffixes
from tfless.tools.convert import convert

DESTINATION_HELP = f"a file ({written_suffixes()}), or else a V2 checkpoint's prefix"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", help=options.PATH_HELP)
    parser.add_argument("destination", help=DESTINATION_HELP)
    edits = parser.add_argument_group("edits, in the order that they apply")
    options.add_selection(edits)
    edits.add_argument("--use-ema", action="store_true", help="put moving averages in place of their weights")
    edits.add_argument(
        "--ema-name",
        action="append",
        default=[],
        metavar="NAME",
        help="the averages are called WEIGHT/NAME, where the file leaves that in doubt; repeatable",
    )
    edits.add_argument(
        "--drop-optimizer",
        action="store_true",
        help="drop optimizer state, metrics' counters and seeds, never a weight",
    )
    edits.add_argument("--values-from", metavar="PATH", help="take new values from the same names in PATH")
    edits.add_argument("--resize", action="store_true", help="let the new values have other shapes")
    edits.add_argument(
        "--layout", choices=("torch", "flax"), help="keep the weights, with that framework's names and axes"
    )
    edits.add_argument(
        "--kind",
        action="append",
        default=[],
        nargs=2,
        metavar=("PATTERN", "KIND"),
        help="say what the weights whose names match are: dense, embedding, conv, conv_transpose, depthwise "
        "or plain; or, for a .weights.h5, which Keras models are sequential; repeatable",
    )
    edits.add_argument(
        "--forget-bias",
        type=float,
        metavar="VALUE",
        help="for --layout, that of TF1's LSTM cells, where no graph records it; TensorFlow's default is 1",
    )
    edits.add_argument(
        "--rename",
        action="append",
        default=[],
        nargs=2,
        metavar=("OLD", "NEW"),
        help=r"replace the regular expression OLD by NEW, which may use \1; repeatable",
    )
    edits.add_argument(
        "--add", action="append", default=[], metavar="PATH", help="merge in PATH's tensors; repeatable"
    )
    edits.add_argument("--cast", metavar="DTYPE", help="cast float tensors, to float16 or bfloat16, say")
    parser.add_argument("--saved-model", action="store_true", help="write a copy of the source SavedModel")
    options.add_writing(parser)
    options.add_reading(parser)
    options.add_scheduler(parser)


def run(args: Namespace) -> int:
    with ExitStack() as stack:
        source = stack.enter_context(options.open_path(args, args.source))
        values = stack.enter_context(options.open_path(args, args.values_from)) if args.values_from else None
        result = convert(
            source,
            args.destination,
            names=args.names,
            include=args.include,
            exclude=args.exclude,
            use_ema=args.use_ema,
            ema_name=args.ema_name,
            drop_optimizer=args.drop_optimizer,
            replace=values,
            resize=args.resize,
            layout=args.layout,
            kinds=dict(args.kind) or None,
            forget_bias=args.forget_bias,
            rename=args.rename,
            add=[stack.enter_context(options.open_path(args, path)) for path in args.add],
            cast=args.cast,
            saved_model=args.saved_model,
            mapper=stack.enter_context(options.mapper(args)),
            progress=stack.enter_context(progress_bar("convert")),
            **options.save_options(args),
        )
    if args.json:
        say_json(vars(result) | {"changes": list(map(vars, result.changes)), "dry_run": args.dry_run})
        return FINE
    if args.dry_run:
        say_table(
            ((change.source or change.name or "", ", ".join(change.how)) for change in result.changes), "<<"
        )
    options.say_saved(args, result)
    return FINE
