"""Arguments that several commands share."""

from __future__ import annotations

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING, Any

from tfless import api
from tfless.cli.output import note, say
from tfless.tensors.file import TensorFile
from tfless.tensors.units import byte_size, counted

if TYPE_CHECKING:
    from tfless.saving import Saved

PATH_HELP = "a checkpoint (prefix, file or folder), SavedModel, graph, XLA dump, .safetensors or .npz"


def add_reading(parser: ArgumentParser, no_verify: bool = True) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(verify=True)
    if no_verify:
        parser.add_argument("--no-verify", dest="verify", action="store_false", help="skip checksums")
    parser.add_argument("--constants", action="store_true", help="use a model's constants, not its variables")
    parser.add_argument(
        "--padding", action="store_true", help="keep the padding where an XLA dump lost a size"
    )


def open_options(args: Namespace) -> dict[str, Any]:
    return {"verify": args.verify, "constants": args.constants, "padding": args.padding}


def open_path(args: Namespace, path: str) -> TensorFile:
    return api.open(path, **open_options(args))


def add_writing(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace an existing destination")
    parser.add_argument("--dry-run", action="store_true", help="say what would be written, and write nothing")
    parser.add_argument(
        "--max-shard-size",
        type=_size,
        metavar="SIZE",
        help="split a checkpoint's data into files of 2GB, say",
    )


def save_options(args: Namespace) -> dict[str, Any]:
    return {"overwrite": args.force, "dry_run": args.dry_run, "max_shard_size": args.max_shard_size}


def say_saved(args: Namespace, saved: Saved) -> None:
    for text in saved.notes:
        note(text)
    verb = "Would write" if args.dry_run else "Wrote"
    amount = f"{counted(len(saved.names), 'tensor')}, {byte_size(saved.nbytes)}"
    say(f"{verb} {amount}, to {saved.path} ({saved.format}).")


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not found:
        raise ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
