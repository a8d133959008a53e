"""A model's signatures and nodes, and which TensorFlow releases can load it. See docs/graphs.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from tfless.graph.model import Model, load, load_all
from tfless.graph.nodes import Node
from tfless.graph.release.problems import Finding, Problem
from tfless.graph.signatures import Signature, TensorSpec

if TYPE_CHECKING:
    from tfless.graph.calls import describe_node, format_nodes
    from tfless.graph.outputs import likely_outputs
    from tfless.graph.rewrite.freeze import Frozen, freeze
    from tfless.graph.rewrite.repair import Change, NotRepairableError, Repaired, repair
    from tfless.graph.summary import summarize
    from tfless.graph.verdicts import check, compatible_releases, findings, nearest_release, review, unopposed

# Imported on first use, so that no job waits for the others' modules.
_HOMES = {
    "calls": ("describe_node", "format_nodes"),
    "outputs": ("likely_outputs",),
    "summary": ("summarize",),
    "verdicts": ("check", "compatible_releases", "findings", "nearest_release", "review", "unopposed"),
    "rewrite.freeze": ("Frozen", "freeze"),
    "rewrite.repair": ("Change", "NotRepairableError", "Repaired", "repair"),
}

__all__ = [
    "Change",
    "Finding",
    "Frozen",
    "Model",
    "Node",
    "NotRepairableError",
    "Problem",
    "Repaired",
    "Signature",
    "TensorSpec",
    "check",
    "compatible_releases",
    "describe_node",
    "findings",
    "format_nodes",
    "freeze",
    "likely_outputs",
    "load",
    "load_all",
    "nearest_release",
    "repair",
    "review",
    "summarize",
    "unopposed",
]


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"tfless.graph.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
