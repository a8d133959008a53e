"""Writing a graph back: as one file, or as a SavedModel's folder."""

from __future__ import annotations

from tfless.errors import Error, UnimplementedError
from tfless.formats.graphdef.file import GraphFile
from tfless.proto.writing import TEXT_SUFFIXES, MessageWriter, wants_text
from tfless.storage.location import Location
from tfless.tensors.units import some

_FILE_SUFFIXES = (".pb", ".meta", *TEXT_SUFFIXES)


def save_graph(
    file: GraphFile, folder: Location | None, target: Location, *, overwrite: bool, text: bool | None
) -> None:
    """`folder` is the SavedModel that has the graph's variables and assets."""
    try:
        if file.skipped_fields:
            raise UnimplementedError(
                f"the graph was read from text with fields that tfless does not know, which a copy would "
                f"lose: {some(sorted(file.skipped_fields))}. Give the graph in binary form."
            )
        is_text = wants_text(target, text)
        writer = MessageWriter(file.message, file.outline, is_text)
        if file.kind != "SavedModel" or names_a_file(target):
            writer.save(target, overwrite)
            return
        from tfless.formats.checkpoint.saved_model import copy_with_graph

        name = "saved_model.pbtxt" if is_text else "saved_model.pb"
        copy_with_graph(folder, target.named(), name, writer.write, overwrite=overwrite)
    except Error as error:
        raise error.about(path=str(target)) from None


def names_a_file(target: Location) -> bool:
    return target.name.lower().endswith(_FILE_SUFFIXES) and not target.is_dir()
