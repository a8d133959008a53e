"""Making a mutated file's checksums right again, so that the fuzzer reaches the parsers behind them."""

import io
import math
import struct
import zipfile
from contextlib import suppress

from google.protobuf.message import DecodeError

from builders import Entry, masked, table

# Inputs made of several parts are split at this, so that a mutation can change a part's length.
SEPARATOR = b"\xfe|\xfe"
STRING, VARIANT = 7, 21


def varints(data, position, count):
    """`count` numbers and the position after them. Raises IndexError if they are cut off."""
    numbers = []
    for _ in range(count):
        number = shift = 0
        while data[position] > 127:
            number, shift, position = number | (data[position] & 127) << shift, shift + 7, position + 1
        numbers.append(number | data[position] << shift)
        position += 1
    return numbers, position


def sealed_table(data):
    """A table in which the index block, and each block that it leads to, passes its checksum."""
    data = bytearray(data)

    def seal(offset, size):
        if offset + size + 5 <= len(data):
            data[offset + size + 1 : offset + size + 5] = struct.pack("<I", masked(data[offset:][: size + 1]))

    with suppress(IndexError):
        (_, _, offset, size), _ = varints(data[-48:], 0, 4)
        seal(offset, size)
        index, position = data[offset : offset + size], 0
        while position < size - 4 - 4 * int.from_bytes(index[-4:], "little"):
            (_, key_size, value_size), position = varints(index, position, 3)
            seal(*varints(index, position + key_size, 2)[0])
            position += key_size + value_size
    return bytes(data)


def table_of(parts):
    """A sound table of the parts, taken as keys and values in turn."""
    return table(sorted(dict(zip(parts[::2], parts[1::2], strict=False)).items()), per_block=3, restart=2)


def sealed_entry(value, data):
    """An index entry with the checksum of the bytes that it points at."""
    with suppress(DecodeError, IndexError, struct.error):
        entry = Entry.FromString(value)
        stored = data[entry.offset : entry.offset + entry.size]
        count = min(math.prod(dim.size for dim in entry.shape.dim), len(stored))
        if entry.dtype == STRING:
            lengths, end = varints(stored, 0, count)
            stored = struct.pack(f"<{len(lengths)}I", *lengths) + stored[end:]
        elif entry.dtype == VARIANT:
            hashed, end = b"", 0
            for _ in range(count):
                (size,), start = varints(stored, end, 1)
                end = start + size + 4
                hashed += struct.pack("<Q", size) + stored[start:end]
            stored = hashed
        return value + struct.pack("<BI", 0x35, masked(stored))  # The last of two checksum fields counts.
    return value


def zip_of(members, compressed):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED) as archive:
        for number, member in enumerate(members):
            archive.writestr(f"{number}.npy", member)
    return stream.getvalue()
