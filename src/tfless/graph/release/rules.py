"""Checking one use of an op against each release's definition of that op."""

from __future__ import annotations

from collections.abc import Iterator

from tfless import dtypes, ops
from tfless.graph.model import Model
from tfless.graph.nodes import attr_values
from tfless.graph.ports import type_name
from tfless.graph.release.problems import HARMLESS, IGNORED, Findings, Problem
from tfless.graph.release.scrutiny import FIRST_TO_INSTANTIATE, Scrutiny, report
from tfless.graph.release.uses import Use
from tfless.proto.schema import Message

FIRST_TO_IGNORE_ATTRS = "2.5"
# The first release to know each DataType that the oldest does not.
DATA_TYPE_SINCE = {
    "float8_e5m2": "2.12",
    "float8_e4m3fn": "2.12",
    "int4": "2.15",
    "uint4": "2.15",
    "float8_e4m3fnuz": "2.19",
    "float8_e4m3b11fnuz": "2.19",
    "float8_e5m2fnuz": "2.19",
    "int2": "2.20",
    "uint2": "2.20",
    "float4_e2m1fn": "2.21",
}

_KIND_OF_RULE = {"kind": "attr-type", "dtype": "dtype", "allowed": "attr-value", "minimum": "attr-value"}

# A problem, and the scrutiny that it takes to stop loading.
Fault = tuple[Problem, Scrutiny]


def check_use(use: Use, model: Model, found: Findings) -> None:
    faults: dict[Fault, set[str]] = {}
    for op_def, releases in use.versions:
        if op_def is None:
            faults[_unknown_op(use.node.op, model), Scrutiny.INSTANTIATED] = set(releases)
            continue
        for fault in _defined_attr_faults(use.node, op_def):
            faults.setdefault(fault, set()).update(releases)
        for fault, affected in _extra_attr_faults(use, op_def, model, found):
            faults.setdefault(fault, set()).update(set(releases) & set(affected))
        # A TF2 model's functions are imported as if the loading release had written them.
        is_current = model.has_objects and use.body.function is not None
        if op_def.HasField("deprecation") and (is_current or model.producer >= op_def.deprecation.version):
            faults.setdefault((_deprecated(op_def, model), Scrutiny.IMPORTED), set()).update(releases)
    for fault, affected in _value_faults(use, found):
        faults[fault] = set(affected)
    objecting: dict[str | None, set[str]] = {}
    for (problem, _), chosen in faults.items():
        objecting.setdefault(problem.attr, set()).update(chosen)
    for (problem, caught_at), chosen in faults.items():
        problem = problem._replace(
            message=problem.message + _accepted_by(problem, use, objecting[problem.attr])
        )
        if problem.effect in (IGNORED, HARMLESS):
            found.add(problem, chosen, use.sites)
        else:
            report(found, problem, chosen, use.sites, use.body.scrutiny, caught_at)


def _unknown_op(op: str, model: Model) -> Problem:
    if known := ops.releases_with(op):
        return Problem(
            "unknown-op", f"op {op} is not registered; it is in {ops.release_ranges(known)}.", op=op
        )
    message = (
        f"op {op} is not registered by `import tensorflow` in any known release. Import the package that "
        "defines it, or call tf.load_op_library, before loading."
    )
    return Problem("custom-op", message, op=op, needs="the library of its custom ops")


def _deprecated(op_def: Message, model: Model) -> Problem:
    advice = model.deprecation_advice(op_def.name).rstrip(".")
    message = (
        f"op {op_def.name} is deprecated, and refused in graphs of version {op_def.deprecation.version} and "
        "later." + f" {advice}." * bool(advice)
    )
    return Problem("deprecated-op", message, op=op_def.name)


def _defined_attr_faults(node: Message, op_def: Message) -> Iterator[Fault]:
    values = attr_values(node, op_def)
    for attr in op_def.attr:
        about = f"{node.op}'s attribute {attr.name!r}"
        if attr.name not in values:
            message = f"{about} has no value and no default."
            yield Problem("missing-attr", message, op=node.op, attr=attr.name), Scrutiny.INSTANTIATED
        elif broken := ops.check_attr(values[attr.name], attr):
            is_dtype = broken.rule == "allowed" and "type" in attr.type
            kind = "dtype" if is_dtype else _KIND_OF_RULE[broken.rule]
            yield Problem(kind, f"{about} {broken.message}.", op=node.op, attr=attr.name), Scrutiny.IMPORTED


def _extra_attr_faults(
    use: Use, op_def: Message, model: Model, found: Findings
) -> Iterator[tuple[Fault, tuple[str, ...]]]:
    """The attributes that `op_def` lacks. Old releases refuse them, and new ones carry on without them."""
    node, defined = use.node, {attr.name for attr in op_def.attr}
    strict, lenient = found.before(FIRST_TO_IGNORE_ATTRS), found.since(FIRST_TO_IGNORE_ATTRS)
    for name in sorted(node.attr):
        if name in defined or name.startswith("_"):
            continue
        writer_default = _default(model.writer_ops.get(node.op), name)
        defaults = (_default(version.op_def, name) for version in reversed(use.versions))
        default = writer_default or next(filter(None, defaults), None)
        unknown = Problem("unknown-attr", f"{node.op} has no attribute {name!r}", op=node.op, attr=name)
        if default is None or default != node.attr[name]:
            outcomes = [
                (_ending(unknown, "."), strict),
                (
                    _ending(unknown, ", so its value is ignored and results may differ.", effect=IGNORED),
                    lenient,
                ),
            ]
        else:
            unknown = _ending(unknown, ", but it holds its default", kind="default-attr")
            # Loaders drop it for themselves, but only at the top level and on the writer's word.
            is_dropped = writer_default is not None and use.body.function is None
            refused = _ending(unknown, ", so deleting it from the graph is safe (strip_default_attrs).")
            harmless = _ending(unknown, ".", effect=HARMLESS)
            outcomes = (
                [(harmless, found.all_releases)] if is_dropped else [(refused, strict), (harmless, lenient)]
            )
        for problem, releases in outcomes:
            yield (problem, Scrutiny.IMPORTED), releases


def _value_faults(use: Use, found: Findings) -> Iterator[tuple[Fault, tuple[str, ...]]]:
    """What is wrong with a value whatever the op's definition says."""
    node, body = use.node, use.body
    for name, value in sorted(node.attr.items()):
        field, about = value.WhichOneof("value"), f"{node.op}'s attribute {name!r}"
        if name.startswith("_"):
            continue
        # Importing fills in an empty value and lets a placeholder by; instantiating does neither.
        is_imported = body.scrutiny is Scrutiny.IMPORTED
        if (field == "placeholder" and not body.is_generic) or (
            field is None and body.function and not is_imported
        ):
            problem = Problem(
                "missing-attr", f"{about} is left open, and nothing fills it in.", op=node.op, attr=name
            )
            yield (problem, Scrutiny.IMPORTED), found.before(FIRST_TO_INSTANTIATE)
            caught_at = Scrutiny.NEVER if is_imported else Scrutiny.INSTANTIATED
            yield (problem, caught_at), found.since(FIRST_TO_INSTANTIATE)
        for number in sorted({value.type, *value.list.type} & dtypes.BY_ENUM.keys()):
            if since := DATA_TYPE_SINCE.get(type_name(number)):
                problem = Problem(
                    "dtype", f"{about} is {type_name(number)}, an unknown dtype.", op=node.op, attr=name
                )
                yield (problem, Scrutiny.IMPORTED), found.before(since)


def _accepted_by(problem: Problem, use: Use, objecting: set[str]) -> str:
    """A sentence on which releases have nothing against the attribute; empty if none."""
    if problem.attr is None or problem.effect == HARMLESS:
        return ""
    with_op = (release for op_def, releases in use.versions if op_def for release in releases)
    content = [release for release in with_op if release not in objecting]
    return f" Supported in {ops.release_ranges(content)}." if content else ""


def _default(op_def: Message | None, name: str) -> Message | None:
    attrs = op_def.attr if op_def else ()
    return next((a.default_value for a in attrs if a.name == name and a.HasField("default_value")), None)


def _ending(problem: Problem, text: str, **changes: str) -> Problem:
    return problem._replace(message=problem.message + text, **changes)  # type: ignore[arg-type]
