"""A graph's `Const` nodes as a TensorFile. One in a function's body is called `node@function`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from tfless.dtypes import DType
from tfless.errors import DataLossError, Error, InvalidArgumentError, MissingFileError, ResourceExhaustedError
from tfless.formats.graphdef.file import VARIABLE_OPS, GraphFile, bodies, read_in_parts
from tfless.formats.graphdef.outline import Outline
from tfless.proto.schema import Message, parse
from tfless.proto.tensor import MAX_EXPANSION_BYTES, VALUE_FIELDS, dtype_and_shape, stored_values, to_array
from tfless.proto.wire import BYTES, Field, Scanner
from tfless.storage.source import BytesSource, Source
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.file import Part
from tfless.tensors.pieces import Array, Decoder, Piece, Shape, Spec, make_spec
from tfless.tensors.scales import Quantization
from tfless.tensors.stored import StoredFile

if TYPE_CHECKING:
    from tfless.formats.graphdef.quantized import Reading

_LAST_HEADER_FIELD, _CONTENT = 3, 4  # In TensorProto.
# No stored value is narrower than a byte or wider than this, so any more bytes come from repeating one.
_WIDEST_VALUE = 8


class _Constant(NamedTuple):
    spec: Spec | Error
    stored: Source  # Its TensorProto.


class Constants(StoredFile):
    format = "graph's constants"

    def __init__(self, source: Source, verify: bool, force: bool) -> None:
        super().__init__(source.name, source, verify)
        # No message is kept, so memory follows the constants and not the nodes. A fault waits for its reader.
        self._stored: dict[str, _Constant] = {}
        for part in read_in_parts(source):
            for function, nodes in bodies(part.main_graph().graph_def):
                suffix = f"@{function.signature.name}" if function else ""
                for node in nodes:
                    if node.op in ("Const", "HostConst"):
                        self._add(node.name + suffix, node, part)
                    elif node.op in VARIABLE_OPS and not force:
                        raise _has_variables(part, node.name + suffix).about(path=self.path)
        if not force:
            self.format = "frozen graph"

    def _add(self, name: str, node: Message, file: GraphFile) -> None:
        value = node.attr.get("value")
        if value is not None and value.HasField("placeholder"):  # The function's caller gives it.
            return
        if name in self._stored or value is None or not value.HasField("tensor"):
            reason = "two constants have this name" if name in self._stored else "the constant has no value"
            raise DataLossError(f"{reason}, so the graph is damaged.", path=self.path, tensor=name)
        tensor = value.tensor
        in_place = file.outline.stored(tensor) if isinstance(file.outline, Outline) else None
        stored = in_place or BytesSource(tensor.SerializeToString(), self.path)
        try:
            self._stored[name] = _Constant(make_spec(*dtype_and_shape(tensor), stored.size), stored)
        except Error as error:
            self._stored[name] = _Constant(error.about(path=self.path, tensor=name), stored)

    def quantization(self, name: str) -> Quantization | None:
        if not self.spec(name).dtype.is_quantized:
            return None
        from tfless.formats.graphdef.quantized import quantization_of

        return quantization_of(self, name, self._readings.get(name, set()))

    @cached_property
    def _readings(self) -> Mapping[str, set[Reading]]:
        from tfless.formats.graphdef.quantized import find_readings

        self._require_open()
        return find_readings(self.sources[0])

    def _names(self) -> Iterable[str]:
        return self._stored

    def _find(self, name: str) -> Spec | None:
        if name not in self._stored:
            return None
        spec = self._stored[name].spec
        if isinstance(spec, Error):
            raise spec
        return spec

    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        stored = self._stored[name].stored
        if raw := _raw_values(stored, spec):
            return [Piece(stored, raw.start, spec.nbytes)]
        return [Piece(stored, 0, stored.size, decoder=_WHOLE_PROTO)]

    def _read(self, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]:
        repeated = {name: self._repeated_bytes(name) for name, _ in parts}
        if (total := sum(repeated.values())) > MAX_EXPANSION_BYTES:
            raise ResourceExhaustedError(
                f"filling shapes by repeating one stored value would take {total:,} bytes, past the limit of "
                f"{MAX_EXPANSION_BYTES:,} for one read. Leave this constant out, or read fewer at a time.",
                path=self.path,
                tensor=max(repeated, key=repeated.__getitem__),
            )
        return super()._read(parts, checks, threaded)

    def _repeated_bytes(self, name: str) -> int:
        dtype, shape, _ = self.spec(name)
        return max(0, math.prod(shape) * (dtype.size or 8) - self._stored[name].stored.size * _WIDEST_VALUE)


class _WholeProto(Decoder):
    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        return to_array(self._parse(stored, dtype, shape))

    def check(self, stored: Source, dtype: DType, shape: Shape) -> None:
        stored_values(self._parse(stored, dtype, shape), dtype, math.prod(shape))

    def _parse(self, stored: Source, dtype: DType, shape: Shape) -> Message:
        tensor = parse("tensor", "TensorProto", stored.read(0, stored.size))
        if dtype_and_shape(tensor) != (dtype, shape):
            raise DataLossError("the constant states two dtypes or shapes, so the graph is damaged.")
        return tensor


_WHOLE_PROTO = _WholeProto()


def _raw_values(stored: Source, spec: Spec) -> Field | None:
    """The field of a TensorProto whose bytes are exactly the array's, if there is one."""
    if spec.dtype.is_object or spec.dtype.is_bool or not 0 < spec.nbytes < stored.size:
        return None
    values = (field for field in Scanner(stored).fields() if field.number > _LAST_HEADER_FIELD)
    field = next(values, None)
    if field is None or field.wire_type != BYTES or field.end - field.start != spec.nbytes or any(values):
        return None
    packed = VALUE_FIELDS[spec.dtype]
    is_raw = field.number == _CONTENT or (field.number == packed.number and packed.encoding == "raw")
    return field if is_raw else None


def _has_variables(file: GraphFile, example: str) -> Error:
    anyway = "For the graph's constants alone, use --constants (in Python, constants=True)."
    reason = f"the graph has variables, such as {example!r}, so its constants are not its weights."
    if file.kind == "SavedModel":
        return MissingFileError(
            f"{reason} Those should be in variables/variables.index and variables/variables.data-* beside "
            f"this file; if they are missing, copy the model's whole folder again. {anyway}"
        )
    return InvalidArgumentError(
        f"{reason} Those are in the checkpoint that was saved with it: open the .index file or prefix, such "
        f"as model.ckpt-1000. {anyway}"
    )
