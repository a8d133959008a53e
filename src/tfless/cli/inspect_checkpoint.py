from __future__ import annotations

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from tfless import train
from tfless.cli import options
from tfless.cli.output import FINE, say
from tfless.errors import InvalidArgumentError, printable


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
    try:
        excluded = re.compile(args.count_exclude_pattern)
    except re.error as error:
        raise InvalidArgumentError(
            f"--count_exclude_pattern is not a regular expression ({error})."
        ) from None
    reader = train.NewCheckpointReader(options.location(args, args.file_name))
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    if args.all_tensors or args.all_tensor_names or args.tensor_name:
        for name in shapes if args.all_tensors or args.all_tensor_names else [args.tensor_name]:
            value = reader.get_tensor(name) if args.all_tensors or not args.all_tensor_names else None
            say(f"tensor: {printable(name)} ({dtypes[name].name}) {shapes[name]}")
            if value is not None:
                say("<not convertible to a numpy dtype>" if dtypes[name] == "variant" else _text(value, args))
    else:
        # The keys of slices are binary, and TensorFlow prints them so; here they are escaped.
        say(reader.debug_string().decode(errors="ignore"))
    counts = {name: math.prod(shape) for name, shape in shapes.items()}
    if excluded.pattern:
        left_out = [counts.pop(name) for name in shapes if excluded.search(name)]
        amount = f"{len(left_out)} tensors ({sum(left_out)} params)"
        say(f"# Excluding {amount} that match {excluded.pattern} when counting.")
    say(f"# Total number of params: {sum(counts.values())}")
    return FINE


def _text(value: object, args: Namespace) -> str:
    import numpy as np

    try:
        with np.printoptions(**dict(args.printoptions)):
            return str(value)
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(f"NumPy refuses the --printoptions: {error}") from None


def _print_option(text: str) -> tuple[str, Any]:
    import numpy as np

    key, _, value = text.partition("=")
    current: Any = np.get_printoptions()
    kind = type(current.get(key))
    if kind not in (bool, int, str):
        raise ArgumentTypeError(f"{key!r} is not a NumPy print option that can be set here")
    return key, value.lower() in ("true", "t", "1") if kind is bool else kind(value)
