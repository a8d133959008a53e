"""An HDF5 object's header, and the messages that make it a group or a dataset.

header    version 1, size at 8, then from 16 messages
message   uint16 type and size, flags, 3 bytes, body (see messages.py)
"""

from __future__ import annotations

from struct import Struct
from typing import NamedTuple

from tfless.formats.keras.hdf5.contents import OutsideSubset, damaged, leads_elsewhere
from tfless.formats.keras.hdf5.records import Records

_DATASPACE, LINK_INFO, _DATATYPE, _LINK, _EXTERNAL_FILES, _LAYOUT = 1, 2, 3, 6, 7, 8
_ATTRIBUTE, CONTINUATION, SYMBOL_TABLE, _ATTRIBUTE_INFO = 12, 16, 17, 21
_CONTIGUOUS, _VIRTUAL = 1, 3
_SHARED, _EXTERNAL_LINK = 2, 64

object_prefix = Struct("<BxH4xI").unpack_from
two_addresses = Struct("<QQ").unpack_from
_message_prefix = Struct("<HHB").unpack_from

# By type, each as the fields of Message, which is slow to make.
Messages = dict[int, tuple[int, int, bytes]]


class Message(NamedTuple):
    start: int  # Of the body, in the file.
    flags: int
    body: bytes


def read_messages(records: Records, address: int, attributes: list[bytes] | None = None) -> Messages:
    """The bodies of attributes go to `attributes` instead."""
    prefix = records.read(address, 16)
    version, count, size = object_prefix(prefix)
    if version != 1:
        if prefix.startswith(b"OHDR"):
            raise OutsideSubset("a newer layout")
        raise damaged(f"no object is at byte {address:,}")
    found = {}
    chunks = [(address + 16, size)]
    for start, size in chunks:
        data = records.read(start, size)
        position = 0
        while position < size:
            kind, length, flags = _message_prefix(data, position)
            position += 8 + length
            count -= 1
            if position > size or count < 0:
                raise damaged(f"the object at byte {address:,} is garbled")
            if kind == CONTINUATION:
                chunks.append(two_addresses(data, position - length))
            elif kind == _ATTRIBUTE:
                if attributes is not None:
                    attributes.append(data[position - length : position])
            elif kind:
                found[kind] = (start + position - length, flags, data[position - length : position])
    if _ATTRIBUTE_INFO in found:
        raise OutsideSubset("a newer layout")
    return found


def dataset_messages(path: str, found: Messages) -> list[Message]:
    """The dataspace, datatype and layout of an object that is no plain group, if it is a plain dataset."""
    if _EXTERNAL_FILES in found:
        raise leads_elsewhere(path, "has external storage")
    if _LINK in found and _is_external(found[_LINK][2]):
        raise leads_elsewhere(path, "has an external link")
    if LINK_INFO in found:
        raise OutsideSubset("links, or a newer kind of group")
    if found.keys() == {_DATATYPE}:
        raise OutsideSubset("named types")
    if not found.keys() >= {_DATASPACE, _DATATYPE, _LAYOUT}:
        raise damaged(f"{path or '/'!r} is neither a group nor a dataset")
    space, datatype, layout = (Message(*found[kind]) for kind in (_DATASPACE, _DATATYPE, _LAYOUT))
    version, storage = layout.body[0], layout.body[1]
    if version >= 4 and storage == _VIRTUAL:
        raise leads_elsewhere(path, "is a virtual dataset")
    if not 1 <= version <= 5 or (version >= 3 and storage >= _VIRTUAL):
        raise damaged(f"the layout of {path!r} is garbled")
    if version < 3 or storage != _CONTIGUOUS:
        raise OutsideSubset("chunked, compressed or compact datasets")
    if (space.flags | datatype.flags) & _SHARED:
        raise OutsideSubset("named types")
    return [space, datatype, layout]


def _is_external(link: bytes) -> bool:
    has_type = link[1] & 0x8
    return bool(has_type) and link[2] >= _EXTERNAL_LINK
