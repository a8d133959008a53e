"""From what the user typed to the file that holds the graph."""

from __future__ import annotations

import re
from contextlib import closing

from tfless.errors import EmptyFolderError, MissingFileError, UnimplementedError
from tfless.locate.archives import resolve
from tfless.storage.location import Location
from tfless.storage.paths import PathLike, StorageOptions

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_CHECKPOINT_SUFFIX = re.compile(r"\.(index|data-\d+-of-\d+)$")


def find_graph(path: PathLike, storage_options: StorageOptions = None) -> Location:
    place = resolve(path, storage_options, graph=True)
    if place.is_dir():
        return _in_folder(place)
    # A checkpoint's prefix or one of its files stands for the MetaGraph that was saved with it.
    prefix = _CHECKPOINT_SUFFIX.sub("", place.name)
    if (meta := place.parent / f"{prefix}.meta").is_file() and not _graph_at(place):
        return meta
    if place.is_file() and prefix == place.name:
        return place
    if place.parent.name == "variables" and (owner := _saved_model_in(place.parent.parent)):
        return owner
    if (place.parent / f"{prefix}.index").is_file():
        raise MissingFileError(
            f"this checkpoint holds only weights: there is no {prefix}.meta with its graph. "
            "Use `tfless ls` to list its tensors.",
            path=str(place),
        )
    return place


def _saved_model_in(folder: Location) -> Location | None:
    return next((folder / name for name in _SAVED_MODEL_FILES if (folder / name).is_file()), None)


def _in_folder(folder: Location) -> Location:
    if found := _saved_model_in(folder):
        return found
    names = [name for name in folder.children() if not name.startswith(".")]
    if "saved_model.cpb" in names:
        raise UnimplementedError(
            "saved_model.cpb, the chunked form of a graph over 2 GB, is not supported.", path=str(folder)
        )
    if folder.name == "variables" and (found := _saved_model_in(folder.parent)):
        return found
    graphs = {name: found for name in names if (found := _graph_at(folder / name))}
    if len(graphs) > 1 and all(name.isdecimal() for name in graphs):
        return graphs[max(graphs, key=int)]  # Versions, as TensorFlow Serving lays them out.
    if len(graphs) > 1:
        from tfless.formats.checkpoint.find import find_checkpoint, list_choices

        # In a training folder, the state file says which is the latest.
        latest = find_checkpoint(folder) if (folder / "checkpoint").is_file() else None
        if latest and f"{latest.name}.meta" in graphs:
            return graphs[f"{latest.name}.meta"]
        raise list_choices(folder, "it holds several graphs", list(graphs.values()))
    if not graphs:
        folder.require_access()
        raise EmptyFolderError(
            "the folder holds no saved_model.pb, .meta file or other graph. If it holds a checkpoint, "
            "`tfless ls` lists its tensors.",
            path=str(folder),
        )
    return graphs.popitem()[1]


def _graph_at(place: Location) -> Location | None:
    from tfless.formats.graphdef import recognise

    if not place.is_file():
        return _saved_model_in(place)
    with closing(place.open()) as source:
        # A .meta that is not recognised is damaged, and loading it says how.
        return place if place.name.endswith(".meta") or recognise(source) else None
