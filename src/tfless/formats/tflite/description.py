"""What `tfless graph` says of a model: how to call it, what it needs, and what is attached to it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tfless.errors import DataLossError
from tfless.formats.sections import section
from tfless.formats.tflite import schema
from tfless.formats.tflite.contents import Contents
from tfless.formats.tflite.flatbuffer import Flatbuffer, damaged
from tfless.formats.tflite.operators import OMITTED, Operators
from tfless.storage.source import Source
from tfless.storage.zip import Zip
from tfless.tensors.file import Description
from tfless.tensors.units import byte_size, counted

_FLEX = "Flex"  # Before the name of a TensorFlow op, which the Flex delegate runs.
_VERSION_BYTES = 64
_LAST_TABLE_BYTES = 128
_ZIP_START = b"PK\x03\x04"
_ZIP_END = b"PK\x05\x06"
_ZIP_END_BYTES = 22

Facts = dict[str, Any]


def describe(source: Source, contents: Contents, operators: Operators, notes: list[str]) -> Description:
    model = _Model(source, contents)
    counts = Counter(op.code for ops in operators.by_subgraph for op in ops)
    ops: dict[str, Facts] = {}
    for code, count in sorted(counts.items()):
        entry = ops.setdefault(code.name, {"count": 0, "versions": []})
        entry["count"] += count
        entry["versions"].append(code.version)
    custom = sorted({code.name for code in counts if code.is_custom})
    metadata = model.metadata()
    # Writers store the op codes last.
    last_table = max(model.reader.links(contents.model.operator_codes), default=0)
    facts = {
        "description": model.reader.text(contents.model.description),
        "min_runtime_version": model.runtime_version(metadata),
        "compiled_for": operators.accelerator,
        "signatures": model.signatures(),
        "subgraphs": [model.subgraph(number, len(ops)) for number, ops in enumerate(operators.by_subgraph)],
        "ops": dict(sorted(ops.items(), key=lambda item: -item[1]["count"])),
        "custom_ops": [name for name in custom if not name.startswith(_FLEX)],
        "flex_ops": [name for name in custom if name.startswith(_FLEX)],
        "metadata": {name: size for name, (_, size) in metadata.items()},
        "attached_files": _attached_files(source, last_table),
    }
    return Description(facts, [*notes, *_lines(facts)])


class _Model:
    def __init__(self, source: Source, contents: Contents) -> None:
        self.reader = Flatbuffer(source)
        self._contents = contents

    def metadata(self) -> dict[str, tuple[int, int]]:
        """The offset and size of each entry."""
        found = {}
        for entry in self.reader.tables(schema.Metadata, self._contents.model.metadata):
            offset, size = self._contents.extents(self.reader, [entry.buffer]).get(entry.buffer, (0, 0))
            self.reader.read(offset + size, 0)  # Raises if it is cut off.
            found[self.reader.text(entry.name)] = offset, size
        return found

    def runtime_version(self, metadata: dict[str, tuple[int, int]]) -> str | None:
        offset, size = metadata.get("min_runtime_version", (0, 0))
        padded = self.reader.read(offset, min(size, _VERSION_BYTES))
        return padded.rstrip(b"\0").decode(errors="backslashreplace") or None

    def signatures(self) -> Facts:
        signatures = {}
        for signature in self.reader.tables(schema.SignatureDef, self._contents.model.signature_defs):
            subgraph = signature.subgraph_index
            signatures[self.reader.text(signature.signature_key)] = {
                "subgraph": subgraph,
                "inputs": self._named_tensors(subgraph, signature.inputs),
                "outputs": self._named_tensors(subgraph, signature.outputs),
            }
        return signatures

    def subgraph(self, number: int, op_count: int) -> Facts:
        subgraph = self._contents.subgraphs[number]
        return {
            "name": self.reader.text(subgraph.name),
            "op_count": op_count,
            "tensor_count": len(self._contents.tensors[number]),
            "inputs": self._tensors(number, subgraph.inputs),
            "outputs": self._tensors(number, subgraph.outputs),
        }

    def _named_tensors(self, subgraph: int, vector: int) -> Facts:
        entries = self.reader.tables(schema.TensorMap, vector)
        return {self.reader.text(it.name): self._tensor(subgraph, it.tensor_index) for it in entries}

    def _tensors(self, subgraph: int, vector: int) -> list[Facts]:
        return [
            self._tensor(subgraph, number) for number in self.reader.numbers("i", vector) if number != OMITTED
        ]

    def _tensor(self, subgraph: int, number: int) -> Facts:
        tensors = self._contents.tensors
        if subgraph >= len(tensors) or not 0 <= number < len(tensors[subgraph]):
            raise damaged(f"an input or output is tensor {number:,} of subgraph {subgraph:,}, which it lacks")
        tensor = self.reader.table(schema.Tensor, tensors[subgraph][number])
        dims = self.reader.numbers("i", tensor.shape_signature) or self.reader.numbers("i", tensor.shape)
        parameters = self.reader.table(schema.QuantizationParameters, tensor.quantization)
        quantization = None
        if scale := self.reader.numbers("f", parameters.scale):
            quantization = {
                "scale": [value if math.isfinite(value) else None for value in scale],
                "zero_point": list(self.reader.numbers("q", parameters.zero_point)),
                "axis": parameters.quantized_dimension if len(scale) > 1 else None,
            }
        return {
            "name": self.reader.text(tensor.name),
            "index": number,
            "dtype": schema.TENSOR_TYPES.get(tensor.type, f"type {tensor.type}"),
            "shape": [None if length < 0 else length for length in dims],
            "quantization": quantization,
        }


def _attached_files(source: Source, last_table: int) -> dict[str, int]:
    """Labels and vocabularies come in a zip that is appended to the model. A cut one has no end."""
    after_model = source.read(last_table, min(_LAST_TABLE_BYTES, source.size - last_table))
    end = source.read(max(0, source.size - _ZIP_END_BYTES), len(_ZIP_END))
    if end != _ZIP_END and _ZIP_START not in after_model:
        return {}
    try:
        return {member.name: member.size for member in Zip(source).members}
    except DataLossError:
        raise DataLossError(
            "the files that are attached to the model, such as its labels, are truncated or damaged. The "
            "weights can still be read; for the rest, fetch the file again."
        ) from None


def _lines(facts: Facts) -> Iterator[str]:
    subgraphs = facts["subgraphs"]
    if facts["description"]:
        yield f"Description: {facts['description']}"
    yield f"Least runtime version: {facts['min_runtime_version'] or 'not recorded'}"
    yield f"{counted(sum(it['op_count'] for it in subgraphs), 'op')} in {counted(len(subgraphs), 'subgraph')}"
    for key, signature in facts["signatures"].items():
        rows = [["input", name, *_cells(tensor)] for name, tensor in signature["inputs"].items()]
        rows += [["output", name, *_cells(tensor)] for name, tensor in signature["outputs"].items()]
        yield from section(f"Signature {key} (subgraph {signature['subgraph']})", rows)
    if all(signature["subgraph"] != 0 for signature in facts["signatures"].values()):
        rows = [["input", *_cells(tensor)] for tensor in subgraphs[0]["inputs"]]
        rows += [["output", *_cells(tensor)] for tensor in subgraphs[0]["outputs"]]
        yield from section("Inputs and outputs (the model has no signature for them)", rows)
    if len(subgraphs) > 1:
        rows = [[str(at), it["name"], counted(it["op_count"], "op")] for at, it in enumerate(subgraphs)]
        yield from section("Subgraphs", rows)
    rows = [
        [name, f"{op['count']:,}", "version " + ", ".join(map(str, op["versions"]))]
        for name, op in facts["ops"].items()
    ]
    yield from section("Ops", rows)
    yield from section("Custom ops, which the program must register", [[it] for it in facts["custom_ops"]])
    yield from section("Flex ops, which need TensorFlow's Flex delegate", [[it] for it in facts["flex_ops"]])
    for title, key in (("Metadata", "metadata"), ("Attached files", "attached_files")):
        yield from section(title, [[name, byte_size(size)] for name, size in facts[key].items()])


def _cells(tensor: Facts) -> list[str]:
    return [
        tensor["dtype"],
        str(tensor["shape"]),
        tensor["name"] or f"tensor {tensor['index']}",
        _pairs(tensor),
    ]


def _pairs(tensor: Facts) -> str:
    quantization = tensor["quantization"]
    if quantization is None:
        return ""
    scale, zero_point, axis = quantization["scale"], quantization["zero_point"], quantization["axis"]
    if axis is not None:
        return f"{len(scale):,} scales along axis {axis}"
    shown = "not finite" if scale[0] is None else f"{scale[0]:.9g}"
    return f"scale {shown}, zero point {zero_point[0] if zero_point else 0}"
