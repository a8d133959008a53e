"""What the read engine asks of a file. `StoredFile` answers, and says what each of these means."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from tfless.errors import Error
from tfless.storage.source import Source, Tuning
from tfless.tensors.pieces import Array, Part, Piece, SimplePiece, Spec


class Readable(Protocol):
    path: str
    tuning: Tuning
    verifies: bool
    has_checksums: bool

    @property
    def names(self) -> Sequence[str]: ...

    def specs(self) -> Mapping[str, Spec]: ...

    def read(self, parts: Sequence[Part]) -> list[Array]: ...

    def layout(self, name: str) -> tuple[Spec, Sequence[Piece]]: ...

    def simple_pieces(self, names: Sequence[str]) -> Iterable[SimplePiece | None]: ...

    def explain(self, error: Error) -> Error: ...

    def require_unchanged(self, read: Iterable[Source]) -> None: ...
