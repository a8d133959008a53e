"""XLA's dumps: snapshots, modules and bare literals, binary or text, gzipped or not."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfless.errors import Error
from tfless.formats.hlo.sniff import identify_dump
from tfless.storage.source import Source

if TYPE_CHECKING:
    from tfless.tensors.file import TensorFile


def recognise(source: Source) -> bool:
    """Whether the file starts as a dump does. It may still turn out to be cut off."""
    try:
        return identify_dump(source) is not None
    except Error:
        return False


def open_dump(source: Source, *, verify: bool, padding: bool) -> TensorFile:
    """With `padding`, an array whose dynamic size the dump has lost is read up to its bounds."""
    from tfless.formats.hlo.file import DumpFile

    try:
        return DumpFile(source, verify=verify, padding=padding)
    except Error as error:
        source.close()
        raise error.about(path=source.name) from None
