"""Runs h5py for `library`, as a program of its own, since h5py can hang or crash on a damaged file.

It imports nothing of tfless, and opens no file: it asks its parent for the bytes. Each way, a frame is two
uint64 lengths, then that much JSON and that many raw bytes.
"""

from __future__ import annotations

import faulthandler
import io
import json
import struct
import sys
import time
from collections.abc import Iterator
from typing import IO, Any

_PATIENCE_SECONDS = 5  # For each object, besides a second for each of these many bytes of values.
_BYTES_PER_SECOND = 5 << 20
_LENGTHS = struct.Struct("<QQ")


def send(pipe: IO[bytes], fields: Any, payload: Any = b"") -> None:
    text = json.dumps(fields).encode()
    pipe.write(_LENGTHS.pack(len(text), len(payload)) + text)
    pipe.write(payload)
    pipe.flush()


def receive(pipe: Any) -> tuple[Any, bytearray]:
    """Raises EOFError if the other side has gone."""
    lengths = pipe.read(_LENGTHS.size)
    if len(lengths) < _LENGTHS.size:
        raise EOFError
    text, payload = map(bytearray, _LENGTHS.unpack(lengths))
    if pipe.readinto(text) + pipe.readinto(payload) < len(text) + len(payload):
        raise EOFError
    return json.loads(text), payload


class _ParentsFile(io.RawIOBase):
    """Also ends the process when h5py has run for too long, not counting waits for the parent."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._position = 0
        self._deadline = 0.0

    def allow(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        faulthandler.dump_traceback_later(max(seconds, 0.001), exit=True)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            left = self._deadline - time.monotonic()
            faulthandler.cancel_dump_traceback_later()
            send(sys.stdout.buffer, {"read": [self._position, count]})
            memoryview(buffer)[:count] = receive(sys.stdin.buffer)[1]
            self.allow(left)
        self._position += count
        return count


class _LeadsElsewhere(Exception):
    pass


def _objects(file: Any, stream: _ParentsFile) -> Iterator[tuple[str, Any]]:
    """Every path and its object. Soft links are followed last, when no link is known to lead outside."""
    import h5py

    yield "", file
    groups, soft, seen = [("", file)], [], {file.id}
    for prefix, group in groups:
        for name in group:
            stream.allow(_PATIENCE_SECONDS)
            kind = group.id.links.get_info(name.encode()).type
            if kind == h5py.h5l.TYPE_SOFT:
                soft.append(prefix + name)
                continue
            if kind != h5py.h5l.TYPE_HARD:
                raise _LeadsElsewhere(prefix + name, "is an external link")
            member = group[name]
            if isinstance(member, h5py.Group):
                if member.id in seen:
                    raise ValueError(f"the group {prefix + name!r} is its own or another's member")
                seen.add(member.id)
                groups.append((f"{prefix}{name}/", member))
            yield prefix + name, member
    for path in soft:
        stream.allow(_PATIENCE_SECONDS)
        if isinstance(file[path], h5py.Group):
            raise NotImplementedError(f"{path!r} is a soft link to a group")
        yield path, file[path]


def _attribute(owner: Any, name: str) -> tuple[str, Any, list[str]]:
    """The fields of an Attribute, with its bytes in hexadecimal."""
    import h5py
    import numpy as np

    stored = owner.attrs.get_id(name)
    text = h5py.check_string_dtype(stored.dtype)
    if stored.shape is None or not (text or stored.dtype.kind in "biuf"):
        return "", (), []
    value = np.asarray(owner.attrs[name])
    if not text:
        return value.dtype.str, stored.shape, [value.tobytes().hex()]
    items = [it.encode(errors="surrogateescape") if isinstance(it, str) else it for it in value.flat]
    return "fixed" if text.length else text.encoding, stored.shape, [item.hex() for item in items]


def _dataset(path: str, dataset: Any) -> dict[str, Any]:
    import h5py

    creation = dataset.id.get_create_plist()
    if creation.get_external_count():
        raise _LeadsElsewhere(path, "has external storage")
    if creation.get_layout() == h5py.h5d.VIRTUAL:
        raise _LeadsElsewhere(path, "is a virtual dataset")
    dtype = dataset.dtype
    is_text = bool(h5py.check_string_dtype(dtype))
    name = "bfloat16" if dtype.str == "|V2" and not dtype.names else dtype.name
    stored = dataset.id.get_storage_size()
    is_plain = not is_text and (
        name == "bfloat16" or dataset.id.get_type() == h5py.h5t.py_create(dtype, True)
    )
    return {
        "dtype": "string" if is_text else name,
        "shape": dataset.shape,
        "big_endian": dtype.str[0] == ">",
        "offset": dataset.id.get_offset() if is_plain and stored else None,
        "stored": stored,
    }


def _listing(file: Any, stream: _ParentsFile) -> dict[str, Any]:
    import h5py

    datasets, attributes = {}, {}
    for path, member in _objects(file, stream):
        if isinstance(member, h5py.Dataset):
            datasets[path] = _dataset(path, member)
        if not isinstance(member, h5py.Datatype):
            attributes[path] = {name: _attribute(member, name) for name in member.attrs}
    return {"datasets": datasets, "attributes": attributes}


def _values(dataset: Any, stream: _ParentsFile) -> tuple[dict[str, Any], Any]:
    import h5py
    import numpy as np

    stream.allow(_PATIENCE_SECONDS + dataset.nbytes / _BYTES_PER_SECOND)
    array = np.asarray(dataset[()], dataset.dtype.newbyteorder("="))
    if h5py.check_string_dtype(dataset.dtype):
        return {"lengths": [len(item) for item in array.flat]}, b"".join(array.flat)
    return {}, array.reshape(-1).view(np.uint8).data


def _serve(size: int) -> None:
    import h5py

    stream = _ParentsFile(size)
    file = None
    while True:
        path = receive(sys.stdin.buffer)[0]
        stream.allow(_PATIENCE_SECONDS)
        payload = b""
        try:
            file = file or h5py.File(stream, "r")
            if path is None:
                answer = _listing(file, stream)
            else:
                answer, payload = _values(file[path], stream)
        except _LeadsElsewhere as error:
            answer = {"elsewhere": error.args}
        except NotImplementedError as error:
            answer = {"unsupported": str(error)}
        except Exception as error:  # h5py raises half a dozen kinds on damage.
            answer = {"failed": str(error)}
        faulthandler.cancel_dump_traceback_later()
        send(sys.stdout.buffer, answer, payload)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
