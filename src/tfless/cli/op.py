"""`tfless op NAME`: an op's signature, constraints and history."""

from __future__ import annotations

import argparse
from typing import Any

from tfless import ops
from tfless.cli.output import FINE, say, say_json, say_table
from tfless.ops.describe import allowed_values, argument_type, default_text, traits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the op, such as Conv2D")
    parser.add_argument(
        "--tf",
        metavar="RELEASE",
        help="the release to describe, such as 2.4; default: the newest that has the op",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    report = _report(args.name.removeprefix("tf.").removeprefix("raw_ops."), args.tf)
    if args.json:
        say_json(report)
    else:
        _print(report)
    return FINE


def _report(name: str, release: str | None) -> dict[str, Any]:
    changes = ops.history(name)
    releases = ops.releases_with(name)
    registry = ops.registry(release or releases[-1])
    api = ops.ApiInfo.from_op(name, registry)
    op_def = api.op_def
    attrs = [
        {
            "name": attr.name,
            "type": attr.type,
            "inferred": attr.name not in api.param_names,
            "default": default_text(attr),
            "minimum": attr.minimum if attr.has_minimum else None,
            "allowed": allowed_values(attr),
        }
        for attr in op_def.attr
    ]
    defaults = {attr["name"]: attr["default"] for attr in attrs} | {"name": repr(name)}
    parameters = [
        shown if defaults.get(param) is None else f"{shown}={defaults[param]}"
        for param, shown in zip(api.param_names, api.python_names, strict=True)
    ]
    return {
        "name": name,
        "release": registry.release,
        "signature": f"{name}({', '.join(parameters)})",
        "inputs": [{"name": arg.name, "type": argument_type(arg)} for arg in op_def.input_arg],
        "outputs": [{"name": arg.name, "type": argument_type(arg)} for arg in op_def.output_arg],
        "attrs": attrs,
        "traits": traits(op_def),
        "releases": releases,
        "changes": [{"release": change.release, "change": change.text} for change in changes],
    }


def _print(report: dict[str, Any]) -> None:
    say(report["signature"])
    say(f"As in TensorFlow {report['release']}" + "".join(f"; {trait}" for trait in report["traits"]))
    for title in ("inputs", "outputs"):
        _section(title.capitalize(), [(arg["name"], arg["type"]) for arg in report[title]])
    _section("Attributes", [(attr["name"], attr["type"], _constraints(attr)) for attr in report["attrs"]])
    say(f"\nReleases: {ops.release_ranges(report['releases'])}")
    _section("Changes", [(change["release"], change["change"]) for change in report["changes"]])


def _constraints(attr: dict[str, Any]) -> str:
    notes = ["inferred"] if attr["inferred"] else []
    if attr["default"] is not None:
        notes.append(f"default {attr['default']}")
    if attr["minimum"] is not None:
        notes.append(f"{'at least' if attr['type'] == 'int' else 'length at least'} {attr['minimum']}")
    if attr["allowed"]:
        shown = map(repr, attr["allowed"]) if "string" in attr["type"] else attr["allowed"]
        notes.append("one of " + ", ".join(shown))
    return "; ".join(notes)


def _section(title: str, rows: list[tuple[str, ...]]) -> None:
    if rows:
        say(f"\n{title}:")
        say_table([("  " + first, *rest) for first, *rest in rows], "<" * len(rows[0]))
