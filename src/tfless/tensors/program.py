"""What a file that records a compiled program can tell the tools, beyond names and values."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol, runtime_checkable


class Anchor(NamedTuple):
    """What a tensor can be known by in another file, where its name is only a number that a compiler gave."""

    use: str  # The operation that takes it; empty if unknown.
    digest: bytes  # Of its type, shape and values.


@runtime_checkable
class Program(Protocol):
    @property
    def arguments(self) -> Collection[str]: ...

    @property
    def results(self) -> Collection[str]: ...

    def anchors(self) -> Mapping[str, Anchor]: ...
