"""Opening a checkpoint's files as V1 or V2, and saying why where its index is gone."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from tfless.errors import DataLossError, Error, MissingFileError
from tfless.formats.checkpoint.bundle import Bundle
from tfless.formats.checkpoint.files import CheckpointFiles, is_saved_model, v2_files
from tfless.formats.checkpoint.table import Table
from tfless.formats.foreign import kind_at
from tfless.storage.location import Location
from tfless.storage.publish import BACKUP_MARK, TEMPORARY_MARK

if TYPE_CHECKING:
    from tfless.formats.checkpoint.v1 import SliceTables

_V1_HEADER = b"\n"  # The tag of its `meta`. No field of a V2 header has that tag.


def open_checkpoint(files: CheckpointFiles, verify: bool = True) -> Bundle | SliceTables:
    if len(files.tables) > 1:
        return _open_v1(files, verify)
    source = files.tables[0].open()
    try:
        try:
            table = Table(source)
        except MissingFileError:
            raise _no_index(files) from None
        header = table.get(b"") if files.is_v2 else _V1_HEADER
        if header is None:
            raise DataLossError("the table has no checkpoint header.", path=source.name)
        if header.startswith(_V1_HEADER):
            return _open_v1(files, verify, table)
        return Bundle(files, table, header, verify)
    except BaseException:
        source.close()
        raise


def _open_v1(files: CheckpointFiles, verify: bool, first: Table | None = None) -> SliceTables:
    from tfless.formats.checkpoint.v1 import SliceTables

    return SliceTables(files, verify, first)


def _no_index(files: CheckpointFiles) -> Error:
    from tfless.formats.interrupted import interrupted_write

    if error := interrupted_write(files.folder, files.name, "", partial(_open_leftover, files.folder)):
        return error
    for name in files.data_file_names()[:1]:
        if found := kind_at(files.folder / name):
            return DataLossError(found.sentence, path=str(files.folder / name))
    return MissingFileError(
        "the index is missing, and the data files mean nothing without it. Copy or download it into the "
        "same folder.",
        path=str(files.tables[0]),
    )


def _open_leftover(folder: Location, prefix: str) -> Bundle | SliceTables:
    """A checkpoint's, or a SavedModel's.

    A new model's variables are the first to move in, once all of the old model has moved out.
    """
    if not is_saved_model(folder / prefix):
        return open_checkpoint(v2_files(folder, prefix))
    if (
        BACKUP_MARK in prefix
        and (folder / prefix.replace(BACKUP_MARK, TEMPORARY_MARK) / "variables").is_dir()
    ):
        raise MissingFileError("some of its files may not have moved yet.")
    return open_checkpoint(v2_files(folder / prefix / "variables", "variables"))
