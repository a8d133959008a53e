"""Which tensor of the checkpoint each variable takes, read from the ops that restore it.

A Saver may store a variable under any key, or as a slice of a larger tensor. Its restore op has both:

    RestoreV2(file, keys, slices) -> Identity ... -> Assign(variable, value)
"""

from __future__ import annotations

from typing import NamedTuple

from tfless.errors import DataLossError, InvalidArgumentError, UnimplementedError
from tfless.graph.model import Model
from tfless.graph.references import data_inputs, node_of, output_index, upstream
from tfless.graph.rewrite.body import Body
from tfless.proto.schema import Message
from tfless.proto.tensor import to_array
from tfless.tensors.pieces import Region, Shape

VARIABLE_NODES = frozenset(("Variable", "VariableV2", "VarHandleOp"))
ASSIGN_OPS = frozenset(("Assign", "AssignVariableOp"))
_IDENTITY_OPS = frozenset(("Identity", "IdentityN", "RefIdentity"))
_RESTORE_OPS = frozenset(("RestoreV2", "RestoreSlice", "Restore"))


class Saved(NamedTuple):
    """Where a variable's value is. A partition is `region` of a tensor of `whole_shape`."""

    key: str
    whole_shape: Shape | None = None
    region: Region | None = None


def restore_ops(model: Model, top: Body) -> list[str]:
    """The Saver's op. A bare GraphDef does not say which it is, but every Saver gives it one name."""
    name = node_of(model.meta_graph.saver_def.restore_op_name)
    if name in top.nodes:
        return [name]
    return [name for name in top.nodes if name.endswith("/restore_all")]


def source_of(body: Body, tensor: str) -> tuple[Message | None, int]:
    """The node that makes a tensor, through any identities, and which of its outputs the tensor is."""
    for _ in range(len(body.nodes)):
        node, index = body.nodes.get(node_of(tensor)), output_index(tensor)
        if node is None or node.op not in _IDENTITY_OPS or index >= len(node.input):
            return node, index
        tensor = node.input[index]
    return None, 0


def state_names(node: Message) -> list[str | tuple[bytes, bytes]]:
    """What a variable or table is known by. Two nodes with one shared name are one thing."""
    container, shared = node.attr.get("container"), node.attr.get("shared_name")
    if shared is None or not shared.s:
        return [node.name]
    return [node.name, (b"" if container is None else container.s, shared.s)]


class Restored:
    """What the restore ops `roots` do. In `body`, calls are written out."""

    def __init__(self, model: Model, body: Body, roots: list[str]) -> None:
        self._model = model
        self._body = body
        self._has_saver = bool(roots)
        self._strings: dict[str, list[str]] = {}
        # None stands for a value that is not simply a tensor of the checkpoint.
        self._values: dict[object, set[Saved | None]] = {}
        self._other_state: set[object] = set()
        for name in upstream(body.nodes, roots):
            self._note(body.nodes[name])
        self._partitions = {} if roots else _partitions(model)

    def of(self, variable: Message) -> Saved:
        if not self._has_saver:  # As in a Hub module. The loader makes a Saver, which goes by names.
            return self._partitions.get(variable.name) or Saved(variable.name)
        found = next((self._values[name] for name in state_names(variable) if name in self._values), None)
        if found is None:
            raise InvalidArgumentError(
                f"the outputs need the variable {variable.name!r}, which the graph's saver does not restore, "
                "so its value is unknown. It may be a metric's total, or left out of the saver's list. "
                "Freeze outputs that do not need it."
            )
        saved, *others = found
        if saved is None or others:
            raise UnimplementedError(
                f"the graph's saver does not simply copy one tensor of the checkpoint into the variable "
                f"{variable.name!r}, and tfless cannot run the ops that work its value out."
            )
        return saved

    def fills(self, node: Message) -> bool:
        """Whether the checkpoint has the contents of this node, which is no variable."""
        return bool(self._other_state) and not self._other_state.isdisjoint(state_names(node))

    def _note(self, node: Message) -> None:
        inputs = data_inputs(node)
        if node.op in ASSIGN_OPS and len(inputs) == 2:
            variable, _ = source_of(self._body, inputs[0])
            if variable is not None and variable.op in VARIABLE_NODES:
                saved = self._saved(inputs[1])
                for name in state_names(variable):
                    self._values.setdefault(name, set()).add(saved)
        elif node.op not in VARIABLE_NODES and "shared_name" in self._attr_names(node):
            self._other_state.update(state_names(node))

    def _attr_names(self, node: Message) -> list[str]:
        op_def = self._model.op_def(node.op)
        return list(node.attr) if op_def is None else [attr.name for attr in op_def.attr]

    def _saved(self, tensor: str) -> Saved | None:
        restore, index = source_of(self._body, tensor)
        if restore is None or restore.op not in _RESTORE_OPS or len(restore.input) < 2:
            return None
        if not self._reads_checkpoint(restore):
            return None
        keys = self._strings_of(restore.input[1])
        if restore.op == "Restore":
            slices = [""]
        else:
            slices = self._strings_of(restore.input[2]) if len(restore.input) > 2 else []
        if index >= min(len(keys), len(slices)):
            return None
        return _with_slice(keys[index], slices[index])

    def _reads_checkpoint(self, restore: Message) -> bool:
        """A saver that the model's author wrote may read another file."""
        filename = self._model.meta_graph.saver_def.filename_tensor_name
        if node_of(filename) not in self._body.nodes:
            return True
        return source_of(self._body, restore.input[0])[0] is source_of(self._body, filename)[0]

    def _strings_of(self, tensor: str) -> list[str]:
        """Empty unless the tensor is a constant of strings."""
        if tensor not in self._strings:
            self._strings[tensor] = []
            node, _ = source_of(self._body, tensor)
            if node is not None and node.op == "Const" and "value" in node.attr:
                outline = self._model.file.outline
                stored = node.attr["value"].tensor
                stored = outline.whole(stored) if outline else stored
                items = to_array(stored, max_expansion=8 * len(self._body.nodes)).ravel().tolist()
                if all(isinstance(item, bytes) for item in items):
                    self._strings[tensor] = [item.decode(errors="surrogateescape") for item in items]
        return self._strings[tensor]


def _with_slice(key: str, text: str) -> Saved:
    """A slice is the whole shape and then each axis's start and length, or "-" for all: "4 2 0,2:-"."""
    if not text:
        return Saved(key)
    try:
        *sizes, extents = text.split()
        shape = tuple(map(int, sizes))
        region = []
        for size, extent in zip(shape, extents.split(":"), strict=True):
            start, length = (0, size) if extent == "-" else map(int, extent.split(","))
            region.append(range(start, start + length))
    except ValueError:
        raise DataLossError(f"the saver's slice {text[:100]!r} is not valid.", tensor=key) from None
    return Saved(key, shape, tuple(region))


def _partitions(model: Model) -> dict[str, Saved]:
    found: dict[str, Saved] = {}
    collection = model.meta_graph.collection_def.get("variables")
    if collection is None:
        return found
    for item in collection.bytes_list.value:
        variable = model.parse("VariableDef", item)
        part = variable.save_slice_info_def
        if part.full_name:
            extents = zip(part.var_offset, part.var_shape, strict=False)
            region = tuple(range(start, start + length) for start, length in extents)
            found[node_of(variable.variable_name)] = Saved(part.full_name, tuple(part.full_shape), region)
    return found
