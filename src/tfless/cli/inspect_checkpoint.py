from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import ExitStack
from typing import Any

from tfless.cli import options
from tfless.cli.output import FINE
from tfless.compat.inspect_checkpoint import print_tensors_in_checkpoint_file
from tfless.errors import InvalidArgumentError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--file_name", required=True, help="any path to a checkpoint")
    parser.add_argument("--tensor_name", default="", help="print this tensor")
    for flag, text in (("--all_tensors", "print every tensor"), ("--all_tensor_names", "list every tensor")):
        parser.add_argument(flag, nargs="?", const=True, type=lambda word: word.lower() == "true", help=text)
    parser.add_argument("--count_exclude_pattern", default="", help="leave matching names out of the count")
    parser.add_argument(
        "--printoptions",
        nargs="*",
        default=[],
        type=_print_option,
        metavar="KEY=VALUE",
        help="NumPy print options",
    )
    options.add_storage(parser)


def run(args: Namespace) -> int:
    with ExitStack() as stack:
        if args.printoptions:
            import numpy as np

            try:
                stack.enter_context(np.printoptions(**dict(args.printoptions)))
            except (ValueError, TypeError) as error:
                raise InvalidArgumentError(f"NumPy refuses the --printoptions: {error}") from None
        print_tensors_in_checkpoint_file(
            options.location(args, args.file_name),
            args.tensor_name,
            args.all_tensors,
            args.all_tensor_names,
            args.count_exclude_pattern,
        )
    return FINE


def _print_option(text: str) -> tuple[str, Any]:
    import numpy as np

    key, _, value = text.partition("=")
    current: Any = np.get_printoptions()
    kind = type(current.get(key))
    if kind not in (bool, int, str):
        raise ArgumentTypeError(f"{key!r} is not a NumPy print option that can be set here")
    return key, value.lower() in ("true", "t", "1") if kind is bool else kind(value)
