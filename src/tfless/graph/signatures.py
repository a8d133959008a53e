"""How a model is called: its SignatureDefs, and the Python functions saved on a TF2 model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tfless import dtypes
from tfless.dtypes import DType
from tfless.graph.ports import type_name
from tfless.ops import TensorShape
from tfless.proto.schema import Message


class TensorSpec(NamedTuple):
    """An input or output. `name` is the graph's tensor; a sparse or ragged value has `components` instead."""

    name: str
    dtype: DType | None
    shape: TensorShape
    composite: str | None = None
    components: tuple[str, ...] = ()


class Signature(NamedTuple):
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    method_name: str


def read_signature(stored: Message) -> Signature:
    inputs = {key: _tensor_spec(stored.inputs[key]) for key in sorted(stored.inputs)}
    outputs = {key: _tensor_spec(stored.outputs[key]) for key in sorted(stored.outputs)}
    return Signature(inputs, outputs, stored.method_name)


def _tensor_spec(info: Message) -> TensorSpec:
    spec = TensorSpec(info.name, dtypes.BY_ENUM.get(info.dtype), TensorShape.from_proto(info.tensor_shape))
    if info.HasField("coo_sparse"):
        sparse = info.coo_sparse
        names = (sparse.indices_tensor_name, sparse.values_tensor_name, sparse.dense_shape_tensor_name)
        return spec._replace(composite="SparseTensor", components=names)
    if info.HasField("composite_tensor"):
        composite = info.composite_tensor
        # The shape and dtype are in the TypeSpec's state, which for TensorFlow's own types starts with them.
        state = composite.type_spec.type_state.tuple_value.values
        if len(state) > 1 and state[0].HasField("tensor_shape_value"):
            shape = TensorShape.from_proto(state[0].tensor_shape_value)
            spec = spec._replace(shape=shape, dtype=dtypes.BY_ENUM.get(state[1].tensor_dtype_value))
        else:
            spec = spec._replace(shape=TensorShape(None))
        parts = tuple(part.name for part in composite.components)
        return spec._replace(composite=_class_name(composite.type_spec), components=parts)
    return spec


def format_shape(shape: Message) -> str:
    """A TensorShapeProto as it follows a dtype: "[None, 3]", or "[...]" for an unknown rank."""
    dims = TensorShape.from_proto(shape).dims
    return "[...]" if dims is None else str(list(dims))


def saved_functions(objects: Message) -> dict[str, list[str]]:
    """For each function of a SavedObjectGraph's root, its traces as text: "(x: float32[2]) -> float32[]"."""
    if not objects.nodes:
        return {}
    functions = {}
    for child in objects.nodes[0].children:
        if not 0 <= child.node_id < len(objects.nodes):
            continue
        saved = objects.nodes[child.node_id]
        if saved.HasField("function"):
            traces, parameters = saved.function.concrete_functions, _parameters(saved.function.function_spec)
        elif saved.HasField("bare_concrete_function"):
            traces, parameters = [saved.bare_concrete_function.concrete_function_name], []
        else:
            continue
        known = objects.concrete_functions
        functions[child.local_name] = [_trace(known[name], parameters) for name in traces if name in known]
    return dict(sorted(functions.items()))


def walk(value: Message) -> Iterator[Message]:
    """A StructuredValue and every one inside it."""
    yield value
    for _, inner in _items(value):
        yield from walk(inner)


def _parameters(spec: Message) -> list[str]:
    arguments = dict(_items(spec.fullargspec)).get("args")
    names = [name.string_value for _, name in _items(arguments)] if arguments else []
    return names[1:] if spec.is_method else names


def _trace(function: Message, parameters: list[str]) -> str:
    # The stored signature is the pair (args, kwargs).
    arguments = [item for _, part in _items(function.canonicalized_input_signature) for item in _items(part)]
    shown = []
    for index, (keyword, value) in enumerate(arguments):
        name = keyword or (parameters[index] if index < len(parameters) else value.tensor_spec_value.name)
        is_type = str(value.WhichOneof("kind")).endswith("spec_value")
        text = _format(value, name)
        if name:
            text = f"{name}: {text}" if is_type else f"{name}={text}"
        shown.append(text)
    return f"({', '.join(shown)}) -> {_format(function.output_signature, None)}"


def _items(value: Message) -> list[tuple[str | None, Message]]:
    """What a container holds, with keys where it has them."""
    kind = value.WhichOneof("kind")
    if kind in ("list_value", "tuple_value"):
        return [(None, item) for item in getattr(value, kind).values]
    if kind == "dict_value":
        return sorted(value.dict_value.fields.items(), key=lambda item: item[0])
    if kind == "named_tuple_value":
        return [(pair.key, pair.value) for pair in value.named_tuple_value.values]
    if kind == "type_spec_value":
        return [(None, value.type_spec_value.type_state)]
    return []


def _format(value: Message, known_as: str | None) -> str:
    """A tensor's own name is shown unless it is `known_as`, or that is None."""
    kind = value.WhichOneof("kind")
    if kind in (None, "none_value"):
        return "None"
    stored = getattr(value, kind)
    if kind in ("tensor_spec_value", "bounded_tensor_spec_value"):
        name = f" {stored.name!r}" if known_as is not None and stored.name not in ("", known_as) else ""
        return type_name(stored.dtype) + format_shape(stored.shape) + name
    if kind in ("tensor_value", "numpy_value"):
        return f"<{type_name(stored.dtype)}{format_shape(stored.tensor_shape)}>"
    if kind == "tensor_shape_value":
        return format_shape(stored)
    if kind == "tensor_dtype_value":
        return type_name(stored)
    items = [(key, _format(item, known_as and (key or known_as))) for key, item in _items(value)]
    if kind == "dict_value":
        return "{" + ", ".join(f"{key!r}: {text}" for key, text in items) + "}"
    if kind == "named_tuple_value":
        return f"{stored.name}({', '.join(f'{key}={text}' for key, text in items)})"
    joined = ", ".join(text for _, text in items)
    if kind == "type_spec_value":
        return _class_name(stored) + (joined if joined.startswith("(") else f"({joined})")
    if kind == "list_value":
        return f"[{joined}]"
    return f"({joined})" if kind == "tuple_value" else repr(stored)


def _class_name(type_spec: Message) -> str:
    return type_spec.type_spec_class_name or "TypeSpec"
