"""How an op's inputs and attributes map onto a list of parameters, and which inputs must agree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from tfless.dtypes import DType
from tfless.errors import InvalidArgumentError
from tfless.ops.attrs import FIELD_OF_KIND, dtype_from_enum, split_type
from tfless.proto.schema import Message


class Attribute(NamedTuple):
    """An attribute: parameter number `param`, or else number `inferred_index` of the inferred of its type."""

    name: str
    type: str
    param: int | None
    inferred_index: int | None


class Input(NamedTuple):
    """An input, which is parameter number `param`. `dtype` is set if no attribute decides it."""

    name: str
    param: int
    is_list: bool
    is_ref: bool
    dtype: DType | None


class TypeGroup(NamedTuple):
    """The parameters whose tensors all have the dtype `attr`. With no `ok_dtypes`, any is allowed."""

    attr: str
    default_dtype: DType | None
    tensor_params: tuple[int, ...]
    tensor_list_params: tuple[int, ...]
    ok_dtypes: tuple[DType, ...]


class TypeListGroup(NamedTuple):
    """The list parameters whose dtypes, position by position, are `attr`."""

    attr: str
    default_dtypes: tuple[DType, ...]
    tensor_list_params: tuple[int, ...]
    ok_dtypes: tuple[DType, ...]


class LengthGroup(NamedTuple):
    """The list parameters whose length is `attr`."""

    attr: str
    default_length: int | None
    tensor_list_params: tuple[int, ...]


class Layout:
    """The analysis of an OpDef against parameter names. Attributes and groups are in the OpDef's order."""

    def __init__(self, op_def: Message, params: tuple[str, ...]) -> None:
        self.op_def = op_def
        self.name: str = op_def.name
        self.params = params
        self._numbers = {name: number for number, name in enumerate(params)}

        inferred: dict[str, list[str]] = {"type": [], "list(type)": [], "int": []}
        self.attributes = tuple(self._attribute(attr, inferred) for attr in op_def.attr)
        self.inferred_type_attrs = tuple(inferred["type"])
        self.inferred_type_list_attrs = tuple(inferred["list(type)"])
        self.inferred_length_attrs = tuple(inferred["int"])

        # The inputs that name each attribute, by the attribute's name and type.
        users: dict[tuple[str, str], list[Input]] = {(attr.name, attr.type): [] for attr in op_def.attr}
        self.inputs = tuple(self._input(arg, users) for arg in op_def.input_arg)
        used = [(attr, found) for attr in op_def.attr if (found := users[attr.name, attr.type])]
        self.inputs_with_fixed_dtype = tuple(each for each in self.inputs if each.dtype)
        self.inputs_with_type_attrs = tuple(
            _type_group(attr, inputs) for attr, inputs in used if attr.type == "type"
        )
        self.inputs_with_type_list_attrs = tuple(
            _list_group(attr, inputs) for attr, inputs in used if attr.type == "list(type)"
        )
        self.inputs_with_number_attrs = tuple(
            _length_group(attr, inputs) for attr, inputs in used if attr.type == "int"
        )

        described = {part.param for part in self.attributes} | {part.param for part in self.inputs}
        for number, name in enumerate(params):
            if name != "name" and number not in described:
                self._refuse(f"missing specification for parameter {name}")

    def _attribute(self, attr: Message, inferred: dict[str, list[str]]) -> Attribute:
        if attr.name == "name":
            self._refuse("Reserved parameter `name` was used as an attribute.")
        kind, _ = split_type(attr.type)
        if kind not in (*FIELD_OF_KIND, "any"):
            self._refuse(f"Bad attribute type for {attr.name}: '{attr.type}'")
        if attr.name in self._numbers:
            return Attribute(attr.name, attr.type, self._numbers[attr.name], None)
        if attr.type not in inferred:
            self._refuse(f"Missing specification for parameter {attr.name}")
        inferred[attr.type].append(attr.name)
        return Attribute(attr.name, attr.type, None, len(inferred[attr.type]) - 1)

    def _input(self, arg: Message, users: dict[tuple[str, str], list[Input]]) -> Input:
        if arg.name == "name":
            self._refuse("Reserved parameter `name` was used as a tensor input.")
        if arg.name not in self._numbers:
            self._refuse(f"Missing specification for parameter {arg.name}")
        dtype = None if arg.type_attr or arg.type_list_attr else dtype_from_enum(arg.type)
        is_list = bool(arg.number_attr or arg.type_list_attr)
        result = Input(arg.name, self._numbers[arg.name], is_list, arg.is_ref, dtype)
        for role, name, attr_type in (
            ("Type", arg.type_list_attr, "list(type)"),
            ("Type", arg.type_attr, "type"),
            ("Length", arg.number_attr, "int"),
        ):
            if (name, attr_type) in users:
                users[name, attr_type].append(result)
            elif name:
                self._refuse(f"{role} attribute {name} for parameter {arg.name} not found.")
        return result

    def _refuse(self, reason: str) -> NoReturn:
        raise InvalidArgumentError(f"{self.name}: {reason}")


def for_last_parameters(defaults: Sequence[Any], count: int, missing: object) -> list[Any]:
    """A default for each of `count` parameters; the first ones get `missing`."""
    padded = [missing] * count + list(defaults)
    return padded[len(padded) - count :]


def _dtypes(value: Message) -> tuple[DType, ...]:
    return tuple(map(dtype_from_enum, value.list.type))


def _params(inputs: list[Input], lists: bool = True) -> tuple[int, ...]:
    return tuple(each.param for each in inputs if each.is_list == lists)


def _type_group(attr: Message, inputs: list[Input]) -> TypeGroup:
    default = dtype_from_enum(attr.default_value.type) if attr.default_value.type else None
    return TypeGroup(
        attr.name, default, _params(inputs, False), _params(inputs), _dtypes(attr.allowed_values)
    )


def _list_group(attr: Message, inputs: list[Input]) -> TypeListGroup:
    return TypeListGroup(
        attr.name, _dtypes(attr.default_value), _params(inputs), _dtypes(attr.allowed_values)
    )


def _length_group(attr: Message, inputs: list[Input]) -> LengthGroup:
    default = attr.default_value.i if attr.HasField("default_value") else None
    return LengthGroup(attr.name, default, _params(inputs))


def debug_text(layout: Layout, defaults: Sequence[Any]) -> str:
    """TensorFlow's DebugInfo text, to the character: the length groups' missing brace included."""
    sections = {
        "attributes": [
            _entry(index=a.param, inferred_index=a.inferred_index, name=a.name, type=a.type)
            for a in layout.attributes
        ],
        "inputs": [_entry(index=i.param, name=i.name, is_list=int(i.is_list)) for i in layout.inputs],
        "inputs_with_fixed_dtype": [
            _entry(index=i.param, dtype=i.dtype, is_list=int(i.is_list))
            for i in layout.inputs_with_fixed_dtype
        ],
        "inputs_with_type_attr": [_group_entry("type_attr", g) for g in layout.inputs_with_type_attrs],
        "inputs_with_type_list_attrs": [
            _group_entry("type_list_attr", g) for g in layout.inputs_with_type_list_attrs
        ],
        "inputs_with_number_attrs": [
            f"\n    {{number_attr={g.attr}, "
            f"default_length={-1 if g.default_length is None else g.default_length}, "
            f"tensor_list_params={_shown(g.tensor_list_params)},\n"
            for g in layout.inputs_with_number_attrs
        ],
    }
    inferred = ("inferred_type_attrs", "inferred_type_list_attrs", "inferred_length_attrs")
    lines = [
        f"param_names={_shown(layout.params)}",
        f"defaults_tuple={defaults!r}",
        *(f"{title}=[{''.join(entries)}]" for title, entries in sections.items() if entries),
        *(f"{title}={_shown(names)}" for title in inferred if (names := getattr(layout, title))),
    ]
    return f"DebugInfo for {layout.name}:\n" + "".join(f"  {line}\n" for line in lines)


def _group_entry(title: str, group: TypeGroup | TypeListGroup) -> str:
    return _entry(**dict(zip((title, *group._fields[1:]), group, strict=True)))


def _entry(**fields: object) -> str:
    shown = (f"{key}={_shown(value)}" for key, value in fields.items() if value or isinstance(value, int))
    return f"\n    {{{', '.join(shown)}}},"


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return str(value.proto_name if isinstance(value, DType) else value)
