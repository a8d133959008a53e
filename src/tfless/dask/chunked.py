"""Tensors as Dask arrays whose chunks follow the stored layout."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np

from tfless import errors
from tfless.api import Openable, opened
from tfless.dask.pickling import Parcel, dump, load, new_key, pack
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.derived import DerivedFile
from tfless.tensors.file import TensorFile
from tfless.tensors.lazy import LazyTensor
from tfless.tensors.pieces import Array, Region, Shape, whole
from tfless.tensors.stored import StoredFile


def array(
    source: Openable | LazyTensor, name: str | None = None, *, chunk_size: int | None = None, **options: Any
) -> Any:
    """A tensor as a `dask.array.Array`, each of whose chunks lies within one stored piece.

    A chunk is computed only once its piece has passed its checksum. For a piece of several chunks, that
    takes one pass over it, shared between the workers.

    Args:
        source: Anything that `open` takes or returns, or a LazyTensor.
        name: The tensor, unless `source` is a LazyTensor.
        chunk_size: The most bytes in a chunk; by default, Dask's `array.chunk-size`.
        options: Those of `open`.
    """
    if isinstance(source, LazyTensor):
        name, source = source.name, source.file
    if name is None:
        raise errors.InvalidTypeError("give the tensor's name, or use `arrays` for all of them.")
    return arrays(source, [name], chunk_size=chunk_size, **options)[name]


def arrays(
    source: Openable, names: Iterable[str] | None = None, *, chunk_size: int | None = None, **options: Any
) -> dict[str, Any]:
    """The same for each tensor in `names`, by default all. A worker opens the file once for all of them."""
    import dask

    if chunk_size is None:
        chunk_size = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    if not isinstance(chunk_size, int) or chunk_size < 1:
        raise errors.InvalidArgumentError("chunk_size is a positive number of bytes.")
    with opened(source, **options) as file:
        parcel, key = Parcel(pack(file)[0]), new_key("file")
        chosen = file.names if names is None else [names] if isinstance(names, str) else names
        return {name: _as_array(file, name, chunk_size, key, parcel) for name in chosen}


def _as_array(file: TensorFile, name: str, chunk_size: int, file_key: str, parcel: Parcel) -> Any:
    from dask.array import Array as DaskArray

    dtype, shape, _ = file.spec(name)
    boxes, order, is_checked = _stored_layout(file, name)
    most = max(1, chunk_size // (dtype.size or 8)) if file.is_splittable(name) else math.prod(shape)
    cuts = _cuts(shape, boxes, order, most)
    key, scan_key, check_key = new_key("read"), new_key("checksum"), new_key("check")
    graph: dict[Any, Any] = {file_key: parcel}
    for number, box in enumerate(boxes):
        spans = [
            range(first := bisect_left(at, axis.start), max(bisect_left(at, axis.stop), first + 1))
            for at, axis in zip(cuts, box, strict=True)
        ]
        cells = {
            index: tuple(range(at[i], at[i + 1]) for at, i in zip(cuts, index, strict=True))
            for index in product(*spans)
        }
        if len(cells) == 1 or not is_checked:  # A piece that is read whole is checked on the way.
            graph |= {(key, *at): (partial(_read, name, region), file_key) for at, region in cells.items()}
            continue
        graph[check_key, number] = (_settle, file_key, [(scan_key, *at) for at in cells])
        for at, region in cells.items():
            graph[scan_key, *at] = (partial(_scan, name, region), file_key)
            graph[key, *at] = (partial(_read_checked, name, region), file_key, (check_key, number))
    chunks = tuple(tuple(stop - start for start, stop in pairwise(at)) for at in cuts)
    return DaskArray(graph, key, chunks, meta=np.empty((0,) * len(shape), dtype.numpy))


def _stored_layout(file: TensorFile, name: str) -> tuple[list[Region], Shape, bool]:
    """The region of each piece, the axes from slowest to fastest, and whether there are checksums."""
    while isinstance(file, DerivedFile) and (source := file.laid_out_as(name)):
        file, name = source
    shape = file.spec(name).shape
    order = tuple(range(len(shape)))
    if not isinstance(file, StoredFile) or 0 in shape:
        return [whole(shape)], order, True
    pieces = file.layout(name)[1]
    boxes = [
        tuple(
            range(start, min(start + length, limit))
            for start, length, limit in zip(
                piece.start or (0,) * len(shape), piece.shape or shape, shape, strict=True
            )
        )
        for piece in pieces
    ]
    is_checked = file.verifies and any(piece.crc is not None for piece in pieces)
    return [box for box in boxes if all(box)], pieces[0].order or order, is_checked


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


def _read(name: str, region: Region, parcel: Parcel) -> Array:
    file: TensorFile = parcel.open()
    return file.read([(name, region)])[0]


def _read_checked(name: str, region: Region, parcel: Parcel, _passed: None) -> Array:
    file: TensorFile = parcel.open()
    return np.require(file.read([(name, region)], PendingChecks())[0], requirements="W")


def _scan(name: str, region: Region, parcel: Parcel) -> bytes:
    checks = PendingChecks()
    parcel.open().read([(name, region)], checks)
    return dump(checks, parcel.files)


def _settle(parcel: Parcel, scans: list[bytes]) -> None:
    parcel.open()
    checks = PendingChecks()
    for scan in scans:
        checks.merge(load(scan, parcel.files))
    checks.settle()
