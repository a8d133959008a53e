from __future__ import annotations

from argparse import ArgumentParser, Namespace

import shtab

from tfless.cli import build_parser
from tfless.cli.output import FINE

_PATHS = {"path", "source", "sources", "destination", "output", "a", "b", "html", "values_from", "file_name"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=shtab.SUPPORTED_SHELLS)
    parser.epilog = 'For bash, add this to ~/.bashrc: eval "$(tfless completion bash)"'


def run(args: Namespace) -> int:
    parser = build_parser()
    _mark_paths(parser)
    print(shtab.complete(parser, args.shell))
    return FINE


def _mark_paths(parser: ArgumentParser) -> None:
    for action in parser._actions:
        if action.dest in _PATHS:
            vars(action)["complete"] = shtab.FILE
        for command in action.choices.values() if isinstance(action.choices, dict) else ():
            _mark_paths(command)
