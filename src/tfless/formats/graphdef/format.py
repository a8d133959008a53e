"""The graph's row of the table of formats. As tensors, a graph is its `Const` nodes."""

from __future__ import annotations

from tfless.formats import tensorflow
from tfless.formats.base import Found, Options, find_file
from tfless.formats.checkpoint.files import model_file
from tfless.formats.graphdef import recognise
from tfless.storage.location import Location
from tfless.tensors.stored import StoredFile


def find(location: Location) -> Found | None:
    if model := tensorflow.model_folder(location):
        return Found(model_file(model))
    return find_file(location, recognise)


def find_graph(location: Location) -> Found | None:
    """A checkpoint's path stands for the graph that was saved with it."""
    if not tensorflow.model_folder(location) and (found := find_file(location, recognise)):
        return found
    graph = tensorflow.find_graph(location)
    return Found(graph) if graph else None


def open(found: Found, options: Options) -> StoredFile:
    """Unless constants are asked for, a graph with variables is refused: they are its weights."""
    from tfless.formats.graphdef.constants import Constants

    source = found.main.open()
    try:
        return Constants(source, options.verify, options.constants)
    except BaseException:
        source.close()
        raise
