"""StoredFile: a TensorFile whose tensors are pieces of files. Every format is one."""

from __future__ import annotations

import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from tfless.errors import Error
from tfless.storage.source import Source, changed
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Array, Piece, SimplePiece, Spec

# A copy is checked against this much of each end of the first file: all of nearly every V2 index.
FINGERPRINT_BYTES = 2 << 20


class StoredFile(TensorFile):
    """A format gives `_names`, `_find` and `_pieces`, and appends any further files to `sources`."""

    has_checksums = False
    reopen: Callable[[], TensorFile]  # Set by whoever finds and opens the files.

    def __init__(self, path: str, source: Source, verify: bool) -> None:
        super().__init__(path)
        self.sources = [source]
        self.tuning = source.tuning
        self.verifies = verify

    def layout(self, name: str) -> tuple[Spec, Sequence[Piece]]:
        """What a tensor is and where it is stored."""
        spec = self.spec(name)
        try:
            return spec, self._pieces(name, spec)
        except Error as error:
            raise self.explain(error.about(tensor=name)) from None

    def simple_pieces(self, names: Sequence[str]) -> Iterable[SimplePiece | None]:
        """Hook: a short cut past `layout` for files of very many tensors. None where it does not apply."""
        return [None] * len(names)

    def explain(self, error: Error) -> Error:
        """Hook: the error to raise for a failed read, with whatever more the format can tell of the cause."""
        return error.about(path=self.path)

    def is_splittable(self, name: str) -> bool:
        return not any(piece.decoder for piece in self.layout(name)[1])

    def release(self) -> None:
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

    @cached_property
    def _fingerprint(self) -> tuple[int, int]:
        source = self.sources[0]
        head = source.head(FINGERPRINT_BYTES)
        start = max(len(head), source.size - FINGERPRINT_BYTES)
        fingerprint = source.size, zlib.crc32(source.read(start, source.size - start), zlib.crc32(head))
        if self.closed:
            self.close()
        return fingerprint

    @abstractmethod
    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]: ...

    def _read(self, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]:
        from tfless.tensors.read import read_parts

        arrays = read_parts(self, parts, checks, threaded)
        if not self.has_checksums and self.sources[0].has_changed():
            raise changed(self.path)
        return arrays

    def _map(self, names: Sequence[str]) -> dict[str, Array]:
        from tfless.tensors.read import map_tensors

        return map_tensors(self, names)


def _reopened(reopen: Callable[[], StoredFile], fingerprint: tuple[int, int]) -> StoredFile:
    file = reopen()
    if file._fingerprint != fingerprint:
        file.close()
        raise changed(file.path)
    return file
