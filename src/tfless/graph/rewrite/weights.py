"""A checkpoint's tensors as the values of constants. Large ones stay there until the graph is written."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfless import dtypes, ops
from tfless.dtypes import DType
from tfless.errors import InvalidArgumentError, UnimplementedError
from tfless.formats.graphdef.outline import LARGE_FIELD_BYTES
from tfless.graph import model as models
from tfless.graph.rewrite.handles import handle_of
from tfless.graph.rewrite.restored import Saved
from tfless.proto.deferred import Chunk, DeferredTensors, reference
from tfless.proto.schema import Message
from tfless.proto.tensor import from_array
from tfless.proto.wire import bytes_header
from tfless.proto.writing import require_loadable
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.chunks import cut
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Region, Shape, whole

_CONTENT = 4  # In TensorProto.


class _Value(NamedTuple):
    saved: Saved
    dtype: DType
    shape: Shape
    nbytes: int

    def without_content(self) -> Message:
        shape = ops.TensorShape(self.shape).as_proto()
        return ops.TensorProto(dtype=self.dtype.enum, tensor_shape=shape)

    def header(self) -> bytes:
        """What comes before the elements in the serialized TensorProto."""
        return bytes(self.without_content().SerializeToString()) + bytes_header(_CONTENT, self.nbytes)


class Weights(DeferredTensors):
    """`graph` has the large constants that the graph had already."""

    def __init__(self, checkpoint: TensorFile, graph: DeferredTensors | None) -> None:
        self.checkpoint = checkpoint
        self._graph = graph
        self._deferred: dict[str, _Value] = {}

    def tensors(self, variables: Sequence[Message], saved: Sequence[Saved]) -> list[Message]:
        """A TensorProto for each variable's node."""
        values = list(map(self._checked, variables, saved))
        total = sum(value.nbytes for value in values)
        require_loadable(total)
        tensors = []
        wanted_now = []
        for value in values:
            tensor = value.without_content()
            tensors.append(tensor)
            if total <= models.IN_MEMORY_BYTES or value.nbytes < LARGE_FIELD_BYTES or value.dtype.is_object:
                wanted_now.append((value, tensor))
            else:
                key = f"variable{len(self._deferred)}"
                self._deferred[key] = value
                tensor.tensor_content = reference(key)
        arrays = self.checkpoint.read([(value.saved.key, value.saved.region) for value, _ in wanted_now])
        for (value, tensor), array in zip(wanted_now, arrays, strict=True):
            tensor.CopyFrom(from_array(array, value.dtype))
        return tensors

    def size(self, key: str) -> int:
        if key not in self._deferred:
            assert self._graph is not None
            return self._graph.size(key)
        return len(self._deferred[key].header()) + self._deferred[key].nbytes

    def chunks(self, key: str) -> Iterator[Chunk]:
        if key not in self._deferred:
            assert self._graph is not None
            yield from self._graph.chunks(key)
            return
        value = self._deferred[key]
        yield value.header()
        checks = PendingChecks()
        for part in self._parts(value):
            (array,) = self.checkpoint.read([part], checks)
            little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
            yield little_endian.ravel().view("u1").data
        checks.settle()

    def close(self) -> None:
        self.checkpoint.release()
        if self._graph is not None:
            self._graph.close()

    def _parts(self, value: _Value) -> Iterator[Part]:
        key, region = value.saved.key, value.saved.region
        most = self.checkpoint.tuning.task
        if value.nbytes <= most or not self.checkpoint.is_splittable(key):
            yield key, region
            return
        for inner in cut(value.shape, most // value.dtype.size):
            yield key, _within(region or whole(value.shape), inner)

    def _checked(self, variable: Message, saved: Saved) -> _Value:
        spec = self.checkpoint.spec(saved.key)
        dtype = handle_of(variable).dtype
        if dtype.is_object and dtype is not dtypes.STRING:
            raise UnimplementedError(
                f"the variable {variable.name!r} is a {dtype.name}, which no constant can be."
            )
        shape, nbytes = spec.shape, spec.nbytes
        fits = True
        if saved.region is not None:
            fits = saved.whole_shape == shape and _is_inside(saved.region, shape)
            shape = tuple(max(axis.stop - axis.start, 0) for axis in saved.region)
            nbytes = math.prod(shape) * dtype.size
        declared = _declared_shape(variable)
        if spec.dtype is not dtype or not fits or not declared.is_compatible_with(shape):
            wanted = declared if saved.whole_shape is None else ops.TensorShape(saved.whole_shape)
            raise InvalidArgumentError(
                f"it is {spec.dtype.name} of shape {spec.shape}, but the graph's variable {variable.name!r} "
                f"takes {dtype.name} of shape {wanted}. Give the checkpoint that was saved with this graph.",
                path=self.checkpoint.path,
                tensor=saved.key,
            )
        return _Value(saved, dtype, shape, nbytes)


def _declared_shape(variable: Message) -> ops.TensorShape:
    shape = variable.attr.get("shape")
    # The first Variable op wrote an unknown shape as it did a scalar's.
    if shape is None or (variable.op == "Variable" and not shape.shape.dim):
        return ops.TensorShape(None)
    return ops.TensorShape.from_proto(shape.shape)


def _is_inside(region: Region, shape: Shape) -> bool:
    if len(region) != len(shape):
        return False
    return all(0 <= axis.start <= axis.stop <= size for axis, size in zip(region, shape, strict=True))


def _within(outer: Region, inner: Region) -> Region:
    return tuple(axis[part.start : part.stop] for axis, part in zip(outer, inner, strict=True))
