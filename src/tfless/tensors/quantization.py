"""Two views of a file that has quantized tensors: widened to float32, and with their scales beside them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import Error, InvalidArgumentError
from tfless.tensors.derived import Derived, DerivedFile, Input, borrowed, same_regions
from tfless.tensors.file import Description, Followup, Label, Provenance, TensorFile
from tfless.tensors.pieces import Array, Region, Shape, make_spec
from tfless.tensors.roles import Roles
from tfless.tensors.scales import Quantization
from tfless.tensors.views import ArrayFile

if TYPE_CHECKING:
    from tfless.tensors.layers import Layer

SCALE_SUFFIX = ".scale"
ZERO_POINT_SUFFIX = ".zero_point"
_FLOAT32 = dtypes.BY_NAME["float32"]


def dequantized(file: TensorFile) -> TensorFile:
    """`file` with its quantized tensors as float32, or `file` itself if it has none.

    Closing it closes `file`. A tensor that cannot be widened fails when it is read, so it can be left out.
    """
    widened = {}
    for name in file.names:
        try:
            tensor = _widened(file, name)
        except Error as error:
            tensor = _failing(file, name, error)
        if tensor is not None:
            widened[name] = tensor
    return _Dequantized(file, widened) if widened else file


def with_scales(file: TensorFile, holds: Callable[[DType], bool] | None = None) -> TensorFile:
    """`file`, with NAME.scale and NAME.zero_point beside each quantized tensor; itself if it has none.

    Their shapes tell the axis and the block size, which most formats have no other place for. Where
    `holds` refuses a 2- or 4-bit type, the same integers are given as int8.
    """
    arrays = {}
    unpacked = {}
    for name in file.names:
        quantization = file.quantization(name)
        if quantization is None:
            continue
        dtype, shape, _ = file.spec(name)
        if holds is not None and dtype.is_integer and dtype.is_ml_dtype and not holds(dtype):
            unpacked[name] = _as_type(file, name, dtypes.BY_NAME["int8"])
        added = {SCALE_SUFFIX: quantization.scale, ZERO_POINT_SUFFIX: quantization.zero_point}
        for suffix, values in added.items():
            if name + suffix in file:
                raise InvalidArgumentError(
                    f"its quantization is saved as {name + suffix!r}, and another tensor has that name. "
                    "Rename one, or add --dequantize (dequantize=True).",
                    path=file.path,
                    tensor=name,
                )
            arrays[name + suffix] = quantization.aligned(values, len(shape))
    if not arrays:
        return file
    scales = ArrayFile(arrays)
    return _WithScales(file, unpacked | {name: borrowed(scales, name) for name in arrays})


class _Overlay(DerivedFile):
    """A file with some tensors replaced or added. All that the file knows of the others still holds."""

    def __init__(self, source: TensorFile, tensors: Mapping[str, Derived]) -> None:
        others = {name: borrowed(source, name) for name in source.names if name not in tensors}
        super().__init__(source.path, {**others, **tensors})
        self.source = source
        self.format = source.format
        self.location = source.location
        self.metadata = source.metadata
        self.holds_objects = source.holds_objects

    @property
    def index_names(self) -> Collection[str]:
        return self.source.index_names

    @cached_property
    def roles(self) -> Roles:
        return self.source.roles

    def labels(self) -> Mapping[str, Label]:
        return self.source.labels()

    def layers(self) -> Sequence[Layer]:
        return self.source.layers()

    def describe(self) -> Description | None:
        return self.source.describe()

    def provenance(self) -> Provenance:
        return self.source.provenance()

    def origin(self, name: str) -> str:
        return self.source.origin(name) if name in self.source else ""

    def quantization(self, name: str) -> Quantization | None:
        return None  # It is applied, or is in tensors of its own.

    def gaps(self) -> Mapping[str, str]:
        return self.source.gaps()

    def stored_slices(self, name: str) -> Sequence[Region]:
        return self.source.stored_slices(name) if name in self.source else ()

    def notes(self) -> list[str]:
        return self.source.notes()

    def restore_notes(self) -> list[str]:
        return self.source.restore_notes()

    def follow_edit(self, kept: Mapping[str, str], altered: Collection[str]) -> Followup:
        return self.source.follow_edit(kept, altered)


class _Dequantized(_Overlay):
    def close(self) -> None:
        super().close()
        self.source.close()


class _WithScales(_Overlay):
    def notes(self) -> list[str]:
        note = (
            f"Quantized tensors are saved as stored, with NAME{SCALE_SUFFIX} and NAME{ZERO_POINT_SUFFIX} "
            "beside each. For float32 values, add --dequantize (dequantize=True)."
        )
        return [*super().notes(), note]


def _widened(file: TensorFile, name: str) -> Derived | None:
    dtype, shape, _ = file.spec(name)
    quantization = file.quantization(name)
    if quantization is None:
        if dtype.is_quantized:
            raise InvalidArgumentError(
                f"it is {dtype.name}, but the file does not say what range it stands for, so it cannot be "
                "dequantized. Leave it out, or read it as stored."
            )
        if dtype.is_floating and dtype.size < _FLOAT32.size and file.is_widened_to_run(name):
            return _as_type(file, name, _FLOAT32)
        return None
    compute: Callable[..., Array]
    if quantization.intercept is None:
        compute, shift = _subtract_and_scale, quantization.zero_point
    else:
        compute, shift = _scale_and_add, quantization.intercept
    rank = len(shape)
    factors = ArrayFile(
        {"scale": quantization.aligned(quantization.scale, rank), "shift": quantization.aligned(shift, rank)}
    )
    inputs = [Input(file, name), Input(factors, "scale"), Input(factors, "shift")]
    spec = make_spec(_FLOAT32, shape)
    axis, block_size = quantization.axis, quantization.block_size
    if axis is None or block_size is None:
        return Derived(spec, inputs, compute, partial(_channel_regions, axis))
    inputs.append(Input(ArrayFile({"blocks": np.arange(shape[axis]) // block_size}), "blocks"))
    regions = partial(_block_regions, axis, shape[axis] // block_size)
    return Derived(spec, inputs, partial(_widen_blocks, axis, block_size), regions)


def _subtract_and_scale(stored: Array, scale: Array, zero_point: Array) -> Array:
    # Each product is rounded once: float32 holds the difference of two narrow integers exactly.
    values: Array = stored.astype(np.float32 if stored.itemsize <= 2 else np.float64)
    with np.errstate(all="ignore"):
        if zero_point.any():
            values -= zero_point.astype(values.dtype)
        values *= scale
        return values.astype(np.float32, copy=False)


def _scale_and_add(stored: Array, scale: Array, intercept: Array) -> Array:
    values = stored.astype(np.float32)
    with np.errstate(all="ignore"):
        values *= scale
        values += intercept
    return values


def _widen_blocks(
    axis: int, size: int, stored: Array, scale: Array, zero_point: Array, blocks: Array
) -> Array:
    """`blocks` has the block of each wanted index along `axis`."""
    if len(blocks) < size * scale.shape[axis]:
        return _subtract_and_scale(stored, scale.take(blocks, axis), zero_point.take(blocks, axis))
    # With whole blocks, the pairs broadcast and need not be spelled out.
    split: Shape = (*scale.shape[: axis + 1], size, *scale.shape[axis + 1 :])
    scale, zero_point = np.expand_dims(scale, axis + 1), np.expand_dims(zero_point, axis + 1)
    return _subtract_and_scale(stored.reshape(split), scale, zero_point).reshape(stored.shape)


def _block_regions(axis: int, block_count: int, region: Region) -> Sequence[Region]:
    pairs = (*region[:axis], range(block_count), *region[axis + 1 :])
    return region, pairs, pairs, (region[axis],)


def _channel_regions(axis: int | None, region: Region) -> Sequence[Region | None]:
    if axis is None:
        return region, None, None
    channels = tuple(wanted if index == axis else range(1) for index, wanted in enumerate(region))
    return region, channels, channels


def _as_type(file: TensorFile, name: str, dtype: DType) -> Derived:
    spec = make_spec(dtype, file.spec(name).shape)
    return Derived(
        spec, [Input(file, name)], partial(np.asarray, dtype=dtype.numpy), partial(same_regions, 1)
    )


def _failing(file: TensorFile, name: str, error: Error) -> Derived:
    return Derived(make_spec(_FLOAT32, file.spec(name).shape), [], partial(_raise, error))


def _raise(error: Error) -> Array:
    raise error
