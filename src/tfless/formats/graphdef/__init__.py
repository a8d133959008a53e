"""Files that hold a graph: a GraphDef, a MetaGraphDef or a SavedModel's `saved_model.pb`, binary or text.

    SavedModel { meta_graphs: MetaGraphDef { graph_def: GraphDef { node, library { function { node_def }}}}}

`tfless.graph` describes what they hold.
"""

from __future__ import annotations

from tfless.formats.graphdef.sniff import sniff
from tfless.storage.source import Source


def recognise(source: Source) -> bool:
    """Whether the file starts like a graph. It may still turn out to be cut off."""
    return sniff(source) is not None
