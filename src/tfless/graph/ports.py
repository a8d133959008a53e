"""How many tensors each argument of an op stands for at one node, and of which dtypes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

from tfless import dtypes
from tfless.proto.schema import Message


class Port(NamedTuple):
    """`types` has a DataType for each tensor, or one for all: a file can claim any `size`."""

    name: str
    size: int
    types: tuple[int, ...]
    is_list: bool

    def type_at(self, index: int) -> int:
        return self.types[index if len(self.types) > 1 else 0]


Ports = tuple[Port, ...]


def resolve_ports(args: Iterable[Message], values: Mapping[str, Message]) -> Ports | None:
    """The Ports of an OpDef's inputs or outputs; None if an attribute that they depend on has no value."""
    ports = []
    for arg in args:
        needed = {"list": arg.type_list_attr, "type": arg.type_attr, "i": arg.number_attr}
        for field, name in needed.items():
            if name and (name not in values or (values[name].WhichOneof("value") or "list") != field):
                return None
        if arg.type_list_attr:
            types = tuple(values[arg.type_list_attr].list.type)
        else:
            types = (values[arg.type_attr].type if arg.type_attr else arg.type,)
        if arg.is_ref:
            types = tuple(number + dtypes.REF_OFFSET for number in types)
        size = max(values[arg.number_attr].i, 0) if arg.number_attr else len(types)
        ports.append(Port(arg.name, size, types, bool(arg.number_attr or arg.type_list_attr)))
    return tuple(ports)


class PortIndex:
    """Finds a tensor's DataType quickly, even among a function's thousands of arguments."""

    def __init__(self, ports: Ports) -> None:
        self._ports = ports
        self._by_name = {port.name: port for port in ports}
        *self._starts, self.size = accumulate((port.size for port in ports), initial=0)

    def type_at(self, index: int, name: str | None = None) -> int | None:
        """`index` counts through all ports, or within the one called `name`. None if it is past the end."""
        if name is not None:
            port = self._by_name.get(name)
            return None if port is None or index >= port.size else port.type_at(index)
        if index >= self.size:
            return None
        position = bisect_right(self._starts, index) - 1
        return self._ports[position].type_at(index - self._starts[position])


def type_name(number: int) -> str:
    return dtypes.BY_ENUM[number].name if number in dtypes.BY_ENUM else f"DataType({number})"
