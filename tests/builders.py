"""Checkpoints that pip's TensorFlow never writes: big-endian, snappy, tiny blocks, and malformed ones.

This shares no code with tfless's writer. The conformance tests have TensorFlow confirm the valid ones.
"""

import shutil
import struct
from itertools import takewhile
from operator import eq
from pathlib import Path

import cramjam
import fastcrc
import numpy as np

from tfless import dtypes
from tfless.proto.schema import message_class

from support import DATA

CHECKPOINTS = DATA / "checkpoints"
Entry = message_class("checkpoint", "BundleEntryProto")
Header = message_class("checkpoint", "BundleHeaderProto")


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def masked(data):
    crc = fastcrc.crc32.iscsi(bytes(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def table(items, per_block=1000, restart=16, snappy=False):
    """`items` are (key, value) pairs, written in the order given."""
    file = bytearray()

    def add_block(entries, interval):
        body, restarts, last = b"", [], b""
        for position, (key, value) in enumerate(entries):
            shared = len(list(takewhile(bool, map(eq, last, key)))) if position % interval else 0
            restarts += [] if position % interval else [len(body)]
            body += varint(shared) + varint(len(key) - shared) + varint(len(value)) + key[shared:] + value
            last = key
        body += b"".join(struct.pack("<I", number) for number in [*(restarts or [0]), len(restarts) or 1])
        stored = bytes(cramjam.snappy.compress_raw(body)) + b"\1" if snappy else body + b"\0"
        handle = varint(len(file)) + varint(len(stored) - 1)
        file.extend(stored + struct.pack("<I", masked(stored)))
        return handle

    blocks = [items[at : at + per_block] for at in range(0, len(items), per_block)]
    index = [(block[-1][0], add_block(block, restart)) for block in blocks]
    handles = add_block([], 1) + add_block(index, 1)
    return bytes(file) + handles.ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")


def bundle(prefix, tensors, big_endian=False, tamper=lambda entries: None, **layout):
    """A V2 checkpoint. `tamper` may change the messages, which it gets by key, before they are written."""
    order = ">" if big_endian else "<"
    data = b""
    entries = {b"": Header(num_shards=1, endianness=int(big_endian), version={"producer": 1})}
    for name, array in tensors.items():
        if array.dtype == object:
            lengths = np.array([len(item) for item in array.flat], order + "u4").tobytes()
            rest = struct.pack(order + "I", masked(lengths)) + b"".join(array.flat)
            stored, hashed = b"".join(varint(len(item)) for item in array.flat) + rest, lengths + rest
        else:
            width = array.itemsize // (2 if array.dtype.kind == "c" else 1)
            stored = hashed = (
                np.frombuffer(array.tobytes(), f"<u{width}").astype(f"{order}u{width}").tobytes()
            )
        entry = Entry(
            dtype=dtypes.from_numpy(array.dtype).enum,
            offset=len(data),
            size=len(stored),
            crc32c=masked(hashed),
        )
        entry.shape.SetInParent()
        for size in array.shape:
            entry.shape.dim.add(size=size)
        entries[name.encode("utf-8", "surrogateescape")] = entry
        data += stored
    tamper(entries)
    items = [
        (key, value if isinstance(value, bytes) else value.SerializeToString())
        for key, value in entries.items()
    ]
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    Path(f"{prefix}.index").write_bytes(table(sorted(items), **layout))
    Path(f"{prefix}.data-00000-of-00001").write_bytes(data)
    return prefix


def table_items(path):
    """The (key, value) pairs of a table, to build it again in another way."""
    from tfless.formats.checkpoint.table import Table
    from tfless.storage.paths import as_location

    opened = Table(as_location(path).open())
    return [item for block in opened.blocks for item in zip(*opened.entries(block), strict=True)]


def copy_fixture(name, folder):
    """A copy of one of TensorFlow's checkpoints, to damage or move. Returns its prefix."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in CHECKPOINTS.glob(f"{name}*"):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)
    return folder / name


def patch(path, offset, change):
    """Overwrite bytes at `offset`; with an int, flip those bits of one byte."""
    data = bytearray(Path(path).read_bytes())
    change = bytes([data[offset] ^ change]) if isinstance(change, int) else change
    offset %= len(data)
    data[offset : offset + len(change)] = change
    Path(path).write_bytes(data)
