"""How closely each loader looks at each part of a graph: a fault stops loading in one part and not another.

The session's loader, like `import_graph_def`, imports the top level, and instantiates the functions that it
calls in order to infer shapes. Python's `tf.saved_model.load` imports every function, and the top level only
if the model has no TF2 objects.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from tfless.errors import InvalidArgumentError
from tfless.graph.model import Model
from tfless.graph.references import used_functions
from tfless.graph.release.problems import (
    FAILS_WHEN_RUN,
    LOADERS,
    PYTHON,
    SESSION,
    Findings,
    Problem,
    Site,
    before,
    every_release,
    since,
)
from tfless.proto.schema import Message

# Earlier releases never look inside a function while loading, and know no placeholders outside one.
FIRST_TO_INSTANTIATE = "1.14"
FIRST_TO_LOAD_OBJECTS = "1.14"
# Earlier, the `tf.saved_model.load` that a TF1 model gets is the session's loader.
FIRST_WITH_EAGER_LOADER = "2.0"
_CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")


class Depth(IntEnum):
    UNSEEN = 0
    INSTANTIATED = 1  # Ops must exist, attributes must be present, and inputs must fit.
    IMPORTED = 2  # Also, the attributes' values must be allowed.
    RUN = 3  # Deeper than any loader goes.


class Reading(NamedTuple):
    """How deep some loaders of some releases go into one body."""

    loaders: tuple[str, ...]
    releases: tuple[str, ...]
    depth: Depth

    def report(
        self,
        found: Findings,
        problem: Problem,
        releases: Iterable[str] | None = None,
        sites: Sequence[Site] = (),
        caught_at: Depth = Depth.INSTANTIATED,
    ) -> None:
        """Add a problem that stops loading if this goes deep enough, and otherwise lies in wait."""
        affected = self.among(releases)
        if self.depth < caught_at:
            unseen = affected
        elif self.depth == caught_at == Depth.INSTANTIATED:
            unseen = [release for release in affected if release in before(FIRST_TO_INSTANTIATE)]
        else:
            unseen = []
        problem = problem._replace(loaders=self.loaders)
        found.add(problem, [release for release in affected if release not in unseen], sites)
        found.add(problem._replace(effect=FAILS_WHEN_RUN), unseen, sites)

    def among(self, releases: Iterable[str] | None) -> list[str]:
        chosen = set(self.releases if releases is None else releases)
        return [release for release in self.releases if release in chosen]


def chosen_loaders(loader: str | None) -> tuple[str, ...]:
    if loader is None:
        return LOADERS
    if loader not in LOADERS:
        raise InvalidArgumentError(f"the loader is 'python' or 'session', not {loader!r}")
    return (loader,)


def loader_names(model: Model) -> dict[str, str]:
    """What people call each loader. A file that is no SavedModel has just one, which stands for both."""
    if model.file.kind == "SavedModel":
        return {PYTHON: "tf.saved_model.load", SESSION: "a session (Serving, C, Java)"}
    name = "import_graph_def" if model.file.kind == "GraphDef" else "import_meta_graph"
    return dict.fromkeys(LOADERS, name)


def readings(model: Model) -> dict[str | None, tuple[Reading, ...]]:
    """The Readings of each function, and under None those of the top level."""
    by_body = {}
    served = used_functions(model.meta_graph.graph_def.node, model.functions) if model.has_objects else set()
    for name, depth in _session_depths(model).items():
        every = [Reading(LOADERS, every_release(), depth)]
        if model.has_objects:
            # The other functions are there for Python's objects, and a session can never come to run them.
            every = [Reading((SESSION,), every_release(), depth)] if name is None or name in served else []
            if name is not None:
                every.append(Reading((PYTHON,), since(FIRST_TO_LOAD_OBJECTS), Depth.IMPORTED))
        elif model.file.kind == "SavedModel" and name is not None:
            every.append(Reading((PYTHON,), since(FIRST_WITH_EAGER_LOADER), Depth.IMPORTED))
        by_body[name] = tuple(every)
    return by_body


def top_level_loaders(model: Model) -> tuple[str, ...]:
    """The loaders that import the top level, with its collections, saver and set-up op."""
    return (SESSION,) if model.has_objects else LOADERS


def _session_depths(model: Model) -> dict[str | None, Depth]:
    depths: dict[str | None, Depth] = {None: Depth.IMPORTED}
    depths.update(dict.fromkeys(model.functions, Depth.UNSEEN))
    pending = [model.meta_graph.graph_def.node] if model.functions else []
    while pending:
        for name in _called(pending.pop()):
            if depths.get(name) is Depth.UNSEEN:
                depths[name] = Depth.INSTANTIATED
                pending.append(model.functions[name].node_def)
    return depths


def _called(nodes: Iterable[Message]) -> Iterator[str]:
    """The names of the functions, and ops, that shape inference enters. Branches and loop bodies are not."""
    for node in nodes:
        name = node.op
        if name in _CALL_OPS and "f" in node.attr:
            name = node.attr["f"].func.name
        blind = node.attr.get("_disable_call_shape_inference")
        if blind is None or not blind.b:
            yield name
