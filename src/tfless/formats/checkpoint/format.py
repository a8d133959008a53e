"""The checkpoint's row of the table of formats."""

from __future__ import annotations

from tfless.formats import tensorflow
from tfless.formats.base import Found, Options, WriteOptions, Writer
from tfless.formats.checkpoint.files import CheckpointFiles, is_table_like, v2_files
from tfless.storage.location import Location
from tfless.tensors.file import TensorFile
from tfless.tensors.stored import StoredFile

hint = tensorflow.hint


def find(location: Location) -> Found | None:
    files = tensorflow.find_checkpoint(location)
    return files.as_found() if files else None


def find_all(location: Location) -> list[Found]:
    return [files.as_found() for files in tensorflow.find_checkpoints(location)]


def find_beside(location: Location) -> Found | None:
    """People put an empty file at a prefix, for scripts that test whether the path exists."""
    files = v2_files(location.parent, location.name)
    return files.as_found() if is_table_like(files.tables[0]) else None


def open(found: Found, options: Options) -> StoredFile:
    # Not at the top: every path comes through this module, whatever its format.
    from tfless.formats.checkpoint.opening import open_checkpoint

    return open_checkpoint(CheckpointFiles.of(found), options.verify)


def writer(target: Location, tensors: TensorFile, options: WriteOptions) -> Writer:
    from tfless.formats.checkpoint.saved_model_writer import SavedModelWriter
    from tfless.formats.checkpoint.writer import CheckpointWriter

    if options.saved_model is None:
        return CheckpointWriter(target, tensors, options)
    return SavedModelWriter(target, tensors, options)
