from __future__ import annotations

import os
import runpy
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from importlib.util import find_spec

from tfless.cli.output import FINDING, FINE
from tfless.errors import InvalidArgumentError, MissingFileError


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s SCRIPT [ARGS ...]\n       %(prog)s -m MODULE [ARGS ...]"
    parser.add_argument("-m", dest="module", nargs=REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=REMAINDER, help="a Python file, and its arguments")


def run(args: Namespace) -> int:
    from tfless.compat.standin import install_as_tensorflow

    # argparse gives what follows a `--` to the positional.
    command = [*(args.module or ()), *args.script]
    if not command:
        raise InvalidArgumentError("name a script, or a module with -m.")
    name = command[0]
    if not args.module and not os.path.exists(name):
        raise MissingFileError("no such script.", path=name)
    install_as_tensorflow()
    sys.argv = command
    sys.path.insert(0, os.getcwd() if args.module else os.path.dirname(os.path.realpath(name)))
    if args.module and not find_spec(name.partition(".")[0] or name):
        raise MissingFileError(f"there is no module {name!r}.")
    try:
        if args.module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")
    except Exception as error:
        # The script's own failure, so it is shown as Python would show it, without our frames.
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return FINDING
    return FINE
