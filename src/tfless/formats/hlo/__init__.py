"""XLA's dumps: snapshots, modules and bare literals, binary or text, gzipped or not."""

from __future__ import annotations

from collections.abc import Sequence

from tfless.errors import DataLossError, Error
from tfless.formats.base import Found, Options, Series, find_file
from tfless.formats.hlo.sniff import identify_dump
from tfless.storage.location import Location
from tfless.storage.source import Source
from tfless.tensors.stored import StoredFile


def recognise(source: Source) -> bool:
    """Whether the file starts as a dump does. It may still turn out to be cut off."""
    try:
        return identify_dump(source) is not None
    except DataLossError:
        return False


def find(location: Location) -> Found | None:
    return find_file(location, recognise)


def series(dumps: Sequence[Found]) -> Series:
    from tfless.formats.hlo.running_order import in_running_order

    snapshots, is_ordered = in_running_order(dumps)
    return Series(snapshots, is_ordered, open)


def open(found: Found, options: Options) -> StoredFile:
    return open_dump(found.main.open(), verify=options.verify, padding=options.padding)


def open_dump(source: Source, *, verify: bool, padding: bool) -> StoredFile:
    """With `padding`, an array whose dynamic size the dump has lost is read up to its bounds."""
    from tfless.formats.hlo.file import DumpFile

    try:
        return DumpFile(source, verify=verify, padding=padding)
    except Error as error:
        source.close()
        raise error.about(path=source.name) from None
