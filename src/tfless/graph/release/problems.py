"""What the check finds, and where it is collected."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from tfless import ops
from tfless.errors import printable

Effect = Literal["stops loading", "wrong results", "fails when run", "ignored", "needs a device", "harmless"]
STOPS_LOADING: Effect = "stops loading"
WRONG_RESULTS: Effect = "wrong results"
FAILS_WHEN_RUN: Effect = "fails when run"
IGNORED: Effect = "ignored"
NEEDS_DEVICE: Effect = "needs a device"
HARMLESS: Effect = "harmless"
EFFECTS = (STOPS_LOADING, WRONG_RESULTS, FAILS_WHEN_RUN, IGNORED, NEEDS_DEVICE, HARMLESS)  # Worst first.

PYTHON, SESSION = LOADERS = ("python", "session")

# docs/graphs.md says what each means.
KINDS = (
    *("unknown-op", "custom-op", "deprecated-op", "version", "input", "wiring", "branches", "shape"),
    *("unknown-attr", "default-attr", "missing-attr", "attr-type", "attr-value", "dtype"),
    *("collection", "saver", "set-up", "signature", "variable", "asset", "not-saved-model"),
    *(
        "keras-optimizer",
        "default-argument",
        "type-spec",
        "object",
        "save-function",
        "table",
        "kernel",
        "device",
    ),
)


class Site(NamedTuple):
    """A node's name, and the function that it is in."""

    node: str
    function: str | None

    def __str__(self) -> str:
        if self.function is None:
            return repr(self.node)
        return f"{self.node!r} in function {self.function!r}"


class Problem(NamedTuple):
    """One thing that a release objects to.

    `needs` names the package or library whose presence would cure it. `node` and `function` are None for a
    problem of the whole model. `loaders` are those in which it has this effect, and `repairable` says whether
    `repair` mends it.
    """

    kind: str
    message: str
    effect: Effect = STOPS_LOADING
    op: str | None = None
    attr: str | None = None
    needs: str | None = None
    node: str | None = None
    function: str | None = None
    loaders: tuple[str, ...] = LOADERS
    repairable: bool = False

    def __str__(self) -> str:
        if self.node is None:
            return printable(self.message)
        return printable(f"node {Site(self.node, self.function)}: {self.message}")


class Finding(NamedTuple):
    """A Problem with no node filled in, the releases that have it, and the nodes that have it."""

    problem: Problem
    releases: tuple[str, ...]
    sites: Sequence[Site]

    def problems(self) -> list[Problem]:
        each = [self.problem._replace(node=node, function=function) for node, function in self.sites]
        return each or [self.problem]


class _Outcome(NamedTuple):
    effect: Effect
    loaders: tuple[str, ...]
    releases: tuple[str, ...]


def before(release: str) -> tuple[str, ...]:
    return every_release()[: every_release().index(release)]


def since(release: str) -> tuple[str, ...]:
    return every_release()[every_release().index(release) :]


@lru_cache(maxsize=1)
def every_release() -> tuple[str, ...]:
    return tuple(ops.releases())


class Findings:
    """Gathers what each loader of each release makes of each fault."""

    def __init__(self) -> None:
        self._outcomes: dict[tuple[Problem, tuple[Site, ...]], tuple[_Outcome, ...]] = {}

    def add(
        self, problem: Problem, releases: Iterable[str] | None = None, sites: Iterable[Site] = ()
    ) -> None:
        """None stands for every release."""
        affected = every_release() if releases is None else tuple(releases)
        if not affected or not problem.loaders:
            return
        key = problem._replace(effect=STOPS_LOADING, loaders=LOADERS), tuple(sites)
        outcome = _Outcome(problem.effect, problem.loaders, affected)
        known = self._outcomes.get(key, ())
        if outcome not in known:
            self._outcomes[key] = (*known, outcome)

    def copy(self) -> Findings:
        copy = Findings()
        copy._outcomes = self._outcomes.copy()
        return copy

    def seen_by(self, loaders: tuple[str, ...]) -> list[Finding]:
        """Each fault once, with the worst effect that it has in any of `loaders`; the worst first."""
        joined: dict[tuple[Problem, tuple[str, ...]], list[Site]] = {}
        for (fault, sites), outcomes in self._outcomes.items():
            for worst in _worst(outcomes, loaders):
                problem = fault._replace(effect=worst.effect, loaders=worst.loaders)
                joined.setdefault((problem, worst.releases), []).extend(sites)
        found = [Finding(problem, releases, sites) for (problem, releases), sites in joined.items()]
        return sorted(found, key=lambda finding: EFFECTS.index(finding.problem.effect))


@lru_cache(maxsize=1024)
def _worst(outcomes: tuple[_Outcome, ...], loaders: tuple[str, ...]) -> list[_Outcome]:
    releases: dict[tuple[Effect, tuple[str, ...]], list[str]] = {}
    for release in every_release():
        here = [outcome for outcome in outcomes if release in outcome.releases]
        for effect in EFFECTS:
            having = {loader for outcome in here if outcome.effect == effect for loader in outcome.loaders}
            if chosen := tuple(loader for loader in loaders if loader in having):
                releases.setdefault((effect, chosen), []).append(release)
                break
    return [_Outcome(effect, chosen, tuple(names)) for (effect, chosen), names in releases.items()]
