"""`tfless freeze`: a model's variables as constants, in one GraphDef."""

from __future__ import annotations

import argparse

from tfless import graph
from tfless.cli import options
from tfless.cli.output import FINE, note, say, say_json, say_table
from tfless.graph.references import node_of
from tfless.graph.rewrite.scalars import scalar_of
from tfless.tensors.units import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a SavedModel or Hub module, or a checkpoint that has its .meta file")
    parser.add_argument("destination", help="the GraphDef to write, such as frozen.pb; .pbtxt gives text")
    parser.add_argument(
        "--outputs", action="append", metavar="A,B", help="the nodes or tensors to compute; repeatable"
    )
    parser.add_argument("--signature", help="take the inputs and outputs of this one, not serving_default")
    parser.add_argument("--checkpoint", help="the values, if not those that were saved with the graph")
    parser.add_argument("--tags", help="the SavedModel's graph with these comma-separated tags")
    parser.add_argument(
        "--plain", action="store_true", help="remove identities and control edges where safe, for OpenCV"
    )
    parser.add_argument(
        "--as-trained", action="store_true", help="accept dropout and batch norm that are in training mode"
    )
    parser.add_argument("--force", action="store_true", help="replace an existing destination")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options.add_storage(parser)


def run(args: argparse.Namespace) -> int:
    frozen = graph.freeze(
        options.location(args, args.source),
        None if args.outputs is None else ",".join(args.outputs),
        signature=args.signature,
        checkpoint=None if args.checkpoint is None else options.location(args, args.checkpoint),
        tags=args.tags,
        plain=args.plain,
        as_trained=args.as_trained,
    )
    target = options.location(args, args.destination)
    frozen.save(target, overwrite=args.force)
    if args.json:
        say_json(_report(frozen) | {"path": str(target)})
        return FINE
    nodes = counted(len(frozen.meta_graph.graph_def.node), "node")
    if frozen.checkpoint is None:
        say(f"Wrote {nodes} to {target}. The outputs need no variables.")
    else:
        variables = counted(len(frozen.variables), "variable")
        say(f"Wrote {nodes} to {target}, with {variables} from {frozen.checkpoint}.")
    defaults = _defaults(frozen)
    rows = [_row("input", key, tensor, defaults.get(tensor, "")) for key, tensor in frozen.inputs.items()]
    rows += [_row("output", key, tensor) for key, tensor in frozen.outputs.items()]
    if frozen.set_up is not None:
        rows.append(_row("set-up", frozen.set_up, frozen.set_up))
    say_table(rows, "<<<")
    if frozen.set_up is not None:
        note(f"run the op {frozen.set_up!r} once in each session, before the outputs; it fills the tables.")
    for path in frozen.asset_paths:
        note(f"the graph reads {path}, so keep that file where it is.")
    return FINE


def _defaults(frozen: graph.Frozen) -> dict[str, str]:
    """What each optional input is if it is not fed. That often decides whether dropout is on."""
    nodes = {node.name: node for node in frozen.meta_graph.graph_def.node}
    defaults = {}
    for name, node in nodes.items():
        if node.op == "PlaceholderWithDefault" and node.input:
            value = scalar_of(nodes[node_of(node.input[0])])
            defaults[f"{name}:0"] = "optional" if value is None else f"{value!s} unless fed"
    return defaults


def _row(side: str, key: str, tensor: str, remark: str = "") -> list[str]:
    is_own_name = tensor in (key, f"{key}:0")
    return [f"  {side}", tensor, remark if is_own_name else f"({key}) {remark}"]


def _report(frozen: graph.Frozen) -> dict[str, object]:
    return {
        "signature": frozen.signature,
        "inputs": frozen.inputs,
        "outputs": frozen.outputs,
        "set_up": frozen.set_up,
        "asset_paths": frozen.asset_paths,
        "checkpoint": frozen.checkpoint,
        "variables": frozen.variables,
    }
