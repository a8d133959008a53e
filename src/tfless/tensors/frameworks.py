"""Arrays to and from PyTorch and JAX, sharing memory where they allow it."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from tfless import dtypes
from tfless.errors import InvalidArgumentError, MissingPackageError, UnimplementedError
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Array


def load_into(framework: str, file: TensorFile, names: Iterable[str] | None, mmap: bool) -> dict[str, Any]:
    """Strings and variants, which neither framework has, stay NumPy arrays."""
    if framework not in ("torch", "jax"):
        raise InvalidArgumentError(f"framework is 'numpy', 'torch' or 'jax', not {framework!r}.")
    try:
        module = import_module(framework)
    except ImportError as error:
        raise MissingPackageError(f"framework={framework!r} needs: pip install {framework}") from error
    # PyTorch has no read-only tensors, and writing to a map would kill the process.
    tensors = file.load(names, mmap=mmap and framework != "torch")
    for name, array in tensors.items():
        try:
            if array.dtype != object:
                tensors[name] = (_to_torch if framework == "torch" else _to_jax)(module, array)
        except TypeError as error:
            reason = (
                f"{framework} has no {array.dtype.name} type. Leave it out with names=, or load as NumPy."
            )
            raise UnimplementedError(reason, path=file.path, tensor=name) from error
    return tensors


def _to_torch(torch: Any, array: Array) -> Any:
    dtype = dtypes.from_numpy(array.dtype)
    if not dtype.is_ml_dtype:
        return torch.from_numpy(array)
    if not dtype.is_floating or not hasattr(torch, dtype.name):
        raise TypeError(dtype.name)
    return torch.from_numpy(array.view(f"i{dtype.size}")).view(getattr(torch, dtype.name))


def _to_jax(jax: Any, array: Array) -> Any:
    # By default JAX would narrow 64-bit values without a word.
    switch = jax if hasattr(jax, "enable_x64") else import_module("jax.experimental")  # It moved in 0.8.
    with switch.enable_x64(True):
        return jax.device_put(array, may_alias=True)


def from_framework(value: Any) -> Any:
    """Something that `np.asarray` takes. Only PyTorch's tensors need help."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    dtype = dtypes.BY_NAME.get(str(value.dtype).removeprefix("torch."))
    if dtype is None or not dtype.is_ml_dtype:
        return value.numpy(force=True)
    return value.detach().view(getattr(torch, f"int{8 * dtype.size}")).numpy(force=True).view(dtype.numpy)
