"""TensorFlow Lite (LiteRT) models: one flatbuffer, marked TFL3, whose constant tensors are the weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfless.formats.base import Found, Options, find_file
from tfless.storage.location import Location
from tfless.storage.source import Source

if TYPE_CHECKING:
    from tfless.tensors.stored import StoredFile


def recognise(source: Source) -> bool:
    return source.head(8)[4:] == b"TFL3"


def find(location: Location) -> Found | None:
    return find_file(location, recognise)


def open(found: Found, options: Options) -> StoredFile:
    from tfless.formats.tflite.file import LiteFile

    return LiteFile(found.main, options.verify)
