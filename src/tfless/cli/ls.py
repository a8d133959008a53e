from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from tfless import api
from tfless.cli import options
from tfless.cli.output import FINDING, FINE, note, say, say_json, say_table
from tfless.errors import AmbiguousPathError
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Spec
from tfless.tensors.roles import ROLES
from tfless.tensors.units import byte_size, counted
from tfless.tools.naming import select


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", help=options.PATH_HELP)
    parser.add_argument(
        "--tree", action="store_true", help="group by object path or scope, with variable names"
    )
    options.add_selection(parser)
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
    # The listing itself ends with the path that was chosen.
    with api.open(args.path, **options.open_options(args)) as file:
        specs, problems = file.intact_specs()
        names = select(file, args.names, args.include, args.exclude, specs)
        specs = {key: specs[key] for key in sorted(names, key=names.__getitem__)}
        sizes: Counter[str] = Counter()
        for key, spec in specs.items():
            sizes[file.roles.of(key)] += spec.nbytes
        by_role: dict[str, int] = {role: sizes[role] for role in ROLES if role in sizes}
        values = sum(math.prod(spec.shape) for spec in specs.values())
        if args.json:
            totals = {"values": values, "nbytes": sizes.total(), "nbytes_by_role": by_role}
            records = _records(file, specs, names)
            say_json({"path": file.path, "format": file.format, "tensors": records, **totals})
        else:
            say_table(_tree(file, specs) if args.tree else _rows(file, specs, names), "<<<><<")
            amounts = counted(len(specs), "tensor"), counted(values, "value"), byte_size(sizes.total())
            say(f"{file.path}: {file.format}, {', '.join(amounts)}")
            if by_role.keys() - {"weight"}:
                say(", ".join(f"{role} {byte_size(size)}" for role, size in by_role.items()))
    for problem in problems:
        note(f"not everything could be listed: {problem}")
    return FINDING if problems else FINE


def _records(
    file: TensorFile, specs: Mapping[str, Spec], names: Mapping[str, str]
) -> list[dict[str, object]]:
    labels, gaps = file.labels(), file.gaps()
    records = []
    for key, (dtype, shape, nbytes) in specs.items():
        record: dict[str, object] = {
            "name": names[key],
            "dtype": dtype.name,
            "shape": shape,
            "nbytes": nbytes,
        }
        record["role"] = file.roles.of(key)
        if names[key] != key:
            record["key"] = key
        if key in labels:
            record |= {"object_path": "/".join(labels[key].path), "variable": labels[key].variable}
        if key in gaps:
            record["lacks"] = gaps[key]
        if origin := file.origin(key):
            record["origin"] = origin
        records.append(record)
    return records


@cache
def _cells(spec: Spec) -> tuple[str, str, str]:
    return spec.dtype.name, str(list(spec.shape)), byte_size(spec.nbytes)


def _remarks(file: TensorFile, keys: Iterable[str], with_variables: bool) -> dict[str, str]:
    """The last column: what a tensor lacks, its variable's name where the key hides that, or its origin."""
    labels, gaps = file.labels() if with_variables else {}, file.gaps()
    remarks = {}
    for key in keys:
        if key in gaps:
            remarks[key] = f"incomplete: lacks {gaps[key]}"
        elif key in labels and labels[key].variable not in ("", key):
            remarks[key] = labels[key].variable
        else:
            remarks[key] = file.origin(key)
    return remarks


def _rows(file: TensorFile, specs: Mapping[str, Spec], names: Mapping[str, str]) -> Iterator[tuple[str, ...]]:
    others = file.roles.others
    remarks = _remarks(file, specs, with_variables=all(key == name for key, name in names.items()))
    return ((names[key], *_cells(spec), others.get(key, ""), remarks[key]) for key, spec in specs.items())


def _tree(file: TensorFile, specs: Mapping[str, Spec]) -> Iterator[tuple[str, ...]]:
    labels, remarks = file.labels(), _remarks(file, specs, with_variables=True)
    paths = {key: (labels[key].path if key in labels else tuple(key.split("/"))) or (key,) for key in specs}
    opened: tuple[str, ...] = ()
    for key in sorted(specs, key=lambda key: list(map(_in_number_order, paths[key]))):
        *groups, leaf = paths[key]
        shared = 0
        while shared < min(len(opened), len(groups)) and opened[shared] == groups[shared]:
            shared += 1
        for depth in range(shared, len(groups)):
            yield _indented(groups[depth], depth) + "/", "", "", "", "", ""
        opened = paths[key]
        yield _indented(leaf, len(groups)), *_cells(specs[key]), file.roles.others.get(key, ""), remarks[key]


def _in_number_order(part: str) -> tuple[str, int, str]:
    """Layer 2 comes before layer 10."""
    return part.rstrip("0123456789"), len(part), part


def _indented(text: str, depth: int) -> str:
    return "  " * min(depth, 40) + text
