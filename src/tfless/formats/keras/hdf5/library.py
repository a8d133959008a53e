"""HDF5 that Keras does not write, read by h5py in another process, which is stopped if it hangs."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import IO, Any

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import MissingPackageError, ResourceExhaustedError, UnimplementedError
from tfless.formats.keras.hdf5 import worker
from tfless.formats.keras.hdf5.contents import (
    Attribute,
    Contents,
    damaged,
    leads_elsewhere,
    never_written,
    unknown_type,
)
from tfless.storage.block_cache import BlockCache
from tfless.storage.members import expansion_limit
from tfless.storage.source import Source
from tfless.tensors.pieces import Array, Decoder, Piece, Shape, make_spec


def require_h5py(reason: str, path: str) -> None:
    if importlib.util.find_spec("h5py") is None:
        raise MissingPackageError(f"{reason} needs h5py: pip install 'tfless[keras]'", path=path)


class LibraryContents(Contents):
    def __init__(self, source: Source, feature: str) -> None:
        require_h5py(f"the HDF5 file has {feature}, which Keras does not write. Reading it", source.name)
        super().__init__(source)
        self._worker = _Worker(source)
        try:
            listing = self._worker.ask(None)[0]
        finally:
            self._worker.stop()
        self._attributes = listing["attributes"]
        self.groups = self._attributes.keys() - listing["datasets"].keys()
        for path, fields in listing["datasets"].items():
            self._add_dataset(path, fields)
        limit = expansion_limit(source.size)
        if sum(spec.nbytes for spec in self.specs.values()) > limit:
            raise ResourceExhaustedError(
                f"its datasets unpack past the limit of {limit:,} bytes. If you trust it, read it with h5py."
            )

    def attributes(self, path: str) -> Mapping[str, Attribute]:
        return {
            name: Attribute(kind, tuple(shape), list(map(bytes.fromhex, values)))
            for name, (kind, shape, values) in self._attributes.get(path, {}).items()
        }

    def release(self) -> None:
        self._worker.stop()

    def _add_dataset(self, path: str, fields: dict[str, Any]) -> None:
        dtype, shape = dtypes.BY_NAME.get(fields["dtype"]), fields["shape"]
        if dtype is None:
            self.unreadable[path] = unknown_type()
        elif shape is None or (0 not in shape and not fields["stored"]):
            self.unreadable[path] = never_written()
        else:
            spec = make_spec(dtype, shape, fields["stored"])
            if fields["offset"] is None:
                self.specs[path] = spec
                self.pieces[path] = Piece(self.source, 0, 0, decoder=_Values(self._worker, path))
            else:
                self.source.require(fields["offset"] + spec.nbytes)
                self.add(path, spec, fields["offset"], fields["big_endian"])


class _Worker:
    """The other process, started when it is needed."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._cache = BlockCache(source)
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._parent = 0

    def ask(self, path: str | None) -> tuple[dict[str, Any], bytearray]:
        """A dataset's values, or with None the file's listing."""
        with self._lock:
            try:
                answer, payload = self._converse(path)
            except BaseException as error:
                self.stop()
                if isinstance(error, EOFError | BrokenPipeError):
                    raise damaged("h5py crashed or hung on it") from None
                raise
        if "elsewhere" in answer:
            raise leads_elsewhere(*answer["elsewhere"])
        if "unsupported" in answer:
            raise UnimplementedError(f"{answer['unsupported']}, which tfless does not read. Use h5py.")
        if "failed" in answer:
            raise damaged(f"h5py cannot read it ({answer['failed']})")
        return answer, payload

    def stop(self) -> None:
        with self._lock:
            if self._process and self._parent == os.getpid():
                self._end()
            self._process = None

    def _converse(self, path: str | None) -> tuple[dict[str, Any], bytearray]:
        if self._process is None or self._parent != os.getpid():
            self._process, self._parent = self._start(), os.getpid()
            self._end = weakref.finalize(self, _end, self._process, self._parent)
        assert self._process.stdin
        worker.send(self._process.stdin, path)
        while True:
            answer, payload = worker.receive(self._process.stdout)
            if "read" not in answer:
                return answer, payload
            worker.send(self._process.stdin, None, self._cache.read(*answer["read"]))

    def _start(self) -> subprocess.Popen[bytes]:
        # "::" keeps HDF5 from loading a filter's plugin because a file names it.
        settings = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "HDF5_PLUGIN_PRELOAD": "::"}
        process = subprocess.Popen(
            [sys.executable, "-P", worker.__file__, str(self._source.size)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | settings,
        )
        # The thread takes the pipe over, so that `_end` never closes it in the middle of a read.
        complaints, process.stderr = process.stderr, None
        threading.Thread(target=_kill_on_timeout, args=(process, complaints), daemon=True).start()
        return process


def _kill_on_timeout(process: subprocess.Popen[bytes], complaints: IO[bytes]) -> None:
    """On Windows, the worker's own exit may never finish while HDF5 spins."""
    with complaints:
        for line in complaints:
            if line.startswith(b"Timeout ("):
                process.kill()


def _end(process: subprocess.Popen[bytes], parent: int) -> None:
    if parent == os.getpid():
        process.kill()
        with suppress(OSError), process:  # Leaving the block closes the pipes, and waits.
            pass


class _Values(Decoder):
    def __init__(self, reader: _Worker, path: str) -> None:
        self._reader = reader
        self._path = path

    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        import numpy as np

        answer, data = self._reader.ask(self._path)
        if not dtype.is_object:
            return np.ndarray(shape, dtype.numpy, data)
        bounds = pairwise(accumulate(answer["lengths"], initial=0))
        return np.array([bytes(data[start:end]) for start, end in bounds], object).reshape(shape)
