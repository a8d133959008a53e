"""A checkpoint's roles: from names first, and then overruled by whichever graph it has."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import closing, suppress

from tfless.errors import DataLossError, Error, UnavailableError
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
_TEXT_FORMAT = re.compile(rb"\s*(?:meta_info_def|graph_def)\b")


def checkpoint_roles(specs: Mapping[str, Spec], objects: ObjectGraph | None, files: CheckpointFiles) -> Roles:
    roles = roles_from_names(specs)
    if objects is not None:
        refine_from_objects(objects, specs, roles)
    elif GRAPH_KEY not in specs:
        try:
            meta_graphs = _training_graphs(files)
        except UnavailableError:
            raise
        except Error as error:  # The checkpoint still lists.
            meta_graphs = []
            roles.damage = error
        for meta_graph in meta_graphs:
            refine_from_graph(meta_graph, specs, roles)
    return roles


def _training_graphs(files: CheckpointFiles) -> list[Message]:
    """Without one, a slot with a name of the user's is kept, and said to be."""
    is_model = (files.folder.name, files.name) == ("variables", "variables")
    location = (
        files.folder.parent / "saved_model.pb" if is_model else files.folder / f"{base_name(files)}.meta"
    )
    data = _graph_bytes(location)
    if data is None or _TEXT_FORMAT.match(data):
        return []
    with suppress(DataLossError):
        message = parse("graph", "SavedModel" if is_model else "MetaGraphDef", data)
        meta_graphs = list(message.meta_graphs) if is_model else [message]
        if any(meta_graph.graph_def.node for meta_graph in meta_graphs):
            return meta_graphs
    reason = "the graph is cut short or damaged. Fetch it again, or move it away to go by names alone."
    raise DataLossError(reason, path=str(location))


def _graph_bytes(location: Location) -> bytes | None:
    if not location.is_file():
        return None
    with closing(location.open()) as source:
        return source.read(0, source.size) if source.size <= MAX_TRAINING_GRAPH_BYTES else None
