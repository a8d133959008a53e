"""Arguments that several commands share."""

from __future__ import annotations

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tfless import api
from tfless.cli.output import note, say
from tfless.storage.location import Location
from tfless.storage.paths import as_location
from tfless.tensors.file import TensorFile
from tfless.tensors.units import byte_size, counted

if TYPE_CHECKING:
    from tfless.saving import Saved
    from tfless.tensors.threads import Mapper

PATH_HELP = (
    "a checkpoint (prefix, file or folder), SavedModel, graph, XLA dump, .safetensors or .npz; "
    "local or at a URL, and perhaps in a zip or tar"
)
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
    add_storage(parser)


def open_options(args: Namespace) -> dict[str, Any]:
    chosen = {"verify": args.verify, "constants": args.constants, "padding": args.padding}
    return chosen | {"storage_options": _storage_options(args)}


def open_path(args: Namespace, path: str) -> TensorFile:
    return api.open(path, **open_options(args))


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
        help="split a checkpoint's data into files of 2GB, say",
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
