"""Repairing a model for a release: check it, apply the rule for each problem, and check again."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tfless import ops
from tfless.errors import InvalidArgumentError, UnimplementedError, printable
from tfless.formats.graphdef.file import GraphFile
from tfless.graph.model import Model, load
from tfless.graph.release.checker import find_problems_in
from tfless.graph.release.loaders import chosen_loaders
from tfless.graph.release.problems import KINDS, LOADERS, Finding, Site, since
from tfless.graph.rewrite.repair_rules import RULES, Rule, needs_mending, rules_for
from tfless.graph.rewrite.repair_target import Bodies, Target
from tfless.proto.schema import Message
from tfless.storage.location import Location
from tfless.storage.paths import StorageOptions
from tfless.tensors.units import counted

# Mending one problem can uncover another: an older op may lack an attribute, say. Real chains are shorter.
_MOST_ROUNDS = 8
_MOST_LISTED = 10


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
    lines = list(dict.fromkeys(_described(finding, loaders) for finding in remaining))
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED:,} more"]
    advice = "To accept a kind of problem, give --leave KIND (in Python, leave=[KIND])."
    unaffected = [name for name in loaders if all(name not in each.problem.loaders for each in remaining)]
    if unaffected and loaders == LOADERS:
        advice = (
            f"If only one loader matters, give --loader {unaffected[0]} (loader={unaffected[0]!r}). {advice}"
        )
    heading = f"it cannot be repaired for TensorFlow {release}. No rule mends:"
    error = NotRepairableError("\n".join([heading, *lines, advice]), path=path)
    error.findings = remaining
    return error


def _described(finding: Finding, loaders: tuple[str, ...]) -> str:
    problem, sites = finding.problem, finding.sites
    text = f"  {problem.kind}: {problem.message}"
    if problem.loaders != loaders:
        text += f" Only the {problem.loaders[0]} loader has this."
    if sites:
        others = f" and {len(sites) - 1:,} more" if len(sites) > 1 else ""
        text += f" (node {sites[0]}{others})"
    return printable(text)
