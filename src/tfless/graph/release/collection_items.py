"""Checking a MetaGraph's collections. Importing one looks up every node that they name."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tfless.errors import DataLossError
from tfless.graph.references import node_of
from tfless.graph.release.loaders import top_level_loaders
from tfless.graph.release.lookup import Lookup
from tfless.graph.release.problems import Findings, Problem, since
from tfless.proto.schema import Message, parse

FIRST_TO_DECODE_METRICS = "1.14"

# The collections whose items are serialized messages.
_ITEM_TYPES = {
    "variables": "VariableDef",
    "trainable_variables": "VariableDef",
    "moving_average_variables": "VariableDef",
    "local_variables": "VariableDef",
    "model_variables": "VariableDef",
    "metric_variables": "VariableDef",
    "global_step": "VariableDef",
    "cond_context": "CondContextDef",
    "while_context": "WhileContextDef",
    "queue_runners": "QueueRunnerDef",
}
_SET_UP = ("saved_model_main_op", "legacy_init_op", "table_initializer")


class BadItem(NamedTuple):
    key: str
    position: int
    fault: str


def check_collections(top_level: Lookup, found: Findings) -> None:
    meta, loaders = top_level.model.meta_graph, top_level_loaders(top_level.model)
    by_key: dict[str, list[BadItem]] = {}
    for item in bad_items(top_level):
        by_key.setdefault(item.key, []).append(item)
    for key, items in by_key.items():
        message = f"the collection {key!r} {items[0].fault}"
        if len(items) > 1:
            message += f", and has {len(items) - 1:,} more such items"
        kind = "set-up" if is_vital(meta, key) else "collection"
        releases = since(FIRST_TO_DECODE_METRICS) if key == "metric_variables" else None
        found.add(Problem(kind, message + ".", loaders=loaders), releases)
    if "unbound_inputs" in meta.collection_def and items_of(meta.collection_def["unbound_inputs"]):
        message = "the graph is part of a larger one: importing it needs an input_map for its unbound inputs."
        found.add(Problem("wiring", message, loaders=loaders))


def is_vital(meta: Message, key: str) -> bool:
    """Whether loading goes by this collection, so that the model would be wrong without one of its items."""
    return key in _SET_UP or (key == "variables" and not meta.HasField("saver_def"))


def items_of(collection: Message) -> Message:
    """The repeated field that holds a CollectionDef's items."""
    return getattr(collection, collection.WhichOneof("kind") or "node_list").value


def bad_items(top_level: Lookup) -> Iterator[BadItem]:
    for key, collection in sorted(top_level.model.meta_graph.collection_def.items()):
        is_decoded = key in _ITEM_TYPES and collection.HasField("bytes_list")
        if key == "unbound_inputs" or not (is_decoded or collection.HasField("node_list")):
            continue
        for position, item in enumerate(items_of(collection)):
            try:
                names = list(_named_by(parse("graph", _ITEM_TYPES[key], item))) if is_decoded else [item]
            except DataLossError:
                yield BadItem(key, position, f"holds something that is not a {_ITEM_TYPES[key]}")
                continue
            lost = [name for name in names if not top_level.has(name)]
            if lost:
                yield BadItem(key, position, f"names {lost[0]!r}, which is not in the graph")


def _named_by(item: Message) -> Iterator[str]:
    kind = item.DESCRIPTOR.name
    if kind == "VariableDef":
        yield from (item.variable_name, item.initializer_name)
        if item.snapshot_name or not item.is_resource:
            yield item.snapshot_name
        if item.initial_value_name:
            yield item.initial_value_name
    elif kind == "QueueRunnerDef":
        yield from (item.queue_name, *item.enqueue_op_name, item.close_op_name, item.cancel_op_name)
    else:
        yield from _named_by_context(item)


def _named_by_context(context: Message) -> Iterator[str]:
    yield context.pivot_name
    if context.DESCRIPTOR.name == "CondContextDef":
        yield context.pred_name
    else:
        yield from (context.pivot_for_pred_name, context.pivot_for_body_name)
        yield from (*context.loop_exit_names, *context.loop_enter_names)
        if context.maximum_iterations_name:
            yield context.maximum_iterations_name
    external = context.values_def.external_values
    yield from sorted(external.values())
    yield from (node_of(value) for value in context.values_def.values if value not in external)
    for nested in context.nested_contexts:
        if kind := nested.WhichOneof("ctxt"):
            yield from _named_by_context(getattr(nested, kind))
