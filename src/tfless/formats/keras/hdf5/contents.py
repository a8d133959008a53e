"""What an HDF5 file holds, whoever read it. Paths have no leading slash, and the root's is empty."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfless.errors import DataLossError, Error, UnimplementedError
from tfless.storage.source import Source
from tfless.tensors.pieces import Piece, Shape, Spec

TEXT_KINDS = ("fixed", "ascii", "utf-8")


class Attribute(NamedTuple):
    """A copy keeps the kind of text, since Keras 2 fails on `str` where it wrote `bytes`."""

    kind: str  # One of TEXT_KINDS; NumPy's code for a number, such as "<f8"; or empty for anything else.
    shape: Shape
    values: Sequence[bytes]  # Each string, or all the numbers' bytes as one item.

    @property
    def texts(self) -> list[str]:
        if self.kind not in TEXT_KINDS:
            return []  # Keras stores an empty list of names as floats.
        return [value.decode(errors="replace") for value in self.values]

    @property
    def text(self) -> str:
        return "".join(self.texts[:1])


def text_attribute(text: str) -> Attribute:
    return Attribute("utf-8", (), [text.encode()])


class Contents(ABC):
    """Each dataset is in `unreadable`, or in `specs` and one of `offsets` and `pieces`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.groups: set[str] = set()
        self.specs: dict[str, Spec] = {}
        self.offsets: dict[str, int] = {}  # Where the values are plain, little-endian and not empty.
        self.pieces: dict[str, Piece] = {}
        self.unreadable: dict[str, Error] = {}

    def add(self, path: str, spec: Spec, offset: int, big_endian: bool) -> None:
        """A dataset whose elements lie one after another."""
        self.specs[path] = spec
        if big_endian or not spec.nbytes:
            self.pieces[path] = Piece(self.source, offset, spec.nbytes, big_endian=big_endian)
        else:
            self.offsets[path] = offset

    @abstractmethod
    def attributes(self, path: str) -> Mapping[str, Attribute]:
        """Those of a group or dataset; empty if there is no such thing."""

    def release(self) -> None:  # noqa: B027
        """Let go of whatever can be had again."""


class OutsideSubset(Exception):
    """The file uses a feature that Keras does not. The text names it, to follow "it has"."""


def damaged(what: str) -> DataLossError:
    return DataLossError(f"the HDF5 file is damaged: {what}. Fetch it again or restore a backup.")


def leads_elsewhere(path: str, how: str) -> UnimplementedError:
    return UnimplementedError(
        f"{path or '/'!r} {how}, which leads to another file. tfless never follows those, and Keras does "
        "not write them. If you trust the file, copy the data into it with h5py."
    )


def never_written() -> DataLossError:
    return DataLossError(
        "it has a shape, but its values were never written. The save probably stopped early."
    )


def unknown_type() -> UnimplementedError:
    return UnimplementedError(
        "its HDF5 element type is not one that TensorFlow has, or is damaged. Leave it out with --exclude "
        "or names=, or read it with h5py."
    )
