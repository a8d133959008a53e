"""Checking how the nodes of one body are connected: names, inputs, their number and dtypes, and cycles."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from tfless import dtypes
from tfless.graph.model import Model
from tfless.graph.ports import PortIndex, type_name
from tfless.graph.references import node_of
from tfless.graph.release.loaders import FIRST_TO_INSTANTIATE, Depth, Reading, top_level_loaders
from tfless.graph.release.problems import LOADERS, PYTHON, Findings, Problem, Site, before, since
from tfless.graph.release.uses import Body, Interface, Use
from tfless.proto.schema import Message

FIRST_TO_EXCUSE_COLOCATION = "1.15"  # Inside a TF2 model's functions.
FIRST_TO_FIND_BRANCH_LISTS = "2.3"

_is_node_name = re.compile(r"[A-Za-z0-9.][\w./>-]*", re.ASCII).fullmatch
_is_index = re.compile(r"[0-9]{1,9}").fullmatch
_LOOP_BACK_OPS = ("NextIteration", "RefNextIteration")

# Where an input comes from: a function argument's DataType, or a node's Interface, output name and index.
Origin = int | tuple[Interface, str | None, int]


class Complaint(NamedTuple):
    message: str
    releases: Sequence[str]


Complaints = Sequence[Complaint]


class Pairing(NamedTuple):
    """What one node gives and another takes, in the releases that agree on both."""

    outputs: PortIndex | None  # None for a function's argument.
    inputs: PortIndex
    releases: list[str]


class Wiring:
    def __init__(self, model: Model, found: Findings) -> None:
        self._model = model
        self._found = found
        # Interfaces repeat, so most connections have been judged before.
        self._wrong_count: Callable[[Interface, int], Complaints] = cache(_wrong_count)
        self._wrong_type: Callable[[Origin, Interface, int], Complaints] = cache(self._judge_type)
        self._pairings: Callable[[Interface | None, Interface], list[Pairing]] = cache(_pairings)

    def check(self, body: Body, function: Message | None, nodes: Sequence[Message], uses: list[Use]) -> None:
        self._body = body
        self._arguments = {arg.name: arg for arg in function.signature.input_arg} if function else {}
        self._uses = uses
        self._positions: dict[str, int] = {}
        for position, node in enumerate(nodes):
            name = node.name
            if self._positions.setdefault(name, position) != position:
                # Even a function that is never called is refused when it joins the library.
                loaders = top_level_loaders(self._model) if function is None else LOADERS
                repeated = Problem("wiring", "another node has the same name.", op=node.op, loaders=loaders)
                self._found.add(repeated, sites=[Site(name, body.function)])
            elif not _is_node_name(name):
                # Only importing refuses an underscore at the start.
                caught_at = Depth.IMPORTED if _is_node_name(name.removeprefix("_")) else Depth.INSTANTIATED
                for reading in body.readings:
                    if caught_at is Depth.INSTANTIATED or reading.depth is Depth.IMPORTED:
                        message = "the name has characters that a node's name cannot have."
                        self._report(reading, node, Problem("wiring", message))
        self._is_ordered = True
        for position, node in enumerate(nodes):
            self._check_inputs(node, position)
            if "_class" in node.attr:
                self._check_colocation(node)
            if attrs := uses[position].function_attrs:
                self._check_calls(node, attrs)
        if not self._is_ordered:
            self._check_cycles(nodes)
        if function is not None:
            self._check_results(function)
            self._check_argument_colocation(function)

    def _check_argument_colocation(self, function: Message) -> None:
        """An argument's `_class` names a node of the caller."""
        if any("_class" in stored.attr for stored in function.arg_attr.values()):
            message = "a function's argument is colocated with a node outside the function."
            problem = Problem("wiring", message, attr="arg_attr")
            for reading in self._body.readings:
                if reading.depth is Depth.IMPORTED:
                    reading.report(self._found, problem, before(FIRST_TO_EXCUSE_COLOCATION))

    def _check_results(self, function: Message) -> None:
        signature = function.signature
        for arg in signature.output_arg:
            self._check_result(signature.name, function.ret.get(arg.name, ""), Depth.INSTANTIATED)
        for name in signature.control_output:
            self._check_result(signature.name, function.control_ret.get(name, ""), Depth.IMPORTED)

    def _check_result(self, function: str, source: str, caught_at: Depth) -> None:
        if node_of(source) not in self._positions and node_of(source) not in self._arguments:
            problem = Problem("wiring", f"the function {function!r} has no node for one of its results.")
            for reading in self._body.readings:
                reading.report(self._found, problem, caught_at=caught_at)

    def _check_inputs(self, node: Message, position: int) -> None:
        interface = self._uses[position].interface
        count, is_countable, after_control = 0, True, False
        for text in node.input:
            is_control = text[:1] == "^"
            name, _, output = text.removeprefix("^").partition(":")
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
        if is_countable:
            for message, releases in self._wrong_count(interface, count):
                self._complain(node, f"{node.op} {message}", releases, "input")

    def _origin(self, name: str, source: int | None, output: str) -> Origin | None:
        """None where it is unknown, or a whole list of tensors."""
        if source is None:
            argument = self._arguments.get(name)
            return argument.type if argument and argument.type and not argument.number_attr else None
        port, index = None, output or "0"
        if self._body.function is not None:
            port, _, index = output.partition(":")
        return (self._uses[source].interface, port, int(index)) if _is_index(index) else None

    def _judge_type(self, origin: Origin, interface: Interface, slot: int) -> Complaints:
        source = None if isinstance(origin, int) else origin[0]
        return _wrong_type(origin, self._pairings(source, interface), slot)

    def _check_colocation(self, node: Message) -> None:
        groups = [group.decode(errors="replace") for group in node.attr["_class"].list.s]
        names = [group.removeprefix("loc:@") for group in groups if group.startswith("loc:@")]
        if all(name in self._positions or name in self._arguments for name in names):
            return
        message = "its _class attribute colocates it with a node that is not there."
        problem = Problem("wiring", message, attr="_class")
        for reading in self._body.readings:
            if self._body.function is None:
                self._report(reading, node, problem)
            elif reading.depth is Depth.IMPORTED:
                self._report(reading, node, problem, before(FIRST_TO_EXCUSE_COLOCATION))

    def _check_calls(self, node: Message, attrs: list[str]) -> None:
        for attr in attrs:
            value = node.attr[attr]
            for function in (value.func, *value.list.func):
                name = function.name
                if name and name not in self._model.functions and self._model.is_custom(name):
                    self._report_lost_function(node, name)
            if value.list.func:
                self._report_branch_list(node, attr)

    def _report_lost_function(self, node: Message, name: str) -> None:
        problem = Problem("wiring", f"it calls {name!r}, which is not in the graph.")
        for reading in self._body.readings:
            self._report(reading, node, problem, caught_at=Depth.RUN)
            # Importing lets this by; the session that a SavedModel's loader runs does not.
            if self._model.file.kind == "SavedModel" and reading.depth is Depth.IMPORTED:
                self._report(reading, node, problem, since(FIRST_TO_INSTANTIATE))

    def _report_branch_list(self, node: Message, attr: str) -> None:
        """Python's loader renames every function, and at first overlooked those in a list."""
        message = f"the loader cannot find the branches of a {node.op} before {FIRST_TO_FIND_BRANCH_LISTS}."
        problem = Problem("branches", message, attr=attr)
        for reading in self._body.readings:
            if reading.loaders == (PYTHON,):
                self._report(reading, node, problem, before(FIRST_TO_FIND_BRANCH_LISTS))

    def _check_cycles(self, nodes: Sequence[Message]) -> None:
        sorter: TopologicalSorter[int] = TopologicalSorter()
        for position, node in enumerate(nodes):
            names = map(node_of, node.input)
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
    ) -> None:
        for reading in self._body.readings:
            self._report(reading, node, Problem(kind, message), releases)

    def _report(
        self,
        reading: Reading,
        node: Message,
        problem: Problem,
        releases: Iterable[str] | None = None,
        caught_at: Depth = Depth.INSTANTIATED,
    ) -> None:
        site = Site(node.name, self._body.function)
        reading.report(self._found, problem._replace(op=node.op), releases, [site], caught_at)


def _wrong_count(interface: Interface, count: int) -> Complaints:
    releases: dict[int, list[str]] = {}
    for release, ports in interface.inputs.items():
        if ports.size != count:
            releases.setdefault(ports.size, []).append(release)
    return [
        Complaint(f"takes {wanted:,} {'input' if wanted == 1 else 'inputs'}, not {count:,}.", names)
        for wanted, names in releases.items()
    ]


def _pairings(source: Interface | None, user: Interface) -> list[Pairing]:
    releases: dict[tuple[PortIndex | None, PortIndex], list[str]] = {}
    for release, inputs in user.inputs.items():
        if source is None:
            releases.setdefault((None, inputs), []).append(release)
        elif release in source.outputs:
            releases.setdefault((source.outputs[release], inputs), []).append(release)
    return [Pairing(outputs, inputs, names) for (outputs, inputs), names in releases.items()]


def _wrong_type(origin: Origin, pairings: list[Pairing], slot: int) -> Complaints:
    complaints: dict[str, list[str]] = {}
    for outputs, inputs, releases in pairings:
        if isinstance(origin, int):
            given: int | None = origin
        else:
            assert outputs is not None
            _, port, index = origin
            given = outputs.type_at(index, port)
        wanted = inputs.type_at(slot)
        if given is None:
            complaints.setdefault("is not an output that its node has.", []).extend(releases)
        elif wanted is not None and wanted not in (given, given - dtypes.REF_OFFSET):
            message = f"is {type_name(given)}, where {type_name(wanted)} is expected."
            if wanted == given + dtypes.REF_OFFSET:
                message += " The op changes a variable; freezing a graph built for training leaves such ops."
            complaints.setdefault(message, []).extend(releases)
    return [Complaint(message, releases) for message, releases in complaints.items()]
