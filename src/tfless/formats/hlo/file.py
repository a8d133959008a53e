"""A dump as a TensorFile."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable, Sequence

from tfless.dtypes import DType
from tfless.errors import DataLossError, Error
from tfless.formats.hlo.contents import Contents
from tfless.formats.hlo.sniff import Identity, identify_dump
from tfless.storage.source import BytesSource, Source
from tfless.tensors.pieces import Array, Decoder, Piece, Shape, Spec, make_spec
from tfless.tensors.program import Anchor
from tfless.tensors.stored import StoredFile
from tfless.xla.stored import Encoding, StoredArray, lost_sizes

# A gzipped dump is unpacked into memory. XLA zips single protobuf messages, which end at this size.
MAX_UNZIPPED_BYTES = 1 << 31
# The compiler numbers these as it goes, so in another program the same name is another constant.
_NUMBERED = re.compile(r"constant(?:[._]\w+)*")


class DumpFile(StoredFile):
    def __init__(self, source: Source, *, verify: bool, padding: bool) -> None:
        identity = identify_dump(source)
        if identity is None:
            raise DataLossError("the file is not an XLA snapshot, module or literal.")
        super().__init__(source.name, source, verify)
        contents = Contents(_as_binary(source, identity), identity.kind)
        self.format = contents.format
        self._entries = contents.entries
        self.arguments = contents.arguments
        self.results = contents.results
        self._constants = contents.constants
        self._module = contents.module
        self._module_lock = threading.Lock()
        self._padding = padding

    def origin(self, name: str) -> str:
        self.spec(name)
        array, find_instruction = self._entries[name]
        op_name = place = ""
        with self._module_lock:
            try:
                if self._module and (instruction := find_instruction(self._module)):
                    op_name = instruction.metadata.op_name or instruction.metadata.op_type
                    place = self._module.source_of(instruction)
            except Error as error:
                raise self.explain(error) from None
        warning = "[padded: real size unknown]" if array.sizes is None else ""
        return " ".join(filter(None, (op_name, place, warning)))

    def anchors(self) -> dict[str, Anchor]:
        import hashlib

        anchors = {}
        for name, constant in self._constants.items():
            if self._module and _NUMBERED.fullmatch(constant.instruction.name):
                array = self._entries[name].array
                digest = hashlib.sha256(repr((array.shape, array.sizes)).encode())
                for part in array.source.scan(array.start, array.end - array.start):
                    digest.update(part)
                with self._module_lock:
                    anchors[name] = Anchor(self._module.use_of(constant), digest.digest())
        return anchors

    def _names(self) -> Iterable[str]:
        return self._entries

    def _find(self, name: str) -> Spec | None:
        if name not in self._entries:
            return None
        array = self._entries[name].array
        try:
            return make_spec(array.shape.element_type.dtype, array.sizes or array.bounds)
        except Error as error:
            raise self.explain(error.about(tensor=name)) from None

    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        array = self._entries[name].array
        if array.sizes is None and not self._padding:
            raise lost_sizes(array.shape)
        piece = Piece(array.source, array.start, array.end - array.start)
        if array.encoding is not Encoding.RAW or array.shape.element_type.bits < 8:
            return [piece._replace(decoder=_LiteralDecoder(array))]
        moving = [axis for axis in array.order if array.bounds[axis] > 1]
        order = None if moving == sorted(moving) else array.order
        return [piece._replace(shape=None if spec.shape == array.bounds else array.bounds, order=order)]


class _LiteralDecoder(Decoder):
    """Varints, and elements of under 8 bits."""

    def __init__(self, array: StoredArray) -> None:
        self._array = array

    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        from tfless.xla.arrays import decode

        return decode(self._array._replace(source=stored, start=0, end=stored.size))


def _as_binary(source: Source, identity: Identity) -> Source:
    if identity.is_gzipped:
        from tfless.storage.compressed import read_gzip
        from tfless.storage.members import expansion_limit

        most = min(MAX_UNZIPPED_BYTES, expansion_limit(source.size))
        source = BytesSource(read_gzip(source, most), source.name)
    if identity.is_text:
        from tfless.proto.text import parse_text, require_text_size

        require_text_size(source.size)
        message = parse_text("xla", identity.kind.value, source.read(0, source.size))
        source = BytesSource(message.SerializeToString(), source.name)
    return source
