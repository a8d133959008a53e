"""Opening and loading."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from tfless.locate import Options, open_location, resolve
from tfless.storage.paths import PathLike, StorageOptions
from tfless.tensors.file import TensorFile

# What the tools take: a path, a file that is open already, or a dict of arrays.
Openable = PathLike | Mapping[str, Any]


def open(
    path: PathLike,
    *,
    verify: bool = True,
    constants: bool = False,
    padding: bool = False,
    storage_options: StorageOptions = None,
) -> TensorFile:
    """Open a checkpoint, SavedModel, frozen graph, XLA dump, safetensors or npz file as a lazy mapping.

    Args:
        path: A file, a folder, or a checkpoint's prefix; local or at a URL, and perhaps in a zip or tar.
        verify: Check checksums on every read.
        constants: Give a model's constants rather than its variables.
        padding: Give an XLA tensor at its full bounds where the dump has lost its dynamic size.
        storage_options: For a URL, the options of its fsspec file system, such as `{"anon": True}`.

    >>> with tfless.open("bert/") as weights:  # doctest: +SKIP
    ...     bias = weights["pooler/dense/bias"]
    """
    location = resolve(path, storage_options, graph=constants)
    return open_location(location, Options(verify, constants, padding))


def load(
    path: Openable,
    names: Iterable[str] | None = None,
    *,
    mmap: bool = False,
    framework: str = "numpy",
    **options: Any,
) -> dict[str, Any]:
    """Read tensors into a dict, on all cores.

    Args:
        path: Anything that `open` takes or returns.
        names: The tensors to read; by default, all.
        mmap: Give read-only views of the file where its bytes allow. They are still verified, but the
            process dies if the file is truncated while they are in use.
        framework: "numpy", "torch" or "jax".
        options: Those of `open`, such as `verify=False`.
    """
    with opened(path, **options) as file:
        if framework == "numpy":
            return file.load(names, mmap=mmap)
        from tfless.tensors.frameworks import load_into

        return load_into(framework, file, names, mmap)


@contextmanager
def opened(source: Openable, **options: Any) -> Iterator[TensorFile]:
    """Open a path for the block. An open file is passed through and left open."""
    file = as_file(source, **options)
    with nullcontext(file) if file is source else file:
        yield file


def as_file(source: Openable, **options: Any) -> TensorFile:
    if not isinstance(source, Mapping):
        return open(source, **options)
    if isinstance(source, TensorFile):
        return source
    from tfless.tensors.views import as_tensor_file

    return as_tensor_file(source)


def take_open_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove from a call's options those that concern only its sources."""
    return {name: options.pop(name) for name in Options._fields if name in options}
