"""Checking a whole file without holding its tensors, and reporting every problem rather than the first."""

from __future__ import annotations

from typing import NamedTuple

from tfless.errors import Error
from tfless.storage.source import Window
from tfless.tensors.ledger import Ledger, Progress
from tfless.tensors.stored import StoredFile
from tfless.tensors.threads import Mapper


class Audit(NamedTuple):
    tensors: int
    nbytes: int
    problems: list[Error]  # At most one for each tensor.


def audit(
    file: StoredFile,
    *,
    checksums: bool = True,
    mapper: Mapper | None = None,
    progress: Progress | None = None,
) -> Audit:
    """Without `checksums`, only check that every piece is described soundly and lies inside its file."""
    listed, unattributed = file.survey()
    names = list(listed)
    ledger = Ledger()
    problems: dict[str | None, Error] = {}
    encoded = []
    nbytes = 0
    for name in names:
        try:
            spec, pieces = file.layout(name)
            nbytes += spec.nbytes
            for piece in pieces:
                piece.source.require(piece.offset + piece.size)
        except Error as error:
            problems[name] = file.explain(error.about(tensor=name))
            continue
        for piece in pieces if checksums else ():
            if piece.crc is not None:
                ledger.account(piece, name, file.explain)
            if piece.decoder:
                encoded.append((name, spec, piece, piece.decoder))
    for failure in ledger.failures(mapper, progress):
        problems.setdefault(failure.tensor, failure)
    for name, spec, piece, decoder in encoded:
        try:
            if name not in problems:
                shape = spec.shape if piece.shape is None else piece.shape
                decoder.check(Window(piece.source, piece.offset, piece.size), spec.dtype, shape)
        except Error as error:
            problems[name] = file.explain(error.about(path=piece.source.name, tensor=name))
    return Audit(len(names), nbytes, [*unattributed, *(problems[name] for name in names if name in problems)])
