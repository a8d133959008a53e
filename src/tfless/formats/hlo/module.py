"""What a dump needs from its HloModuleProto: the constants, and where each value came from.

A constant may be gigabytes. So a large module is walked with the wire scanner, which leaves large literals
in the file, and protobuf parses the rest.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from tfless.errors import DataLossError
from tfless.proto.schema import Message, message_class, parse
from tfless.proto.wire import BYTES, Field, Scanner, bytes_header

# Fields of HloModuleProto, HloComputationProto and HloInstructionProto.
_COMPUTATIONS, _INSTRUCTIONS, _LITERAL = 3, 2, 8

_SMALL_MODULE = 16 << 20
_SMALL_INSTRUCTION = 4 << 10
# These hand on a value that another instruction computed, and the compiler often adds them unlabelled.
_HANDS_ON = ("copy", "bitcast", "reshape", "transpose", "convert")
# The most operations that lie between a value and the one that tells where it came from or goes to.
_MOST_STEPS = 256
_NO_LABEL = ("", "XLA_Retvals")  # TensorFlow gives the second to whatever packs up the results.


class Constant(NamedTuple):
    computation: Computation
    instruction: Message
    in_file: Sequence[Field]  # Where its literal is, if that was too large to parse with it.


class Computation:
    def __init__(self, message: Message, literals: Mapping[int, Sequence[Field]]) -> None:
        """`literals` are those left in the file, by their instruction's position."""
        self.head = message
        self._instructions = message.instructions
        self._literals = literals
        self._sources: dict[int, int] = {}

    def constants(self) -> Iterator[Constant]:
        for position, instruction in enumerate(self._instructions):
            if instruction.opcode == "constant":
                in_file = self._literals.get(position, ())
                if in_file or instruction.HasField("literal"):
                    yield Constant(self, instruction, in_file)

    def instruction(self, identifier: int) -> Message | None:
        position = self._positions.get(_local(identifier))
        return None if position is None else self._instructions[position]

    def source(self, identifier: int) -> Message | None:
        """The instruction, or the first before it that does more than hand a value on unlabelled."""
        passed = set()
        step = self.instruction(identifier := self._sources.get(identifier, identifier))
        while step and identifier not in passed and _only_hands_on(step):
            passed.add(identifier)
            identifier = self._sources.get(step.operand_ids[0], step.operand_ids[0])
            step = self.instruction(identifier)
        self._sources |= dict.fromkeys(passed, identifier)  # Many results may share one long chain.
        return step

    @cached_property
    def first_users(self) -> dict[int, tuple[Message, int]]:
        """For each instruction's local id, the first that takes it, and as which operand."""
        users: dict[int, tuple[Message, int]] = {}
        for instruction in self._instructions:
            for position, operand in enumerate(instruction.operand_ids):
                users.setdefault(_local(operand), (instruction, position))
        return users

    @cached_property
    def parameters(self) -> dict[int, Message]:
        return {one.parameter_number: one for one in self._instructions if one.opcode == "parameter"}

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {_local(instruction.id): at for at, instruction in enumerate(self._instructions)}


def _walk_computation(scanner: Scanner, field: Field) -> Computation:
    message, instructions = _split(scanner, field.start, field.end, "HloComputationProto", _INSTRUCTIONS)
    literals = {}
    data = bytearray(message.SerializeToString())
    for position, (_, _, start, end, _) in enumerate(instructions):
        if end - start > _SMALL_INSTRUCTION:
            instruction, literals[position] = _split(scanner, start, end, "HloInstructionProto", _LITERAL)
            one = instruction.SerializeToString()
        else:
            one = scanner.read(start, end)
        data += bytes_header(_INSTRUCTIONS, len(one)) + one
    return Computation(parse("xla", "HloComputationProto", memoryview(data)), literals)


class Module:
    """It keeps `scanner`, through which the literals that were left in the file are read."""

    def __init__(self, scanner: Scanner, module: Field) -> None:
        self.scanner = scanner
        if module.end - module.start <= _SMALL_MODULE:
            self._head = parse("xla", "HloModuleProto", scanner.read(module.start, module.end))
            self._computations = [Computation(message, {}) for message in self._head.computations]
        else:
            self._head, fields = _split(scanner, module.start, module.end, "HloModuleProto", _COMPUTATIONS)
            self._computations = [_walk_computation(scanner, field) for field in fields]
        self._by_id = {computation.head.id: computation for computation in self._computations}
        entry_name = self._head.entry_computation_name
        named = (one for one in reversed(self._computations) if one.head.name == entry_name)
        entry = next(named, None) if entry_name else self._by_id.get(self._head.entry_computation_id)
        if entry is None:
            raise DataLossError("the module lacks its entry computation; the file is cut off or damaged")
        self._entry = entry

    @property
    def parameter_count(self) -> int:
        return len(self._head.host_program_shape.parameters)

    def constants(self) -> Iterator[Constant]:
        """Those of every computation, the entry's first."""
        for computation in sorted(self._computations, key=lambda one: one is not self._entry):
            yield from computation.constants()

    def argument(self, number: int) -> Message | None:
        return self._entry.parameters.get(number)

    def producer(self, path: tuple[int, ...]) -> Message | None:
        """The instruction that computed the array at this tuple position of the result."""
        computation, identifier, found = self._entry, self._entry.head.root_id, None
        callers: list[tuple[Computation, Message]] = []
        for _ in range(_MOST_STEPS):
            step = computation.source(identifier)
            if step is None:
                break
            opcode, operands = step.opcode, step.operand_ids
            labelled = step.metadata.op_name not in _NO_LABEL
            found = step if labelled else found
            if opcode == "tuple" and path and 0 <= path[0] < len(operands):
                identifier, path = operands[path[0]], path[1:]
            elif opcode == "get-tuple-element" and operands:
                identifier, path = operands[0], (step.tuple_index, *path)
            elif labelled and not path:  # With a path, the label may be that of another member.
                break
            elif opcode in _HANDS_ON and operands:
                identifier = operands[0]
            elif opcode in ("fusion", "call") and (callee := self._callee(step)):
                callers.append((computation, operands))
                computation, identifier = callee, callee.head.root_id
            elif opcode == "parameter" and callers and 0 <= step.parameter_number < len(callers[-1][1]):
                computation, arguments = callers.pop()
                identifier = arguments[step.parameter_number]
            else:
                break
        return found

    def use_of(self, constant: Constant) -> str:
        """The first labelled operation that computes with a constant, and which operand that is."""
        computation, value = constant.computation, constant.instruction
        for _ in range(_MOST_STEPS):
            user, position = computation.first_users.get(_local(value.id), (None, 0))
            if user is None:
                break
            callee = self._callee(user) if user.opcode in ("fusion", "call") else None
            if callee and position in callee.parameters:
                computation, value = callee, callee.parameters[position]
            elif user.opcode in (*_HANDS_ON, "broadcast"):
                value = user
            else:
                return f"{user.metadata.op_name} {user.opcode} {position}" if user.metadata.op_name else ""
        return ""

    def source_of(self, instruction: Message) -> str:
        """`file:line`, or "" if unknown. JAX keeps it in the module's stack frames, innermost first."""
        metadata, index = instruction.metadata, self._head.stack_frame_index
        file, line = metadata.source_file, metadata.source_line
        frame = _nth(index.stack_frames, metadata.stack_frame_id)
        if not file and frame and (location := _nth(index.file_locations, frame.file_location_id)):
            file, line = _nth(index.file_names, location.file_name_id) or "", location.line
        return f"{file}:{line}" if file and line else str(file)

    def _callee(self, instruction: Message) -> Computation | None:
        return next(map(self._by_id.get, instruction.called_computation_ids), None)


def _only_hands_on(step: Message) -> bool:
    return step.opcode in _HANDS_ON and bool(step.operand_ids) and step.metadata.op_name in _NO_LABEL


def _nth(items: Message, identifier: int) -> Message:
    return items[identifier - 1] if 0 < identifier <= len(items) else None


def _local(identifier: int) -> int:
    """Newer XLA puts the computation's id in the high half of an instruction's."""
    return identifier & 0xFFFFFFFF


def _split(scanner: Scanner, start: int, end: int, name: str, bulky: int) -> tuple[Message, list[Field]]:
    """A message parsed without its field `bulky`, and where each of those is. Unknown fields are not read."""
    known = message_class("xla", name).DESCRIPTOR.fields_by_number
    kept, left = [], []
    for field in scanner.fields(start, end):
        if field.number == bulky and field.wire_type == BYTES:
            left.append(field)
        elif field.number in known:
            kept.append(scanner.read(start, field.end))
        start = field.end
    return parse("xla", name, b"".join(kept)), left
