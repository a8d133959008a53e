"""The `tfless` command.

Each subcommand is a module here with `add_arguments(parser)` and `run(args) -> int`. Only the one that
runs is imported, which keeps start-up short.
"""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from tfless.cli.output import FAILED, note
from tfless.errors import Error
from tfless.version import __version__

COMMANDS = {
    "ls": "list tensors with their dtypes, shapes and sizes",
    "show": "print a tensor's values",
    "verify": "check every checksum and explain any damage",
    "stats": "ranges, means, NaN counts and histograms",
    "diff": "compare the tensors of two files",
    "convert": "write tensors to another format, with optional edits",
    "average": "write the mean of several checkpoints",
    "graph": "describe a model: its signatures, ops, nodes or layers",
    "check": "say which TensorFlow releases can load a model",
    "freeze": "turn a model's variables into constants, in one .pb file",
    "repair": "write a copy of a model that a given TensorFlow loads",
    "run": "run a script whose `import tensorflow` only reads checkpoints",
    "op": "print an op's signature and history",
    "inspect-checkpoint": "the flags and output of TensorFlow's inspect_checkpoint",
    "completion": "print a shell completion script",
}
_EDITS = ("--use-ema", "--drop-optimizer", "--cast", "--rename", "--include", "--exclude")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse repeats a misplaced argument, which may be a signed URL or a storage option."""
        from tfless.storage.urls import redact

        secret = r"(?is)((?:headers\.|key|secret|token|pass|credential|connection)[\w.-]*=).*"
        super().error(re.sub(secret, r"\1***", redact(message)))


class _CommandParser(_Parser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        """Left to argparse, an unknown option gets the usage of `tfless`, and not of the command."""
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}{_convert_hint(unknown)}")
        return parsed, unknown


def _convert_hint(unknown: list[str]) -> str:
    """People expect the edits, such as --use-ema, wherever a command writes weights."""
    edits = [flag for flag in _EDITS if flag in unknown]
    return f"\n{edits[0]} belongs to `tfless convert`, so run that as a step of its own." if edits else ""


def build_parser(only: Sequence[str] | None = None) -> argparse.ArgumentParser:
    """The parser, with the arguments of the commands in `only` (by default, of all)."""
    parser = _Parser(
        prog="tfless",
        description="TensorFlow's files, without TensorFlow.",
        epilog="Exit status: 0 fine; 1 a finding (damage, a difference, NaNs, an incompatibility); 2 failed.",
    )
    parser.add_argument("--version", action="version", version=f"tfless {__version__}")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", parser_class=_CommandParser
    )
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        if only is None or name in only:
            module = import_module(f"tfless.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the terminal cannot show.
    try:
        args = build_parser(only=argv[:1]).parse_args(argv)
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except Error as error:
        note(f"error: {error}")
        return FAILED
    except BrokenPipeError:
        _discard_output()  # The reader has what it wanted.
        return 141
    except OSError as error:  # Files give an Error, so this is the output: a full disk, say.
        _discard_output()
        note(f"error: {error}")
        return FAILED
    except MemoryError:
        note("error: out of memory. Work on fewer tensors at a time, or on a larger machine.")
        return FAILED
    except KeyboardInterrupt:
        return 130


def _discard_output() -> None:
    """Without this, Python complains when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
