"""An op's definition in words, and what changed in it from release to release."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from tfless.errors import OpNotFoundError, did_you_mean
from tfless.ops.attrs import attr_to_python, dtype_from_enum, shortest_float32
from tfless.ops.registries import registry, releases, releases_with
from tfless.proto.schema import Message

_FLAGS = {
    "is_stateful": "stateful",
    "is_commutative": "commutative",
    "is_aggregate": "aggregate",
    "allows_uninitialized_input": "allows uninitialized input",
    "is_distributed_communication": "distributed communication",
}


class Change(NamedTuple):
    """One way in which `release` differs from the release before it."""

    release: str
    text: str


def history(name: str) -> list[Change]:
    """What each release changed in an op's signature, oldest first. Adding and removing it count."""
    if not releases_with(name):
        known = set().union(*map(registry, releases()))
        hint = did_you_mean(str(name), sorted(known))
        raise OpNotFoundError(f"no TensorFlow release has an op {name!r}.{hint}")
    changes = []
    for before, after in pairwise(map(registry, releases())):
        old, new = before.get(name), after.get(name)
        if old is not new:
            changes += [Change(after.release, text) for text in _differences(old, new)]
    return changes


def argument_type(arg: Message) -> str:
    """The type of an input or output as a spec writes it, such as "N * T" or "Ref(string)"."""
    text = arg.type_attr or arg.type_list_attr or dtype_from_enum(arg.type).name
    text = f"{arg.number_attr} * {text}" if arg.number_attr else text
    return f"Ref({text})" if arg.is_ref else text


def allowed_values(attr: Message) -> list[str]:
    """The dtype names or strings that an attribute is limited to; empty if it is not limited."""
    values = attr.allowed_values.list
    names = [dtype_from_enum(number).name for number in values.type]
    return list(dict.fromkeys(names + [text.decode(errors="backslashreplace") for text in values.s]))


def default_text(attr: Message) -> str | None:
    """An attribute's default as Python source, or None if it has none."""
    return _source(attr_to_python(attr.default_value)) if attr.HasField("default_value") else None


def traits(op_def: Message) -> list[str]:
    """Whether an op is stateful, commutative, deprecated and so on."""
    found = [text for field, text in _FLAGS.items() if getattr(op_def, field)]
    if op_def.HasField("deprecation"):
        found.append(f"deprecated (refused from GraphDef version {op_def.deprecation.version} on)")
    return found


def _source(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_source, value))}]"
    if isinstance(value, float):
        return repr(shortest_float32(value))
    return repr(value.tolist() if hasattr(value, "tolist") else value)


def _differences(old: Message | None, new: Message | None) -> Iterator[str]:
    if old is None or new is None:
        yield "added" if old is None else "removed"
        return
    yield from _part_differences("input", old.input_arg, new.input_arg, argument_type, _argument_differences)
    yield from _part_differences(
        "output", old.output_arg, new.output_arg, argument_type, _argument_differences
    )
    yield from _part_differences("attribute", old.attr, new.attr, _attr_summary, _attr_differences)
    yield from (f"now marked: {trait}" for trait in traits(new) if trait not in traits(old))
    yield from (f"no longer marked: {trait}" for trait in traits(old) if trait not in traits(new))


def _part_differences(
    role: str,
    old_parts: Sequence[Message],
    new_parts: Sequence[Message],
    summary: Callable[[Message], str],
    differences: Callable[[Message, Message], Iterator[str]],
) -> Iterator[str]:
    old = {part.name: part for part in old_parts}
    new = {part.name: part for part in new_parts}
    yield from (f"{role} {name} removed" for name in old if name not in new)
    for name, part in new.items():
        if name in old:
            yield from (f"{role} {name} {text}" for text in differences(old[name], part))
        else:
            yield f"{role} {name} added: {summary(part)}"
    if [name for name in old if name in new] != [name for name in new if name in old]:
        yield f"{role}s reordered: {', '.join(new)}"


def _argument_differences(old: Message, new: Message) -> Iterator[str]:
    if argument_type(old) != argument_type(new):
        yield f"is now {argument_type(new)}, was {argument_type(old)}"


def _attr_summary(attr: Message) -> str:
    default = default_text(attr)
    return f"{attr.type}, required" if default is None else f"{attr.type} = {default}"


def _attr_differences(old: Message, new: Message) -> Iterator[str]:
    if old.type != new.type:
        yield f"is now {new.type}, was {old.type}"
    if default_text(old) != default_text(new):
        yield f"now has {_stated('default', default_text(new))}, had {_stated('default', default_text(old))}"
    was = old.minimum if old.has_minimum else None
    now = new.minimum if new.has_minimum else None
    if was != now:
        yield f"now has {_stated('minimum', now)}, had {_stated('minimum', was)}"
    before, after = allowed_values(old), allowed_values(new)
    if bool(before) != bool(after):
        yield f"now allows only {_listed(new, after)}" if after else "now allows any value"
        return
    if gained := [value for value in after if value not in before]:
        yield f"now also allows {_listed(new, gained)}"
    if lost := [value for value in before if value not in after]:
        yield f"no longer allows {_listed(old, lost)}"


def _stated(what: str, value: object) -> str:
    return f"no {what}" if value is None else f"{what} {value}"


def _listed(attr: Message, values: list[str]) -> str:
    return ", ".join(map(repr, values) if "string" in attr.type else values)
