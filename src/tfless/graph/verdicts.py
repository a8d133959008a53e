"""Which releases can load a model, why the others cannot, and whether `repair` would mend that.

Each function takes a Model or whatever `load` does. `loader` is "python" or "session"; by default a release
must load the model with both.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from tfless import ops
from tfless.graph.model import load
from tfless.graph.release.checker import find_problems
from tfless.graph.release.loaders import chosen_loaders
from tfless.graph.release.problems import STOPS_LOADING, Finding, Problem, Site, every_release, since
from tfless.graph.rewrite.repair_rules import rules_for
from tfless.graph.rewrite.repair_target import Bodies
from tfless.ops.registries import release_set


def findings(model: Any, *, loader: str | None = None) -> list[Finding]:
    """Everything that any release objects to; the worst first."""
    loaders, model = chosen_loaders(loader), load(model)
    bodies = Bodies(model)
    return [part for found in find_problems(model).seen_by(loaders) for part in _by_repair(found, bodies)]


def review(model: Any, release: str | None = None, *, loader: str | None = None) -> list[Problem]:
    """Every problem in one release, by default the newest, including those that do not stop loading."""
    release = ops.registry(release).release
    problems = []
    for found in findings(model, loader=loader):
        if release in found.releases:
            problems += found.problems()
    return problems


def check(model: Any, release: str | None = None, *, loader: str | None = None) -> list[Problem]:
    """The problems that stop a release, by default the newest, from loading the model; empty if none."""
    return [problem for problem in review(model, release, loader=loader) if problem.effect == STOPS_LOADING]


def compatible_releases(model: Any, *, with_packages: bool = False, loader: str | None = None) -> list[str]:
    """The releases that can load the model, oldest first.

    `with_packages` adds those that lack only what a problem `needs`, such as a custom op's library.
    """
    loaders = chosen_loaders(loader)
    return unopposed(find_problems(load(model)).seen_by(loaders), with_packages)


def nearest_release(release: str, among: Iterable[str]) -> str | None:
    """The one of `among` that is the fewest releases away; of two, the newer. None if `among` is empty."""
    known = every_release()
    position = known.index(ops.registry(release).release)
    return min(
        release_set(among),
        key=lambda other: (abs(known.index(other) - position), -known.index(other)),
        default=None,
    )


def unopposed(found: Iterable[Finding], with_packages: bool = False) -> list[str]:
    """The releases that no finding stops."""
    stopped: set[str] = set()
    for problem, releases, _ in found:
        if problem.effect == STOPS_LOADING and not (with_packages and problem.needs):
            stopped.update(releases)
    return [release for release in every_release() if release not in stopped]


def _by_repair(found: Finding, bodies: Bodies) -> Iterator[Finding]:
    """The finding, split where a rule mends only some of its nodes or releases."""
    sites: dict[frozenset[str], list[Site]] = {}
    for target in bodies.targets(found):
        where = sites.setdefault(frozenset(rule.since for rule in rules_for(target)), [])
        if target.site is not None:
            where.append(target.site)
    for firsts, where in sites.items():
        able = {release for first in firsts for release in since(first)}
        for repairable in (False, True):
            if releases := tuple(release for release in found.releases if (release in able) == repairable):
                yield Finding(found.problem._replace(repairable=repairable), releases, where)
