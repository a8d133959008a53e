"""What a model holds, as far as listing it needs: its constants, their names, and which ops it has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tfless import dtypes
from tfless.errors import Error, UnimplementedError
from tfless.formats.tflite import schema
from tfless.formats.tflite.flatbuffer import Columns, Flatbuffer, as_integers, as_text, damaged
from tfless.storage.source import Source
from tfless.tensors.pieces import Spec, make_spec


class Constant(NamedTuple):
    subgraph: int
    number: int  # Among the subgraph's tensors.
    spec: Spec | Error  # A fault waits for whoever asks for this tensor.
    offset: int  # Of its bytes, unless they are in another file.
    size: int
    quantization: int  # The position of a table, as is `sparsity`; 0 if it has none.
    sparsity: int
    external_buffer: int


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
        names: list[str] = []
        constants: list[Constant] = []
        for subgraph, positions in enumerate(self.tensors):
            first = 0
            for tensors in reader.batches(schema.Tensor, positions):
                batch_names, batch = self._constants(reader, subgraph, first, tensors)
                names += batch_names
                constants += batch
                first += len(tensors)
        self.constants = _named(names, constants)

    def extents(self, reader: Flatbuffer, buffers: Sequence[int]) -> dict[int, tuple[int, int]]:
        """The offset and size of those of these buffers that have bytes. Buffer 0 never has."""
        buffers = list(filter(None, buffers))
        if buffers and max(buffers) >= len(self.buffers):
            raise damaged(f"it uses buffer {max(buffers):,}, and has only {len(self.buffers):,}")
        tables = reader.columns(schema.Buffer, [self.buffers[number] for number in buffers])
        vectors = tables["data"]
        found = {}
        for number, vector, count, offset, size in zip(
            buffers, vectors, reader.counts(vectors), tables["offset"], tables["size"], strict=True
        ):
            if offset > 1 and size:
                found[number] = offset, size
            elif count:
                found[number] = vector + 4, count
        return found

    def _constants(
        self, reader: Flatbuffer, subgraph: int, first: int, tensors: Columns
    ) -> tuple[Iterable[str], list[Constant]]:
        buffers, external = tensors["buffer"], tensors["external_buffer"]
        extents = self.extents(reader, buffers)
        indexes = [index for index, buffer in enumerate(buffers) if buffer in extents or external[index]]
        chosen = tensors.only(indexes)
        keys = zip(chosen["type"], reader.data_of(chosen["shape"], 4), strict=True)
        constants = []
        for index, key, quantization, sparsity in zip(
            indexes, keys, chosen["quantization"], chosen["sparsity"], strict=True
        ):
            offset, size = extents.get(buffers[index], (0, 0))
            spec = self._specs.get(key) or self._spec(key, size)
            constants.append(
                Constant(subgraph, first + index, spec, offset, size, quantization, sparsity, external[index])
            )
        return map(as_text, reader.data_of(chosen["name"])), constants

    def _spec(self, key: tuple[int, bytes], size: int) -> Spec | Error:
        code, dims = key
        name = schema.TENSOR_TYPES.get(code)
        if name is None or name in ("resource", "variant"):
            return UnimplementedError(f"tfless cannot read a constant of type {name or code}. Leave it out.")
        try:
            spec = make_spec(dtypes.BY_NAME[name], as_integers(dims), size)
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


def _named(names: Sequence[str], found: Sequence[Constant]) -> dict[str, Constant]:
    """The first constant of each name keeps it. Others, and those with none, get their place in the model."""
    constants: dict[str, Constant] = {}
    others = []
    for name, constant in zip(names, found, strict=True):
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
