"""Target: the place in a model where one rule is tried."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from tfless import ops
from tfless.graph.model import Model
from tfless.graph.references import data_inputs, node_of, upstream, used_functions
from tfless.graph.release.lookup import Lookup, Shape
from tfless.graph.release.problems import Finding, Problem, Site
from tfless.graph.rewrite.builder import Builder
from tfless.ops.graph import UniqueNames
from tfless.proto.schema import Message


class _Input(NamedTuple):
    node: Message
    reference: str


class EditedBody(Lookup):
    """A body that rules edit in place. They add nodes with `builder`; only the last rules remove any."""

    def __init__(self, model: Model, function: Message | None, captured: list[str]) -> None:
        super().__init__(model, function)
        self._captured = captured  # The tensors that custom gradients take from the function by name.
        self._inputs_by_source: dict[str, list[_Input]] = {}
        self._indexed = 0

    @cached_property
    def builder(self) -> Builder:
        return Builder(self.model.meta_graph.graph_def if self.function is None else self.function)

    def users(self, name: str) -> list[Message]:
        """The nodes that have had one of this node's outputs as an input, once each."""
        return list({node.name: node for node, _ in self._inputs_from(name)}.values())

    def uses(self, name: str) -> list[str]:
        """Each reference to one of a node's outputs: in nodes, a function's results, or signatures."""
        return [reference for _, reference in self._inputs_from(name)] + self.results(name)

    def results(self, name: str) -> list[str]:
        return self._results.get(name, [])

    def redirect(self, name: str, change: Callable[[str], str]) -> None:
        """Pass each node's and result's reference to one of this node's outputs through `change`."""
        for node, old in self._inputs_from(name):
            if (new := change(old)) != old:
                node.input[:] = [new if reference == old else reference for reference in node.input]
        if self.function is not None and self.results(name):
            for result, reference in list(self.function.ret.items()):
                if node_of(reference) == name:
                    self.function.ret[result] = change(reference)

    def same_loop_as(self, reference: str) -> list[str]:
        """What a new constant must wait for, in order to be in the same TF1 loop as a tensor."""
        return [node_of(reference)] if self._has_loops else []

    @cached_property
    def dead(self) -> set[str]:
        """The nodes of a function that neither its results nor its side effects need."""
        if self.function is None:
            return set()
        roots = [*self.function.ret.values(), *self.function.control_ret.values()]
        # TF1's functions have effects that `control_ret` does not list.
        for name, node in self.nodes.items():
            op_def = self.model.op_def(node.op)
            if op_def is None or op_def.is_stateful:
                roots.append(name)
        roots += self._captured
        return set(self.nodes) - upstream(self.nodes, roots)

    def _inputs_from(self, name: str) -> list[_Input]:
        """The inputs that named one of this node's outputs when their node was first seen."""
        for node in self.builder.nodes[self._indexed :]:
            for reference in data_inputs(node):
                self._inputs_by_source.setdefault(node_of(reference), []).append(_Input(node, reference))
        self._indexed = len(self.builder.nodes)
        return self._inputs_by_source.get(name, [])

    @cached_property
    def _has_loops(self) -> bool:
        return any(node.op == "Enter" for node in self.nodes.values())

    @cached_property
    def _results(self) -> dict[str, list[str]]:
        if self.function is not None:
            references = list(self.function.ret.values())
        else:
            specs = [spec for each in self.model.signatures.values() for spec in each.outputs.values()]
            references = [name for spec in specs for name in spec.components or (spec.name,)]
        results: dict[str, list[str]] = {}
        for reference in references:
            results.setdefault(node_of(reference), []).append(reference)
        return results


class Bodies:
    """A model's bodies, and what is worked out about the whole of it, each on first use."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._bodies: dict[str | None, EditedBody] = {}

    def body(self, function: str | None) -> EditedBody:
        if function not in self._bodies:
            self._bodies[function] = self.fresh_body(function)
        return self._bodies[function]

    def fresh_body(self, function: str | None) -> EditedBody:
        stored = None if function is None else self.model.functions[function]
        return EditedBody(self.model, stored, self._captured.get(function, []))

    def targets(self, finding: Finding) -> Iterator[Target]:
        if not finding.sites:
            yield Target(self, finding.problem, None)
        for site in finding.sites:
            yield Target(self, finding.problem, site)

    @cached_property
    def _captured(self) -> dict[str | None, list[str]]:
        captured: dict[str | None, list[str]] = {}
        for saved in self.model.meta_graph.object_graph_def.nodes:
            if saved.HasField("captured_tensor"):
                tensor = saved.captured_tensor
                captured.setdefault(tensor.concrete_function, []).append(tensor.name)
        return captured

    @cached_property
    def served(self) -> set[str]:
        """The functions that the top level uses."""
        return used_functions(self.model.meta_graph.graph_def.node, self.model.functions)

    @cached_property
    def unused(self) -> set[str]:
        """The functions that neither the top level, a saved object nor a gradient uses."""
        meta, functions = self.model.meta_graph, self.model.functions
        library = meta.graph_def.library
        roots = set(meta.object_graph_def.concrete_functions)
        roots.update(each.gradient_func for each in (*library.gradient, *library.registered_gradients))
        roots.update(each.function_name for each in library.gradient)
        unserved = {name: function for name, function in functions.items() if name not in self.served}
        nodes = [node for name in roots if name in unserved for node in unserved[name].node_def]
        return set(unserved) - roots - used_functions(nodes, unserved)

    @cached_property
    def function_names(self) -> UniqueNames:
        return UniqueNames(self.model.functions)


class Target:
    """`site` is None for a problem of the whole model, which has no `node`."""

    def __init__(self, bodies: Bodies, problem: Problem, site: Site | None) -> None:
        self.bodies = bodies
        self.model = bodies.model
        self.problem = problem
        self.site = site
        self.body = bodies.body(None if site is None else site.function)

    @cached_property
    def node(self) -> Message:
        assert self.site is not None
        return self.body.nodes[self.site.node]

    @property
    def inputs(self) -> list[str]:
        return data_inputs(self.node)

    def attr(self, name: str) -> Message:
        """Its AttrValue, or its default; an empty one if the node has neither."""
        found = self.body.attrs(self.node).get(name)
        return ops.AttrValue() if found is None else found

    def input_shapes(self) -> list[Shape | None]:
        return [self.body.shape(reference) for reference in self.inputs]

    def retype(self, op: str) -> None:
        """Make the node one of `op`, without the attributes that only its old op has."""
        kept = {attr.name for attr in ops.registry()[op].attr}
        self.node.op = op
        for name in list(self.node.attr):
            if name not in kept and not name.startswith("_"):
                del self.node.attr[name]
