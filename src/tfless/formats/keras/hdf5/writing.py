"""Writing HDF5 as a stream. h5py lays out the file without its values, which are then put in their places."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from tfless.errors import InvalidArgumentError
from tfless.formats.base import Job
from tfless.formats.keras.hdf5.contents import TEXT_KINDS, Attribute
from tfless.formats.stored_bytes import encoded
from tfless.tensors.pieces import Spec

_PAGE = 4096


@dataclass
class Plan:
    """A file to write. Groups that lead to a dataset need not be listed."""

    datasets: dict[str, str] = field(default_factory=dict)  # From a path to the tensor that goes there.
    groups: set[str] = field(default_factory=set)
    attributes: dict[str, Mapping[str, Attribute]] = field(default_factory=dict)  # By path.


def write(plan: Plan, job: Job, sink: IO[bytes]) -> None:
    structure = _SparseFile()
    offsets = _lay_out(plan, job.file.specs(), structure)
    paths = sorted(offsets, key=offsets.__getitem__)
    chunks = (
        chunk
        for _, batch in encoded(job._replace(names=[plan.datasets[it] for it in paths]))
        for chunk in batch
    )
    position = 0
    for path in paths:
        sink.writelines(structure.between(position, offsets[path]))
        position, end = offsets[path], offsets[path] + job.file.spec(plan.datasets[path]).nbytes
        while position < end:
            chunk = next(chunks)
            sink.write(chunk)
            position += len(chunk)
    for _ in chunks:  # The end of the stream reports the last progress.
        pass
    sink.writelines(structure.between(position, structure.size))


def _lay_out(plan: Plan, specs: Mapping[str, Spec], structure: _SparseFile) -> dict[str, int]:
    """Where each dataset that has any values starts."""
    import h5py

    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    creation.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    creation.set_obj_track_times(False)
    linking = h5py.h5p.create(h5py.h5p.LINK_CREATE)
    linking.set_create_intermediate_group(True)
    offsets = {}
    with h5py.File(structure, "w", libver="earliest") as file:
        path = ""
        try:
            for path in sorted(plan.groups - {""}):
                file.require_group(path)
            for path, name in plan.datasets.items():
                dtype, shape, nbytes = specs[name]
                element = np.dtype("V2") if dtype == "bfloat16" else dtype.numpy.newbyteorder("<")
                datatype, space = h5py.h5t.py_create(element, logical=True), h5py.h5s.create_simple(shape)
                dataset = h5py.h5d.create(
                    file.id, path.encode(), datatype, space, dcpl=creation, lcpl=linking
                )
                if nbytes:
                    offsets[path] = dataset.get_offset()
            for path, attributes in plan.attributes.items():
                for name, attribute in attributes.items():
                    file[path or "/"].attrs.create(name, _as_array(attribute))
        except (ValueError, TypeError, KeyError, OSError, RuntimeError) as error:
            raise InvalidArgumentError(f"HDF5 cannot hold {path!r} ({error}).") from None
    return offsets


def _as_array(attribute: Attribute) -> Any:
    import h5py

    kind, shape, values = attribute
    if kind not in TEXT_KINDS:
        return np.frombuffer(values[0], kind).reshape(shape)
    return np.array(values, "S" if kind == "fixed" else h5py.string_dtype(kind)).reshape(shape)


class _SparseFile(io.RawIOBase):
    """Keeps only the pages that are written to."""

    def __init__(self) -> None:
        self.size = 0
        self._position = 0
        self._pages: dict[int, bytearray] = {}

    def between(self, start: int, end: int) -> Iterator[bytes]:
        while start < end:
            number, skipped = divmod(start, _PAGE)
            part = bytes(self._pages.get(number, bytes(_PAGE))[skipped : skipped + end - start])
            start += len(part)
            yield part

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = b"".join(self.between(self._position, self._position + len(buffer)))
        memoryview(buffer)[:] = data
        self._position += len(data)
        return len(data)

    def write(self, buffer: Any) -> int:
        data = memoryview(bytes(buffer))
        while data:
            number, skipped = divmod(self._position, _PAGE)
            part, data = data[: _PAGE - skipped], data[_PAGE - skipped :]
            self._pages.setdefault(number, bytearray(_PAGE))[skipped : skipped + len(part)] = part
            self._position += len(part)
        self.size = max(self.size, self._position)
        return len(buffer)

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size
