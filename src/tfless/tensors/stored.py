"""StoredFile: a TensorFile whose tensors are pieces of files. Every format is one."""

from __future__ import annotations

import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from tfless.errors import Error, MissingFileError
from tfless.storage.source import Source, changed
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.loops import WORTH_READING_AHEAD, Loop
from tfless.tensors.pieces import Array, Piece, SimplePiece, Spec
from tfless.tensors.threads import gather

# A copy is checked against this much of each end of a file: all of nearly every V2 index.
FINGERPRINT_BYTES = 2 << 20
_FULLY_SAMPLED_FILES = 4  # A model with more files shares out as much between them.
PINNED_FILES = 32


class Fingerprint(NamedTuple):
    size: int
    crc: int


class StoredFile(TensorFile):
    """A format gives `_names`, `_find` and `_pieces`, and passes any further files to `add_source`."""

    has_checksums = False
    reopen: Callable[[], TensorFile]  # Set by whoever finds and opens the files.

    def __init__(self, path: str, source: Source, verify: bool) -> None:
        super().__init__(path)
        self.sources = [source]
        self.tuning = source.tuning
        self.verifies = verify
        self._loop = Loop()

    def __getitem__(self, name: str) -> Array:
        if self.tuning.threads is not None or not isinstance(name, str) or self.closed:
            return self.read([(name, None)])[0]
        array = self._loop.ready.pop(name, None)
        if array is None and self.is_listed and len(self.names) >= WORTH_READING_AHEAD:
            array = self._loop.read_from(self, name)
        if array is not None:
            return array
        # One plain local tensor needs no plan: there is nothing to merge it with, and no requests to overlap.
        piece = self.simple_piece(name)
        if piece is None:
            return self.read([(name, None)])[0]
        array = _engine().read_alone(self, name, piece)
        if not self.has_checksums:
            self.require_unchanged([piece[0]])
        return array

    def add_source(self, source: Source) -> Source:
        """Count one more file as the model's: it is watched for change, fingerprinted and closed.

        Add them all while opening, in a fixed order. Nothing is read, and a missing file is no error yet.
        """
        self.sources.append(source)
        source.pin()
        if len(self.sources) > PINNED_FILES:
            source.close()  # It remembers which file it was, and refuses another in its place.
        return source

    def require_unchanged(self, read: Iterable[Source]) -> None:
        """Without checksums, only this notices a change to the main file, or to one that was `read`."""
        for source in {self.sources[0], *read}:
            if source.has_changed():
                raise changed(source.name)

    def layout(self, name: str) -> tuple[Spec, Sequence[Piece]]:
        """What a tensor is and where it is stored."""
        spec = self.spec(name)
        try:
            return spec, self._pieces(name, spec)
        except Error as error:
            raise self.explain(error.about(tensor=name)) from None

    def simple_piece(self, name: str) -> SimplePiece | None:
        """Hook: what `layout` would say, for less, of a tensor that is one plain piece.

        None where it is not, or anything is amiss: `layout` then decides.
        """
        return None

    def simple_pieces(self, names: Sequence[str]) -> Iterable[SimplePiece | None]:
        """Hook: the same for many tensors, where that is cheaper still."""
        return map(self.simple_piece, names)

    def explain(self, error: Error) -> Error:
        """Hook: the error to raise for a failed read, with whatever more the format can tell of the cause."""
        return error.about(path=self.path)

    def is_splittable(self, name: str) -> bool:
        return all(piece.decoder is None or piece.decoder.can_seek for piece in self.layout(name)[1])

    def release(self) -> None:
        self._loop.ready = {}
        for source in self.sources:
            source.close()

    def close(self) -> None:
        super().close()
        self.release()
        for source in self.sources:
            source.discard()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a reference: unpickling opens the same files, and fails if they have been replaced."""
        return _reopened, (self.reopen, self._fingerprint)

    def _identifying_sources(self) -> Sequence[Source]:
        """Hook: the files that tell this save from another. An index with every checksum is enough."""
        return self.sources

    @cached_property
    def _fingerprint(self) -> list[Fingerprint | None]:
        sources = self._identifying_sources()
        sample = FINGERPRINT_BYTES * _FULLY_SAMPLED_FILES // max(len(sources), _FULLY_SAMPLED_FILES)
        fingerprints = gather(partial(_fingerprint_of, sample), sources, self.tuning.threads or 1)
        if self.closed:
            self.close()
        return fingerprints

    @abstractmethod
    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]: ...

    def _read(self, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]:
        return _engine().read_parts(self, parts, checks, threaded)

    def _map(self, names: Sequence[str]) -> dict[str, Array]:
        from tfless.tensors.mapped import map_tensors

        return map_tensors(self, names)


class _Engine:
    """The functions that need NumPy. An import statement in each read would add a fifth to a small one."""

    def __init__(self) -> None:
        from tfless.tensors.direct import read_alone
        from tfless.tensors.read import read_parts

        self.read_alone = read_alone
        self.read_parts = read_parts


_engine = cache(_Engine)


def _fingerprint_of(sample: int, source: Source) -> Fingerprint | None:
    try:
        head = source.head(sample)
    except MissingFileError:  # The tensors of the other files can still be read.
        return None
    start = max(len(head), source.size - sample)
    tail = source.read(start, source.size - start)
    return Fingerprint(source.size, zlib.crc32(tail, zlib.crc32(head)))


def _reopened(reopen: Callable[[], StoredFile], fingerprint: list[Fingerprint | None]) -> StoredFile:
    file = reopen()
    if file._fingerprint != fingerprint:
        file.close()
        raise changed(file.path)
    return file
