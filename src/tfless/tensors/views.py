"""TensorFiles that store nothing themselves: arrays in memory, and dicts with lazy tensors in them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from tfless import dtypes
from tfless.errors import Error, InvalidArgumentError, InvalidTypeError
from tfless.proto.variant import Variant
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.derived import Derived, DerivedFile, Input, borrowed, same_regions
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.frameworks import from_framework
from tfless.tensors.lazy import LazyTensor
from tfless.tensors.pieces import Array, Shape, Spec, make_spec
from tfless.tensors.regions import take
from tfless.tensors.roles import Roles

Classify = Callable[[Mapping[str, Spec]], Roles]


class ArrayFile(TensorFile):
    """Arrays in memory. Users get copies; a streaming reader gets views, in any order and byte order."""

    format = "mapping"

    def __init__(self, tensors: Mapping[str, Any], classify: Classify | None = None) -> None:
        super().__init__("")
        self._classify = classify
        self._arrays: dict[str, Array] = {}
        self._specs: dict[str, Spec] = {}
        known: dict[tuple[np.dtype[Any], Shape], Spec] = {}
        for name, value in tensors.items():
            spec = known.get((value.dtype, value.shape)) if type(value) is np.ndarray else None
            if spec is None:
                try:
                    value, spec = as_tensor(value)
                except Error as error:
                    raise error.about(tensor=name) from None
                if not spec.dtype.is_object and not spec.dtype.is_quantized:
                    known[value.dtype, value.shape] = spec
            self._arrays[name] = value
            self._specs[name] = spec

    @cached_property
    def roles(self) -> Roles:
        return self._classify(self._specs) if self._classify else Roles()

    def _names(self) -> Iterable[str]:
        return self._specs

    def _find(self, name: str) -> Spec | None:
        return self._specs.get(name)

    def _all_specs(self) -> Mapping[str, Spec]:
        return {name: self._specs[name] for name in self.names}

    def _read(self, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]:
        arrays = self._arrays
        try:
            views = [arrays[name] if region is None else take(arrays[name], region) for name, region in parts]
        except KeyError as missing:
            raise self._not_found(missing.args[0]) from None
        return [view.astype(view.dtype.newbyteorder("="), order="C") for view in views] if threaded else views


class _Dict(DerivedFile):
    """A user's dict that has lazy tensors in it."""

    def __init__(self, tensors: Mapping[str, Derived], classify: Classify | None) -> None:
        super().__init__("", tensors)
        self._classify = classify

    @cached_property
    def roles(self) -> Roles:
        return self._classify(self.specs()) if self._classify else Roles()


def as_tensor_file(tensors: Mapping[str, Any], classify: Classify | None = None) -> TensorFile:
    """Any mapping of names to arrays. Lazy tensors in it stay lazy and keep their stored dtype.

    `classify` tells the roles from the names.
    """
    if isinstance(tensors, TensorFile):
        return tensors
    if not isinstance(tensors, Mapping):
        raise InvalidTypeError(
            f"give the tensors as a dict of names to arrays, not {type(tensors).__name__}."
        )
    for kind in set(map(type, tensors)):
        if not issubclass(kind, str):
            raise InvalidTypeError(f"a tensor's name is a str, not {kind.__name__}.")
    if LazyTensor not in set(map(type, tensors.values())):
        return ArrayFile(tensors, classify)
    arrays = ArrayFile({name: value for name, value in tensors.items() if type(value) is not LazyTensor})
    lazy = {name: arrays.lazy(name) if name in arrays else value for name, value in tensors.items()}
    return _Dict({name: borrowed(tensor.file, tensor.name) for name, tensor in lazy.items()}, classify)


def derive(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    shape: Iterable[int],
    dtype: object,
    elementwise: bool = False,
) -> LazyTensor:
    """A lazy tensor that is computed from others when it is read. It goes wherever an array does in a save.

    Args:
        function: Takes an array for each input, and returns the result.
        inputs: Lazy tensors, as from `file.lazy(name)`, or arrays. Their files must stay open.
        shape: The result's, which is checked.
        dtype: Likewise.
        elementwise: The inputs have the result's shape, and each element depends only on those in its
            place. A large tensor is then computed a part at a time.

    >>> derive(np.add, [np.ones(2), np.ones(2)], shape=[2], dtype="float64")[...]
    array([2., 2.])
    """
    if not callable(function) or not isinstance(inputs, list | tuple):
        raise InvalidTypeError("give derive a function, and a list of its inputs.")
    try:
        dims = [operator.index(size) for size in shape]
    except TypeError:
        raise InvalidTypeError(f"a shape is a list of integers, not {shape!r}.") from None
    if min(dims, default=0) < 0:
        raise InvalidArgumentError(f"the shape {dims} has a negative size.")
    spec = make_spec(dtypes.as_dtype(dtype), dims)
    file = as_tensor_file({str(position): value for position, value in enumerate(inputs)})
    sources = [Input(file, str(position)) for position in range(len(inputs))]
    if elementwise and any(file.spec(source.name).shape != spec.shape for source in sources):
        raise InvalidArgumentError(f"an element-wise tensor's inputs must all have its shape, {dims}.")
    regions = partial(same_regions, len(sources)) if elementwise else None
    tensor = Derived(spec, sources, partial(_call_on_copies, function), regions)
    name = getattr(function, "__name__", "derived")
    return DerivedFile("", {name: tensor}).lazy(name)


def _call_on_copies(function: Callable[..., Any], *arrays: Array) -> Array:
    return as_tensor(function(*map(np.copy, arrays)))[0]  # A user's function may work in place.


def as_tensor(value: Any) -> tuple[Array, Spec]:
    """A user's value as an array of a type that files hold. Text becomes an object array of bytes."""
    try:
        array = np.asarray(from_framework(value))
    except (ValueError, TypeError) as error:
        raise InvalidTypeError(f"the value is not an array: {error}") from error
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise InvalidTypeError("a masked array would lose its mask. Use `.filled(...)` first.")
    dtype = dtypes.from_numpy(array.dtype)
    if dtype.is_quantized:
        array = array[dtype.name]
    if not dtype.is_object:
        return array, make_spec(dtype, array.shape)
    # From the value again: NumPy's fixed-width text drops trailing NULs.
    items = np.asarray(value, object).ravel().tolist()
    kinds = set(map(type, items))
    if kinds == {Variant}:
        dtype, size = dtypes.VARIANT, sum(len(item.data) for item in items)
    else:
        items = items if kinds <= {bytes} else list(map(_as_bytes, items))
        size = sum(map(len, items)) + len(items)
    return np.fromiter(items, object, len(items)).reshape(array.shape), make_spec(dtype, array.shape, size)


def _as_bytes(item: object) -> bytes:
    from tfless.proto.tensor import text_to_bytes

    if not isinstance(item, str | bytes):
        raise InvalidTypeError(
            f"a tensor holds numbers of one type, or strings, or Variants; not {type(item).__name__} objects."
        )
    return text_to_bytes(item) if isinstance(item, str) else bytes(item)
