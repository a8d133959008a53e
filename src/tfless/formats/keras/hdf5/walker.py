"""Lists the HDF5 that Keras writes: superblock 0, symbol-table groups and contiguous datasets.

    superblock   signature, version at 8, the file's length at 40, the root object's address at 64
    object       version 1, size at 8, then from 16 messages: uint16 type and size, flags, 3 bytes, body
    group        a message with the addresses of a B-tree and of a heap, which holds the members' names
    TREE         level at 5, count at 6, then from 24 keys and children in turn. Level 0 points at SNODs
    SNOD         count at 6, then from 8 entries: the name's place in the heap, an object's address, a kind
    GCOL         size at 8, then from 16 variable-length strings: index, 6 bytes, length, padded bytes

Nothing here has a checksum, so whatever is stored twice is compared. The walk is breadth first, which lets
a remote file fetch each level in one round trip.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from struct import Struct
from typing import NamedTuple

from tfless.errors import Error, ResourceExhaustedError
from tfless.formats.keras.hdf5 import messages
from tfless.formats.keras.hdf5.contents import (
    Attribute,
    Contents,
    OutsideSubset,
    damaged,
    leads_elsewhere,
    never_written,
    unknown_type,
)
from tfless.storage.block_cache import BlockCache
from tfless.storage.source import Source
from tfless.tensors.pieces import Piece, Spec, make_spec

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Structure that is read again and again, or spelled into long paths, may come to this many times the file.
MAX_STRUCTURE_REUSE = 8

_DATASPACE, _LINK_INFO, _DATATYPE, _LINK, _EXTERNAL_FILES, _LAYOUT = 1, 2, 3, 6, 7, 8
_ATTRIBUTE, _CONTINUATION, _SYMBOL_TABLE, _ATTRIBUTE_INFO = 12, 16, 17, 21
_CONTIGUOUS, _VIRTUAL = 1, 3
_SHARED, _SOFT_LINK, _EXTERNAL_LINK = 2, 2, 64
_NOWHERE = (1 << 64) - 1
_DATASET_HEADER_BYTES = 272  # As HDF5 first allots it.

_superblock = Struct("<8sB4xBB9xQ8xQ16xQ").unpack
_object_prefix = Struct("<BxH4xI").unpack_from
_message_prefix = Struct("<HHB").unpack_from
_address = Struct("<Q").unpack_from
_two_addresses = Struct("<QQ").unpack_from
_heap_header = Struct("<5s3xQ8xQ").unpack
_tree_header = Struct("<5sBH24xQQ").unpack
_children_and_keys = Struct("<QQ").iter_unpack
_symbols_header = Struct("<6sH").unpack
_symbols = Struct("<QQI20x").iter_unpack


class _Message(NamedTuple):
    start: int  # Of the body, in the file.
    flags: int
    body: bytes


class Walker(Contents):
    def __init__(self, source: Source) -> None:
        self.specs, self.pieces, self.unreadable = {}, {}, {}
        self.groups: set[str] = set()
        self._source = source
        self._cache = BlockCache(source)
        self._budget = MAX_STRUCTURE_REUSE * source.size
        self._addresses: dict[str, int] = {}
        self._attributes: dict[str, dict[str, Attribute]] = {}
        self._global_heaps: dict[int, dict[int, bytes]] = {}
        self._seen: set[int] = set()
        # Datasets of one dtype and shape have the same header but for the values' address. This goes from
        # that address's place in a header, and the rest of the header, to the Spec and byte order.
        self._known_headers: dict[int, dict[bytes, tuple[Spec, bool]]] = {}
        level = [("", self._root_address())]
        with self._parsing():
            while level:
                self._addresses.update(level)
                level = self._members(self._visit(level))
        self._check_extents()

    def attributes(self, path: str) -> Mapping[str, Attribute]:
        if path not in self._attributes and path in self._addresses:
            bodies: list[bytes] = []
            with self._parsing():
                self._messages(self._addresses[path], bodies)
                self._attributes[path] = dict(messages.attribute(body, self._from_heap) for body in bodies)
        return self._attributes.get(path, {})

    def release(self) -> None:
        self._cache.discard()

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (struct.error, IndexError, ValueError) as error:
            if isinstance(error, Error):
                raise
            raise damaged("a record is cut short or garbled").about(path=self._source.name) from error
        except Error as error:
            raise error.about(path=self._source.name) from None

    def _read(self, address: int, size: int) -> bytes:
        self._budget -= size
        if address + size > self._end:
            raise damaged("an address points past its end")
        if self._budget < 0:
            raise ResourceExhaustedError(
                f"its groups and names come to more than {MAX_STRUCTURE_REUSE} times the file's size, which "
                "is the limit. It is probably damaged."
            )
        return self._cache.read(address, size)

    def _root_address(self) -> int:
        self._source.require(96)
        signature, version, offset_size, length_size, base, end, root = _superblock(self._cache.read(0, 72))
        if signature != SIGNATURE:
            raise OutsideSubset("a user block")
        if version in (1, 2, 3):
            raise OutsideSubset("a newer layout")
        if version or base or not {offset_size, length_size} <= {2, 4, 8}:
            raise damaged("its superblock is garbled")
        if offset_size != 8 or length_size != 8:
            raise OutsideSubset("short addresses")
        self._source.require(end)
        self._end: int = end
        return int(root)

    # Objects.

    def _visit(self, level: list[tuple[str, int]]) -> list[tuple[str, int, int]]:
        """Enter the level's datasets. Returns each group's path, and its B-tree's and heap's addresses."""
        self._prefetch_headers([address for _, address in level])
        groups = []
        read, source, last = self._cache.read, self._source, self._end - _DATASET_HEADER_BYTES
        for path, address in level:
            header = read(address, _DATASET_HEADER_BYTES) if address <= last else b""
            for place, known in self._known_headers.items():
                if alike := known.get(header[:place] + header[place + 8 :]):
                    spec, big_endian = alike
                    (offset,) = _address(header, place)
                    if offset != _NOWHERE:
                        self.specs[path] = spec
                        self.pieces[path] = Piece(source, offset, spec.nbytes, big_endian=big_endian)
                        break
            else:
                found = self._messages(address)
                if _SYMBOL_TABLE in found and _LINK_INFO not in found:
                    self.groups.add(path)
                    groups.append((path, *_two_addresses(found[_SYMBOL_TABLE][2])))
                else:
                    self._add_dataset(path, address, header, found)
        return groups

    def _prefetch_headers(self, addresses: list[int]) -> None:
        if self._source.tuning.threads is None:
            return
        self._cache.prefetch((address, _DATASET_HEADER_BYTES) for address in addresses)
        # A group with attributes starts with a continuation.
        starts = [self._read(address + 16, 24) for address in addresses]
        self._cache.prefetch(_two_addresses(start, 8) for start in starts if start[0] == _CONTINUATION)

    def _messages(
        self, address: int, attributes: list[bytes] | None = None
    ) -> dict[int, tuple[int, int, bytes]]:
        """An object's messages by type, each as the fields of _Message, which is slow to make."""
        prefix = self._read(address, 16)
        version, count, size = _object_prefix(prefix)
        if version != 1:
            if prefix.startswith(b"OHDR"):
                raise OutsideSubset("a newer layout")
            raise damaged(f"no object is at byte {address:,}")
        found = {}
        chunks = [(address + 16, size)]
        for start, size in chunks:
            data = self._read(start, size)
            position = 0
            while position < size:
                kind, length, flags = _message_prefix(data, position)
                position += 8 + length
                count -= 1
                if position > size or count < 0:
                    raise damaged(f"the object at byte {address:,} is garbled")
                if kind == _CONTINUATION:
                    chunks.append(_two_addresses(data, position - length))
                elif kind == _ATTRIBUTE:
                    if attributes is not None:
                        attributes.append(data[position - length : position])
                elif kind:
                    found[kind] = (start + position - length, flags, data[position - length : position])
        if _ATTRIBUTE_INFO in found:
            raise OutsideSubset("a newer layout")
        return found

    def _add_dataset(
        self, path: str, address: int, header: bytes, found: dict[int, tuple[int, int, bytes]]
    ) -> None:
        space, datatype, layout = _dataset_messages(path, found)
        offset, size = _two_addresses(layout.body, 2)
        element, shape = messages.element_type(datatype.body), messages.dataspace(space.body)
        if element is None or shape is None:
            self.unreadable[path] = unknown_type() if element is None else never_written()
            return
        spec = make_spec(element.dtype, shape)
        if spec.nbytes != size:
            raise damaged(f"{path!r} has {size:,} bytes, where its shape calls for {spec.nbytes:,}")
        if size and offset == _NOWHERE:
            self.unreadable[path] = never_written()
            return
        self.specs[path] = spec
        self.pieces[path] = Piece(self._source, offset if size else 0, size, big_endian=element.big_endian)
        is_whole = header and 16 + _object_prefix(header)[2] == len(header)
        if (
            size
            and is_whole
            and all(address < start < address + len(header) for start, _, _ in found.values())
        ):
            place = layout.start + 2 - address
            known = self._known_headers.setdefault(place, {})
            known[header[:place] + header[place + 8 :]] = spec, element.big_endian

    def _check_extents(self) -> None:
        """A damaged address seldom lands on free space. Two names for one dataset are no damage."""
        end, previous = 96, 0
        for offset, size, path in sorted((it.offset, it.size, path) for path, it in self.pieces.items()):
            if size and self._addresses[path] != previous:
                if offset < end or offset + size > self._end:
                    raise damaged(f"the values of {path!r} overlap others, or lie past its end")
                end, previous = offset + size, self._addresses[path]

    # Groups.

    def _members(self, groups: list[tuple[str, int, int]]) -> list[tuple[str, int]]:
        """The paths and addresses of all that the groups hold."""
        self._cache.prefetch((at, 120) for _, tree, heap in groups for at in (tree, heap))
        # From here on a group is its prefix, its heap's address and size, and a node with its last key.
        leaves = []
        for path, tree, heap in groups:
            nodes = self._symbol_nodes(tree)
            if nodes:
                signature, size, names = _heap_header(self._read(heap, 32))
                if signature != b"HEAP\0":
                    raise damaged(f"the names in {path or '/'!r} are lost")
                leaves.append((path and path + "/", names, size, nodes))
        self._cache.prefetch((names, size) for _, names, size, _ in leaves)
        self._cache.prefetch((node, 328) for *_, nodes in leaves for node, _ in nodes)
        members: list[tuple[str, int]] = []
        for prefix, names, size, nodes in leaves:
            self._add_members(members, prefix, self._read(names, size), nodes)
        return members

    def _symbol_nodes(self, tree: int) -> list[tuple[int, int]]:
        """The SNODs below a B-tree's node, in order, each with the place of its last name in the heap."""
        nodes = [(tree, 0)]
        while True:
            below, levels = [], set()
            for address, _ in nodes:
                signature, level, count, child, key = _tree_header(self._read(address, 48))
                if signature != b"TREE\0" or address in self._seen:
                    raise damaged(
                        f"the group at byte {address:,} is garbled, or is its own or another's member"
                    )
                self._seen.add(address)
                levels.add(level)
                if count == 1:
                    below.append((child, key))
                elif count:
                    below += _children_and_keys(self._read(address + 32, 16 * count))
            if not below or levels == {0}:
                return below
            nodes = below
            self._cache.prefetch((address, 544) for address, _ in nodes)

    def _add_members(
        self, members: list[tuple[str, int]], prefix: str, names: bytes, nodes: Collection[tuple[int, int]]
    ) -> None:
        previous = b""
        for node, last in nodes:
            signature, count = _symbols_header(self._read(node, 8))
            if signature != b"SNOD\1\0":
                raise damaged(f"the members of {prefix or '/'!r} are lost")
            place = None
            for place, address, kind in _symbols(self._read(node + 8, 40 * count)):
                name = names[place : names.index(0, place)]
                if name <= previous or b"/" in name:
                    raise damaged(f"the names in {prefix or '/'!r} are garbled")
                if kind == _SOFT_LINK and address == _NOWHERE:
                    raise OutsideSubset("soft links")
                previous = name
                self._budget -= len(prefix) + len(name)
                members.append((prefix + name.decode(), address))
            if place != last:
                raise damaged(f"some members of {prefix or '/'!r} are lost")

    # Text.

    def _from_heap(self, address: int, index: int) -> bytes:
        if address not in self._global_heaps:
            self._global_heaps[address] = self._global_heap(address)
        if index not in self._global_heaps[address]:
            raise damaged("an attribute's text is lost")
        text = self._global_heaps[address][index]
        self._budget -= len(text)
        self._read(address, 0)  # Only to hold the budget.
        return text

    def _global_heap(self, address: int) -> dict[int, bytes]:
        signature, size = struct.unpack("<5s3xQ", self._read(address, 16))
        if signature != b"GCOL\1":
            raise damaged("an attribute's text is lost")
        data = self._read(address, size)
        objects = {}
        position = 16
        while position + 16 <= size:
            index, length = struct.unpack_from("<H6xQ", data, position)
            if not index:
                break
            objects[index] = data[position + 16 : position + 16 + length]
            position += 16 + length + -length % 8
        return objects


def _dataset_messages(path: str, found: dict[int, tuple[int, int, bytes]]) -> list[_Message]:
    """The dataspace, datatype and layout of an object that is no plain group, if it is a plain dataset."""
    if _EXTERNAL_FILES in found:
        raise leads_elsewhere(path, "has external storage")
    if _LINK in found and _is_external(found[_LINK][2]):
        raise leads_elsewhere(path, "has an external link")
    if _LINK_INFO in found:
        raise OutsideSubset("links, or a newer kind of group")
    if found.keys() == {_DATATYPE}:
        raise OutsideSubset("named types")
    if not found.keys() >= {_DATASPACE, _DATATYPE, _LAYOUT}:
        raise damaged(f"{path or '/'!r} is neither a group nor a dataset")
    space, datatype, layout = (_Message(*found[kind]) for kind in (_DATASPACE, _DATATYPE, _LAYOUT))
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
