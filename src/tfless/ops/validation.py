"""Whether an OpDef hangs together: what TensorFlow demands before it registers an op."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from tfless import dtypes
from tfless.errors import InvalidArgumentError
from tfless.ops.attrs import FIELD_OF_KIND, split_type
from tfless.ops.constraints import check_attr
from tfless.proto.schema import Message

# The DataType of each word that names one in a spec: "float" and "float32", "half_ref" and so on.
SPEC_DTYPES = {
    word: number
    for number, dtype in dtypes.BY_ENUM.items()
    for word in (dtype.name, str(dtype.proto_name).removeprefix("DT_").lower())
}


def validate_op_def(op_def: Message) -> None:
    """Raise InvalidArgumentError, listing every fault, unless TensorFlow would register the op."""
    if faults := list(_faults(op_def)):
        raise InvalidArgumentError(f"op {op_def.name!r} cannot be registered: {'; '.join(faults)}")


def _faults(op_def: Message) -> Iterator[str]:
    if not re.fullmatch(r"_.*|[A-Z]\w*(>[A-Z]\w*)*", op_def.name, re.ASCII):
        yield "its name must be in CamelCase"
    args = [*op_def.input_arg, *op_def.output_arg]
    for name, uses in Counter(part.name for part in (*op_def.attr, *args)).items():
        if uses > 1:
            yield f"the name {name!r} is used {uses} times"
    attrs = {attr.name: attr for attr in op_def.attr}
    for attr in op_def.attr:
        yield from (f"attribute {attr.name!r} {fault}" for fault in _attr_faults(attr))
    for arg in args:
        yield from (f"argument {arg.name!r} {fault}" for fault in _argument_faults(arg, attrs))


def _attr_faults(attr: Message) -> Iterator[str]:
    kind, is_list = split_type(attr.type)
    if attr.name in SPEC_DTYPES:
        yield "is named like a dtype"
    if kind not in FIELD_OF_KIND:
        yield f"has the unknown type {attr.type!r}"
    elif attr.has_minimum and not is_list and kind != "int":
        yield "has a minimum, which only an int or a list can have"
    elif attr.has_minimum and is_list and attr.minimum < 0:
        yield "has a negative minimum length"
    elif attr.HasField("default_value") and (problem := check_attr(attr.default_value, attr)):
        yield f"has a default that {problem.message}"


def _argument_faults(arg: Message, attrs: dict[str, Message]) -> Iterator[str]:
    if bool(arg.type) + bool(arg.type_attr) + bool(arg.type_list_attr) != 1:
        yield "needs exactly one of a dtype, a type attribute and a type-list attribute"
    if arg.number_attr and arg.type_list_attr:
        yield "has both a length and a list of types"
    if arg.type and (arg.type not in dtypes.BY_ENUM or dtypes.BY_ENUM[arg.type].is_ref):
        yield "needs a dtype of values; write a reference as Ref(dtype)"
    for name, wanted in (
        (arg.number_attr, "int"),
        (arg.type_attr, "type"),
        (arg.type_list_attr, "list(type)"),
    ):
        if name and (name not in attrs or attrs[name].type != wanted):
            yield f"needs an attribute {name!r} of type {wanted}"
        elif name and wanted == "int" and not (attrs[name].has_minimum and attrs[name].minimum >= 0):
            yield f"needs its length {name!r} to have a minimum of 0 or more"
