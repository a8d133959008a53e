"""How a TF2 checkpoint spells its keys.

A variable's key is `PATH/.ATTRIBUTES/VARIABLE_VALUE`, and a slot's is
`PATH/.OPTIMIZER_SLOT/OPTIMIZER_PATH/NAME/.ATTRIBUTES/VARIABLE_VALUE`. Within a step of a path, `.` is
written `..` and `/` is written `.S`.
"""

from __future__ import annotations

from collections.abc import Iterable

from tfless.tensors.file import Label

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
ATTRIBUTES = "/.ATTRIBUTES/"
VARIABLE_SUFFIX = ATTRIBUTES + "VARIABLE_VALUE"
SLOT_MARK = "/.OPTIMIZER_SLOT/"


def variable_key(path: Iterable[str]) -> str:
    return "/".join(step.replace(".", "..").replace("/", ".S") for step in path) + VARIABLE_SUFFIX


def label_from_key(key: str) -> Label:
    path, _, attribute = key.replace(SLOT_MARK, "/").partition(ATTRIBUTES)
    steps = [_unescaped(step) for step in path.split("/") if step]
    if not key.endswith(VARIABLE_SUFFIX):
        steps.append(attribute)
    return Label(tuple(steps))


def _unescaped(step: str) -> str:
    return ".".join(run.replace(".S", "/") for run in step.split(".."))
