"""Files that hold a graph: a GraphDef, a MetaGraphDef or a SavedModel's `saved_model.pb`, binary or text.

    SavedModel { meta_graphs: MetaGraphDef { graph_def: GraphDef { node, library { function { node_def }}}}}

As tensors, a graph is its `Const` nodes. `tfless.graph` describes everything else.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfless.errors import Error
from tfless.formats.graphdef.sniff import HEAD_BYTES, sniff, text_damage
from tfless.storage.source import Source

if TYPE_CHECKING:
    from tfless.tensors.file import TensorFile


def recognise(source: Source) -> bool:
    """Whether the file starts like a graph, or like one that was mangled as text. Never raises."""
    try:
        head = source.head(HEAD_BYTES)
    except Error:
        return False
    return bool(sniff(head) or text_damage(head))


def open_constants(source: Source, *, verify: bool, force: bool) -> TensorFile:
    """A graph's constants. Without `force`, a graph with variables is refused: they are its weights."""
    from tfless.formats.graphdef.constants import Constants

    try:
        return Constants(source, verify, force)
    except BaseException:
        source.close()
        raise
