"""A model's ops, and what they tell of the constants that they use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from tfless.formats.tflite import schema
from tfless.formats.tflite.contents import Contents, OpCode
from tfless.formats.tflite.flatbuffer import Flatbuffer, as_integers, damaged
from tfless.storage.source import Source

OMITTED = -1  # In place of an optional input.
# These only undo how a constant is stored, so whatever uses their result uses the constant.
_UNPACKING = ("DEQUANTIZE", "DENSIFY")

# The custom ops in which a compiler leaves a model, and what they run on.
ACCELERATORS = {
    "edgetpu-custom-op": "the Edge TPU",
    "ethos-u": "an Ethos-U NPU",
    "DISPATCH_OP": "an NPU",
    "NeutronGraph": "a Neutron NPU",
    "vsi-npu": "a VeriSilicon NPU",
}


class Op(NamedTuple):
    code: OpCode
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: int  # The position of its options' table.


class Use(NamedTuple):
    op: Op
    position: int  # Among the op's inputs.


class Operators:
    def __init__(self, source: Source, contents: Contents) -> None:
        reader = Flatbuffer(source)
        self.by_subgraph = [_ops(reader, contents, number) for number in range(len(contents.subgraphs))]
        # For each subgraph, the key of the constant that a tensor is, or is unpacked from.
        self.keys: list[dict[int, str]] = [{} for _ in contents.subgraphs]
        for key, constant in contents.constants.items():
            self.keys[constant.subgraph][constant.number] = key
        self.dequantized: set[str] = set()
        self.uses: dict[str, list[Use]] = defaultdict(list)
        for ops, keys in zip(self.by_subgraph, self.keys, strict=True):
            for op in ops:
                if is_unpacking(op, keys):
                    keys.setdefault(op.outputs[0], keys[op.inputs[0]])
                    if op.code.name == "DEQUANTIZE":
                        self.dequantized.add(keys[op.inputs[0]])
                    continue
                for position, number in enumerate(op.inputs):
                    if number in keys:
                        self.uses[keys[number]].append(Use(op, position))

    @cached_property
    def accelerator(self) -> str | None:
        """What the model is compiled for. One that only lists such an op, and never runs it, is not."""
        used = (op.code.name for ops in self.by_subgraph for op in ops if op.code.name in ACCELERATORS)
        return ACCELERATORS.get(next(used, ""))


def is_unpacking(op: Op, keys: Mapping[int, str]) -> bool:
    if op.code.name not in _UNPACKING or len(op.inputs) != 1 or len(op.outputs) != 1:
        return False
    return op.inputs[0] in keys and op.outputs[0] != OMITTED


def _ops(reader: Flatbuffer, contents: Contents, subgraph: int) -> list[Op]:
    ops: list[Op] = []
    for batch in reader.batches(schema.Operator, reader.links(contents.subgraphs[subgraph].operators)):
        kinds = batch["opcode_index"]
        if max(kinds) >= len(contents.op_codes):
            raise damaged(f"an op of subgraph {subgraph} is of a kind that the model does not list")
        inputs, outputs = reader.data_of(batch["inputs"], 4), reader.data_of(batch["outputs"], 4)
        used = as_integers(b"".join(inputs + outputs))
        if used and not OMITTED <= min(used) <= max(used) < len(contents.tensors[subgraph]):
            raise damaged(f"an op of subgraph {subgraph} uses a tensor that does not exist")
        codes = [contents.op_codes[kind] for kind in kinds]
        ops += map(Op, codes, map(as_integers, inputs), map(as_integers, outputs), batch["builtin_options"])
    return ops
