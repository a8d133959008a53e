"""Opening and loading."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from tfless import locate
from tfless.errors import letting_go
from tfless.formats.base import Options
from tfless.formats.table import roles_from_names
from tfless.storage.paths import PathLike, StorageOptions
from tfless.tensors.file import TensorFile
from tfless.tensors.stored import StoredFile

# What the tools take: a path, a file that is open already, or a dict of arrays.
Openable = PathLike | Mapping[str, Any]
_DEFAULTS = Options()


@letting_go
def open(
    path: PathLike,
    *,
    verify: bool = True,
    constants: bool = False,
    padding: bool = False,
    dequantize: bool = False,
    storage_options: StorageOptions = None,
) -> TensorFile:
    """Open a checkpoint, a SavedModel or any other model that tfless reads, as a lazy mapping.

    Args:
        path: A file, a folder, or a checkpoint's prefix; local or at a URL, and perhaps in a zip or tar.
        verify: Check checksums on every read.
        constants: Give a model's constants rather than its variables.
        padding: Give an XLA tensor at its full bounds where the dump has lost its dynamic size.
        dequantize: Give quantized tensors as the float32 values that they stand for.
        storage_options: For a URL, the options of its fsspec file system, such as `{"anon": True}`.

    >>> with tfless.open("bert/") as weights:  # doctest: +SKIP
    ...     bias = weights["pooler/dense/bias"]
    """
    match = locate.find(path, storage_options, quest=locate.CONSTANTS if constants else locate.TENSORS)
    file = _open_match(match, Options(verify, constants, padding, dequantize))
    return _dequantized(file) if dequantize else file


def _dequantized(file: TensorFile) -> TensorFile:
    from tfless.tensors.quantization import dequantized

    try:
        return dequantized(file)
    except BaseException:
        file.close()
        raise


def _open_match(match: locate.Match, options: Options) -> StoredFile:
    file: StoredFile = match.format.module.open(match.found, options)
    file.sources[0].pin()
    file.location = match.found.location
    # By its files: by the time a copy is made, the folder's state file may name a later checkpoint.
    file.reopen = partial(_open_match, match, options)
    return file


def load(
    path: Openable,
    names: Iterable[str] | None = None,
    *,
    mmap: bool = False,
    framework: str = "numpy",
    verify: bool = True,
    constants: bool = False,
    padding: bool = False,
    dequantize: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Read tensors into a dict, on all cores.

    Args:
        path: Anything that `open` takes or returns.
        names: The tensors to read; by default, all.
        mmap: Give read-only views of the file where its bytes allow. They are still verified, but the
            process dies if the file is truncated while they are in use.
        framework: "numpy", "torch" or "jax".

    The other arguments are those of `open`.
    """
    with opened(path, Options(verify, constants, padding, dequantize), storage_options) as file:
        if framework == "numpy":
            return file.load(names, mmap=mmap)
        from tfless.tensors.frameworks import load_into

        return load_into(framework, file, names, mmap)


@contextmanager
def opened(
    source: Openable, options: Options = _DEFAULTS, storage_options: StorageOptions = None
) -> Iterator[TensorFile]:
    """Open a path for the block. An open file is passed through and left open."""
    file = as_file(source, options, storage_options)
    with nullcontext(file) if file is source else file:
        yield file


def as_file(
    source: Openable, options: Options = _DEFAULTS, storage_options: StorageOptions = None
) -> TensorFile:
    if not isinstance(source, Mapping):
        return open(source, **options._asdict(), storage_options=storage_options)
    if isinstance(source, TensorFile):
        return source
    from tfless.tensors.views import as_tensor_file

    return as_tensor_file(source, roles_from_names)
