"""Running every rule over a model, for all releases at once."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from tfless import ops
from tfless.formats.graphdef.file import bodies
from tfless.graph.model import Model
from tfless.graph.release.files import check_files
from tfless.graph.release.objects import check_objects
from tfless.graph.release.problems import Finding, Findings, Problem
from tfless.graph.release.rules import check_use
from tfless.graph.release.scrutiny import Scrutiny, report, scrutinies
from tfless.graph.release.uses import Body, Uses
from tfless.graph.release.wiring import Wiring

# So that asking about several releases costs one pass over the graph. Files can change, and are not kept.
_graph_findings: WeakKeyDictionary[Model, Findings] = WeakKeyDictionary()


def examine(model: Model) -> list[Finding]:
    if model not in _graph_findings:
        _graph_findings[model] = _examine_graph(model)
    found = _graph_findings[model].copy()
    if model.folder:
        check_files(model, model.folder, found)
    return found.worst_first()


def _examine_graph(model: Model) -> Findings:
    found, levels = Findings(), scrutinies(model)
    if model.has_objects:
        check_objects(model, found)
    _check_versions(model, found, levels[None])
    uses, wiring = Uses(model), Wiring(model, found)
    for function, nodes in bodies(model.meta_graph.graph_def):
        name = function.signature.name if function else None
        body = Body(name, levels[name], bool(function and function.signature.attr))
        members = list(nodes)
        wiring.check(body, function, members, [uses.add(node, body) for node in members])
    for use in uses.by_key.values():
        check_use(use, model, found)
    for name in model.functions:
        clash = Problem("wiring", f"the function {name!r} has the name of an op.")
        report(found, clash, ops.releases_with(name), [], levels[None], Scrutiny.IMPORTED)
    return found


def _check_versions(model: Model, found: Findings, scrutiny: Scrutiny) -> None:
    versions = model.meta_graph.graph_def.versions
    ours = {release: ops.registry(release).graph_def_version for release in found.all_releases}
    too_old = [release for release, version in ours.items() if version < versions.min_consumer]
    message = f"the graph needs a TensorFlow of GraphDef version {versions.min_consumer} or later."
    report(found, Problem("version", message), too_old, [], scrutiny)
    barred = [release for release, version in ours.items() if version in versions.bad_consumers]
    message = "the graph lists this release's GraphDef version among its bad consumers."
    report(found, Problem("version", message), barred, [], scrutiny)
