"""Files that hold a graph: a GraphDef, a MetaGraphDef or a SavedModel's `saved_model.pb`, binary or text.

    SavedModel { meta_graphs: MetaGraphDef { graph_def: GraphDef { node, library { function { node_def }}}}}

`tfless.graph` describes what they hold.
"""

from __future__ import annotations

from tfless.errors import Error
from tfless.formats.graphdef.sniff import HEAD_BYTES, sniff, text_damage
from tfless.storage.source import Source


def recognise(source: Source) -> bool:
    """Whether the file starts like a graph, or like one that was mangled as text. Never raises."""
    try:
        head = source.head(HEAD_BYTES)
    except Error:
        return False
    return bool(sniff(head) or text_damage(head))
