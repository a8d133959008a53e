"""The conditions and edits of the rules that mend what surrounds the nodes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tfless.errors import Error
from tfless.graph.release.collection_items import bad_items, is_vital, items_of
from tfless.graph.release.objects import ARRAYS, function_specs, untyped_save_functions
from tfless.graph.rewrite.repair_target import Target
from tfless.graph.signatures import walk
from tfless.proto.schema import Message
from tfless.proto.tensor import dtype_and_shape, to_array

# A list costs far more than an array, to store and at each call.
MAX_DEFAULT_VALUES = 100_000

_PLAIN_OBJECT = "_generic_user_object"
_FIELDS = {bool: "bool_value", int: "int64_value", float: "float64_value"}
_LISTABLE = ("bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16")


def drop_bad_items(target: Target) -> None:
    meta = target.model.meta_graph
    for item in reversed(list(bad_items(target.body))):
        if not is_vital(meta, item.key):
            items = items_of(meta.collection_def[item.key])
            del items[item.position]
            if not items:
                del meta.collection_def[item.key]


def delete_argument_colocations(target: Target) -> None:
    for function in target.model.functions.values():
        for stored in function.arg_attr.values():
            stored.attr.pop("_class", None)


def is_dead(target: Target) -> bool:
    """Keras 3 draws an RNN's dropout masks even for inference, with recent ops, and then ignores them."""
    return target.site is not None and target.site.node in target.body.dead


def drop_dead_nodes(target: Target) -> None:
    """All of the function's, since they may use one another."""
    function = target.body.function
    if function is None or not target.body.dead:
        return
    # Found afresh: other rules have since added nodes, and given old ones new inputs.
    dead = target.bodies.fresh_body(function.signature.name).dead
    for position in reversed(range(len(function.node_def))):
        if function.node_def[position].name in dead:
            del function.node_def[position]
    target.body.dead.clear()


def is_in_unused_function(target: Target) -> bool:
    """A file with nothing but functions is a library, and all of them are its point."""
    if target.site is None or target.site.function is None or not target.model.meta_graph.graph_def.node:
        return False
    return target.site.function in target.bodies.unused


def drop_unused_functions(target: Target) -> None:
    """All of them, since they may call one another."""
    stored, unused = target.model.meta_graph.graph_def.library.function, target.bodies.unused
    if not unused:
        return
    for position in reversed(range(len(stored))):
        if stored[position].signature.name in unused:
            del stored[position]
    unused.clear()


def can_drop_optimizers(target: Target) -> bool:
    """Whether no saved function, such as a training step, uses what would go with them."""
    objects = target.model.meta_graph.object_graph_def
    kept = _reached_without_optimizers(objects.nodes)
    captured = {number for trace in objects.concrete_functions.values() for number in trace.bound_inputs}
    return bool(kept) and captured.isdisjoint(_variables_beyond(objects.nodes, kept))


def drop_optimizers(target: Target) -> None:
    """Objects go by their position, so those that nothing reaches any more stay as empty ones.

    An optimizer must lose its parents too: the checkpoint still lists its slots, and old releases would look
    for them on whatever object has its place.
    """
    objects = target.model.meta_graph.object_graph_def.nodes
    optimizers = {number for number, saved in enumerate(objects) if saved.slot_variables}
    lost = _variables_beyond(objects, _reached_without_optimizers(objects))
    for number in optimizers.union(lost):
        objects[number].Clear()
        objects[number].user_object.identifier = _PLAIN_OBJECT
    for saved in objects:
        for position in reversed(range(len(saved.children))):
            if saved.children[position].node_id in optimizers:
                del saved.children[position]


def _reached_without_optimizers(objects: Sequence[Message]) -> set[int]:
    reached = set()
    pending = [0]
    while pending:
        number = pending.pop()
        if number not in reached and 0 <= number < len(objects) and not objects[number].slot_variables:
            reached.add(number)
            pending += [child.node_id for child in objects[number].children]
    return reached


def _variables_beyond(objects: Sequence[Message], kept: set[int]) -> list[int]:
    return [
        number for number, saved in enumerate(objects) if saved.HasField("variable") and number not in kept
    ]


def type_save_functions(target: Target) -> None:
    for spec in untyped_save_functions(target.model.meta_graph.object_graph_def):
        spec.input_signature.tuple_value.values.add(tensor_spec_value={"dtype": "DT_STRING", "shape": {}})


def can_drop_gradients(target: Target) -> bool:
    """Whether it is only gradients that take the captured tensors."""
    meta = target.model.meta_graph
    gradients = {each.gradient_func for each in meta.graph_def.library.registered_gradients}
    return _capturing_functions(meta.object_graph_def) <= gradients


def drop_gradients(target: Target) -> None:
    """Nodes still name their gradients, so asking for one is an error and not another derivative."""
    meta = target.model.meta_graph
    objects, registered = meta.object_graph_def, meta.graph_def.library.registered_gradients
    dropped = _capturing_functions(objects)
    for name in dropped:
        del objects.concrete_functions[name]
    for position in reversed(range(len(registered))):
        if registered[position].gradient_func in dropped:
            del registered[position]
    for saved in objects.nodes:
        if saved.HasField("captured_tensor"):
            saved.Clear()
            saved.user_object.identifier = _PLAIN_OBJECT


def _capturing_functions(objects: Message) -> set[str]:
    tensors = {number for number, saved in enumerate(objects.nodes) if saved.HasField("captured_tensor")}
    traces = objects.concrete_functions
    return {name for name in traces if not tensors.isdisjoint(traces[name].bound_inputs)}


def can_list_defaults(target: Target) -> bool:
    for _, tensor in _array_defaults(target):
        try:
            dtype, shape = dtype_and_shape(tensor)
        except Error:
            return False
        if dtype.name not in _LISTABLE or not 0 < math.prod(shape) <= MAX_DEFAULT_VALUES or len(shape) > 8:
            return False
    return True


def list_defaults(target: Target) -> None:
    """A call converts a list to the tensor that the function was traced with, so the default still works."""
    outline = target.model.file.outline
    for value, tensor in list(_array_defaults(target)):
        _store(to_array(tensor if outline is None else outline.whole(tensor)).tolist(), value)


def _array_defaults(target: Target) -> Iterator[tuple[Message, Message]]:
    """Each StructuredValue with its TensorProto."""
    for spec in function_specs(target.model.meta_graph.object_graph_def):
        for value in walk(spec.fullargspec):
            if (kind := value.WhichOneof("kind")) in ARRAYS:
                yield value, getattr(value, kind)


def _store(plain: Any, value: Message) -> None:
    if isinstance(plain, list):
        for item in plain:
            _store(item, value.list_value.values.add())
    else:
        setattr(value, _FIELDS[type(plain)], plain)
