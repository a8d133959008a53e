"""Checking a whole file without holding its tensors, and reporting every problem rather than the first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tfless.errors import Error
from tfless.storage.source import Source
from tfless.tensors.checksums import PendingChecks, Progress, require_damage
from tfless.tensors.runs import TINY_PIECE, Run, Wanted, group_runs
from tfless.tensors.stored import StoredFile
from tfless.tensors.threads import Mapper, gather
from tfless.tensors.tiles import Tiles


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
    """Without `checksums`, only check that every piece is described soundly and lies inside its file.

    A refusal or an outage says nothing of the file, so it is raised and not reported.
    """
    listed, unattributed = file.survey()
    for problem in unattributed:
        require_damage(problem)
    names = list(listed)
    doubtful, cleared_bytes = _clear_tiny(file, names, mapper) if checksums else (names, 0)
    checks = PendingChecks()
    problems: dict[str | None, Error] = {}
    encoded: dict[str, None] = {}
    nbytes = cleared_bytes
    for name in doubtful:
        try:
            spec, pieces = file.layout(name)
            nbytes += spec.nbytes
            if isinstance(pieces, Tiles):
                pieces.require_stored()
            for piece in pieces:
                piece.source.require(piece.offset + piece.size)
        except Error as error:
            problems[name] = file.explain(require_damage(error).about(tensor=name))
            continue
        if not checksums:
            continue
        for piece in pieces:
            if piece.crc is not None:
                checks.account(piece, name, file.explain)
            if piece.decoder:
                encoded[name] = None

    def report(done: int, total: int) -> None:
        if progress:
            progress(cleared_bytes + done, cleared_bytes + total)

    if cleared_bytes and not doubtful:
        report(0, 0)
    for failure in checks.failures(mapper, report):
        problems.setdefault(failure.tensor, failure)
    unchecked = [name for name in encoded if name not in problems]
    for problem in filter(None, (mapper or map)(partial(_check_encoded, file), unchecked)):
        problems[problem.tensor] = problem
    in_order = [problems[name] for name in doubtful if name in problems]
    return Damage(len(names), nbytes, unattributed + in_order)


def _clear_tiny(file: StoredFile, names: Sequence[str], mapper: Mapper | None) -> tuple[list[str], int]:
    """Check tiny tensors in runs. Returns the names that are still in doubt, and the others' bytes."""
    doubtful = []
    tiny: dict[Source, list[Wanted]] = defaultdict(list)
    cleared_bytes = 0
    for position, simple in enumerate(file.simple_pieces(names)):
        if simple is None:
            doubtful.append(position)
            continue
        source, start, crc, spec = simple
        if crc is None or spec.nbytes > TINY_PIECE:
            doubtful.append(position)
        else:
            tiny[source].append((start, start + spec.nbytes, crc, start, position))
            cleared_bytes += spec.nbytes
    runs = [run for source, members in tiny.items() for run in group_runs(source, members)]
    mapper = mapper or partial(gather, threads=file.tuning.threads or 1)
    for failing in mapper(_failing_members, runs):
        for start, end, _, _, position in failing:
            doubtful.append(position)
            cleared_bytes -= end - start
    return [names[position] for position in sorted(doubtful)], cleared_bytes


def _failing_members(run: Run) -> list[Wanted]:
    try:
        data = run.source.read(run.start, run.end - run.start)
    except Error as error:
        require_damage(error)
        return run.members
    return list(run.failing(data))


def _check_encoded(file: StoredFile, name: str) -> Error | None:
    spec, pieces = file.layout(name)
    for piece in pieces:
        try:
            if piece.decoder:
                piece.decoder.check(piece.stored(), spec.dtype, piece.shape_in(spec))
        except Error as error:
            return file.explain(require_damage(error).about(path=piece.source.name, tensor=name))
    return None
