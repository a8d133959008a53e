"""Repairing a model for a release: check it, apply the rule for each problem, and check again."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from tfless import ops
from tfless.errors import InvalidArgumentError, UnimplementedError, printable
from tfless.formats.graphdef.file import GraphFile
from tfless.graph.model import Model, load
from tfless.graph.release.checker import find_problems_in
from tfless.graph.release.loaders import chosen_loaders
from tfless.graph.release.problems import KINDS, LOADERS, PYTHON, SESSION, Finding, Site, since
from tfless.graph.rewrite.repair_rules import RULES, Rule, needs_mending, rules_for
from tfless.graph.rewrite.repair_target import Bodies, Target
from tfless.proto.schema import Message
from tfless.storage.location import Location
from tfless.storage.paths import StorageOptions
from tfless.tensors.units import counted

# Mending one problem can uncover another: an older op may lack an attribute, say. Real chains are shorter.
_MOST_ROUNDS = 8
_MOST_LISTED = 10
_LOADER_USERS = {PYTHON: "tf.saved_model.load", SESSION: "Serving, C, Java or a session"}
# The kinds of problem that depend on where the model runs.
_HARMLESS_IF = {
    "custom-op": "the op's library is loaded where the model will run",
    "kernel": "the model will run on a GPU",
}


class Change(NamedTuple):
    """One kind of edit, and the nodes that had it. If not `exact`, it is exact for inference only."""

    message: str
    exact: bool
    sites: Sequence[Site]

    @property
    def exactness(self) -> str:
        return "exact" if self.exact else "exact for inference only"

    def __str__(self) -> str:
        count = f" ({counted(len(self.sites), 'node')})" if self.sites else ""
        return printable(f"{self.exactness}: {self.message}{count}")


class Repaired(Model):
    """A Model that `release` loads. `changes` is empty if the original did too."""

    def __init__(
        self,
        file: GraphFile,
        meta_graph: Message,
        place: Location | None,
        release: str,
        changes: list[Change],
    ) -> None:
        super().__init__(file, meta_graph, place)
        self.release = release
        self.changes = changes


class NotRepairableError(UnimplementedError):
    """`findings` has what no rule mends."""

    findings: Sequence[Finding] = ()


def repair(
    path: Any,
    release: str | None = None,
    *,
    loader: str | None = None,
    leave: Collection[str] = (),
    storage_options: StorageOptions = None,
) -> Repaired:
    """A copy of the model, with every tag set, that a release (by default the newest) loads.

    It is for both loaders, unless `loader` is "python" or "session". Problems of the kinds in `leave` are
    neither mended nor held against it. Nothing is written until its `save` is called.
    """
    release, loaders, left = ops.registry(release).release, chosen_loaders(loader), _kinds(leave)
    original = load(path, storage_options=storage_options)
    file = original.file.copy()
    sites: dict[tuple[str, bool], dict[Site, None]] = {}
    remaining: list[Finding] = []
    for meta in file.meta_graphs:
        sound: set[str] = set()
        for number in range(_MOST_ROUNDS + 1):
            model = Model(file, meta, original.place)  # A new one, since a Model keeps what it works out.
            found = _to_mend(find_problems_in(model, release, sound).seen_by(loaders), release, left)
            sound = _sound_functions(model, found)
            if number == _MOST_ROUNDS or not _mend(model, found, release, sites):
                remaining += found
                break
    if remaining:
        raise _refusal(remaining, release, loaders, original.path)
    changes = [Change(message, exact, list(where)) for (message, exact), where in sites.items()]
    position = [meta is original.meta_graph for meta in original.file.meta_graphs].index(True)
    return Repaired(file, file.meta_graphs[position], original.place, release, changes)


def _kinds(leave: Collection[str]) -> set[str]:
    kinds = {leave} if isinstance(leave, str) else set(leave)
    for kind in kinds.difference(KINDS):
        raise InvalidArgumentError(f"there is no kind of problem {kind!r}; there are: {', '.join(KINDS)}")
    return kinds


def _to_mend(findings: list[Finding], release: str, left: set[str]) -> list[Finding]:
    return [
        found
        for found in findings
        if release in found.releases and needs_mending(found.problem) and found.problem.kind not in left
    ]


def _sound_functions(model: Model, findings: list[Finding]) -> set[str]:
    """Those with nothing to mend. No rule edits them, so the next round need not read them again."""
    if any(found.problem.kind == "wiring" and not found.sites for found in findings):
        return set()  # A fault of some function as a whole.
    return set(model.functions) - {site.function for found in findings for site in found.sites}


def _mend(
    model: Model, found: list[Finding], release: str, sites: dict[tuple[str, bool], dict[Site, None]]
) -> bool:
    """Apply each rule that fits, and note it in `sites`. Whether there was one."""
    bodies = Bodies(model)
    # Every condition is judged before any edit, as it is when `check` says that a problem can be mended.
    plan: dict[Rule, list[Target]] = {rule: [] for rule in RULES}
    for finding in found:
        for target in bodies.targets(finding):
            if fitting := [rule for rule in rules_for(target) if release in since(rule.since)]:
                plan[fitting[0]].append(target)
    for rule, targets in plan.items():
        done = set()
        for target in targets:
            problem, site = target.problem, target.site
            has_new_op = site is not None and problem.op not in (None, target.node.op)
            if has_new_op or (site, problem.attr) in done:
                continue
            done.add((site, problem.attr))
            rule.edit(target)
            where = sites.setdefault((rule.change.format(op=problem.op, attr=problem.attr), rule.exact), {})
            if site is not None:
                where[site] = None
    return any(plan.values())


def _refusal(
    remaining: list[Finding], release: str, loaders: tuple[str, ...], path: str | None
) -> NotRepairableError:
    # The loaders read different parts of a model, so one fault may be a finding for each.
    faults: dict[tuple[str, str], list[Finding]] = {}
    for finding in remaining:
        faults.setdefault((finding.problem.kind, finding.problem.message), []).append(finding)
    lines = [_described(findings, loaders) for findings in faults.values()]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED:,} more"]
    heading = f"it cannot be repaired for TensorFlow {release}. No rule mends:"
    error = NotRepairableError("\n".join([heading, *lines, *_ways_out(remaining, loaders)]), path=path)
    error.findings = remaining
    return error


def _described(findings: list[Finding], loaders: tuple[str, ...]) -> str:
    problem = findings[0].problem
    text = f"  {problem.kind}: {problem.message}"
    affected = _affected_loaders(findings, loaders)
    if affected != loaders:
        text += f" Only the {affected[0]} loader has this."
    if sites := list(dict.fromkeys(site for finding in findings for site in finding.sites)):
        others = f" and {len(sites) - 1:,} more" if len(sites) > 1 else ""
        text += f" (node {sites[0]}{others})"
    return printable(text)


def _ways_out(remaining: list[Finding], loaders: tuple[str, ...]) -> Iterator[str]:
    if loaders == LOADERS and len(affected := _affected_loaders(remaining, loaders)) == 1:
        (other,) = set(LOADERS).difference(affected)
        yield f"If it is only for {_LOADER_USERS[other]}, give --loader {other} (loader={other!r})."
    kinds = {finding.problem.kind for finding in remaining}
    for kind, condition in _HARMLESS_IF.items():
        if kind in kinds:
            yield f"If {condition}, give --leave {kind} (leave=[{kind!r}])."
    problems = [finding.problem for finding in remaining]
    if packages := sorted({each.needs for each in problems if each.kind == "type-spec" and each.needs}):
        yield f"If you import {' and '.join(packages)} before loading, give --leave type-spec."
    yield "`tfless check` says which releases load the model as it is."


def _affected_loaders(findings: list[Finding], loaders: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in loaders if any(name in finding.problem.loaders for finding in findings))
