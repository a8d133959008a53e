"""What the check finds, and where it is collected."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from tfless import ops
from tfless.errors import printable

Effect = Literal["stops loading", "fails when run", "ignored", "harmless"]
STOPS_LOADING: Effect = "stops loading"
FAILS_WHEN_RUN: Effect = "fails when run"
IGNORED: Effect = "ignored"
HARMLESS: Effect = "harmless"
EFFECTS = (STOPS_LOADING, FAILS_WHEN_RUN, IGNORED, HARMLESS)

# A node's name, and the function that it is in.
Site = tuple[str, str | None]


class Problem(NamedTuple):
    """One thing that a release objects to.

    `needs` names the package or library whose presence would cure it. `node` and `function` are None for a
    problem of the whole model.
    """

    kind: str
    message: str
    effect: Effect = STOPS_LOADING
    op: str | None = None
    attr: str | None = None
    needs: str | None = None
    node: str | None = None
    function: str | None = None

    def __str__(self) -> str:
        site = "" if self.node is None else f"node {format_site((self.node, self.function))}: "
        return printable(site + self.message)


class Finding(NamedTuple):
    """A Problem with no node filled in, the releases that have it, and the nodes that have it."""

    problem: Problem
    releases: tuple[str, ...]
    sites: Sequence[Site]

    def problems(self) -> list[Problem]:
        each = [self.problem._replace(node=node, function=function) for node, function in self.sites]
        return each or [self.problem]


class Findings:
    """Joins the nodes that have the same problem in the same releases."""

    def __init__(self) -> None:
        self._sites: dict[tuple[Problem, tuple[str, ...]], list[Site]] = {}
        self.all_releases = self._in_question = tuple(ops.releases())

    def add(
        self, problem: Problem, releases: Iterable[str] | None = None, sites: Iterable[Site] = ()
    ) -> None:
        if chosen := self.ordered(releases):
            self._sites.setdefault((problem, chosen), []).extend(sites)

    def rule_out(self, problem: Problem, releases: Sequence[str]) -> None:
        """Add a problem beside which any other in these releases would be noise."""
        self.add(problem, releases)
        self._in_question = tuple(release for release in self._in_question if release not in releases)

    def copy(self) -> Findings:
        copy = Findings()
        copy._in_question = self._in_question
        copy._sites = {key: sites.copy() for key, sites in self._sites.items()}
        return copy

    def ordered(self, releases: Iterable[str] | None) -> tuple[str, ...]:
        """Oldest first, without those that are ruled out. None stands for all."""
        if releases is None:
            return self._in_question
        return tuple(filter(set(releases).__contains__, self._in_question))

    def before(self, release: str) -> tuple[str, ...]:
        return self.all_releases[: self.all_releases.index(release)]

    def since(self, release: str) -> tuple[str, ...]:
        return self.all_releases[self.all_releases.index(release) :]

    def worst_first(self) -> list[Finding]:
        found = (Finding(*key, sites) for key, sites in self._sites.items())
        return sorted(found, key=lambda finding: EFFECTS.index(finding.problem.effect))


def format_site(site: Site) -> str:
    node, function = site
    return repr(node) + f" in function {function!r}" * (function is not None)
