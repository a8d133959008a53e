"""The constants that choose what a graph does: flags, rates and the like."""

from __future__ import annotations

from typing import Any

from tfless.errors import Error
from tfless.proto.schema import Message
from tfless.proto.tensor import dtype_and_shape, to_array


def scalar_of(node: Message | None) -> Any:
    """The value of a Const node of one number or boolean, as a NumPy scalar. None for any other node."""
    if node is None or node.op != "Const" or "value" not in node.attr:
        return None
    tensor = node.attr["value"].tensor
    try:
        dtype, shape = dtype_and_shape(tensor)
        return None if shape or dtype.name == "string" else to_array(tensor)[()]
    except Error:  # Such as a variant's.
        return None
