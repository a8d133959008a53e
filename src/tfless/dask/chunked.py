"""Tensors as Dask arrays whose chunks follow the stored layout."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from tfless import errors
from tfless.api import Openable, opened
from tfless.dask.pickling import Packed, dump, load, new_key, pack
from tfless.formats.base import Options
from tfless.storage.paths import StorageOptions
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.derived import DerivedFile
from tfless.tensors.file import TensorFile
from tfless.tensors.lazy import LazyTensor
from tfless.tensors.pieces import Array, Piece, Region, Shape, whole
from tfless.tensors.stored import StoredFile

_OBJECT_BYTES = 8  # What a string takes in an array: a pointer.


def array(
    source: Openable | LazyTensor,
    name: str | None = None,
    *,
    chunk_size: int | None = None,
    verify: bool = True,
    constants: bool = False,
    padding: bool = False,
    dequantize: bool = False,
    storage_options: StorageOptions = None,
) -> Any:
    """A tensor as a `dask.array.Array`, each of whose chunks lies within one stored piece.

    A chunk is computed only once its piece has passed its checksum. For a piece of several chunks, that
    takes one pass over it, shared between the workers. The options after `chunk_size` are those of `open`.

    Args:
        source: Anything that `open` takes or returns, or a LazyTensor.
        name: The tensor, unless `source` is a LazyTensor.
        chunk_size: The most bytes in a chunk; by default, Dask's `array.chunk-size`.
    """
    if isinstance(source, LazyTensor):
        name, source = source.name, source.file
    if name is None:
        raise errors.InvalidTypeError("give the tensor's name, or use `arrays` for all of them.")
    with opened(source, Options(verify, constants, padding, dequantize), storage_options) as file:
        return arrays(file, [name], chunk_size=chunk_size)[name]


def arrays(
    source: Openable,
    names: Iterable[str] | None = None,
    *,
    chunk_size: int | None = None,
    verify: bool = True,
    constants: bool = False,
    padding: bool = False,
    dequantize: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """The same for each tensor in `names`, by default all. A worker opens the file once for all of them."""
    import dask

    if chunk_size is None:
        chunk_size = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    if not isinstance(chunk_size, int) or chunk_size < 1:
        raise errors.InvalidArgumentError("chunk_size is a positive number of bytes.")
    if isinstance(names, str):
        names = [names]
    with opened(source, Options(verify, constants, padding, dequantize), storage_options) as file:
        if names is None:
            names = file.names
        shared = _SharedFile(new_key("file"), Packed(pack(file).data))
        return {name: _as_array(file, name, chunk_size, shared) for name in names}


class _SharedFile(NamedTuple):
    """The entry of Dask's graph that every chunk of one file depends on."""

    key: str
    packed: Packed


class _Layout(NamedTuple):
    boxes: list[Region]  # One for each stored piece.
    order: Shape  # The axes from slowest to fastest.
    is_checked: bool


def _as_array(file: TensorFile, name: str, chunk_size: int, shared: _SharedFile) -> Any:
    from dask.array import Array as DaskArray

    spec = file.spec(name)
    layout = _stored_layout(file, name)
    most_elements = math.prod(spec.shape)
    if file.is_splittable(name):
        most_elements = max(1, chunk_size // (spec.dtype.size or _OBJECT_BYTES))
    cuts = _cuts(spec.shape, layout.boxes, layout.order, most_elements)
    key, scan_key, check_key = new_key("read"), new_key("checksum"), new_key("check")
    graph: dict[Any, Any] = {shared.key: shared.packed}
    for number, box in enumerate(layout.boxes):
        chunks = _chunks_in(box, cuts)
        if len(chunks) == 1 or not layout.is_checked:  # A piece that is read whole is checked on the way.
            for index, region in chunks.items():
                graph[key, *index] = (partial(_read, name, region), shared.key)
            continue
        graph[check_key, number] = (_settle, shared.key, [(scan_key, *index) for index in chunks])
        for index, region in chunks.items():
            graph[scan_key, *index] = (partial(_scan, name, region), shared.key)
            graph[key, *index] = (partial(_read_checked, name, region), shared.key, (check_key, number))
    lengths = tuple(tuple(stop - start for start, stop in pairwise(at)) for at in cuts)
    return DaskArray(graph, key, lengths, meta=np.empty((0,) * len(spec.shape), spec.dtype.numpy))


def _chunks_in(box: Region, cuts: list[list[int]]) -> dict[tuple[int, ...], Region]:
    """The region of each chunk in a piece, by the chunk's index."""
    numbers = []
    for boundaries, axis in zip(cuts, box, strict=True):
        first = bisect_left(boundaries, axis.start)
        stop = bisect_left(boundaries, axis.stop)
        numbers.append(range(first, max(stop, first + 1)))  # An empty axis has one chunk.
    return {
        index: tuple(range(at[number], at[number + 1]) for at, number in zip(cuts, index, strict=True))
        for index in product(*numbers)
    }


def _stored_layout(file: TensorFile, name: str) -> _Layout:
    while isinstance(file, DerivedFile) and (source := file.laid_out_as(name)):
        file, name = source
    shape = file.spec(name).shape
    c_order = tuple(range(len(shape)))
    if not isinstance(file, StoredFile) or 0 in shape:
        return _Layout([whole(shape)], c_order, is_checked=True)
    _, pieces = file.layout(name)
    boxes = [_box_of(piece, shape) for piece in pieces]
    is_checked = file.verifies and any(piece.crc is not None for piece in pieces)
    return _Layout([box for box in boxes if all(box)], pieces[0].order or c_order, is_checked)


def _box_of(piece: Piece, shape: Shape) -> Region:
    """Without the padding that reaches past `shape`."""
    starts = piece.start or (0,) * len(shape)
    return tuple(
        range(start, min(start + length, limit))
        for start, length, limit in zip(starts, piece.shape or shape, shape, strict=True)
    )


def _cuts(shape: Shape, boxes: list[Region], order: Shape, most: int) -> list[list[int]]:
    """Each axis's chunk boundaries: those of the pieces, then more on the slowest axes until chunks fit."""
    if 0 in shape:
        return [[0, length] for length in shape]
    cuts = [sorted({box[axis].start for box in boxes} | {length}) for axis, length in enumerate(shape)]
    widest = [max(stop - start for start, stop in pairwise(at)) for at in cuts]
    for position, axis in enumerate(order):
        inner = math.prod(widest[faster] for faster in order[position + 1 :])
        step = max(1, most // inner)
        finer = [at for start, stop in pairwise(cuts[axis]) for at in range(start, stop, step)]
        cuts[axis] = [*finer, shape[axis]]
        if inner <= most:
            break
    return cuts


def _read(name: str, region: Region, packed: Packed) -> Array:
    file: TensorFile = packed.open()
    return file.read([(name, region)])[0]


def _read_checked(name: str, region: Region, packed: Packed, _passed: None) -> Array:
    file: TensorFile = packed.open()
    return np.require(file.read([(name, region)], PendingChecks())[0], requirements="W")


def _scan(name: str, region: Region, packed: Packed) -> bytes:
    checks = PendingChecks()
    packed.open().read([(name, region)], checks)
    return dump(checks, packed.files)


def _settle(packed: Packed, scans: list[bytes]) -> None:
    packed.open()
    checks = PendingChecks()
    for scan in scans:
        checks.merge(load(scan, packed.files))
    checks.settle()
