"""How closely a loader looks at each part of a graph: a fault stops loading in one part and not another.

`import_graph_def` and the TF1 loader import the top level, and instantiate the functions that it calls to
infer shapes. `tf.saved_model.load` imports every function, and never the top level.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum

from tfless.graph.model import Model
from tfless.graph.release.problems import FAILS_WHEN_RUN, Findings, Problem, Site
from tfless.proto.schema import Message

# Earlier releases never look inside a function while loading, and know no placeholders outside one.
FIRST_TO_INSTANTIATE = "1.14"
_CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")


class Scrutiny(IntEnum):
    NONE = 0
    INSTANTIATED = 1  # Ops must exist, attributes must be present, and inputs must fit.
    IMPORTED = 2  # Also, the attributes' values must be allowed.
    NEVER = 3  # More than any loader gives.


def scrutinies(model: Model) -> dict[str | None, Scrutiny]:
    """The Scrutiny of each function, and under None that of the top level."""
    if model.has_objects:
        return {None: Scrutiny.NONE, **dict.fromkeys(model.functions, Scrutiny.IMPORTED)}
    levels: dict[str | None, Scrutiny] = {None: Scrutiny.IMPORTED}
    levels.update(dict.fromkeys(model.functions, Scrutiny.NONE))
    pending = [model.meta_graph.graph_def.node] if model.functions else []
    while pending:
        for name in _called(pending.pop()):
            if levels.get(name) is Scrutiny.NONE:
                levels[name] = Scrutiny.INSTANTIATED
                pending.append(model.functions[name].node_def)
    return levels


def report(
    found: Findings,
    problem: Problem,
    releases: Iterable[str] | None,
    sites: Sequence[Site],
    scrutiny: Scrutiny,
    caught_at: Scrutiny = Scrutiny.INSTANTIATED,
) -> None:
    """Add a problem that stops loading where the loader looks closely enough, and elsewhere lies in wait."""
    affected = set(found.ordered(releases))
    unseen = affected if scrutiny < caught_at else set()
    if scrutiny == caught_at == Scrutiny.INSTANTIATED:
        unseen = affected.intersection(found.before(FIRST_TO_INSTANTIATE))
    found.add(problem, affected - unseen, sites)
    found.add(problem._replace(effect=FAILS_WHEN_RUN), unseen, sites)


def _called(nodes: Iterable[Message]) -> Iterator[str]:
    """The names of the functions, and ops, that shape inference enters. Branches and loop bodies are not."""
    for node in nodes:
        name = node.op
        if name in _CALL_OPS and "f" in node.attr:
            name = node.attr["f"].func.name
        if not ((blind := node.attr.get("_disable_call_shape_inference")) and blind.b):
            yield name
