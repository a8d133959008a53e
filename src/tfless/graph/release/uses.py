"""Grouping nodes that no release can tell apart.

A graph repeats a few hundred uses of ops, and releases share most definitions, so each rule runs once for
each distinct pair rather than for each node and release.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import NamedTuple

from tfless import ops
from tfless.graph.model import Model
from tfless.graph.nodes import attr_values
from tfless.graph.ports import PortIndex, Ports, resolve_ports
from tfless.graph.references import function_attrs
from tfless.graph.release.loaders import Reading
from tfless.graph.release.problems import Site
from tfless.proto.schema import Message


class Version(NamedTuple):
    """One definition of an op. `op_def` is None for the releases that lack the op."""

    op_def: Message | None
    releases: tuple[str, ...]


class Variant(NamedTuple):
    """A node's ports in some releases; None where they cannot be worked out."""

    releases: tuple[str, ...]
    inputs: Ports | None
    outputs: Ports | None


class Interface:
    """A node's inputs and outputs in each release where they can be worked out. Equal ones are one object."""

    def __init__(self, variants: list[Variant]) -> None:
        self.inputs: dict[str, PortIndex] = {}
        self.outputs: dict[str, PortIndex] = {}
        for variant in variants:
            if variant.inputs is not None:
                self.inputs.update(dict.fromkeys(variant.releases, PortIndex(variant.inputs)))
            if variant.outputs is not None:
                self.outputs.update(dict.fromkeys(variant.releases, PortIndex(variant.outputs)))


class Body:
    """The top level, or one function. A generic one has attributes, which placeholders stand for."""

    def __init__(self, function: str | None, readings: tuple[Reading, ...], *, is_generic: bool) -> None:
        self.function = function
        self.readings = readings
        self.is_generic = is_generic
        # Equal for bodies that every loader treats alike, and quicker to hash than the readings.
        self.way_of_reading = function is None, is_generic, *((each.loaders, each.depth) for each in readings)


class Use:
    """`node` and `body` are those of the first of its `sites`."""

    __slots__ = ("body", "function_attrs", "interface", "node", "sites", "versions")

    def __init__(self, node: Message, body: Body, versions: list[Version], interface: Interface) -> None:
        self.node = node
        self.body = body
        self.versions = versions
        self.interface = interface
        self.function_attrs = [
            name
            for name, value in node.attr.items()
            if name[:1] != "_" and (value.HasField("func") or value.list.func)
        ]
        self.sites: list[Site] = []


class Uses:
    """Ports are worked out only for `releases`."""

    def __init__(self, model: Model, releases: Collection[str]) -> None:
        self._model = model
        self._releases = releases
        self._ops: dict[str, tuple[list[Version], set[str]]] = {}
        self._interfaces: dict[Hashable, Interface] = {}
        self.by_key: dict[Hashable, Use] = {}
        self.callees: dict[str, list[str]] = {}  # Of each function that has any.

    def add(self, node: Message, body: Body) -> Use:
        op, stored = node.op, node.attr
        versions, unconstrained = self._ops.get(op) or self._look_up(op)
        attrs = []
        for name in stored:
            if name in unconstrained:
                attrs.append((name, stored[name].WhichOneof("value")))
            elif name[:1] != "_":
                attrs.append((name, stored[name].SerializeToString()))
        key = op, frozenset(attrs), body.way_of_reading
        use = self.by_key.get(key)
        if use is None:
            use = self.by_key[key] = Use(node, body, versions, self._interface(node, versions))
        use.sites.append(Site(node.name, body.function))
        if body.function is not None and (use.function_attrs or op in self._model.functions):
            names = [op, *(function.name for function in function_attrs(stored))]
            self.callees.setdefault(body.function, []).extend(names)
        return use

    def _look_up(self, op: str) -> tuple[list[Version], set[str]]:
        function = self._model.functions.get(op)
        own = None if function is None else function.signature
        by_identity: dict[int, Version] = {}
        for release in ops.releases():
            op_def = ops.registry(release).get(op) if own is None else own
            earlier = by_identity.get(id(op_def), Version(op_def, ()))
            by_identity[id(op_def)] = Version(earlier.op_def, (*earlier.releases, release))
        versions = list(by_identity.values())
        free = [_unconstrained(version.op_def) for version in versions if version.op_def]
        self._ops[op] = versions, set.intersection(*free) if free else set()
        return self._ops[op]

    def _interface(self, node: Message, versions: list[Version]) -> Interface:
        variants = []
        for op_def, having in versions:
            releases = tuple(release for release in having if release in self._releases)
            if op_def is None and self._model.is_custom(node.op):
                op_def = self._model.writer_ops.get(node.op)
            if op_def is not None and releases:
                values = attr_values(node, op_def)
                inputs = resolve_ports(op_def.input_arg, values)
                outputs = resolve_ports(op_def.output_arg, values)
                variants.append(Variant(releases, inputs, outputs))
        key = tuple(variants)
        if key not in self._interfaces:
            self._interfaces[key] = Interface(variants)
        return self._interfaces[key]


def _unconstrained(op_def: Message) -> set[str]:
    """The attributes for which any value of the right type will do."""
    lengths = {arg.number_attr for arg in (*op_def.input_arg, *op_def.output_arg)}
    return {
        attr.name
        for attr in op_def.attr
        if attr.type in ("tensor", "shape", "func", "float", "bool", "int", "string")
        and not (attr.has_minimum or attr.HasField("allowed_values") or attr.name in lengths)
    }
