"""A checkpoint's roles: from names first, and then overruled by whichever graph it has."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing

from tfless.errors import Error, UnavailableError
from tfless.formats.checkpoint.files import CheckpointFiles, base_name
from tfless.formats.checkpoint.graph_roles import refine_from_graph
from tfless.formats.checkpoint.keys import GRAPH_KEY
from tfless.formats.checkpoint.name_roles import roles_from_names
from tfless.formats.checkpoint.object_graph import ObjectGraph
from tfless.formats.checkpoint.object_roles import refine_from_objects
from tfless.proto.schema import Message, parse
from tfless.storage.location import Location
from tfless.tensors.pieces import Spec
from tfless.tensors.roles import Roles

MAX_TRAINING_GRAPH_BYTES = 64 << 20  # A larger one holds data, and would make listing slow.


def checkpoint_roles(specs: Mapping[str, Spec], objects: ObjectGraph | None, files: CheckpointFiles) -> Roles:
    roles = roles_from_names(specs)
    if objects is not None:
        refine_from_objects(objects, specs, roles)
    elif GRAPH_KEY not in specs:
        for meta_graph in _training_graphs(files):
            refine_from_graph(meta_graph, specs, roles)
    return roles


def _training_graphs(files: CheckpointFiles) -> list[Message]:
    """Those that can be read. Without one, a slot with a name of the user's is kept, and said to be."""
    try:
        if (files.folder.name, files.name) == ("variables", "variables"):
            data = _graph_bytes(files.folder.parent / "saved_model.pb")
            return list(parse("graph", "SavedModel", data).meta_graphs) if data else []
        data = _graph_bytes(files.folder / f"{base_name(files)}.meta")
        return [parse("graph", "MetaGraphDef", data)] if data else []
    except UnavailableError:
        raise
    except Error:
        return []


def _graph_bytes(location: Location) -> bytes:
    if not location.is_file():
        return b""
    with closing(location.open()) as source:
        return source.read(0, source.size) if source.size <= MAX_TRAINING_GRAPH_BYTES else b""
