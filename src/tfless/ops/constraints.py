"""Whether an attribute's value meets its definition: what TensorFlow checks when it loads a node."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from tfless import dtypes
from tfless.errors import InvalidTypeError
from tfless.ops.attrs import FIELD_OF_KIND, KIND_OF_FIELD, split_type
from tfless.proto.schema import Message


class AttrProblem(NamedTuple):
    """A broken rule. `message` reads on from the attribute's name: "must be at least 2, not 1"."""

    rule: Literal["kind", "dtype", "allowed", "minimum"]
    message: str


def check_attr(value: Message, attr_def: Message) -> AttrProblem | None:
    """The first rule of an `OpDef.AttrDef` that an AttrValue breaks, or None. A placeholder breaks none."""
    try:
        field = value.WhichOneof("value")
        kind, is_list = split_type(attr_def.type)
    except (AttributeError, TypeError, ValueError):
        raise InvalidTypeError(
            "give an AttrValue, as `attr_from_python` makes, and one of an OpDef's `attr`"
        ) from None
    if field == "placeholder" or kind == "any":
        return None
    if found := _other_type(value, field, kind, is_list):
        return AttrProblem("kind", f"must be of type {attr_def.type}, but holds {found}")
    if kind not in FIELD_OF_KIND:  # an empty list, of a kind that no AttrValue has
        return None
    items = getattr(value.list, FIELD_OF_KIND[kind]) if is_list else [getattr(value, field)]
    if kind == "type":
        for number in dict.fromkeys(items[:]):  # A call of a model lists one dtype thousands of times.
            if number not in dtypes.BY_ENUM or dtypes.BY_ENUM[number].is_ref:
                return AttrProblem("dtype", f"must be a dtype of values, not {_show(number)}")
    if attr_def.has_minimum:
        if is_list and len(items) < attr_def.minimum:
            return AttrProblem("minimum", f"must have at least {attr_def.minimum} items, not {len(items)}")
        if field == "i" and value.i < attr_def.minimum:
            return AttrProblem("minimum", f"must be at least {attr_def.minimum}, not {value.i}")
    if kind in ("type", "string") and attr_def.HasField("allowed_values"):
        allowed = getattr(attr_def.allowed_values.list, FIELD_OF_KIND[kind])[:]
        for item in items:
            if item not in allowed:
                choices = ", ".join(map(_show, dict.fromkeys(allowed)))
                return AttrProblem("allowed", f"must be one of {{{choices}}}, not {_show(item)}")
    return None


def _other_type(value: Message, field: str | None, kind: str, is_list: bool) -> str | None:
    """What `value` holds, if that is not the wanted type."""
    if field is None:  # how graphs from before 2016 store an empty list
        return None if is_list else "no value"
    if field != "list":
        return None if KIND_OF_FIELD[field] == kind and not is_list else KIND_OF_FIELD[field]
    for descriptor, _ in value.list.ListFields():
        if not is_list or KIND_OF_FIELD[descriptor.name] != kind:
            return f"list({KIND_OF_FIELD[descriptor.name]})"
    return None if is_list else "an empty list"


def _show(item: Any) -> str:
    if isinstance(item, bytes):
        return repr(item[:100].decode(errors="backslashreplace"))
    return dtypes.BY_ENUM[item].name if item in dtypes.BY_ENUM else f"DataType {item}"
