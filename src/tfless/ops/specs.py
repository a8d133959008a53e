"""Spec strings: the language of `REGISTER_OP(...).Attr("T: {float, double} = DT_FLOAT").Input("x: N*T")`.

    attr     = name ":" (base | "list(" base ")") [">=" integer] ["=" default]
    base     = kind | alias | "{" quoted, ... "}" | "{" (dtype | alias), ... "}"
    argument = name ":" (body | "Ref(" body ")")
    body     = [length attr "*"] (dtype | type attr | type-list attr)

Errors start with TensorFlow's own line, so that a search for them finds help, and then point at the place.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NoReturn

from tfless import dtypes
from tfless.errors import InvalidArgumentError, InvalidTypeError, printable
from tfless.ops.attrs import FIELD_OF_KIND
from tfless.ops.defaults import QUOTED, parse_default, parse_int, parse_string
from tfless.ops.messages import OpDef
from tfless.ops.validation import SPEC_DTYPES, validate_op_def
from tfless.proto.schema import Message

Specs = Mapping[str, str] | Iterable[str]

_NUMBERS = (
    "float double int32 uint8 int16 int8 complex64 int64 qint8 quint8 qint32 bfloat16 qint16 quint16 "
    "uint16 complex128 half uint32 uint64"
)
_REALS = "float double int32 uint8 int16 int8 int64 bfloat16 uint16 half uint32 uint64"
_ALIASES = {
    "numbertype": _NUMBERS,
    "numerictype": _NUMBERS,
    "quantizedtype": "qint8 quint8 qint32 qint16 quint16",
    "realnumbertype": _REALS,
    "realnumerictype": _REALS,
}
_NAME = r"[A-Za-z]\w*"
_FLAGS = re.ASCII | re.DOTALL


def define_op(
    name: str,
    *,
    inputs: Specs = (),
    outputs: Specs = (),
    attrs: Specs = (),
    control_outputs: Iterable[str] = (),
    stateful: bool = False,
    commutative: bool = False,
    aggregate: bool = False,
    allows_uninitialized_input: bool = False,
) -> Message:
    """The OpDef that TensorFlow would register for these specs, each group `["x: T"]` or `{"x": "T"}`."""
    op_def = parse_specs(name, inputs=inputs, outputs=outputs, attrs=attrs)
    op_def.control_output.extend(spec_lines(control_outputs))
    op_def.is_stateful |= bool(stateful)
    op_def.is_commutative = bool(commutative)
    op_def.is_aggregate = bool(aggregate)
    op_def.allows_uninitialized_input = bool(allows_uninitialized_input)
    validate_op_def(op_def)
    return op_def


def parse_specs(
    name: str, *, inputs: Specs, outputs: Specs, attrs: Specs, allow_any: bool = False
) -> Message:
    """An OpDef from specs that are each well formed. Whether they fit together is not checked."""
    op_def = OpDef(name=_text(name, "the op's name"))
    errors: list[str] = []
    for spec in spec_lines(attrs):
        with suppress(_Stop):
            _parse_attr(_Cursor(spec, "Attr", name, errors), op_def.attr.add(), allow_any)
    by_name = {attr.name: attr for attr in reversed(op_def.attr)}
    for role, specs, args in (("Input", inputs, op_def.input_arg), ("Output", outputs, op_def.output_arg)):
        for spec in spec_lines(specs):
            with suppress(_Stop):
                _parse_argument(_Cursor(spec, role, name, errors), args.add(), by_name)
                op_def.is_stateful |= args[-1].type == dtypes.BY_NAME["resource"].enum
    if errors:
        raise InvalidArgumentError("\n".join(errors))
    return op_def


def spec_lines(specs: Specs) -> list[str]:
    """Specs as "name: spec" strings, in the order given."""
    if isinstance(specs, Mapping):
        return [f"{_text(name, 'a name')}: {_text(spec, 'a spec')}" for name, spec in specs.items()]
    if isinstance(specs, str) or not isinstance(specs, Iterable):
        raise InvalidTypeError(f"give specs as a list such as ['x: T'] or a dict, not {specs!r}")
    return [_text(spec, "a spec") for spec in specs]


def _text(value: object, what: str) -> str:
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise InvalidTypeError(f"{what} must be a string of valid Unicode, not {value!r}")
    return value


class _Stop(Exception):
    """Gives up on one spec, so that the faults of the others are reported too."""


class _Cursor:
    """A position in one spec."""

    def __init__(self, spec: str, role: str, op: str, errors: list[str]) -> None:
        self.spec = spec
        self.position = 0
        self._source = f'from {role}("{spec}") for Op {op}'
        self._errors = errors

    @property
    def rest(self) -> str:
        return self.spec[self.position :]

    def take(self, pattern: str) -> str:
        """Step over a token and any spaces; return it, or its group. Empty if it is not next."""
        match = re.compile(rf"({pattern})\s*", _FLAGS).match(self.spec, self.position)
        if not match:
            return ""
        self.position = match.end()
        return match.groups()[-1]

    def fail(self, message: str, at: int | None = None) -> NoReturn:
        indent = len(printable(self.spec[: self.position if at is None else at]))
        self._errors.append(f"{message} {self._source}\n    {printable(self.spec)}\n    {' ' * indent}^")
        raise _Stop

    def finish(self) -> None:
        if self.rest:
            self.fail(f"Extra '{self.rest}' unparsed at the end")


def _parse_name(cursor: _Cursor, pattern: str, complaint: str) -> str:
    name = cursor.take(pattern)
    if not name or not cursor.take(":"):
        cursor.fail(complaint)
    return name


def _parse_attr(cursor: _Cursor, attr: Message, allow_any: bool) -> None:
    attr.name = _parse_name(cursor, _NAME, "Trouble parsing '<name>:'")
    is_list = cursor.take(r"list\s*\(")
    kind = _parse_kind(cursor, attr.allowed_values.list, allow_any)
    if is_list and not cursor.take(r"\)"):
        cursor.fail(f"Expected ) to close 'list(', not: '{cursor.rest}'")
    attr.type = f"list({kind})" if is_list else kind
    rest = cursor.rest
    if (is_list or kind == "int") and cursor.take(">="):
        start = cursor.position
        try:
            attr.has_minimum, attr.minimum = True, parse_int(cursor.take(r"-?\d+"))
        except ValueError:
            cursor.fail(f"Could not parse integer lower limit after '>=', found '{rest[2:]}' instead", start)
    if not cursor.take("="):
        cursor.finish()
        return
    try:
        attr.default_value.CopyFrom(parse_default(cursor.rest, attr.type))
    except ValueError:
        cursor.fail(f"Could not parse default value '{cursor.rest}'")


def _parse_kind(cursor: _Cursor, allowed: Message, allow_any: bool) -> str:
    # Words match by prefix, as in TensorFlow: "int32" is "int" with "32" left over.
    if kind := cursor.take("|".join([*FIELD_OF_KIND, "any"] if allow_any else FIELD_OF_KIND)):
        return kind
    if alias := cursor.take("|".join(_ALIASES)):
        allowed.type.extend(SPEC_DTYPES[name] for name in _ALIASES[alias].split())
        return "type"
    if not cursor.take(r"\{"):
        cursor.fail(f"Trouble parsing type string at '{cursor.rest}'")
    kind = "string" if cursor.rest[:1] in ("'", '"') else "type"
    while True:
        if kind == "string":
            _parse_allowed_string(cursor, allowed)
        else:
            _parse_allowed_dtypes(cursor, allowed)
        more = cursor.take(",")
        if cursor.take(r"\}"):
            return kind
        if not more:
            cursor.fail(f"Expected , or }} after {kind}s in list, not: '{cursor.rest}'")


def _parse_allowed_string(cursor: _Cursor, allowed: Message) -> None:
    start = cursor.position
    quoted = cursor.take(QUOTED)
    if not quoted:
        cursor.fail(f"Trouble parsing allowed string at '{cursor.rest}'")
    try:
        allowed.s.append(parse_string(quoted))
    except ValueError as error:
        cursor.fail(f'Trouble unescaping "{quoted[1:-1]}", got error: {error}', start)


def _parse_allowed_dtypes(cursor: _Cursor, allowed: Message) -> None:
    start = cursor.position
    word = cursor.take(r"[a-z\d]+")
    if not word:
        cursor.fail(f"Trouble parsing type string at '{cursor.rest}'")
    if word not in _ALIASES and word not in SPEC_DTYPES:
        cursor.fail(f"Unrecognized type string '{word}'", start)
    allowed.type.extend(SPEC_DTYPES[name] for name in _ALIASES.get(word, word).split())


def _parse_argument(cursor: _Cursor, arg: Message, attrs: dict[str, Message]) -> None:
    arg.name = _parse_name(cursor, r"[a-z][a-z\d_]*", "Trouble parsing 'name:'")
    arg.is_ref = bool(cursor.take(r"Ref\s*\("))
    arg.number_attr = cursor.take(rf"({_NAME})\s*\*(?=\s*[A-Za-z])")
    start = cursor.position
    word = cursor.take(_NAME)
    if not word:
        cursor.fail(f"Trouble parsing either a type or an attr name at '{cursor.rest}'")
    if word in SPEC_DTYPES:
        arg.type = SPEC_DTYPES[word]
    elif word not in attrs:
        cursor.fail(f"Reference to unknown attr '{word}'", start)
    elif attrs[word].type == "list(type)":
        arg.type_list_attr = word
    elif attrs[word].type in ("type", ""):  # an attr without a type has had its own error
        arg.type_attr = word
    else:
        found = attrs[word].type
        cursor.fail(f"Reference to attr '{word}' with type {found} that isn't type or list(type)", start)
    if arg.is_ref and not cursor.take(r"\)"):
        cursor.fail(f"Did not find closing ')' for 'Ref(', instead found: '{cursor.rest}'")
    cursor.finish()
    length = attrs.get(arg.number_attr or arg.type_list_attr)
    if length is not None and not length.has_minimum:
        length.has_minimum, length.minimum = True, 1
