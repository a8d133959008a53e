"""Sending files to and fro.

Unpickling a StoredFile opens it. That should happen once in each worker: not for each task or result, and
not in the scheduler, which unpickles every graph.
"""

from __future__ import annotations

import io
import pickle
import threading
import uuid
from typing import Any

from tfless import errors
from tfless.tensors.stored import StoredFile

INSTALL = "this needs Dask. Run: pip install 'tfless[dask]'"
try:
    import cloudpickle
    import dask  # noqa: F401
except ImportError as error:
    raise errors.MissingPackageError(INSTALL) from error


class Packed:
    """A pickle that is opened where it is first used, and stays open for as long as Dask keeps it there."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.files: list[StoredFile] = []
        self.recent: object = None
        self._content: Any = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self.data,)

    def open(self) -> Any:
        with self._lock:
            if self._content is None:
                unpickler = pickle.Unpickler(io.BytesIO(self.data))
                self._content, self.files = unpickler.load(), unpickler.load()
            return self._content


def pack(content: object) -> Packed:
    """Its `files` are the sender's own, in the order in which the receiver will have them."""
    files: list[StoredFile] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, StoredFile):
                files.append(value)
            return super().reducer_override(value)

    stream = io.BytesIO()
    pickler = Pickler(stream)
    try:
        pickler.dump(content)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        if isinstance(error, errors.Error):
            raise
        raise errors.InvalidTypeError(f"the work cannot be sent to Dask's workers: {error}") from None
    pickler.dump(files)  # The pickler remembers them, so this adds only pointers.
    packed = Packed(stream.getvalue())
    packed.files = files
    return packed


def dump(value: object, files: list[StoredFile]) -> bytes:
    """A pickle in which each of `files` is only its number."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, StoredFile):
                return _file_number, (files.index(value),)
            return NotImplemented

    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()


def load(dumped: bytes, files: list[StoredFile]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _file_number.__name__):
                return files.__getitem__
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(dumped)).load()


def _file_number(number: int) -> StoredFile:
    raise AssertionError("only a name in a pickle, which `load` replaces")


def new_key(kind: str) -> str:
    return f"tfless-{kind}-{uuid.uuid4().hex}"
