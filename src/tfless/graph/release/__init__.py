"""Which releases can load a model, going by its ops, attributes and files. Not by kernels or shapes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tfless import ops
from tfless.graph.model import load
from tfless.graph.release.problems import STOPS_LOADING, Finding, Problem
from tfless.ops.registries import release_set


def findings(model: Any) -> list[Finding]:
    """Everything that any release objects to in a Model, or the one at a path; the worst first."""
    from tfless.graph.release.examine import examine

    return examine(load(model))


def review(model: Any, release: str | None = None) -> list[Problem]:
    """Every problem in one release, by default the newest, including those that do not stop loading."""
    release = ops.registry(release).release
    return [problem for found in findings(model) if release in found.releases for problem in found.problems()]


def check(model: Any, release: str | None = None) -> list[Problem]:
    """The problems that stop a release, by default the newest, from loading the model; empty if none."""
    return [problem for problem in review(model, release) if problem.effect == STOPS_LOADING]


def compatible_releases(model: Any, *, with_packages: bool = False) -> list[str]:
    """The releases that can load the model, oldest first.

    `with_packages` adds those that lack only what a problem `needs`, such as a custom op's library.
    """
    return unopposed(findings(model), with_packages)


def nearest_release(release: str, among: Iterable[str]) -> str | None:
    """The one of `among` that is the fewest releases away; of two, the newer. None if `among` is empty."""
    known = ops.releases()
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
    return [release for release in ops.releases() if release not in stopped]
