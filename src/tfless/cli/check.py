"""`tfless check`: which TensorFlow releases can load a model, and why the others cannot."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from tfless import graph, ops
from tfless.cli.graph import add_model_arguments, load_models, say_heading, say_lines
from tfless.cli.output import FINDING, FINE, note, say, say_json
from tfless.graph.release.loaders import chosen_loaders, loader_names
from tfless.graph.release.problems import (
    FAILS_WHEN_RUN,
    HARMLESS,
    IGNORED,
    LOADERS,
    NEEDS_DEVICE,
    SESSION,
    STOPS_LOADING,
    WRONG_RESULTS,
    before,
    every_release,
)
from tfless.graph.rewrite.repair_rules import needs_mending

COVERS = (
    "This covers ops and attributes, how nodes connect, what the loaders decode, and a SavedModel's files; "
    "not kernels or shapes, apart from two known gaps in the CPU kernels."
)
_HEADINGS = {
    STOPS_LOADING: "Stops loading",
    WRONG_RESULTS: "Loads, but gives wrong results",
    FAILS_WHEN_RUN: "Loads, but fails if it is run",
    IGNORED: "Silently ignored",
    NEEDS_DEVICE: "Needs a device",
    HARMLESS: "Harmless",
}
_CAVEATS = {WRONG_RESULTS: ", but gives wrong results", FAILS_WHEN_RUN: ", but cannot run all of it"}
# A lost or mismatched file is a finding even where TensorFlow would not notice it yet.
_OF_FILES = ("asset", "variable")
_MOST_SITES = 10


def add_loader_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--loader",
        choices=LOADERS,
        help="only tf.saved_model.load, or only a session's loader (Serving, C, Java); by default, both",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--tf", metavar="RELEASE", help="list each problem in this release, such as 2.4")
    add_loader_argument(parser)
    parser.add_argument("--all", action="store_true", help=f"name every node, not the first {_MOST_SITES}")


def run(args: argparse.Namespace) -> int:
    release = None if args.tf is None else ops.registry(args.tf).release
    models = load_models(args)
    verdicts = [_Verdict(model, release, args.loader) for model in models]
    is_fine = all(verdict.is_fine for verdict in verdicts)
    if args.json:
        report = {"path": models[0].path, "release": release, "loader": args.loader, "ok": is_fine}
        say_json(report | {"covers": COVERS, "graphs": [verdict.as_json() for verdict in verdicts]})
    else:
        for model, verdict in zip(models, verdicts, strict=True):
            say_heading(model)
            say_lines([*verdict.headline(), *verdict.details(None if args.all else _MOST_SITES), ""])
        say(COVERS)
    if release is not None and args.loader != SESSION:
        note_keras_loader(models[0], release)
    return FINE if is_fine else FINDING


def note_keras_loader(model: graph.Model, release: str) -> None:
    """Most people open a Keras 2 SavedModel with a third loader, which does not go by the graph."""
    objects = model.meta_graph.object_graph_def.nodes
    if not objects or not objects[0].user_object.identifier.startswith("_tf_keras"):
        return
    writer = ".".join((model.tensorflow_version or "").split(".")[:2])
    if writer not in every_release() or release in before(writer):
        note(
            f"in {release}, open this model with tf.saved_model.load. keras.models.load_model goes by the "
            "layers' configs, which an older Keras often rejects, and tfless neither checks nor changes. For "
            'a Keras model there, build it with its own code and load_weights("FOLDER/variables/variables").'
        )


def problems_as_json(findings: Iterable[graph.Finding]) -> list[dict[str, Any]]:
    return [
        problem._asdict() | {"releases": found.releases} for found in findings for problem in found.problems()
    ]


class _Verdict:
    def __init__(self, model: graph.Model, release: str | None, loader: str | None) -> None:
        self.model = model
        self.release = release
        self.loaders = chosen_loaders(loader)
        everywhere = graph.findings(model, loader=loader)
        self.findings = [found for found in everywhere if release is None or release in found.releases]
        self.compatible = graph.unopposed(everywhere)
        self.curable = [name for name in graph.unopposed(everywhere, True) if name not in self.compatible]
        stoppers = [found for found in everywhere if found.problem.effect == STOPS_LOADING]
        self.by_loader = {
            name: graph.unopposed(found for found in stoppers if name in found.problem.loaders)
            for name in self.loaders
        }
        self.needs = {
            name: sorted({str(found.problem.needs) for found in stoppers if name in found.releases})
            for name in self.curable
        }
        self.loads = self._loads(self.compatible)
        self.is_fine = self.loads and not any(found.problem.kind in _OF_FILES for found in everywhere)
        self.nearest = self.nearest_faithful = None
        if release is not None:
            ignored = [found for found in everywhere if found.problem.effect == IGNORED]
            faithful = set(self.compatible).difference(*(found.releases for found in ignored))
            self.nearest = graph.nearest_release(release, self.compatible)
            self.nearest_faithful = graph.nearest_release(release, faithful)

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": self.model.kind,
            "tags": self.model.tags,
            "loads": self.loads,
            "loaders": {
                name: {"loads": self._loads(releases), "compatible_releases": releases}
                for name, releases in self.by_loader.items()
            },
            "compatible_releases": self.compatible,
            "compatible_given": self.needs,
            "nearest_release": self.nearest,
            "nearest_ignoring_nothing": self.nearest_faithful,
            "problems": problems_as_json(self.findings),
        }

    def headline(self) -> Iterator[str]:
        if self.release:
            yield self._release_line()
            yield from self._loader_lines()
        if self.compatible:
            yield f"Loads in TensorFlow {ops.release_ranges(self.compatible)}."
        else:
            yield f"No known release ({ops.release_ranges(ops.releases())}) loads it as it is."
        for needs in dict.fromkeys(map(tuple, reversed(self.needs.values()))):
            releases = [name for name in self.curable if tuple(self.needs[name]) == needs]
            yield f"Loads in {ops.release_ranges(releases)} given {' and '.join(needs)}."
        if not self.release:
            yield from self._loader_lines()

    def details(self, most_sites: int | None) -> Iterator[str]:
        """For one release, each problem with its nodes. For all, those that matter with their releases."""
        shown = self.findings if self.release else list(filter(self._matters, self.findings))
        for effect, members in groupby(shown, lambda found: found.problem.effect):
            yield ""
            yield f"{_HEADINGS[effect]}:"
            for problem, releases, sites in members:
                count = f" ({len(sites):,} nodes)" if len(sites) > 1 else ""
                if self.release:
                    yield f"  {problem.message}{count}{self._remarks(problem)}"
                    yield from (f"    node {site}" for site in sites[:most_sites])
                    if most_sites and len(sites) > most_sites:
                        yield f"    and {len(sites) - most_sites:,} more; --all names them"
                else:
                    where = f" (node {sites[0]})" if len(sites) == 1 else count
                    ranges = ops.release_ranges(list(releases))
                    yield f"  {ranges}: {problem.message}{where}{self._remarks(problem)}"
        if self.release and (advice := self._advice()):
            yield ""
            yield advice

    def _loads(self, compatible: list[str]) -> bool:
        return self.release in compatible if self.release else bool(compatible)

    def _release_line(self) -> str:
        if self.loads:
            worst = self.findings[0].problem.effect if self.findings else HARMLESS
            line = f"TensorFlow {self.release} can load it{_CAVEATS.get(worst, '')}."
        else:
            line = f"TensorFlow {self.release} cannot load it."
        if self.nearest and not self.loads:
            line += f" The nearest release that can is {self.nearest}."
        if self.nearest_faithful not in (None, self.nearest):
            line += f" The nearest that ignores nothing is {self.nearest_faithful}."
        return line

    def _loader_lines(self) -> Iterator[str]:
        names = loader_names(self.model)
        if self.model.file.kind != "SavedModel":
            yield f"  Its loader is {names[self.loaders[0]]}."
            return
        for loader, releases in self.by_loader.items():
            verdict = ops.release_ranges(releases) or "no release"
            if self.release:
                verdict = f"{'yes' if self._loads(releases) else 'no'} (loads in {verdict})"
            yield f"  {loader:7}  {names[loader]}: {verdict}"

    def _remarks(self, problem: graph.Problem) -> str:
        remarks = [] if problem.loaders == self.loaders else [f"{problem.loaders[0]} loader"]
        if needs_mending(problem):
            remarks.append("repair mends it" if problem.repairable else "repair cannot mend it")
        return f" [{'; '.join(remarks)}]" if remarks else ""

    def _advice(self) -> str | None:
        problems = [found.problem for found in self.findings if needs_mending(found.problem)]
        if not problems or not all(problem.repairable for problem in problems):
            return None
        loader = "" if self.loaders == LOADERS else f" --loader {self.loaders[0]}"
        return f"To mend it: tfless repair SOURCE DESTINATION --tf {self.release}{loader}"

    def _matters(self, found: graph.Finding) -> bool:
        """Lesser problems are worth a line only in a release that gets as far as meeting them."""
        problem = found.problem
        if problem.effect == STOPS_LOADING or problem.kind in _OF_FILES:
            return True
        loading = set(self.curable).union(*(self.by_loader[name] for name in problem.loaders))
        return problem.effect != HARMLESS and not loading.isdisjoint(found.releases)
