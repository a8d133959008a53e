"""Keras's files: HDF5 in either layout, `.keras` archives and folders, and sharded weights."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING

from tfless.formats.base import Found, Options, WriteOptions, Writer
from tfless.formats.keras import containers
from tfless.formats.keras.hdf5 import is_hdf5
from tfless.storage.location import Location
from tfless.tensors.file import TensorFile

if TYPE_CHECKING:
    from tfless.formats.keras.file import KerasFile


def find(location: Location) -> Found | None:
    if not location.is_file():
        # The name that transformers' shards would have as one file.
        index = location.parent / f"{location.name}.index.json"
        if location.name.endswith(".h5") and index.is_file():
            return find(index)
        return containers.find_folder(location)
    if location.name in containers.MEMBERS and (found := containers.find_folder(location.parent)):
        return found
    with closing(location.open()) as source:
        if is_hdf5(source) or containers.is_archive(source, location.name):
            return Found(location)
        return containers.find_shards(location, source)


def open(found: Found, options: Options) -> KerasFile:
    from tfless.formats.keras.file import KerasFile

    return KerasFile(found, options.verify)


def writer(target: Location, tensors: TensorFile, options: WriteOptions) -> Writer:
    from tfless.formats.keras.saving import KerasWriter

    return KerasWriter(target, tensors, options)
