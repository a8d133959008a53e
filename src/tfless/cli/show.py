from __future__ import annotations

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

import numpy as np

from tfless.cli import options
from tfless.cli.output import FINE, say, say_json
from tfless.errors import printable
from tfless.tensors.file import TensorFile
from tfless.tensors.lazy import LazyTensor
from tfless.tensors.pieces import Array, require_printable

_SUMMARY_FROM = 1000  # NumPy's own threshold.
_EDGE = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", help=options.PATH_HELP)
    parser.add_argument("name", help="a tensor's name, or its object path or variable name from ls --tree")
    parser.add_argument("--slice", type=_index, default=(), help="a NumPy index, such as 0:4,:8")
    parser.add_argument("--all", action="store_true", help="print every value, not only the edges")
    options.add_reading(parser)


def run(args: Namespace) -> int:
    with options.open_path(args, args.path) as file:
        name = _resolve(file, args.name)
        dtype, shape, _ = file.spec(name)
        tensor = file.lazy(name)
        is_summary = not (args.slice or args.all or args.json) and tensor.size > _SUMMARY_FROM
        values = _edges(tensor) if is_summary else np.asarray(tensor[args.slice], dtype.numpy)
    if args.json:
        require_printable(values.shape)
        say_json({"name": name, "dtype": dtype.name, "shape": values.shape, "values": _plain(values)})
        return FINE
    sliced = f"  sliced to {list(values.shape)}" if args.slice else ""
    say(f"{printable(name)}  {dtype.name}  {list(shape)}{sliced}")
    threshold = sys.maxsize if args.all else _SUMMARY_FROM
    say(
        np.array2string(values, threshold=0 if is_summary else threshold, edgeitems=_EDGE, floatmode="unique")
    )
    return FINE


def _resolve(file: TensorFile, name: str) -> str:
    if name in file:
        return name
    bare = name.removesuffix(":0")
    if bare in file:
        return bare
    found = [key for key, label in file.labels().items() if bare in ("/".join(label.path), label.variable)]
    return found[0] if len(found) == 1 else name


def _edges(tensor: LazyTensor) -> Array:
    """An array that prints as the whole tensor's summary would, without holding the whole tensor."""
    file, name = tensor.file, tensor.name
    if tensor.nbytes < 1 << 24 or not file.is_splittable(name):
        return np.asarray(file[name])
    axis = int(np.argmax(tensor.shape))
    kept = min(_EDGE + 1, tensor.shape[axis] // 2)
    before = (slice(None),) * axis
    edges: Array = np.concatenate([tensor[*before, :kept], tensor[*before, -kept:]], axis)
    return edges


def _plain(values: Array) -> Any:
    """Nested lists that JSON can hold: complex numbers as pairs, strings as text with escapes."""
    if values.dtype.kind == "c":
        return np.stack([values.real, values.imag], -1).tolist()
    if values.dtype.hasobject:
        texts = [
            item.decode(errors="backslashreplace") if isinstance(item, bytes) else repr(item)
            for item in values.flat
        ]
        return np.array(texts, object).reshape(values.shape).tolist()
    return values.tolist()


def _index(text: str) -> tuple[Any, ...]:
    def item(part: str) -> Any:
        if part == "...":
            return ...
        if ":" not in part:
            return int(part)
        return slice(*(int(end) if end.strip() else None for end in part.split(":")))

    try:
        return tuple(item(part.strip()) for part in text.strip("[] ").removesuffix(",").split(","))
    except (ValueError, TypeError):
        raise ArgumentTypeError(f"{text!r} is not an index such as 0:4,:8") from None
