from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache

from tfless.cli import options
from tfless.cli.output import FINDING, FINE, note, say, say_json, say_table
from tfless.errors import AmbiguousPathError
from tfless.tensors.file import Label, TensorFile
from tfless.tensors.pieces import Spec
from tfless.tensors.roles import ROLES
from tfless.tensors.units import byte_size, counted


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", help=options.PATH_HELP)
    parser.add_argument(
        "--tree", action="store_true", help="group by object path or scope, with variable names"
    )
    options.add_reading(parser)


def run(args: Namespace) -> int:
    try:
        return _list_tensors(args)
    except AmbiguousPathError as error:
        if not error.files:
            raise
        # Such as XLA's dump folder, whose listing is its dumps.
        if args.json:
            say_json({"path": error.path, "files": error.files})
        else:
            say_table(([path] for path in error.files), "<")
            note(f"the folder holds {counted(len(error.files), 'file')}; give one to list its tensors.")
        return FINE


def _list_tensors(args: Namespace) -> int:
    with options.open_path(args, args.path) as file:
        specs, problems = file.intact_specs()
        sizes: Counter[str] = Counter()
        for name, spec in specs.items():
            sizes[file.roles.of(name)] += spec.nbytes
        by_role: dict[str, int] = {role: sizes[role] for role in ROLES if role in sizes}
        values = sum(math.prod(spec.shape) for spec in specs.values())
        if args.json:
            totals = {"values": values, "nbytes": sizes.total(), "nbytes_by_role": by_role}
            say_json({"path": file.path, "format": file.format, "tensors": _records(file, specs), **totals})
        else:
            say_table(_tree(file, specs) if args.tree else _rows(file, specs), "<<<><<")
            totals_line = (
                f"{counted(len(specs), 'tensor')}, {counted(values, 'value')}, {byte_size(sizes.total())}"
            )
            say(f"{file.path}: {file.format}, {totals_line}")
            if by_role.keys() - {"weight"}:
                say(", ".join(f"{role} {byte_size(size)}" for role, size in by_role.items()))
    for problem in problems:
        note(f"not everything could be listed: {problem}")
    return FINDING if problems else FINE


def _records(file: TensorFile, specs: Mapping[str, Spec]) -> list[dict[str, object]]:
    labels = file.labels()
    records = []
    for name, (dtype, shape, nbytes) in specs.items():
        record = {
            "name": name,
            "dtype": dtype.name,
            "shape": shape,
            "nbytes": nbytes,
            "role": file.roles.of(name),
        }
        if name in labels:
            record |= {"object_path": "/".join(labels[name].path), "variable": labels[name].variable}
        if origin := file.origin(name):
            record["origin"] = origin
        records.append(record)
    return records


@cache
def _cells(spec: Spec) -> tuple[str, str, str]:
    return spec.dtype.name, str(list(spec.shape)), byte_size(spec.nbytes)


def _rows(file: TensorFile, specs: Mapping[str, Spec]) -> Iterator[tuple[str, ...]]:
    others = file.roles.others
    return ((name, *_cells(spec), others.get(name, ""), file.origin(name)) for name, spec in specs.items())


def _tree(file: TensorFile, specs: Mapping[str, Spec]) -> Iterator[tuple[str, ...]]:
    known = file.labels()
    labels = {name: known.get(name) or Label(tuple(name.split("/"))) for name in specs}
    shown: tuple[str, ...] = ()
    # Numbers in order of length put layer 2 before layer 10.
    for name in sorted(
        specs, key=lambda name: [(part.rstrip("0123456789"), len(part), part) for part in labels[name].path]
    ):
        path, variable = labels[name].path or (name,), labels[name].variable
        shared = next((at for at, (a, b) in enumerate(zip(shown, path[:-1], strict=False)) if a != b), None)
        for depth in range(min(len(shown), len(path) - 1) if shared is None else shared, len(path) - 1):
            yield "  " * min(depth, 40) + path[depth] + "/", "", "", "", "", ""
        shown = path
        indented = "  " * min(len(path) - 1, 40) + path[-1]
        yield indented, *_cells(specs[name]), file.roles.others.get(name, ""), variable or file.origin(name)
