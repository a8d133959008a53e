"""The result of `ApiInfo.bind`: a checked call of an op, and its nodes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import InvalidArgumentError, InvalidTypeError, ResourceExhaustedError
from tfless.ops.attrs import attr_from_python, attr_to_python, dtype_from_enum
from tfless.ops.layout import Layout
from tfless.ops.messages import NodeDef
from tfless.ops.operands import TensorRef
from tfless.proto.schema import Message
from tfless.proto.tensor import from_array

# The longest list that one output may be, which is TensorFlow's limit too.
MAX_OUTPUT_LENGTH = 1 << 20

_is_node_name = re.compile(r"[A-Za-z0-9.][\w.\-/>]*", re.ASCII).fullmatch


class BoundCall:
    """A call whose arguments fit its op.

    `name` is the node's. `input_tensors` has each input, lists flattened, and `input_dtypes` their dtypes.
    """

    def __init__(
        self,
        layout: Layout,
        name: str | None,
        tensors: list[Any],
        spans: dict[int, range],
        input_dtypes: list[DType],
        encoded_attrs: bytes,
        untyped_attrs: dict[str, Any],
    ) -> None:
        self.op = layout.name
        self.name = layout.name if name is None else self._checked_name(name)
        self.input_dtypes = input_dtypes
        self._layout = layout
        self.input_tensors = tensors
        self._spans = spans  # for each input's parameter number, where in `tensors` it is
        self._encoded_attrs = encoded_attrs  # a NodeDef with nothing else
        self._untyped_attrs = untyped_attrs  # those of type "any", which an AttrValue may not hold

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """Each input by name: an array or a TensorRef, or a list of them. Arrays are not copied."""
        found = {}
        for each in self._layout.inputs:
            tensors = [self.input_tensors[at] for at in self._spans[each.param]]
            found[each.name] = tensors if each.is_list else tensors[0]
        return found

    @cached_property
    def attrs(self) -> dict[str, Any]:
        """Every attribute by name, as `attr_to_python` gives it: passed, default and inferred."""
        untyped = self._untyped_attrs
        names = (attr.name for attr in self._layout.attributes)
        return {
            name: untyped[name] if name in untyped else attr_to_python(self._stored[name]) for name in names
        }

    @cached_property
    def output_dtypes(self) -> list[DType]:
        """The dtype of each output tensor, lists flattened. A reference output has a `_ref` dtype."""
        found = []
        for arg in self._layout.op_def.output_arg:
            if arg.type_list_attr:
                numbers = self._stored[arg.type_list_attr].list.type[:]
            else:
                length = self._stored[arg.number_attr].i if arg.number_attr else 1
                if length > MAX_OUTPUT_LENGTH:
                    raise ResourceExhaustedError(
                        f"{self.op}: {length:,} outputs are past the limit of {MAX_OUTPUT_LENGTH:,}"
                    )
                numbers = [arg.type or self._stored[arg.type_attr].type] * length
            offset = dtypes.REF_OFFSET if arg.is_ref else 0
            found += [dtype_from_enum(number + offset) for number in numbers]
        return found

    @property
    def outputs(self) -> list[TensorRef]:
        """References to the outputs of the node called `name`, to pass to other calls."""
        return self.outputs_of(self.name)

    def outputs_of(self, node: str) -> list[TensorRef]:
        """The same, for a node of another name."""
        references = []
        for index, dtype in enumerate(self.output_dtypes):
            references.append(TensorRef(f"{node}:{index}" if index else node, dtype))
        return references

    def to_node_def(
        self,
        name: str | None = None,
        inputs: Sequence[str | TensorRef] | None = None,
        device: str | None = None,
    ) -> Message:
        """The NodeDef, with every attribute written out.

        Its inputs are the names of the references. An array is named as TensorFlow would name its constant,
        "NAME/PARAMETER"; `to_node_defs` makes those too. `inputs` replaces all the names, and may end with
        control inputs ("^node").
        """
        name = self.name if name is None else self._checked_name(name)
        names = self._input_names(name) if inputs is None else self._checked_inputs(inputs)
        if any(source.removeprefix("^").partition(":")[0] == name for source in names):
            raise InvalidArgumentError(
                f"{self.op}: the node {name!r} would be its own input. Give each call a `name`, or build "
                "with ops.Graph, which does."
            )
        if device is not None and not _is_text(device):
            raise InvalidTypeError(
                f"{self.op}: device must be a string such as '/device:CPU:0', not {device!r}"
            )
        node = NodeDef(name=name, op=self.op, input=names, device=device)
        node.MergeFromString(self._encoded_attrs)
        for key, value in self._untyped_attrs.items():
            node.attr[key].CopyFrom(attr_from_python(value))
        return node

    def to_node_defs(self, name: str | None = None, device: str | None = None) -> list[Message]:
        """A Const node for each input that is an array, and then the call's own node."""
        node = self.to_node_def(name, device=device)
        constants = []
        for source, tensor, dtype in zip(node.input, self.input_tensors, self.input_dtypes, strict=True):
            if type(tensor) is not TensorRef:
                constants.append(NodeDef(name=source, op="Const", device=device))
                constants[-1].attr["dtype"].type = dtype.enum
                constants[-1].attr["value"].tensor.CopyFrom(from_array(tensor, dtype))
        return [*constants, node]

    @cached_property
    def _stored(self) -> Message:
        return NodeDef.FromString(self._encoded_attrs).attr

    def _input_names(self, node: str) -> list[str]:
        names = []
        for each in self._layout.inputs:
            span = self._spans[each.param]
            for at in span:
                tensor = self.input_tensors[at]
                if type(tensor) is TensorRef:
                    names.append(tensor.name)
                elif each.is_list:
                    names.append(f"{node}/{each.name}_{at - span.start}")
                else:
                    names.append(f"{node}/{each.name}")
        return names

    def _checked_name(self, name: str) -> str:
        if not isinstance(name, str):
            raise InvalidTypeError(f"{self.op}: argument 'name' must be a string, not {type(name).__name__}")
        if not _is_node_name(name):
            raise InvalidArgumentError(
                f"{self.op}: argument 'name' must start with a letter, digit or dot and go on with those or "
                f"any of _-/>, not {name!r}"
            )
        return name

    def _checked_inputs(self, given: Any) -> list[str]:
        is_list = isinstance(given, list | tuple)
        inputs = [each.name if type(each) is TensorRef else each for each in given] if is_list else []
        if not is_list or not all(map(_is_text, inputs)):
            raise InvalidTypeError(f"{self.op}: inputs must be a list of names or TensorRefs")
        count = len(self.input_tensors)
        if len(inputs) < count or any(
            name.startswith("^") != (at >= count) for at, name in enumerate(inputs)
        ):
            raise InvalidArgumentError(
                f"{self.op}: inputs must be {count} names, and then only control inputs"
            )
        return inputs

    def __repr__(self) -> str:
        return f"<BoundCall {self.name!r}: {self.op}({', '.join(dtype.name for dtype in self.input_dtypes)})>"


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.isprintable()
