"""`tfless repair`: a copy of a model that a TensorFlow release loads."""

from __future__ import annotations

import argparse

from tfless.cli import options
from tfless.cli.check import add_loader_argument, note_keras_loader, problems_as_json
from tfless.cli.output import FINDING, FINE, note, say, say_json
from tfless.errors import InvalidArgumentError
from tfless.graph.release.problems import KINDS, SESSION
from tfless.graph.rewrite.repair import NotRepairableError, Repaired, repair
from tfless.graph.saving import names_a_file
from tfless.storage.location import Location


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a SavedModel or Hub module folder, or a .pb, .pbtxt or .meta file")
    parser.add_argument("destination", help="the folder to write; for a graph that is one file, the file")
    parser.add_argument("--tf", metavar="RELEASE", help="the release, such as 2.4; by default, the newest")
    add_loader_argument(parser)
    parser.add_argument(
        "--leave",
        action="append",
        default=[],
        choices=KINDS,
        metavar="KIND",
        help="neither mend nor mind this kind of problem, such as device or custom-op; repeatable",
    )
    parser.add_argument("--force", action="store_true", help="replace an existing destination")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options.add_storage(parser)


def run(args: argparse.Namespace) -> int:
    target = options.location(args, args.destination)
    try:
        model = repair(options.location(args, args.source), args.tf, loader=args.loader, leave=args.leave)
    except NotRepairableError as error:
        if args.json:
            say_json({"ok": False, "problems": problems_as_json(error.findings)})
        else:
            note(f"{error}\nNothing was written.")
        return FINDING
    _require_room_for_variables(model, target)
    model.save(target, overwrite=args.force)
    if args.json:
        say_json({"ok": True, "path": str(target), "release": model.release, "changes": _changes(model)})
        return FINE
    reader = f"TensorFlow {model.release}"
    if args.loader is not None:
        reader = f"the {args.loader} loader of {reader}"
    if model.changes:
        say(f"Wrote {target} for {reader}, with these changes:")
        say("\n".join(f"  {change}" for change in model.changes))
    else:
        say(f"Wrote {target} with no changes: {reader} needs none.")
    if model.kind == "MetaGraph":
        note("a MetaGraph holds no values, so restore them from the checkpoint as before.")
    if args.loader != SESSION:
        note_keras_loader(model, model.release)
    return FINE


def _require_room_for_variables(model: Repaired, target: Location) -> None:
    """`save` gives a file's name the graph alone, which loads only in the model's own folder."""
    if model.folder is None or not names_a_file(target):
        return
    if target.parent.canonical() != model.folder.canonical():
        raise InvalidArgumentError(
            "a SavedModel's copy is a folder, with its variables and assets. Name a folder, not a file.",
            path=str(target),
        )


def _changes(model: Repaired) -> list[dict[str, object]]:
    return [
        {
            "message": change.message,
            "exact": change.exact,
            "nodes": [site._asdict() for site in change.sites],
        }
        for change in model.changes
    ]
