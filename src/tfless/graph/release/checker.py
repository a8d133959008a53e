"""Running every check over a model, for all releases and both loaders at once."""

from __future__ import annotations

from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter
from weakref import WeakKeyDictionary

from tfless import ops
from tfless.formats.graphdef.file import bodies
from tfless.graph.model import Model
from tfless.graph.release.collection_items import check_collections
from tfless.graph.release.definitions import check_use
from tfless.graph.release.entry_points import check_entry_points
from tfless.graph.release.files import check_files
from tfless.graph.release.kernels import check_kernels
from tfless.graph.release.loaders import (
    FIRST_TO_LOAD_OBJECTS,
    FIRST_WITH_EAGER_LOADER,
    Depth,
    readings,
    top_level_loaders,
)
from tfless.graph.release.lookup import Lookup
from tfless.graph.release.objects import check_objects
from tfless.graph.release.problems import PYTHON, Findings, Problem, every_release, since
from tfless.graph.release.uses import Body, Uses
from tfless.graph.release.wiring import Wiring

# So that asking about several releases costs one pass over the graph. Files can change, and are not kept.
_graph_findings: WeakKeyDictionary[Model, Findings] = WeakKeyDictionary()


def find_problems(model: Model) -> Findings:
    if model not in _graph_findings:
        _graph_findings[model] = _check_graph(model, every_release(), ())
    found = _graph_findings[model].copy()
    check_files(model, found)
    return found


def find_problems_in(model: Model, release: str, sound_functions: Collection[str]) -> Findings:
    """Quicker, but complete only for `release`. The nodes of `sound_functions` are taken on trust."""
    found = _check_graph(model, [release], sound_functions)
    check_files(model, found)
    return found


def _check_graph(model: Model, releases: Collection[str], skipped: Collection[str]) -> Findings:
    found = Findings()
    if model.has_objects:
        check_objects(model, found)
    _check_versions(model, found)
    _check_nodes(model, releases, skipped, found)
    top_level = Lookup(model, None)
    check_collections(top_level, found)
    check_entry_points(top_level, found)
    return found


def _check_nodes(model: Model, releases: Collection[str], skipped: Collection[str], found: Findings) -> None:
    by_body = readings(model)
    uses, wiring = Uses(model, set(releases)), Wiring(model, found)
    for function, nodes in bodies(model.meta_graph.graph_def):
        name = function.signature.name if function else None
        if name in skipped:
            continue
        body = Body(name, by_body[name], is_generic=bool(function and function.signature.attr))
        members = list(nodes)
        wiring.check(body, function, members, [uses.add(node, body) for node in members])
        check_kernels(Lookup(model, function), members, body.readings, found)
    for use in uses.by_key.values():
        check_use(use, model, found)
    _check_recursion(model, uses, found)
    for name in model.functions:
        clash = Problem("wiring", f"the function {name!r} has the name of an op.")
        for reading in by_body[None]:
            reading.report(found, clash, ops.releases_with(name), caught_at=Depth.IMPORTED)


def _check_recursion(model: Model, uses: Uses, found: Findings) -> None:
    """Python's loader imports each function after those that it calls."""
    if model.file.kind != "SavedModel":
        return
    sorter: TopologicalSorter[str] = TopologicalSorter()
    for caller, callees in uses.callees.items():
        sorter.add(caller, *callees)
    try:
        sorter.prepare()
    except CycleError as error:
        problem = Problem("wiring", f"the function {error.args[1][0]!r} calls itself.", loaders=(PYTHON,))
        found.add(problem, since(FIRST_TO_LOAD_OBJECTS if model.has_objects else FIRST_WITH_EAGER_LOADER))


def _check_versions(model: Model, found: Findings) -> None:
    versions, loaders = model.meta_graph.graph_def.versions, top_level_loaders(model)
    ours = {release: ops.registry(release).graph_def_version for release in every_release()}
    too_old = [release for release, version in ours.items() if version < versions.min_consumer]
    message = f"the graph needs a TensorFlow of GraphDef version {versions.min_consumer} or later."
    found.add(Problem("version", message, loaders=loaders), too_old)
    barred = [release for release, version in ours.items() if version in versions.bad_consumers]
    message = "the graph lists this release's GraphDef version among its bad consumers."
    found.add(Problem("version", message, loaders=loaders), barred)
