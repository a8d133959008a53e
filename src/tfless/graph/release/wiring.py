"""Checking how the nodes of one body are connected: names, inputs, their number and dtypes, and cycles."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from tfless import dtypes
from tfless.graph.model import Model
from tfless.graph.ports import type_name
from tfless.graph.release.problems import Findings, Problem, Site
from tfless.graph.release.scrutiny import FIRST_TO_INSTANTIATE, Scrutiny, report
from tfless.graph.release.uses import Body, Interface, Use
from tfless.proto.schema import Message

FIRST_TO_EXCUSE_COLOCATION = "1.15"  # Inside a TF2 model's functions.

_is_node_name = re.compile(r"[A-Za-z0-9.][\w./>-]*", re.ASCII).fullmatch
_is_index = re.compile(r"[0-9]{1,9}").fullmatch
_LOOP_BACK_OPS = ("NextIteration", "RefNextIteration")

# Where an input comes from: a function argument's DataType, or a node's Interface, output name and index.
Origin = int | tuple[Interface, str | None, int]
# A message, and the releases that it is true of.
Complaints = Sequence[tuple[str, Sequence[str]]]


class Wiring:
    def __init__(self, model: Model, found: Findings) -> None:
        self._model = model
        self._found = found
        # Interfaces repeat, so most connections have been judged before.
        self._wrong_count: Callable[[Interface, int], Complaints] = cache(_wrong_count)
        self._wrong_type: Callable[[Origin, Interface, int], Complaints] = cache(_wrong_type)

    def check(self, body: Body, function: Message | None, nodes: Sequence[Message], uses: list[Use]) -> None:
        self._body = body
        self._arguments = {arg.name: arg for arg in function.signature.input_arg} if function else {}
        self._uses = uses
        self._positions: dict[str, int] = {}
        for position, node in enumerate(nodes):
            if self._positions.setdefault(name := node.name, position) != position:
                # Even a function that is never called is refused when it joins the library.
                caught_at = Scrutiny.NONE if function else Scrutiny.IMPORTED
                self._complain(node, "another node has the same name.", caught_at=caught_at)
            elif not _is_node_name(name.removeprefix("_") if body.scrutiny < Scrutiny.IMPORTED else name):
                self._complain(node, "the name has characters that a node's name cannot have.")
        self._is_ordered = True
        for position, node in enumerate(nodes):
            self._check_inputs(node, position)
            if "_class" in node.attr:
                self._check_colocation(node)
            if attrs := uses[position].function_attrs:
                self._check_calls(node, attrs)
        if not self._is_ordered:
            self._check_cycles(nodes)

    def _check_inputs(self, node: Message, position: int) -> None:
        interface = self._uses[position].interface
        count, is_countable, after_control = 0, True, False
        for text in node.input:
            is_control = text[:1] == "^"
            name, _, output = text[is_control:].partition(":")
            source = self._positions.get(name)
            if source is None and name not in self._arguments:
                self._complain(node, f"its input {text!r} is not a node of the graph.")
            elif source is not None and source >= position:
                self._is_ordered = False
            if is_control:
                after_control = True
                continue
            if after_control:
                self._complain(node, "its control inputs must come after the others.")
            origin = self._origin(name, source, output)
            if origin is None:
                is_countable = False
            elif is_countable:
                for message, releases in self._wrong_type(origin, interface, count):
                    self._complain(node, f"its input {text!r} {message}", releases, "input")
            count += 1
        for message, releases in self._wrong_count(interface, count) if is_countable else ():
            self._complain(node, f"{node.op} {message}", releases, "input")

    def _origin(self, name: str, source: int | None, output: str) -> Origin | None:
        """None where it is unknown, or a whole list of tensors."""
        if source is None:
            argument = self._arguments.get(name)
            return argument.type if argument and argument.type and not argument.number_attr else None
        port, index = (None, output or "0") if self._body.function is None else output.partition(":")[::2]
        return (self._uses[source].interface, port, int(index)) if _is_index(index) else None

    def _check_colocation(self, node: Message) -> None:
        releases = None
        if self._body.function is not None:
            is_imported = self._body.scrutiny is Scrutiny.IMPORTED
            releases = self._found.before(FIRST_TO_EXCUSE_COLOCATION) if is_imported else ()
        for group in node.attr["_class"].list.s:
            name = group.decode(errors="replace").removeprefix("loc:@")
            if group.startswith(b"loc:@") and name not in self._positions and name not in self._arguments:
                message = "its _class attribute colocates it with a node that is not there. Delete _class."
                self._complain(node, message, releases)

    def _check_calls(self, node: Message, attrs: list[str]) -> None:
        values = (node.attr[name] for name in attrs)
        for name in (function.name for value in values for function in (value.func, *value.list.func)):
            if name and name not in self._model.functions and self._model.is_custom(name):
                # Importing lets this by; the session that a SavedModel's loader runs does not.
                is_run = self._model.folder and self._body.scrutiny is Scrutiny.IMPORTED
                seen = self._found.since(FIRST_TO_INSTANTIATE) if is_run else ()
                message = f"it calls {name!r}, which is not in the graph."
                self._complain(node, message, seen)
                self._complain(node, message, {*self._found.all_releases} - {*seen}, caught_at=Scrutiny.NEVER)

    def _check_cycles(self, nodes: Sequence[Message]) -> None:
        from graphlib import CycleError, TopologicalSorter

        sorter: TopologicalSorter[int] = TopologicalSorter()
        for position, node in enumerate(nodes):
            names = (text.removeprefix("^").partition(":")[0] for text in node.input)
            sources = (self._positions[name] for name in names if name in self._positions)
            sorter.add(position, *(at for at in sources if self._uses[at].node.op not in _LOOP_BACK_OPS))
        try:
            sorter.prepare()
        except CycleError as error:
            self._complain(nodes[error.args[1][0]], "it depends on its own result.")

    def _complain(
        self,
        node: Message,
        message: str,
        releases: Iterable[str] | None = None,
        kind: str = "wiring",
        caught_at: Scrutiny = Scrutiny.INSTANTIATED,
    ) -> None:
        sites: list[Site] = [(node.name, self._body.function)]
        report(
            self._found, Problem(kind, message, op=node.op), releases, sites, self._body.scrutiny, caught_at
        )


def _wrong_count(interface: Interface, count: int) -> Complaints:
    complaints: dict[str, list[str]] = {}
    for release, ports in interface.inputs.items():
        if (wanted := ports.size) != count:
            complaints.setdefault(f"takes {wanted:,} input{'s' * (wanted != 1)}, not {count:,}.", []).append(
                release
            )
    return list(complaints.items())


def _wrong_type(origin: Origin, interface: Interface, slot: int) -> Complaints:
    complaints: dict[str, list[str]] = {}
    for release, ports in interface.inputs.items():
        if isinstance(origin, int):
            given: int | None = origin
        elif release in origin[0].outputs:
            given = origin[0].outputs[release].type_at(origin[2], origin[1])
        else:
            continue
        wanted = ports.type_at(slot)
        if given is None:
            complaints.setdefault("is not an output that its node has.", []).append(release)
        elif wanted is not None and wanted not in (given, given - dtypes.REF_OFFSET):
            message = f"is {type_name(given)}, where {type_name(wanted)} is expected."
            if wanted == given + dtypes.REF_OFFSET:
                message += " The op changes a variable; freezing a graph built for training leaves such ops."
            complaints.setdefault(message, []).append(release)
    return list(complaints.items())
