"""Checking a whole file without holding its tensors, and reporting every problem rather than the first."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from tfless.errors import Error, UnavailableError
from tfless.tensors.checksums import PendingChecks, Progress
from tfless.tensors.stored import StoredFile
from tfless.tensors.threads import Mapper


class Damage(NamedTuple):
    tensors: int
    nbytes: int
    problems: list[Error]  # At most one for each tensor.


def find_damage(
    file: StoredFile,
    *,
    checksums: bool = True,
    mapper: Mapper | None = None,
    progress: Progress | None = None,
) -> Damage:
    """Without `checksums`, only check that every piece is described soundly and lies inside its file."""
    listed, unattributed = file.survey()
    names = list(listed)
    checks = PendingChecks()
    problems: dict[str | None, Error] = {}
    encoded: dict[str, None] = {}
    nbytes = 0
    for name in names:
        try:
            spec, pieces = file.layout(name)
            nbytes += spec.nbytes
            for piece in pieces:
                piece.source.require(piece.offset + piece.size)
        except UnavailableError:
            raise
        except Error as error:
            problems[name] = file.explain(error.about(tensor=name))
            continue
        for piece in pieces if checksums else ():
            if piece.crc is not None:
                checks.account(piece, name, file.explain)
            if piece.decoder:
                encoded[name] = None
    for failure in checks.failures(mapper, progress):
        problems.setdefault(failure.tensor, failure)
    unchecked = [name for name in encoded if name not in problems]
    for problem in filter(None, (mapper or map)(partial(_check_encoded, file), unchecked)):
        problems[problem.tensor] = problem
    return Damage(
        len(names), nbytes, [*unattributed, *(problems[name] for name in names if name in problems)]
    )


def _check_encoded(file: StoredFile, name: str) -> Error | None:
    spec, pieces = file.layout(name)
    for piece in pieces:
        try:
            if piece.decoder:
                piece.decoder.check(piece.stored(), spec.dtype, piece.shape_in(spec))
        except UnavailableError:
            raise
        except Error as error:
            return file.explain(error.about(path=piece.source.name, tensor=name))
    return None
