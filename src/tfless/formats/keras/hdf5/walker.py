"""Lists the HDF5 that Keras writes: superblock 0, symbol-table groups and contiguous datasets.

    superblock   signature, version at 8, the file's length at 40, the root object's address at 64
    group        an object (see headers.py) with the addresses of a B-tree and of a heap of the members' names
    TREE         level at 5, count at 6, then from 24 keys and children in turn. Level 0 points at SNODs
    SNOD         count at 6, then from 8 entries: the name's place in the heap, an object's address, a kind

Nothing here has a checksum, so whatever is stored twice is compared. A file on disk is walked in the order
of its addresses; a remote one level by level, so that each takes few round trips.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from struct import Struct

from tfless.errors import Error
from tfless.formats.keras.hdf5 import messages
from tfless.formats.keras.hdf5.contents import (
    Attribute,
    Contents,
    OutsideSubset,
    damaged,
    never_written,
    unknown_type,
)
from tfless.formats.keras.hdf5.headers import (
    CONTINUATION,
    LINK_INFO,
    SYMBOL_TABLE,
    Messages,
    dataset_messages,
    object_prefix,
    read_messages,
    two_addresses,
)
from tfless.formats.keras.hdf5.records import RECORD_BYTES, Records
from tfless.formats.keras.hdf5.texts import Texts
from tfless.storage.source import Source
from tfless.tensors.pieces import Spec, make_spec

SIGNATURE = b"\x89HDF\r\n\x1a\n"

_SOFT_LINK = 2
_NOWHERE = (1 << 64) - 1
_DATASET_HEADER_BYTES = 272  # As HDF5 first allots it.
_ONE_LEAF = b"TREE\0\0\1\0"
_BATCH = 16  # Objects at a time on a disk, so that their members are visited while the pages are at hand.

_superblock = Struct("<8sB4xBB9xQ8xQ16xQ").unpack
# The type of an object's first message, and the two addresses that a group's has.
_first_message = Struct("<B15xH6xQQ").unpack_from
_continued = Struct("<H6xQQ").unpack_from
_address = Struct("<Q").unpack_from
_heap_header = Struct("<8sQ8xQ").unpack_from
_tree_header = Struct("<8s24xQQ").unpack_from
_children_and_keys = Struct("<QQ").iter_unpack
_symbols_header = Struct("<6sH").unpack_from
_symbols = Struct("<QQI20x").iter_unpack

# Plain tuples: with thousands of objects, named ones take a third of the time of a listing.
_Object = tuple[int, str]  # Its address and path.
_Group = tuple[str, int, int]  # Its path, and the addresses of its B-tree and heap.


class Walker(Contents):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._records = Records(source)
        self._texts = Texts(self._records)
        self._addresses: dict[str, int] = {}
        self._attributes: dict[str, dict[str, Attribute]] = {}
        self._trees: set[int] = set()
        # Datasets of one dtype and shape have the same header but for the values' address. This goes from
        # that address's place in a header, and the rest of the header, to the Spec.
        self._known_headers: dict[int, dict[bytes, Spec]] = {}
        pending = [(self._root_address(), "")]
        with self._parsing():
            while pending:
                count = len(pending) if self._records.is_remote else _BATCH
                batch = pending[-count:]
                del pending[-count:]
                pending += sorted(self._members(self._visit(batch)))
        self._check_extents()

    def attributes(self, path: str) -> Mapping[str, Attribute]:
        if path not in self._attributes and path in self._addresses:
            bodies: list[bytes] = []
            with self._parsing():
                read_messages(self._records, self._addresses[path], bodies)
                self._attributes[path] = dict(messages.attribute(body, self._texts.get) for body in bodies)
        return self._attributes.get(path, {})

    def release(self) -> None:
        self._records.release()

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (struct.error, IndexError, ValueError) as error:
            if isinstance(error, Error):
                raise
            raise damaged("a record is cut short or garbled").about(path=self.source.name) from error
        except Error as error:
            raise error.about(path=self.source.name) from None

    def _root_address(self) -> int:
        self.source.require(96)
        signature, version, offset_size, length_size, base, end, root = _superblock(self._records.read(0, 72))
        if signature != SIGNATURE:
            raise OutsideSubset("a user block")
        if version in (1, 2, 3):
            raise OutsideSubset("a newer layout")
        if version or base or not {offset_size, length_size} <= {2, 4, 8}:
            raise damaged("its superblock is garbled")
        if offset_size != 8 or length_size != 8:
            raise OutsideSubset("short addresses")
        self.source.require(end)
        self._records.end = end
        return int(root)

    # Objects.

    def _visit(self, objects: list[_Object]) -> list[_Group]:
        """Enter the datasets, and return the groups."""
        records, shift, mask = self._records, self._records.shift, self._records.mask
        if records.is_remote:
            self._prefetch_objects(objects)
        groups = []
        for address, path in objects:
            self._addresses[path] = address
            page, start = records[address >> shift], address & mask
            version, kind, tree, heap = _first_message(page, start)
            if kind == CONTINUATION:  # A group's first attribute pushes its symbol table out.
                kind, tree, heap = _continued(records[tree >> shift], tree & mask)
            if kind == SYMBOL_TABLE and version == 1:
                groups.append((path, tree, heap))
                continue
            end = start + _DATASET_HEADER_BYTES
            for place, known in self._known_headers.items():
                if spec := known.get(page[start : start + place] + page[start + place + 8 : end]):
                    (offset,) = _address(page, start + place)
                    if offset != _NOWHERE:
                        self.specs[path] = spec
                        self.offsets[path] = offset
                        break
            else:
                found = read_messages(self._records, address)
                if SYMBOL_TABLE in found and LINK_INFO not in found:
                    tree, heap = two_addresses(found[SYMBOL_TABLE][2])
                    groups.append((path, tree, heap))
                else:
                    self._add_dataset(path, address, page[start:end], found)
        return groups

    def _prefetch_objects(self, objects: list[_Object]) -> None:
        self._records.prefetch(address for address, _ in objects)
        firsts = [_first_message(self._records[address]) for address, _ in objects]
        self._records.prefetch(rest for _, kind, rest, _ in firsts if kind == CONTINUATION)

    def _add_dataset(self, path: str, address: int, header: bytes, found: Messages) -> None:
        space, datatype, layout = dataset_messages(path, found)
        offset, size = two_addresses(layout.body, 2)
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
        self.add(path, spec, offset if size else 0, element.big_endian)
        is_whole = 16 + object_prefix(header)[2] == len(header) == _DATASET_HEADER_BYTES
        is_inside = all(address < start < address + len(header) for start, _, _ in found.values())
        if path in self.offsets and is_whole and is_inside:
            place = layout.start + 2 - address
            self._known_headers.setdefault(place, {})[header[:place] + header[place + 8 :]] = spec

    def _check_extents(self) -> None:
        """A damaged address seldom lands on free space. Two names for one dataset are no damage."""
        offsets = self.offsets | {path: piece.offset for path, piece in self.pieces.items() if piece.size}
        end, previous = 96, ""
        for path in sorted(offsets, key=offsets.__getitem__):
            if offsets[path] < end and self._addresses[path] != self._addresses[previous]:
                raise damaged(f"the values of {path!r} overlap others")
            end, previous = offsets[path] + self.specs[path].nbytes, path
        if end > self._records.end:
            raise damaged(f"the values of {previous!r} lie past its end")

    # Groups.

    def _members(self, groups: list[_Group]) -> list[_Object]:
        records, shift, mask = self._records, self._records.shift, self._records.mask
        if records.is_remote:
            self._prefetch_groups(groups)
        members: list[_Object] = []
        spelled = 0
        for path, tree, heap in groups:
            self.groups.add(path)
            head, node, last = _tree_header(records[tree >> shift], tree & mask)
            if head == _ONE_LEAF and tree not in self._trees:
                self._trees.add(tree)
                nodes = [(node, last)]
            elif not (nodes := self._symbol_nodes(tree)):
                continue
            signature, size, first = _heap_header(records[heap >> shift], heap & mask)
            if signature != b"HEAP\0\0\0\0":
                raise damaged(f"the names in {path or '/'!r} are lost")
            if size <= RECORD_BYTES:
                names = records[first >> shift][first & mask : (first & mask) + size]
            else:
                names = records.read(first, size)
            prefix, previous, place = path and path + "/", "", None
            for node, last in nodes:
                page, start = records[node >> shift], node & mask
                signature, count = _symbols_header(page, start)
                symbols = (
                    page[start + 8 : start + 8 + 40 * count]
                    if count <= 8
                    else records.read(node + 8, 40 * count)
                )
                for place, address, kind in _symbols(symbols):
                    name = names[place : names.index(0, place)].decode()
                    if name <= previous or "/" in name:
                        raise damaged(f"the names in {path or '/'!r} are garbled")
                    if kind == _SOFT_LINK and address == _NOWHERE:
                        raise OutsideSubset("soft links")
                    previous = name
                    members.append((address, prefix + name))
                    spelled += len(name)
                if place != last or signature != b"SNOD\1\0":
                    raise damaged(f"some members of {path or '/'!r} are lost")
                spelled += count * (40 + len(prefix))
                if spelled > 1 << 16:
                    records.spend(spelled)
                    spelled = 0
        records.spend(spelled)
        return members

    def _prefetch_groups(self, groups: list[_Group]) -> None:
        records = self._records
        records.prefetch(address for _, tree, heap in groups for address in (tree, heap))
        below = [_heap_header(records[heap])[2] for _, _, heap in groups]
        for _, tree, _ in groups:
            head, node, _ = _tree_header(records[tree])
            below += [node] if head == _ONE_LEAF else [node for node, _ in self._children(tree)[1]]
        records.prefetch(below)

    def _symbol_nodes(self, tree: int) -> list[tuple[int, int]]:
        """The SNODs below a B-tree's node, in order, each with the place of its last name in the heap."""
        nodes = [(tree, 0)]
        while True:
            below = []
            for address, _ in nodes:
                if address in self._trees:
                    raise damaged(f"the group at byte {address:,} is its own member, or a member twice")
                self._trees.add(address)
                level, children = self._children(address)
                below += children
            self._records.prefetch(address for address, _ in below)
            if not below or not level:
                return below
            nodes = below

    def _children(self, tree: int) -> tuple[int, list[tuple[int, int]]]:
        """A B-tree node's level, and its children with their last keys."""
        signature, level, count = struct.unpack("<5sBH", self._records.read(tree, 8))
        if signature != b"TREE\0":
            raise damaged(f"the group at byte {tree:,} is garbled")
        return level, list(_children_and_keys(self._records.read(tree + 32, 16 * count))) if count else []
