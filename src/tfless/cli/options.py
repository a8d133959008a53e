"""Arguments that several commands share."""

from __future__ import annotations

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tfless import api
from tfless.cli.output import note, say
from tfless.formats.base import Options
from tfless.formats.table import titles
from tfless.storage.location import Location
from tfless.storage.paths import as_location
from tfless.tensors.file import TensorFile
from tfless.tensors.units import byte_size, counted

if TYPE_CHECKING:
    from tfless.saving import Saved
    from tfless.tensors.threads import Mapper

PATH_HELP = f"a {titles()}: by file, folder or prefix; local or at a URL, and perhaps in a zip or tar"
# Storage options that are text even when they look like a number.
_ALWAYS_TEXT = r"headers\.|key|secret|token|pass|user|account|profile"


def add_reading(parser: ArgumentParser, no_verify: bool = True) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(verify=True)
    if no_verify:
        parser.add_argument("--no-verify", dest="verify", action="store_false", help="skip checksums")
    parser.add_argument("--constants", action="store_true", help="use a model's constants, not its variables")
    parser.add_argument(
        "--padding", action="store_true", help="keep the padding where an XLA dump lost a size"
    )
    parser.add_argument("--dequantize", action="store_true", help="give quantized tensors as float32")
    add_storage(parser)


def add_selection(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--names",
        choices=("key", "path", "variable"),
        default="key",
        help="call tensors by their key in the file (default), object path or variable name",
    )
    for flag, text in (("--include", "keep only matching names"), ("--exclude", "drop matching names")):
        parser.add_argument(flag, action="append", default=[], metavar="REGEX", help=f"{text}; repeatable")


def open_options(args: Namespace) -> dict[str, Any]:
    chosen = {name: getattr(args, name) for name in Options._fields}
    return chosen | {"storage_options": _storage_options(args)}


def open_path(args: Namespace, path: str) -> TensorFile:
    file = api.open(path, **open_options(args))
    note_source(args, path, file.location)
    return file


def note_source(args: Namespace, typed: str, chosen: Location | None) -> None:
    """Say which model a folder, a pattern or a partial name has led to."""
    if chosen is None:
        return
    if not str(location(args, typed)).replace(os.sep, "/").startswith(str(chosen).replace(os.sep, "/")):
        note(f"Reading {chosen}.")


def note_values(args: Namespace, is_quantized: bool) -> str:
    """Say which of a quantized tensor's two kinds of values a report is about, and return the sentence."""
    text = ""
    if args.dequantize:
        text = "Quantized tensors are taken as the real values that they stand for."
    elif is_quantized:
        text = "Quantized tensors are taken as their stored integers; --dequantize takes the real values."
    if text:
        note(text)
    return text


def add_storage(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--storage-option",
        action="append",
        default=[],
        type=_storage_option,
        metavar="KEY=VALUE",
        help="an fsspec option for URLs, such as anon=true; dots nest, as in s3.anon=true; repeatable",
    )


def location(args: Namespace, path: str) -> Location:
    return as_location(path, _storage_options(args))


def add_scheduler(parser: ArgumentParser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="do the work on this Dask cluster")


@contextmanager
def mapper(args: Namespace) -> Iterator[Mapper | None]:
    """The cluster that was asked for, or None for this machine's threads."""
    if args.scheduler is None:
        yield None
        return
    from tfless.dask import Cluster

    with Cluster(args.scheduler) as cluster:
        if not cluster.threads:
            note("the cluster has no workers yet; waiting for one.")
        yield cluster


def add_writing(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace an existing destination")
    parser.add_argument("--dry-run", action="store_true", help="say what would be written, and write nothing")
    parser.add_argument(
        "--max-shard-size",
        type=_size,
        metavar="SIZE",
        help="split a checkpoint or safetensors into files of 2GB, say",
    )


def save_options(args: Namespace) -> dict[str, Any]:
    chosen = {"overwrite": args.force, "dry_run": args.dry_run, "max_shard_size": args.max_shard_size}
    return chosen | {"storage_options": _storage_options(args)}


def say_saved(args: Namespace, saved: Saved) -> None:
    for text in saved.notes:
        note(text)
    verb = "Would write" if args.dry_run else "Wrote"
    amount = f"{counted(len(saved.names), 'tensor')}, {byte_size(saved.nbytes)}"
    say(f"{verb} {amount}, to {saved.path} ({saved.format}).")


def _storage_option(text: str) -> tuple[list[str], Any]:
    import json

    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ArgumentTypeError("write it as KEY=VALUE")  # Without the text, which may be a secret.
    try:
        parsed = json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        parsed = value
    is_text = type(parsed) in (int, float) and re.search(_ALWAYS_TEXT, key)
    return key.split("."), value if is_text else parsed


def _storage_options(args: Namespace) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for (*outer, key), value in args.storage_option:
        level = options
        for name in outer:
            if not isinstance(level.get(name), dict):
                level[name] = {}
            level = level[name]
        level[key] = value
    return options


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not found:
        raise ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
