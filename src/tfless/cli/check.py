"""`tfless check`: which TensorFlow releases can load a model, and why the others cannot."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tfless import graph, ops
from tfless.cli.graph import add_model_arguments, load_models, say_heading, say_lines
from tfless.cli.output import FINDING, FINE, say, say_json
from tfless.graph.release.problems import FAILS_WHEN_RUN, HARMLESS, IGNORED, STOPS_LOADING, format_site

COVERS = (
    "This covers ops and attributes, how nodes connect, and a SavedModel's variables and assets; "
    "not kernels or shapes."
)
_HEADINGS = {
    STOPS_LOADING: "Stops loading",
    FAILS_WHEN_RUN: "Loads, but fails if it is run",
    IGNORED: "Silently ignored",
    HARMLESS: "Harmless",
}
_MOST_SITES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--tf", metavar="RELEASE", help="list each problem in this release, such as 2.4")
    parser.add_argument("--all", action="store_true", help=f"name every node, not the first {_MOST_SITES}")


def run(args: argparse.Namespace) -> int:
    release = None if args.tf is None else ops.registry(args.tf).release
    models = load_models(args)
    verdicts = [_Verdict(model, release) for model in models]
    is_fine = all(verdict.is_fine for verdict in verdicts)
    if args.json:
        graphs = [verdict.as_json() for verdict in verdicts]
        say_json(
            {"path": models[0].path, "release": release, "ok": is_fine, "covers": COVERS, "graphs": graphs}
        )
    else:
        for model, verdict in zip(models, verdicts, strict=True):
            say_heading(model)
            say_lines([*verdict.headline(), *verdict.details(None if args.all else _MOST_SITES), ""])
        say(COVERS)
    return FINE if is_fine else FINDING


class _Verdict:
    def __init__(self, model: graph.Model, release: str | None) -> None:
        self.model = model
        self.release = release
        everywhere = graph.findings(model)
        self.findings = [found for found in everywhere if release is None or release in found.releases]
        self.compatible = graph.unopposed(everywhere)
        self.curable = [name for name in graph.unopposed(everywhere, True) if name not in self.compatible]
        stoppers = [found for found in everywhere if found.problem.effect == STOPS_LOADING]
        self.needs = {
            name: sorted({str(found.problem.needs) for found in stoppers if name in found.releases})
            for name in self.curable
        }
        self.loads = release in self.compatible if release else bool(self.compatible)
        self.nearest = release and graph.nearest_release(release, self.compatible)
        ignoring = {
            name for found in everywhere if found.problem.effect == IGNORED for name in found.releases
        }
        self.nearest_faithful = release and graph.nearest_release(release, set(self.compatible) - ignoring)
        # A lost or mismatched file is a finding even where TensorFlow would not notice it yet.
        self.is_fine = self.loads and not any(
            found.problem.kind in ("asset", "variable") for found in everywhere
        )

    def as_json(self) -> dict[str, Any]:
        problems = [
            problem._asdict() | {"releases": found.releases}
            for found in self.findings
            for problem in found.problems()
        ]
        return {
            "kind": self.model.kind,
            "tags": self.model.tags,
            "loads": self.loads,
            "compatible_releases": self.compatible,
            "compatible_given": self.needs,
            "nearest_release": self.nearest,
            "nearest_ignoring_nothing": self.nearest_faithful,
            "problems": problems,
        }

    def headline(self) -> Iterator[str]:
        if self.release:
            line = f"TensorFlow {self.release} {'can' if self.loads else 'cannot'} load it."
            if self.nearest and not self.loads:
                line += f" The nearest release that can is {self.nearest}."
            if self.nearest_faithful not in (None, self.nearest):
                line += f" The nearest that ignores nothing is {self.nearest_faithful}."
            yield line
        if self.compatible:
            yield f"Loads in TensorFlow {ops.release_ranges(self.compatible)}."
        else:
            yield f"No known release ({ops.release_ranges(ops.releases())}) loads it as it is."
        for needs in dict.fromkeys(map(tuple, reversed(self.needs.values()))):
            releases = [name for name in self.curable if tuple(self.needs[name]) == needs]
            yield f"Loads in {ops.release_ranges(releases)} given {' and '.join(needs)}."

    def details(self, most_sites: int | None) -> Iterator[str]:
        """For one release, each problem with its nodes. For all, those that matter with their releases."""
        shown = self.findings if self.release else list(filter(self._matters, self.findings))
        for effect, members in groupby(shown, lambda found: found.problem.effect):
            yield ""
            yield f"{_HEADINGS[effect]}:"
            for problem, releases, sites in members:
                count = f" ({len(sites):,} nodes)" * (len(sites) > 1)
                if self.release:
                    yield f"  {problem.message}{count}"
                    yield from (f"    node {format_site(site)}" for site in sites[:most_sites])
                    if most_sites and len(sites) > most_sites:
                        yield f"    and {len(sites) - most_sites:,} more; --all names them"
                else:
                    where = count or "".join(f" (node {format_site(site)})" for site in sites)
                    yield f"  {ops.release_ranges(list(releases))}: {problem.message}{where}"

    def _matters(self, found: graph.Finding) -> bool:
        """Lesser problems are worth a line only in a release that gets as far as meeting them."""
        if found.problem.effect == STOPS_LOADING or found.problem.kind in ("asset", "variable"):
            return True
        return found.problem.effect != HARMLESS and not set(found.releases).isdisjoint(
            self.compatible + self.curable
        )
