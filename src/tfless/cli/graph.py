"""`tfless graph`: a model's signatures, ops and nodes."""

from __future__ import annotations

import argparse
import re
import textwrap
from collections.abc import Iterable
from typing import Any

from tfless import graph, locate
from tfless.cli import options
from tfless.cli.output import FINE, note, say, say_json, say_table
from tfless.errors import Error, InvalidArgumentError, UnimplementedError, printable
from tfless.graph.census import is_training_graph
from tfless.graph.model import INIT_OP_SIGNATURE
from tfless.tensors.file import Description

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
    wants_nodes = args.nodes or args.name or args.op or args.function
    try:
        models = load_models(args)
    except UnimplementedError as error:  # Perhaps a Keras, Lite or TF.js model.
        models, refusal = [], error
    if not models:
        path = options.location(args, args.path)
        described = locate.describe(path)
        if described is None:
            raise refusal
        if wants_nodes or args.tags is not None:
            reason = "--nodes, its filters and --tags are for TensorFlow's own graphs. Leave them out."
            raise InvalidArgumentError(reason, path=str(path))
        _say_description(described, str(path), args.json)
        return FINE
    if args.json:
        reports = [graph.summarize(model) for model in models]
        for model, report in zip(models, reports, strict=True):
            if wants_nodes:
                report["nodes"] = list(map(graph.describe_node, _chosen(model, args)))
            if keras := _keras_layers(model):
                report["keras"] = keras.facts
        say_json({"path": models[0].path, "graphs": reports})
        return FINE
    for index, model in enumerate(models):
        if index:
            say()
        if not wants_nodes or len(models) > 1:
            say_heading(model)
        if not wants_nodes:
            _say_summary(model)
        elif nodes := _chosen(model, args):
            say_lines(graph.format_nodes(nodes))
        else:
            note("no node matches.")
    return FINE


def _say_description(described: Description, path: str, as_json: bool) -> None:
    if as_json:
        say_json({"path": path} | described.facts)
    else:
        say_lines(described.lines)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _chosen(model: graph.Model, args: argparse.Namespace) -> list[graph.Node]:
    nodes = model.nodes
    if args.name:
        nodes = [node for node in nodes if args.name.search(node.name)]
    if args.op:
        nodes = [node for node in nodes if args.op.fullmatch(node.op)]
    if args.function:
        nodes = [node for node in nodes if node.function and args.function.search(node.function)]
    return nodes


def _say_summary(model: graph.Model) -> None:
    summary = graph.summarize(model)
    size = f"Nodes: {summary['node_count']:,}"
    if functions := summary["function_count"]:
        size += f" ({summary['top_level_node_count']:,} at the top level). Functions: {functions:,}"
    say_lines([f"{_writer(summary)}. GraphDef version {summary['producer']}", size])
    for name, signature in summary["signatures"].items():
        _say_signature(name, signature)
    if endpoints := summary["endpoints"]:
        placeholders = endpoints["inputs"].items()
        inputs = [f"{name}: {spec['dtype']}{_shape(spec['shape'])}" for name, spec in placeholders]
        _section("Placeholders", _first(inputs))
        title = "Likely outputs, best first" if is_training_graph(model) else "Results that no node uses"
        _section(title, _first(endpoints["outputs"]))
    _section("Saved functions", _traces(summary["saved_functions"]))
    _section("Assets", summary["assets"])
    _section("Ops", _op_counts(summary["ops"]))
    _section("Custom ops", summary["custom_ops"])
    deprecated = summary["deprecated_ops"].items()
    _section("Deprecated ops", [f"{op}: {advice}" if advice else op for op, advice in deprecated])
    effects = [f"{effect}: {', '.join(found)}" for effect, found in summary["side_effects"].items()]
    _section("Ops that reach outside the graph", effects)
    if keras := _keras_layers(model):
        say_lines(["", *keras.lines])


def _keras_layers(model: graph.Model) -> Description | None:
    """For a SavedModel that Keras 2 wrote. The graph is described even if its variables cannot be."""
    objects = model.meta_graph.object_graph_def.nodes
    if model.folder is None or not any(it.user_object.identifier.startswith("_tf_keras") for it in objects):
        return None
    from tfless import api
    from tfless.formats.keras.summary import describe

    try:
        with api.open(model.folder) as variables:
            return describe(variables)
    except Error as error:
        note(f"the Keras layers cannot be listed: {error}")
        return None


def _say_signature(name: str, signature: dict[str, Any]) -> None:
    method = "run when the model is loaded" if name == INIT_OP_SIGNATURE else signature["method_name"]
    say_lines(["", f"Signature {name} ({method})" if method else f"Signature {name}"])
    rows = [["  input", key, *_cells(spec)] for key, spec in signature["inputs"].items()]
    rows += [["  output", key, *_cells(spec)] for key, spec in signature["outputs"].items()]
    say_table(rows, "<<<<<")


def _traces(functions: dict[str, list[str]]) -> list[str]:
    lines = []
    for name, traces in functions.items():
        if not traces:
            lines.append(f"{name} (never traced)")
        lines += [name + trace for trace in traces]
    return lines


def _op_counts(counts: dict[str, int]) -> list[str]:
    # A NUL keeps an op and its count on one line.
    text = ", ".join(f"{printable(op)}\0{count:,}" for op, count in counts.items())
    return [line.replace("\0", " ") for line in textwrap.wrap(text, _WIDTH, break_long_words=False)]


def _writer(summary: dict[str, Any]) -> str:
    version, commit = summary["tensorflow_version"], summary["tensorflow_git_version"]
    if version and commit not in (None, "unknown"):
        return f"Written by TensorFlow {version} ({commit})"
    if version:
        return f"Written by TensorFlow {version}"
    if estimate := summary["estimated_release"]:
        return f"The writer is not recorded; probably TensorFlow {estimate}"
    return "The writer is not recorded"


def _cells(spec: dict[str, Any]) -> list[str]:
    name = f"{spec['composite']}({', '.join(spec['components'])})" if "composite" in spec else spec["name"]
    return [spec["dtype"] or "-", _shape(spec["shape"]), name]


def _shape(dims: list[int | None] | None) -> str:
    return "[...]" if dims is None else str(dims)


def _first(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_ENDPOINTS
    if more <= 0:
        return lines
    return [*lines[:_MOST_ENDPOINTS], f"and {more:,} more; --json lists all"]


def _section(title: str, lines: list[str]) -> None:
    if lines:
        say_lines(["", title, *(f"  {line}" for line in lines)])
