"""Checking one use of an op against each release's definition of that op."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tfless import dtypes, ops
from tfless.graph.model import Model
from tfless.graph.nodes import attr_values
from tfless.graph.ports import type_name
from tfless.graph.release.loaders import FIRST_TO_INSTANTIATE, Depth, Reading
from tfless.graph.release.problems import (
    HARMLESS,
    IGNORED,
    PYTHON,
    Findings,
    Problem,
    before,
    since,
)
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

_CONTROL_FLOW = ("If", "StatelessIf", "While", "StatelessWhile")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# The ops of each attribute that cannot change a result: it is a label, a hint or an extra check.
NO_EFFECT = {
    "debug_name": ("VarHandleOp",),
    "validate_shape": ("AssignVariableOp",),
    "output_shapes": _CONTROL_FLOW,
    "parallel_iterations": _CONTROL_FLOW,
    "config_proto": _CALLS,
}
# Those that mark a product as part of a gradient.
TRAINING_ONLY = {
    "grad_a": ("MatMul",),
    "grad_b": ("MatMul",),
    "grad_x": ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"),
    "grad_y": ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"),
}

_KIND_OF_RULE = {"kind": "attr-type", "dtype": "dtype", "allowed": "attr-value", "minimum": "attr-value"}


class Fault(NamedTuple):
    """`caught_at` is how deep a loader must go for the problem to stop it."""

    problem: Problem
    releases: Iterable[str]
    caught_at: Depth = Depth.IMPORTED


def check_use(use: Use, model: Model, found: Findings) -> None:
    for_all = [*_definition_faults(use, model), *_data_type_faults(use.node)]
    for reading in use.body.readings:
        faults = [*for_all, *_deprecations(use, model, reading), *_open_values(use, reading)]
        objecting: dict[str | None, set[str]] = {}
        for fault in faults:
            objecting.setdefault(fault.problem.attr, set()).update(fault.releases)
        for problem, releases, caught_at in faults:
            problem = _extended(problem, _accepted_by(problem, use, objecting[problem.attr]))
            if problem.effect in (IGNORED, HARMLESS):
                found.add(problem._replace(loaders=reading.loaders), reading.among(releases), use.sites)
            else:
                reading.report(found, problem, releases, use.sites, caught_at)


def written_default(model: Model, op: str, attr: str) -> Message | None:
    """What the writer meant by leaving an attribute out: its own default, else the newest release's."""
    for op_def in (model.writer_ops.get(op), model.op_def(op)):
        if (default := _default(op_def, attr)) is not None:
            return default
    return None


def _definition_faults(use: Use, model: Model) -> Iterator[Fault]:
    for op_def, releases in use.versions:
        if op_def is None:
            yield Fault(_unknown_op(use.node.op, model), releases, Depth.INSTANTIATED)
            continue
        yield from _defined_attr_faults(use.node, op_def, releases)
        defined = {attr.name for attr in op_def.attr}
        for name in sorted(use.node.attr):
            if name not in defined and not name.startswith("_"):
                yield from _extra_attr_faults(use, name, model, releases)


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


def _deprecations(use: Use, model: Model, reading: Reading) -> Iterator[Fault]:
    # Python's loader imports functions as if the loading release had written them.
    is_current = reading.loaders == (PYTHON,)
    for op_def, releases in use.versions:
        if op_def is None or not op_def.HasField("deprecation"):
            continue
        version = op_def.deprecation.version
        if is_current or model.producer >= version:
            message = f"op {op_def.name} is deprecated, and refused in graphs of version {version} and later."
            if advice := model.deprecation_advice(op_def.name).rstrip("."):
                message += f" {advice}."
            yield Fault(Problem("deprecated-op", message, op=op_def.name), releases)


def _defined_attr_faults(node: Message, op_def: Message, releases: tuple[str, ...]) -> Iterator[Fault]:
    values = attr_values(node, op_def)
    for attr in op_def.attr:
        about = f"{node.op}'s attribute {attr.name!r}"
        if attr.name not in values:
            message = f"{about} has no value and no default."
            problem = Problem("missing-attr", message, op=node.op, attr=attr.name)
            yield Fault(problem, releases, Depth.INSTANTIATED)
        elif broken := ops.check_attr(values[attr.name], attr):
            is_dtype = broken.rule == "allowed" and "type" in attr.type
            kind = "dtype" if is_dtype else _KIND_OF_RULE[broken.rule]
            yield Fault(Problem(kind, f"{about} {broken.message}.", op=node.op, attr=attr.name), releases)


def _extra_attr_faults(use: Use, name: str, model: Model, releases: tuple[str, ...]) -> Iterator[Fault]:
    """For an attribute that these releases lack. Old ones refuse it, and new ones carry on without it."""
    op = use.node.op
    strict = [release for release in releases if release in before(FIRST_TO_IGNORE_ATTRS)]
    lenient = [release for release in releases if release in since(FIRST_TO_IGNORE_ATTRS)]
    unknown = Problem("unknown-attr", f"{op} has no attribute {name!r}", op=op, attr=name)
    if use.node.attr[name] == _any_default(use, name, model):
        unknown = _extended(unknown._replace(kind="default-attr"), ", but it holds its default")
        harmless = _extended(unknown._replace(effect=HARMLESS), ".")
        yield Fault(harmless, lenient)
        # Loaders drop it for themselves, but only at the top level and on the writer's word.
        if use.body.function is None and _default(model.writer_ops.get(op), name) is not None:
            yield Fault(harmless, strict)
        else:
            yield Fault(_extended(unknown, ", so deleting it from the graph is safe."), strict)
        return
    yield Fault(_extended(unknown, "."), strict)
    if op in NO_EFFECT.get(name, ()):
        yield Fault(_extended(unknown._replace(effect=HARMLESS), ", which cannot change a result."), lenient)
    else:
        ending = " in training." if op in TRAINING_ONLY.get(name, ()) else "."
        ignored = unknown._replace(effect=IGNORED)
        yield Fault(_extended(ignored, f", so its value is ignored and results may differ{ending}"), lenient)


def _any_default(use: Use, name: str, model: Model) -> Message | None:
    """The writer's, else that of the newest release to have the attribute."""
    op_defs = [model.writer_ops.get(use.node.op), *(version.op_def for version in reversed(use.versions))]
    for op_def in op_defs:
        if (default := _default(op_def, name)) is not None:
            return default
    return None


def _open_values(use: Use, reading: Reading) -> Iterator[Fault]:
    """Importing fills in an empty value and lets a placeholder by; instantiating does neither."""
    node, body, is_imported = use.node, use.body, reading.depth is Depth.IMPORTED
    for name in sorted(node.attr):
        field = node.attr[name].WhichOneof("value")
        is_placeholder = field == "placeholder" and not body.is_generic
        if not name.startswith("_") and (is_placeholder or (field is None and not is_imported)):
            message = f"{node.op}'s attribute {name!r} is left open, and nothing fills it in."
            problem = Problem("missing-attr", message, op=node.op, attr=name)
            yield Fault(problem, before(FIRST_TO_INSTANTIATE))
            yield Fault(
                problem, since(FIRST_TO_INSTANTIATE), Depth.RUN if is_imported else Depth.INSTANTIATED
            )


def _data_type_faults(node: Message) -> Iterator[Fault]:
    for name in sorted(node.attr):
        if name.startswith("_"):
            continue
        value = node.attr[name]
        for number in sorted({value.type, *value.list.type} & dtypes.BY_ENUM.keys()):
            if first := DATA_TYPE_SINCE.get(type_name(number)):
                message = f"{node.op}'s attribute {name!r} is {type_name(number)}, an unknown dtype."
                yield Fault(Problem("dtype", message, op=node.op, attr=name), before(first))


def _accepted_by(problem: Problem, use: Use, objecting: set[str]) -> str:
    """A sentence on which releases have nothing against the attribute; empty if none."""
    if problem.attr is None or problem.effect == HARMLESS:
        return ""
    with_op = (release for op_def, releases in use.versions if op_def for release in releases)
    content = [release for release in with_op if release not in objecting]
    return f" Supported in {ops.release_ranges(content)}." if content else ""


def _default(op_def: Message | None, name: str) -> Message | None:
    if op_def is not None:
        for attr in op_def.attr:
            if attr.name == name and attr.HasField("default_value"):
                return attr.default_value
    return None


def _extended(problem: Problem, text: str) -> Problem:
    return problem._replace(message=problem.message + text)
