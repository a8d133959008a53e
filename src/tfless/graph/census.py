"""Which ops a model uses."""

from __future__ import annotations

from collections import Counter

from tfless.formats.graphdef.file import VARIABLE_OPS, bodies
from tfless.graph.model import Model


def count_ops(model: Model) -> Counter[str]:
    return Counter(node.op for _, nodes in bodies(model.meta_graph.graph_def) for node in nodes)


def is_training_graph(model: Model) -> bool:
    return any(node.op in VARIABLE_OPS for node in model.meta_graph.graph_def.node)
