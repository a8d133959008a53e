"""What a model holds, as far as listing it needs: its constants, their names, and which ops it has."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfless import dtypes
from tfless.errors import Error, UnimplementedError
from tfless.formats.tflite import schema
from tfless.formats.tflite.flatbuffer import Flatbuffer, damaged
from tfless.storage.source import Source
from tfless.tensors.pieces import Spec, make_spec

# Tensors are listed this many at a time: enough to overlap requests, few enough to keep little of the file.
_BATCH = 512


class Constant(NamedTuple):
    subgraph: int
    number: int  # Among the subgraph's tensors.
    tensor: schema.Tensor
    spec: Spec | Error  # A fault waits for whoever asks for this tensor.
    offset: int  # Of its bytes, unless they are in another file.
    size: int


class OpCode(NamedTuple):
    name: str
    version: int
    is_custom: bool


class Contents:
    """Reading this checks the first and the last of what any writer stores, so a cut file is noticed."""

    def __init__(self, source: Source) -> None:
        reader = Flatbuffer(source)
        self.size = reader.size
        self.model = reader.root(schema.Model)
        if self.model.version != schema.VERSION:
            raise UnimplementedError(
                f"the model has schema version {self.model.version}, and only {schema.VERSION} is known. If "
                "LiteRT does not load it either, it is damaged."
            )
        self.op_codes = [
            _op_code(reader, code) for code in reader.tables(schema.OperatorCode, self.model.operator_codes)
        ]
        self.subgraphs = reader.tables(schema.SubGraph, self.model.subgraphs)
        if not self.subgraphs:
            raise damaged("it has no subgraph")
        self.buffers = reader.links(self.model.buffers)
        self.tensors = [reader.links(subgraph.tensors) for subgraph in self.subgraphs]
        self._specs: dict[tuple[int, bytes], Spec] = {}
        found: list[tuple[str, Constant]] = []
        for subgraph, positions in enumerate(self.tensors):
            for first in range(0, len(positions), _BATCH):
                found += self._constants(reader, subgraph, first, positions[first : first + _BATCH])
                reader.forget()
        self.constants = _named(found)

    def extent(self, reader: Flatbuffer, buffer: int) -> tuple[int, int]:
        """The offset and size of a buffer's bytes. Buffer 0 is always empty."""
        if not buffer:
            return 0, 0
        if buffer >= len(self.buffers):
            raise damaged(f"it uses buffer {buffer:,}, and has only {len(self.buffers):,}")
        data, offset, size = reader.table(schema.Buffer, self.buffers[buffer])
        if offset > 1:
            return offset, size
        return data + 4, reader.count(data)

    def _constants(
        self, reader: Flatbuffer, subgraph: int, first: int, positions: Sequence[int]
    ) -> Iterator[tuple[str, Constant]]:
        tensors = reader.tables_at(schema.Tensor, positions)
        reader.expect(self.buffers[tensor.buffer] for tensor in tensors if tensor.buffer < len(self.buffers))
        reader.expect(tensor.name for tensor in tensors)
        for number, tensor in enumerate(tensors, first):
            offset, size = self.extent(reader, tensor.buffer)
            if not size and not tensor.external_buffer:
                continue
            key = tensor.type, reader.data(tensor.shape, 4)
            spec = self._specs.get(key) or self._spec(key, size)
            yield reader.text(tensor.name), Constant(subgraph, number, tensor, spec, offset, size)

    def _spec(self, key: tuple[int, bytes], size: int) -> Spec | Error:
        code, dims = key
        name = schema.TENSOR_TYPES.get(code)
        if name is None or name in ("resource", "variant"):
            return UnimplementedError(f"tfless cannot read a constant of type {name or code}. Leave it out.")
        try:
            spec = make_spec(dtypes.BY_NAME[name], struct.unpack(f"<{len(dims) // 4}i", dims), size)
        except Error as error:
            return error
        if not spec.dtype.is_object:
            self._specs[key] = spec
        return spec


def _op_code(reader: Flatbuffer, code: schema.OperatorCode) -> OpCode:
    number = max(code.deprecated_builtin_code, code.builtin_code)
    name = schema.BUILTIN_OPERATORS.get(number, f"BUILTIN_{number}")
    if name == "CUSTOM":
        return OpCode(reader.text(code.custom_code) or name, code.version, is_custom=True)
    return OpCode(name, code.version, is_custom=False)


def _named(found: Sequence[tuple[str, Constant]]) -> dict[str, Constant]:
    """The first constant of each name keeps it. Others, and those with none, get their place in the model."""
    constants: dict[str, Constant] = {}
    others = []
    for name, constant in found:
        if name and name not in constants:
            constants[name] = constant
        else:
            others.append((name, constant))
    for name, constant in others:
        key = f"{name or 'tensor'}@{constant.subgraph}.{constant.number}"
        while key in constants:
            key += "_"
        constants[key] = constant
    return constants
