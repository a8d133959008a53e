"""A model's signatures and nodes, and which TensorFlow releases can load it. See docs/graphs.md."""

from tfless.graph.calls import describe_node, format_nodes
from tfless.graph.model import Model, load, load_all
from tfless.graph.nodes import Node
from tfless.graph.release import check, compatible_releases, findings, nearest_release, review, unopposed
from tfless.graph.release.problems import Finding, Problem
from tfless.graph.signatures import Signature, TensorSpec
from tfless.graph.summary import summarize

__all__ = [
    "Finding",
    "Model",
    "Node",
    "Problem",
    "Signature",
    "TensorSpec",
    "check",
    "compatible_releases",
    "describe_node",
    "findings",
    "format_nodes",
    "load",
    "load_all",
    "nearest_release",
    "review",
    "summarize",
    "unopposed",
]
