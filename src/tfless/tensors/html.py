"""Tensors as HTML. Every piece of text from a file passes through `text`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from itertools import islice

from tfless.errors import printable
from tfless.tensors.pieces import Spec
from tfless.tensors.units import byte_size, counted

_NOTEBOOK_ROWS = 200


def text(value: str) -> str:
    return escape(printable(value))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "\n".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table>\n<thead><tr>{head}</tr></thead>\n<tbody>\n{body}\n</tbody>\n</table>"


def notebook_table(path: str, title: str, specs: Mapping[str, Spec], role_of: Callable[[str], str]) -> str:
    total = byte_size(sum(spec.nbytes for spec in specs.values()))
    # <code> also keeps a notebook from typesetting the $ in a name.
    rows = (
        (f"<code>{text(name)}</code>", dtype.name, str(list(shape)), byte_size(nbytes), role_of(name))
        for name, (dtype, shape, nbytes) in islice(specs.items(), _NOTEBOOK_ROWS)
    )
    shown = f"; the first {_NOTEBOOK_ROWS} are shown" if len(specs) > _NOTEBOOK_ROWS else ""
    caption = f"<code>{text(path)}</code>: {title}, {counted(len(specs), 'tensor')}, {total}{shown}"
    return f"<p>{caption}</p>\n" + table(("name", "dtype", "shape", "size", "role"), rows)
