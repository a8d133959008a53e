"""A model's constants as a TensorFile."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from tfless.errors import Error, ResourceExhaustedError, UnimplementedError
from tfless.formats.beside import file_beside
from tfless.formats.tflite import schema
from tfless.formats.tflite.contents import Constant, Contents
from tfless.formats.tflite.flatbuffer import Flatbuffer, damaged, past_end, structure_of
from tfless.formats.tflite.operators import ACCELERATORS, Operators
from tfless.formats.tflite.roles import bookkeeping, weight_name
from tfless.storage.location import Location
from tfless.storage.source import Source
from tfless.tensors.file import Description
from tfless.tensors.pieces import BIG_ENDIAN_HOST, Array, Piece, SimplePiece, Spec
from tfless.tensors.roles import Roles
from tfless.tensors.stored import StoredFile

if TYPE_CHECKING:
    from tfless.tensors.layers import Layer
    from tfless.tensors.scales import Quantization

# The dense size of all of a model's sparse tensors, over the size of its file.
MAX_SPARSE_EXPANSION = 1000
FREE_SPARSE_BYTES = 64 << 20
_ENCODED_TYPES = frozenset(("string", *schema.PACKED_BITS))


class _Stored(NamedTuple):
    source: Source
    offset: int
    size: int


class LiteFile(StoredFile):
    format = "TensorFlow Lite model"

    def __init__(self, location: Location, verify: bool) -> None:
        self._source = location.open()
        self._structure = structure_of(self._source)
        super().__init__(self._source.name, self._source, verify)
        try:
            with self._explained():
                self._contents = Contents(self._structure)
                self._constants = self._contents.constants
                self._external = self._external_buffers(location)
                may_be_compiled = any(code.name in ACCELERATORS for code in self._contents.op_codes)
                self._accelerator = self._operators.accelerator if may_be_compiled else None
        except BaseException:
            self.close()
            raise
        if self._accelerator:
            self.format += f" compiled for {self._accelerator}"

    @cached_property
    def roles(self) -> Roles:
        try:
            with self._explained():
                keys = bookkeeping(Flatbuffer(self._structure), self._contents, self._operators)
        except Error:  # `survey` reports it. In doubt, a tensor is a weight.
            keys = set()
        return Roles(dict.fromkeys(sorted(keys), "bookkeeping"), {})

    def origin(self, name: str) -> str:
        try:
            uses = self._operators.uses.get(name)
        except Error:
            return ""
        return f"{uses[0].op.code.name} {weight_name(uses[0])}" if uses else ""

    def quantization(self, name: str) -> Quantization | None:
        spec, constant = self.spec(name), self._constants[name]
        # Training leaves ranges on float tensors too, and they change nothing.
        is_narrow_float = spec.dtype.is_floating and spec.dtype.size == 1
        if not constant.quantization or not (spec.dtype.is_integer or is_narrow_float):
            return None
        from tfless.formats.tflite.scales import read_quantization

        with self._explained(name):
            reader, read_constant = (
                Flatbuffer(self._structure),
                partial(self._read_numbers, constant.subgraph),
            )
            return read_quantization(reader, constant.quantization, spec.shape, read_constant)

    def is_widened_to_run(self, name: str) -> bool:
        return name in self._operators.dequantized

    def layers(self) -> Sequence[Layer]:
        from tfless.formats.tflite.layers import read_layers

        with self._explained():
            return read_layers(Flatbuffer(self._structure), self._contents, self._operators, self.roles)

    def describe(self) -> Description:
        from tfless.formats.tflite.description import describe

        with self._explained():
            return describe(self._structure, self._contents, self._operators, self.notes())

    def notes(self) -> list[str]:
        if not self._accelerator:
            return []
        return [
            f"The model is compiled for {self._accelerator}, and the weights of the compiled part "
            "are in the accelerator's own form, which tfless cannot read. Use the .tflite file that it was "
            "compiled from."
        ]

    def intact_specs(self) -> tuple[Mapping[str, Spec], list[Error]]:
        if self._accelerator and not self._constants:  # It is sound, so `survey` has nothing to say.
            return {}, [self._no_weights()]
        return super().intact_specs()

    def survey(self) -> tuple[Iterable[str], list[Error]]:
        problems: dict[str, Error] = {}
        checks: list[Callable[[], object]] = [self.describe, self.layers]
        checks += [partial(self.quantization, name) for name in self._constants if self._is_intact(name)]
        for check in checks:
            try:
                check()
            except Error as error:
                # An unknown scheme is not damage.
                if error.tensor is None or not isinstance(error, UnimplementedError):
                    problems[str(error)] = error
        return sorted(self._constants), list(problems.values())

    def close(self) -> None:
        super().close()
        self._structure.discard()

    def _names(self) -> Iterable[str]:
        if self._accelerator and not self._constants:
            raise self._no_weights()
        return self._constants

    def _no_weights(self) -> Error:
        return UnimplementedError(f"it has no weights to read. {self.notes()[0]}", path=self.path)

    def _find(self, name: str) -> Spec | None:
        constant = self._constants.get(name)
        if constant is None:
            return None
        spec = constant.spec
        if isinstance(spec, Error):
            raise type(spec)(spec.reason, path=self.path, tensor=name)
        # Nearly every constant passes this one test.
        if constant.size < spec.nbytes or constant.offset + constant.size > self._contents.size:
            with self._explained(name):
                self._require_bytes(constant, spec)
        return spec

    def _is_intact(self, name: str) -> bool:
        try:
            return name in self
        except Error:
            return False

    def _require_bytes(self, constant: Constant, spec: Spec) -> None:
        source, offset, size = self._stored(constant)
        if offset + size > source.size:
            raise past_end(source.size, offset + size).about(path=source.name)
        if constant.sparsity:
            if self._sparse_bytes > max(FREE_SPARSE_BYTES, MAX_SPARSE_EXPANSION * self._contents.size):
                raise ResourceExhaustedError(
                    f"the model's sparse tensors would take {self._sparse_bytes:,} bytes as dense arrays, "
                    f"past the limit of {MAX_SPARSE_EXPANSION:,} times the file's size, so it may be damaged."
                )
        elif size < _dense_size(spec):
            raise damaged(
                f"the tensor has {size:,} bytes, and its dtype and shape take {_dense_size(spec):,}"
            )

    def simple_piece(self, name: str) -> SimplePiece | None:
        constant = self._constants.get(name)
        if constant is None or constant.sparsity or BIG_ENDIAN_HOST:
            return None
        spec = constant.spec
        if isinstance(spec, Error) or spec.dtype.name in _ENCODED_TYPES:
            return None
        if not 0 < spec.nbytes <= constant.size <= self._contents.size - constant.offset:
            return None
        return self._source, constant.offset, None, spec

    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        constant = self._constants[name]
        source, offset, size = self._stored(constant)
        is_packed = spec.dtype.name in schema.PACKED_BITS
        if not (constant.sparsity or is_packed or spec.dtype.is_object):
            return (Piece(source, offset, spec.nbytes),)
        from tfless.formats.tflite.decoders import Packed, Sparse, Strings

        if constant.sparsity:
            if is_packed or spec.dtype.is_object:
                raise UnimplementedError(
                    f"tfless cannot read a sparse {spec.dtype.name} tensor. Leave it out."
                )
            return (Piece(source, offset, size, decoder=Sparse(self._structure, constant.sparsity)),)
        if is_packed:
            return (Piece(source, offset, _dense_size(spec), decoder=Packed()),)
        return (Piece(source, offset, size, decoder=Strings()),)

    def _stored(self, constant: Constant) -> _Stored:
        if constant.size:
            return _Stored(self._source, constant.offset, constant.size)
        stored = self._external.get(constant.external_buffer)
        if stored is None:
            raise damaged("the tensor is in an external buffer that the model does not list")
        if isinstance(stored, Error):
            raise type(stored)(stored.reason)
        return stored

    def _external_buffers(self, location: Location) -> dict[int, _Stored | Error]:
        """The buffers that are in other files, by id."""
        reader, model = Flatbuffer(self._structure), self._contents.model
        groups = reader.tables(schema.ExternalBufferGroup, model.external_buffer_groups)
        paths = [reader.text(group.name) for group in groups]
        files = {path: self.add_source(file_beside(location, path).open()) for path in dict.fromkeys(paths)}
        buffers: dict[int, _Stored | Error] = {}
        for buffer in reader.tables(schema.ExternalBuffer, model.external_buffers):
            if buffer.group >= len(paths):
                raise damaged("an external buffer is in a file that the model does not list")
            if packing := reader.text(buffer.packing):
                buffers[buffer.id] = UnimplementedError(f"tfless cannot read the packing {packing!r}.")
            else:
                buffers[buffer.id] = _Stored(files[paths[buffer.group]], buffer.offset, buffer.length)
        return buffers

    def _read_numbers(self, subgraph: int, number: int) -> Array:
        name = self._operators.keys[subgraph].get(number)
        if name is None or not (self.spec(name).dtype.is_floating or self.spec(name).dtype.is_integer):
            raise damaged("the tensor's scales are not a constant of real numbers")
        return self[name]

    @cached_property
    def _sparse_bytes(self) -> int:
        specs = (constant.spec for constant in self._constants.values() if constant.sparsity)
        return sum(spec.nbytes for spec in specs if isinstance(spec, Spec))

    @property
    def _operators(self) -> Operators:
        if isinstance(self._operators_or_fault, Error):
            raise type(self._operators_or_fault)(self._operators_or_fault.reason, path=self.path)
        return self._operators_or_fault

    @cached_property
    def _operators_or_fault(self) -> Operators | Error:
        """A fault is kept, or each tensor's `origin` would read up to it again."""
        try:
            with self._explained():
                return Operators(self._structure, self._contents)
        except Error as error:
            return error

    @contextmanager
    def _explained(self, tensor: str | None = None) -> Iterator[None]:
        """For reading the structure. That may be asked for after `close`, and must leave nothing open."""
        try:
            yield
        except Error as error:
            raise error.about(path=self.path, tensor=tensor) from None
        finally:
            if self.closed:
                self.close()


def _dense_size(spec: Spec) -> int:
    bits = schema.PACKED_BITS.get(spec.dtype.name)
    return spec.nbytes if bits is None else (math.prod(spec.shape) * bits + 7) // 8
