"""The variable-length strings of attributes, which lie in HDF5's global heaps.

heap     "GCOL", size at 8, then from 16 strings
string   uint16 index, 6 bytes, uint64 length, bytes padded to 8
"""

from __future__ import annotations

import struct

from tfless.formats.keras.hdf5.contents import damaged
from tfless.formats.keras.hdf5.records import Records


class Texts:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._heaps: dict[int, dict[int, bytes]] = {}

    def get(self, address: int, index: int) -> bytes:
        if address not in self._heaps:
            self._heaps[address] = self._read_heap(address)
        if index not in self._heaps[address]:
            raise damaged("an attribute's text is lost")
        text = self._heaps[address][index]
        self._records.spend(len(text))
        return text

    def _read_heap(self, address: int) -> dict[int, bytes]:
        signature, size = struct.unpack("<5s3xQ", self._records.read(address, 16))
        if signature != b"GCOL\1":
            raise damaged("an attribute's text is lost")
        data = self._records.read(address, size)
        texts = {}
        position = 16
        while position + 16 <= size:
            index, length = struct.unpack_from("<H6xQ", data, position)
            if not index:
                break
            texts[index] = data[position + 16 : position + 16 + length]
            position += 16 + length + -length % 8
        return texts
