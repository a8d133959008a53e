"""Graph: builds a GraphDef from calls of ops, and gives each node a name of its own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.ops.api_info import ApiInfo
from tfless.ops.call import BoundCall
from tfless.ops.convert import to_dtype
from tfless.ops.operands import TensorRef, as_array, as_operand, convert
from tfless.ops.registries import Registry, registry
from tfless.proto.schema import Message, message_class
from tfless.proto.tensor import from_array

if TYPE_CHECKING:
    from tfless.storage.paths import PathLike, StorageOptions


class UniqueNames:
    """Hands out "name", then "name_1", and so on, as TensorFlow does."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._last_suffix: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._last_suffix[wanted] = self._last_suffix.get(wanted, 0) + 1
            name = f"{wanted}_{self._last_suffix[wanted]}"
        self._taken.add(name)
        return name


class Graph:
    """A GraphDef in the making, of the ops of one release (by default the newest) or registry.

    Attributes that hold their default are left out, so that releases which lack them load the graph too.
    """

    def __init__(self, release: str | Registry | None = None) -> None:
        self.registry = registry(release)
        self._graph = message_class("graph", "GraphDef")()
        self._graph.versions.producer = self.registry.graph_def_version
        self.nodes = self._graph.node
        self.names = UniqueNames()

    def add(
        self,
        op: str,
        /,
        *args: Any,
        after: Sequence[str | TensorRef] = (),
        device: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Add a node. The arguments are the op's, as for `ApiInfo.bind`; an array becomes a Const node.

        `after` has the nodes to wait for. The result is a TensorRef if the op has one output, a list of them
        if it has several or a list, and the node's name if it has none.
        """
        api = ApiInfo.from_op(op, self.registry)
        call = api.bind(*args, **kwargs)
        controls = _control_inputs(after)
        self._require_known(call, controls)
        *constants, node = call.to_node_defs(self.names.take(call.name), device)
        self._add_constants(call, node, constants, controls)
        node.input.extend(controls)
        strip_defaults(node, api.op_def)
        self.nodes.append(node)

        outputs = self._outputs(call, node)
        if not api.op_def.output_arg:
            return node.name
        first, *others = api.op_def.output_arg
        if others or first.number_attr or first.type_list_attr:
            return outputs
        return outputs[0]

    def placeholder(self, dtype: object, shape: object = None, name: str | None = None) -> TensorRef:
        """An input. In `shape`, None is an unknown size; with no shape, the rank is unknown too."""
        result: TensorRef = self.add("Placeholder", dtype=dtype, shape=shape, name=name)
        return result

    def constant(self, value: Any, dtype: object = None, name: str | None = None) -> TensorRef:
        """A Const node. A value that `dtype` would change is a TypeError."""
        if dtype is None:
            array, stored = as_array(value)
        else:
            stored = to_dtype(dtype)
            try:
                array = convert(as_operand(value), stored)
            except InvalidTypeError as error:
                raise InvalidTypeError(f"a constant {error.reason}") from None
        result: TensorRef = self.add("Const", value=from_array(array, stored), dtype=stored, name=name)
        return result

    def as_graph_def(self) -> Message:
        """A copy of the GraphDef so far."""
        copy = type(self._graph)()
        copy.CopyFrom(self._graph)
        return copy

    def save(
        self,
        path: PathLike,
        *,
        overwrite: bool = False,
        text: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write the GraphDef; as text if `text`, or by default if the name ends in .pbtxt."""
        from tfless.proto.writing import MessageWriter, wants_text
        from tfless.storage.paths import as_location

        target = as_location(path, storage_options)
        MessageWriter(self._graph, text=wants_text(target, text)).save(target, overwrite)

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes):,} nodes, for TensorFlow {self.registry.release}>"

    def _outputs(self, call: BoundCall, node: Message) -> list[TensorRef]:
        return call.outputs_of(node.name)

    def _constant_reference(self, name: str) -> str:
        return name

    def _add_constants(
        self, call: BoundCall, node: Message, constants: list[Message], controls: list[str]
    ) -> None:
        places = [at for at, tensor in enumerate(call.input_tensors) if not isinstance(tensor, TensorRef)]
        for at, constant in zip(places, constants, strict=True):
            constant.name = self.names.take(constant.name)
            # In a TF1 loop, a constant belongs to the loop only if it waits for something there.
            constant.input.extend(controls)
            node.input[at] = self._constant_reference(constant.name)
            self.nodes.append(constant)

    def _require_known(self, call: BoundCall, controls: list[str]) -> None:
        references = [tensor.name for tensor in call.input_tensors if isinstance(tensor, TensorRef)]
        for reference in references + controls:
            if reference.removeprefix("^").partition(":")[0] not in self.names:
                raise InvalidArgumentError(
                    f"{call.op}: this graph has no node {reference.removeprefix('^')!r}. Give what `add`, "
                    "`placeholder` or `constant` returned."
                )


def _control_inputs(after: Sequence[str | TensorRef]) -> list[str]:
    if not isinstance(after, list | tuple) or not all(isinstance(each, str | TensorRef) for each in after):
        raise InvalidTypeError("give `after` as a list of node names or TensorRefs")
    names = [each.name if isinstance(each, TensorRef) else each for each in after]
    return list(dict.fromkeys("^" + name.removeprefix("^").partition(":")[0] for name in names))


def strip_defaults(node: Message, op_def: Message) -> None:
    for attr in op_def.attr:
        if attr.HasField("default_value") and node.attr.get(attr.name) == attr.default_value:
            del node.attr[attr.name]
