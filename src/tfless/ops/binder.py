"""Matching a call's arguments to an op, and inferring the attributes that its inputs decide.

Among the inputs that share a dtype, the first reference or array decides it, or else the first Python
value. So `AddV2(1, x)` works as `AddV2(x, 1)` does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tfless.dtypes import DType
from tfless.errors import Error, InvalidArgumentError, InvalidTypeError, did_you_mean
from tfless.ops.attrs import attr_from_python, attr_to_python
from tfless.ops.call import BoundCall
from tfless.ops.constraints import check_attr
from tfless.ops.convert import brief
from tfless.ops.layout import Input, Layout, LengthGroup, TypeGroup, TypeListGroup, for_last_parameters
from tfless.ops.messages import NodeDef
from tfless.ops.operands import ARRAY, PYTHON, Operand, TensorRef, as_operand, convert, describe
from tfless.proto.schema import Message
from tfless.proto.wire import bytes_header

_REQUIRED: Any = object()
# Values of these types are equal only if they encode alike. Floats are not: 0.0 == -0.0.
_MEMO_TYPES = frozenset({bool, int, str, bytes, DType})
_MEMO_ENTRIES = 256
_MEMO_ENTRY_BYTES = 256


class _AttrEncoder:
    """Checks the values of one attribute and encodes each as an entry of `NodeDef.attr`.

    Calls repeat the same few dtypes, strings and sizes, so the small entries are remembered.
    """

    def __init__(self, attr_def: Message, shapes_arguments: bool) -> None:
        self.name: str = attr_def.name
        self.type: str = attr_def.type
        self._attr_def = attr_def
        self._shapes_arguments = shapes_arguments
        self._key = bytes_header(1, len(self.name.encode())) + self.name.encode()
        self._memo: dict[tuple[Any, ...], bytes] = {}
        self.default = self._entry(attr_def.default_value) if attr_def.HasField("default_value") else b""

    def encode(self, value: Any) -> bytes:
        """Errors read on from the attribute's name."""
        kind = type(value)
        key: tuple[Any, ...]
        if kind in _MEMO_TYPES:
            key = (kind, value)
        elif (kind is list or kind is tuple) and _MEMO_TYPES.issuperset(kinds := tuple(map(type, value))):
            key = (kinds, *value)
        else:
            return self._check_and_encode(value)
        entry = self._memo.get(key)
        if entry is None:
            entry = self._check_and_encode(value)
            if len(entry) <= _MEMO_ENTRY_BYTES and len(self._memo) < _MEMO_ENTRIES:
                self._memo[key] = entry
        return entry

    def decode(self, entry: bytes) -> Any:
        return attr_to_python(NodeDef.FromString(entry).attr[self.name])

    def _check_and_encode(self, value: Any) -> bytes:
        try:
            proto = attr_from_python(value, self.type)
        except InvalidTypeError as error:
            raise InvalidTypeError(f"must be of type {self.type}: {error.reason}") from error
        if self._shapes_arguments and proto.HasField("placeholder"):
            raise InvalidTypeError("decides the op's tensors, so cannot be a Placeholder")
        if problem := check_attr(proto, self._attr_def):
            # The classes that TensorFlow raises.
            is_value = problem.rule == "minimum" or (problem.rule == "allowed" and "string" in self.type)
            if is_value:
                raise InvalidArgumentError(problem.message)
            raise InvalidTypeError(problem.message)
        return self._entry(proto)

    def _entry(self, proto: Message) -> bytes:
        value = proto.SerializeToString()
        header = self._key + bytes_header(2, len(value))
        return b"".join((bytes_header(5, len(header) + len(value)), header, value))


class Binder:
    """What every call of one op needs, worked out once."""

    def __init__(self, layout: Layout, python_names: list[str], defaults: Sequence[Any]) -> None:
        self.layout = layout
        self.names = python_names
        self._numbers = {name: number for number, name in enumerate(layout.params)}
        self._numbers.update({name: number for number, name in enumerate(python_names)})
        self._defaults = for_last_parameters(defaults, len(python_names), _REQUIRED)
        self._required = max(len(python_names) - len(defaults), 0)
        self._name_param = self._numbers.get("name")

        op_def = layout.op_def
        args = (*op_def.input_arg, *op_def.output_arg)
        shaping = {name for arg in args for name in (arg.type_attr, arg.type_list_attr, arg.number_attr)}
        self.encoders = {attr.name: _AttrEncoder(attr, attr.name in shaping) for attr in op_def.attr}
        explicit = [(a.param, self.encoders[a.name]) for a in layout.attributes if a.param is not None]
        self._typed = [(number, encoder) for number, encoder in explicit if "any" not in encoder.type]
        self._untyped = [(number, encoder) for number, encoder in explicit if "any" in encoder.type]
        self._inferred = [self.encoders[a.name] for a in layout.attributes if a.param is None]
        self._ref_inputs = [each for each in layout.inputs if each.is_ref]
        self.allowed = {
            group.attr: frozenset(dtype.name for dtype in group.ok_dtypes)
            for group in layout.inputs_with_type_attrs + layout.inputs_with_type_list_attrs
        }

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BoundCall:
        layout = self.layout
        values = self._match(args, kwargs)
        entries = {}
        for number, encoder in self._typed:
            value = values[number]
            try:
                if value is None and encoder.default:
                    entries[encoder.name] = encoder.default
                else:
                    entries[encoder.name] = encoder.encode(value)
            except Error as error:
                raise self.blame(f"argument {self.names[number]!r}", error) from error

        tensors = _Tensors(self, values, entries)
        for lengths in layout.inputs_with_number_attrs:
            tensors.infer_length(lengths)
        for each in layout.inputs_with_fixed_dtype:
            tensors.convert(tensors.spans[each.param], each.dtype.base_dtype)  # type: ignore[union-attr]
        for types in layout.inputs_with_type_attrs:
            tensors.infer_dtype(types)
        for type_lists in layout.inputs_with_type_list_attrs:
            tensors.infer_dtype_list(type_lists)
        for each in self._ref_inputs:
            tensors.require_mutable(each)
        if len(entries) < len(self._typed) + len(self._inferred):
            self._fill_uninferred(entries)

        name = None if self._name_param is None else values[self._name_param]
        untyped = self._untyped_values(values) if self._untyped else {}
        encoded = b"".join(entries.values())
        return BoundCall(layout, name, tensors.values, tensors.spans, tensors.dtypes, encoded, untyped)

    def blame(self, subject: str, error: Error) -> Error:
        return type(error)(f"{self.layout.name}: {subject} {error.reason}")

    def _match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """A value for each parameter."""
        if len(args) > len(self.names):
            raise self._wrong_call(f"takes at most {len(self.names)} arguments, not {len(args)}")
        values = [*args, *self._defaults[len(args) :]]
        for keyword, value in kwargs.items():
            number = self._numbers.get(keyword)
            if number is None and keyword in self.encoders:
                raise self._wrong_call(f"attribute {keyword!r} is inferred from the inputs, so leave it out")
            if number is None:
                raise self._wrong_call(f"has no parameter {keyword!r}", did_you_mean(keyword, self.names))
            if number < len(args) or (keyword != self.names[number] and self.names[number] in kwargs):
                raise self._wrong_call(f"argument {keyword!r} is given twice")
            values[number] = value
        for number in range(len(args), self._required):
            if values[number] is _REQUIRED:
                raise self._wrong_call(f"argument {self.names[number]!r} is missing")
        return values

    def _wrong_call(self, reason: str, hint: str = "") -> Error:
        parameters = ", ".join(self.names) or "none"
        return InvalidTypeError(f"{self.layout.name}: {reason}.{hint} The parameters are: {parameters}.")

    def _fill_uninferred(self, entries: dict[str, bytes]) -> None:
        for encoder in self._inferred:
            if not entries.setdefault(encoder.name, encoder.default):
                reason = "has no default, and there is no tensor to infer it from"
                raise InvalidTypeError(f"{self.layout.name}: attribute {encoder.name!r} {reason}")

    def _untyped_values(self, values: list[Any]) -> dict[str, Any]:
        found = {}
        for number, encoder in self._untyped:
            value = values[number]
            found[encoder.name] = value if encoder.type == "any" else list(self.require_list(number, value))
        return found

    def require_list(self, number: int, value: Any) -> Sequence[Any]:
        if isinstance(value, (list, tuple)):
            return value
        found = "an array" if hasattr(value, "shape") else brief(value)
        raise InvalidTypeError(
            f"{self.layout.name}: argument {self.names[number]!r} must be a list, not {found}"
        )


class _Tensors:
    """The input tensors of one call, lists flattened. Inferred attributes are added to `entries`."""

    __slots__ = ("_binder", "_entries", "_operands", "dtypes", "spans", "values")

    def __init__(self, binder: Binder, arguments: list[Any], entries: dict[str, bytes]) -> None:
        self._binder = binder
        self._entries = entries
        self.spans: dict[int, range] = {}
        given: list[Any] = []
        for each in binder.layout.inputs:
            start, number = len(given), each.param
            if each.is_list:
                given += binder.require_list(number, arguments[number])
            else:
                given.append(arguments[number])
            self.spans[number] = range(start, len(given))
        self._operands: list[Operand] = []
        try:
            for value in given:
                self._operands.append(as_operand(value))
        except Error as error:
            raise binder.blame(self._label(len(self._operands)), error) from error
        self.values = given
        self.dtypes: list[Any] = [None] * len(given)

    def convert(self, places: Sequence[int], dtype: DType, decider: int | None = None) -> None:
        """Give these tensors the dtype of the one at `decider`, or else a dtype that the op dictates.

        An array is cast only to the latter: two tensors that should agree and do not are a mistake.
        """
        operands = self._operands
        for at in places:
            operand = operands[at]
            try:
                if operand.dtype is not dtype and operand.firmness == ARRAY and decider is not None:
                    raise InvalidTypeError(f"must be {dtype.name}, not {describe(operand)}")
                self.values[at] = convert(operand, dtype)
            except Error as error:
                if decider is not None and decider != at:
                    error.reason += f" (its dtype must match {self._label(decider)})"
                raise self._binder.blame(self._label(at), error) from error
            self.dtypes[at] = dtype

    def infer_length(self, group: LengthGroup) -> None:
        params = group.tensor_list_params
        length = self._common_length(group.attr, params, self._explicit(group.attr))
        self._record(group.attr, length, "the length of", params[0])

    def infer_dtype(self, group: TypeGroup) -> None:
        params = group.tensor_params + group.tensor_list_params
        places = [at for number in params for at in self.spans[number]]
        if group.attr in self._entries:
            self.convert(places, self._explicit(group.attr))
        elif places:
            places.sort()
            decider, dtype = self._choose(places, group.attr, group.default_dtype)
            self._record(group.attr, dtype, "the dtype of", self._input_at(decider).param)
            self.convert(places, dtype, decider)

    def infer_dtype_list(self, group: TypeListGroup) -> None:
        params, explicit = group.tensor_list_params, self._explicit(group.attr)
        self._common_length(group.attr, params, None if explicit is None else len(explicit))
        columns = list(zip(*(self.spans[number] for number in params), strict=True))
        if explicit is None:
            chosen = [self._choose(places, group.attr, None) for places in columns]
            self._record(group.attr, [dtype for _, dtype in chosen], "the dtypes of", params[0])
        else:
            chosen = [(None, dtype) for dtype in explicit]  # type: ignore[misc]
        for places, (decider, dtype) in zip(columns, chosen, strict=True):
            self.convert(places, dtype, decider)

    def require_mutable(self, each: Input) -> None:
        for at in self.spans[each.param]:
            value, wanted = self.values[at], f"{self.dtypes[at].name}_ref"
            if type(value) is not TensorRef or not value.dtype.is_ref:
                reason = (
                    f"must be a mutable tensor: a TensorRef of dtype {wanted}, such as VariableV2's output"
                )
                raise self._binder.blame(self._label(at), InvalidTypeError(reason))
            self.dtypes[at] = value.dtype

    def _choose(self, places: Sequence[int], attr: str, default: DType | None) -> tuple[int, DType]:
        """The tensor that decides a shared dtype, and that dtype."""
        operands = self._operands
        for at in places:
            if operands[at].firmness != PYTHON:
                return at, operands[at].dtype
        decider = places[0]
        dtype = operands[decider].dtype
        if default is None or default is dtype:
            return decider, dtype
        # TensorFlow tries the default first, except for a single tensor whose own dtype is listed as allowed.
        if dtype.name in self._binder.allowed[attr] and not self._input_at(decider).is_list:
            return decider, dtype
        try:
            convert(operands[decider], default)
        except InvalidTypeError:
            return decider, dtype
        return decider, default

    def _common_length(self, attr: str, params: tuple[int, ...], explicit: int | None) -> int:
        length = len(self.spans[params[0]]) if explicit is None else explicit
        for number in params:
            if len(self.spans[number]) != length:
                names = self._binder.names
                source = names[params[0]] if explicit is None else attr
                reason = (
                    f"must have length {length} to match argument {source!r}, not {len(self.spans[number])}"
                )
                raise self._binder.blame(f"argument {names[number]!r}", InvalidArgumentError(reason))
        return length

    def _explicit(self, attr: str) -> Any:
        """The value of an attribute that the caller gave, or None if it is to be inferred."""
        return self._binder.encoders[attr].decode(self._entries[attr]) if attr in self._entries else None

    def _record(self, attr: str, value: Any, aspect: str, param: int) -> None:
        try:
            self._entries[attr] = self._binder.encoders[attr].encode(value)
        except Error as error:
            raise self._binder.blame(f"{aspect} argument {self._binder.names[param]!r}", error) from error

    def _input_at(self, at: int) -> Input:
        for each in self._binder.layout.inputs:
            if at in self.spans[each.param]:
                break
        return each

    def _label(self, at: int) -> str:
        each = self._input_at(at)
        index = f"[{at - self.spans[each.param].start}]" if each.is_list else ""
        return f"argument {self._binder.names[each.param]!r}{index}"
