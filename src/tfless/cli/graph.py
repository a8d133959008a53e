"""`tfless graph`: a model's signatures, ops and nodes."""

from __future__ import annotations

import argparse
import re
import textwrap
from collections.abc import Iterable
from typing import Any

from tfless import graph
from tfless.cli import options
from tfless.cli.output import FINE, note, say, say_json, say_table
from tfless.errors import printable
from tfless.graph.model import INIT_OP_SIGNATURE

_WIDTH = 100
_MOST_ENDPOINTS = 20


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a SavedModel or Hub module folder, or a .pb, .pbtxt or .meta file")
    parser.add_argument("--tags", help="only the graph with these comma-separated tags; by default, each")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options.add_storage(parser)


def load_models(args: argparse.Namespace) -> list[graph.Model]:
    path = options.location(args, args.path)
    return graph.load_all(path) if args.tags is None else [graph.load(path, args.tags)]


def say_heading(model: graph.Model) -> None:
    tags = f", tags: {','.join(model.tags) or '(none)'}" if model.tags or model.folder else ""
    say_lines([f"{model.path}: {model.kind}{tags}"])


def say_lines(lines: Iterable[str]) -> None:
    """Print each as one line, whatever the names in it hold."""
    say("\n".join(map(printable, lines)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--nodes", action="store_true", help="print the nodes, as Python calls")
    filters = parser.add_argument_group("filters, each of which implies --nodes")
    filters.add_argument("--name", type=_pattern, metavar="REGEX", help="nodes whose name contains this")
    filters.add_argument("--op", type=_pattern, metavar="REGEX", help="nodes whose whole op matches this")
    filters.add_argument("--function", type=_pattern, metavar="REGEX", help="nodes of such functions")


def run(args: argparse.Namespace) -> int:
    models = load_models(args)
    wants_nodes = args.nodes or args.name or args.op or args.function
    if args.json:
        reports = [graph.summarize(model) for model in models]
        for model, report in zip(models, reports, strict=True):
            if wants_nodes:
                report["nodes"] = list(map(graph.describe_node, _chosen(model, args)))
        say_json({"path": models[0].path, "graphs": reports})
        return FINE
    for index, model in enumerate(models):
        if index:
            say()
        if not wants_nodes or len(models) > 1:
            say_heading(model)
        if not wants_nodes:
            _say_summary(graph.summarize(model))
        elif nodes := _chosen(model, args):
            say_lines(graph.format_nodes(nodes))
        else:
            note("no node matches.")
    return FINE


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _chosen(model: graph.Model, args: argparse.Namespace) -> list[graph.Node]:
    return [
        node
        for node in model.nodes
        if (not args.name or args.name.search(node.name))
        and (not args.op or args.op.fullmatch(node.op))
        and (not args.function or (node.function and args.function.search(node.function)))
    ]


def _say_summary(summary: dict[str, Any]) -> None:
    size = f"Nodes: {summary['node_count']:,}"
    if functions := summary["function_count"]:
        size += f" ({summary['top_level_node_count']:,} at the top level). Functions: {functions:,}"
    say_lines([f"{_writer(summary)}. GraphDef version {summary['producer']}", size])
    for name, signature in summary["signatures"].items():
        method = "run when the model is loaded" if name == INIT_OP_SIGNATURE else signature["method_name"]
        say_lines(["", f"Signature {name}" + f" ({method})" * bool(method)])
        sides = [(side, signature[f"{side}s"]) for side in ("input", "output")]
        say_table(
            ([f"  {side}", key, *_cells(spec)] for side, specs in sides for key, spec in specs.items()),
            "<<<<<",
        )
    if endpoints := summary["endpoints"]:
        inputs = [
            f"{name}: {spec['dtype']}{_shape(spec['shape'])}" for name, spec in endpoints["inputs"].items()
        ]
        _section("Placeholders", _first(inputs))
        _section("Results that no node uses", _first(endpoints["outputs"]))
    traces = summary["saved_functions"].items()
    _section(
        "Saved functions", [name + trace for name, found in traces for trace in found or [" (never traced)"]]
    )
    _section("Assets", summary["assets"])
    counts = ", ".join(f"{printable(op)}\0{count:,}" for op, count in summary["ops"].items())
    _section(
        "Ops", [line.replace("\0", " ") for line in textwrap.wrap(counts, _WIDTH, break_long_words=False)]
    )
    _section("Custom ops", summary["custom_ops"])
    _section(
        "Deprecated ops",
        [op + f": {advice}" * bool(advice) for op, advice in summary["deprecated_ops"].items()],
    )
    effects = summary["side_effects"].items()
    _section(
        "Ops that reach outside the graph", [f"{effect}: {', '.join(found)}" for effect, found in effects]
    )


def _writer(summary: dict[str, Any]) -> str:
    if version := summary["tensorflow_version"]:
        commit = summary["tensorflow_git_version"]
        return f"Written by TensorFlow {version}" + f" ({commit})" * (commit not in (None, "unknown"))
    estimate = summary["estimated_release"]
    return "The writer is not recorded" + f"; probably TensorFlow {estimate}" * bool(estimate)


def _cells(spec: dict[str, Any]) -> list[str]:
    name = f"{spec['composite']}({', '.join(spec['components'])})" if "composite" in spec else spec["name"]
    return [spec["dtype"] or "-", _shape(spec["shape"]), name]


def _shape(dims: list[int | None] | None) -> str:
    return "[...]" if dims is None else str(dims)


def _first(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_ENDPOINTS
    return lines[:_MOST_ENDPOINTS] + [f"and {more:,} more; --json lists all"] * (more > 0)


def _section(title: str, lines: list[str]) -> None:
    if lines:
        say_lines(["", title, *(f"  {line}" for line in lines)])
