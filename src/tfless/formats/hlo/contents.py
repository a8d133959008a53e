"""Walking a dump's outer messages to name each array in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

from tfless.errors import DataLossError, Error, TruncatedError, UnimplementedError
from tfless.formats.hlo.framed import scan_framed
from tfless.formats.hlo.module import Constant, Module
from tfless.formats.hlo.sniff import Kind
from tfless.proto.schema import Message, parse
from tfless.proto.wire import BYTES, Field, Scanner
from tfless.storage.source import BytesSource, Source
from tfless.xla.stored import StoredArray, scan_literal

# Fields of HloSnapshot, and of HloUnoptimizedSnapshot and its HloInputs. HloProto has a module alone.
_HLO, _ARGUMENTS, _RESULT = 1, 2, 3
_MODULE, _PARTITIONS, _INPUTS = 1, 2, 1

_BUFFER_BYTES = 64 << 10


class Entry(NamedTuple):
    array: StoredArray
    instruction: Callable[[Module], Message | None]  # Finds the one that the array came from.


class Contents:
    """Every array of a binary dump, by name, with no elements read."""

    def __init__(self, source: Source, kind: Kind) -> None:
        self.entries: dict[str, Entry] = {}
        self.arguments: list[str] = []
        self.results: list[str] = []
        self.constants: dict[str, Constant] = {}
        self.module: Module | None = None
        self._scanner = Scanner(source, max(_BUFFER_BYTES, source.tuning.gap))
        walk = {
            Kind.MODULE: self._bare_module,
            Kind.UNOPTIMIZED: self._unoptimized,
            Kind.FRAMED: self._framed,
            Kind.SNAPSHOT: self._snapshot,
            Kind.LITERAL: self._literal,
        }[kind]
        self.format = walk(source.size)
        self._add_constants()

    def _bare_module(self, size: int) -> str:
        self.module = Module(self._scanner, self._scanner.whole())
        return "XLA module"

    def _literal(self, size: int) -> str:
        self._add_result([self._scanner.whole()])
        return "XLA literal"

    def _snapshot(self, size: int) -> str:
        self._find_module(self._fields(_HLO, 0, size))
        arguments, results = self._fields(_ARGUMENTS, 0, size), self._fields(_RESULT, 0, size)
        # A cut between two fields leaves a valid message. A module alone is a snapshot that tools do write.
        if self.module and not results and 0 < len(arguments) < self.module.parameter_count:
            raise TruncatedError(
                f"the file is truncated: it ends after {len(arguments)} of the module's "
                f"{self.module.parameter_count} arguments. Dump or copy it again."
            )
        self._add_arguments("", arguments)
        if results:
            self._add_result(results)
        return "XLA snapshot"

    def _unoptimized(self, size: int) -> str:
        self._find_module([self._scanner.whole()])
        partitions = self._partitions(0, size)
        for prefix, partition in partitions.items():
            self._add_arguments(prefix, self._fields(_INPUTS, partition.start, partition.end))
        return "XLA unoptimized snapshot" if partitions else "XLA module"

    def _framed(self, size: int) -> str:
        length, start = self._scanner.varint(0)
        position = start + length
        self._scanner.source.require(position)
        self._find_module([Field(0, BYTES, start, position, 0)])
        for prefix, partition in self._partitions(start, position).items():
            inputs = parse("xla", "HloInputs", self._scanner.read(partition.start, partition.end))
            for number, descriptor in enumerate(inputs.arguments_descriptors):
                with _about(f"{prefix}arg{number}"):
                    if descriptor.version:
                        raise UnimplementedError(f"argument format {descriptor.version} is not supported")
                    end = position + descriptor.argument_size_bytes
                    self._scanner.source.require(end)
                    self._add_argument(prefix, number, scan_framed(self._scanner, position, end))
                position = end
        if position != size:
            raise DataLossError(f"{size - position:,} unexplained bytes follow the last argument")
        return "XLA unoptimized snapshot"

    def _fields(self, number: int, start: int, end: int) -> list[Field]:
        return self._scanner.payloads(Field(0, BYTES, start, end, 0), number)

    def _find_module(self, holders: list[Field]) -> None:
        if parts := [part for holder in holders for part in self._scanner.payloads(holder, _MODULE)]:
            self.module = Module(*self._scanner.merged(parts))

    def _partitions(self, start: int, end: int) -> dict[str, Field]:
        """Each device's inputs, by the prefix of their names."""
        fields = self._fields(_PARTITIONS, start, end)
        if len(fields) == 1:
            return {"": fields[0]}
        return {f"partition{index}/": field for index, field in enumerate(fields)}

    def _add_arguments(self, prefix: str, literals: list[Field]) -> None:
        for number, literal in enumerate(literals):
            with _about(f"{prefix}arg{number}"):
                self._add_argument(prefix, number, scan_literal(self._scanner, literal.start, literal.end)[1])

    def _add_argument(self, prefix: str, number: int, arrays: list[StoredArray]) -> None:
        for array in arrays:
            name = _dotted(f"{prefix}arg{number}", array.path)
            self.entries[name] = Entry(array, partial(Module.argument, number=number))
            self.arguments.append(name)

    def _add_result(self, parts: list[Field]) -> None:
        with _about("result"):
            arrays = _arrays_of(self._scanner, parts)
        for array in arrays:
            first, *rest = array.path or (0,)
            name = _dotted(f"result{first}", rest)
            self.entries[name] = Entry(array, partial(Module.producer, path=array.path))
            self.results.append(name)

    def _add_constants(self) -> None:
        if self.module is None:
            return

        @cache  # Most constants are the same few scalars.
        def in_memory(literal: bytes) -> list[StoredArray]:
            return scan_literal(Scanner(BytesSource(literal, self._scanner.source.name)), 0, len(literal))[1]

        repeats = 1
        for constant in self.module.constants():
            with _about(constant.instruction.name):
                if constant.in_file:
                    arrays = _arrays_of(self.module.scanner, constant.in_file)
                else:
                    arrays = in_memory(constant.instruction.literal.SerializeToString())
            for array in arrays:
                name = _dotted(constant.instruction.name, array.path)
                # Only one computation's instructions are sure to have distinct names.
                if name in self.entries:
                    name = f"{constant.computation.head.name}/{name}"
                while name in self.entries:
                    repeats += 1
                    name += f"~{repeats}"
                self.entries[name] = Entry(array, partial(_given, constant.instruction))
                self.constants[name] = constant


def _arrays_of(scanner: Scanner, parts: Sequence[Field]) -> list[StoredArray]:
    scanner, literal = scanner.merged(parts)
    return scan_literal(scanner, literal.start, literal.end)[1]


def _given(instruction: Message, module: Module) -> Message:
    return instruction


def _dotted(name: str, path: tuple[int, ...] | list[int]) -> str:
    return ".".join((name, *map(str, path)))


@contextmanager
def _about(tensor: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise error.about(tensor=tensor) from None
