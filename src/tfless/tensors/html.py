"""Tensors as HTML. Every piece of text from a file passes through `text`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice
from typing import TYPE_CHECKING

from tfless.errors import printable
from tfless.tensors.units import byte_size, counted

if TYPE_CHECKING:
    from tfless.tensors.file import TensorFile

_NOTEBOOK_ROWS = 200


def text(value: str) -> str:
    return escape(printable(value))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "\n".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table>\n<thead><tr>{head}</tr></thead>\n<tbody>\n{body}\n</tbody>\n</table>"


def notebook_table(file: TensorFile) -> str:
    specs = file.specs()
    total = byte_size(sum(spec.nbytes for spec in specs.values()))
    # <code> also keeps a notebook from typesetting the $ in a name.
    rows = (
        (f"<code>{text(name)}</code>", dtype.name, str(list(shape)), byte_size(nbytes), file.roles.of(name))
        for name, (dtype, shape, nbytes) in islice(specs.items(), _NOTEBOOK_ROWS)
    )
    shown = f"; the first {_NOTEBOOK_ROWS} are shown" if len(specs) > _NOTEBOOK_ROWS else ""
    caption = (
        f"<code>{text(file.path)}</code>: {file.format}, {counted(len(specs), 'tensor')}, {total}{shown}"
    )
    return f"<p>{caption}</p>\n" + table(("name", "dtype", "shape", "size", "role"), rows)
