"""A model at a glance: what `tfless graph` reports."""

from __future__ import annotations

import re
from typing import Any

from tfless import ops
from tfless.graph.census import count_ops
from tfless.graph.model import Model, load
from tfless.graph.outputs import likely_outputs
from tfless.graph.ports import type_name
from tfless.graph.signatures import TensorSpec, saved_functions
from tfless.graph.values import plain_value, shape_list
from tfless.proto.schema import Message

# What an op can do outside the graph, by its name without an "Experimental" prefix or a version suffix.
_EFFECTS = {
    "runs Python": "PyFunc PyFuncStateless EagerPyFunc",
    "writes files": """
        WriteFile PrintV2 CacheDataset DatasetToTFRecord SaveDataset SnapshotDataset DistributedSave
        SummaryWriter CreateSummaryFileWriter CreateSummaryDbWriter DebugIdentity DebugNanCount
        DebugNumericSummary DebugGradientIdentity DebugGradientRefIdentity CalibrationStatisticsSaver
        DumpTensor FileSystemSetConfiguration""",
    "reads files": """
        ReadFile MatchingFiles MatchingFilesDataset ImmutableConst InitializeTableFromTextFile
        GenerateVocabRemapping LoadAndRemapMatrix FixedUnigramCandidateSampler Skipgram RecordInput
        CSVDataset FixedLengthRecordDataset LMDBDataset TFRecordDataset TextLineDataset SqlDataset LoadDataset
        SnapshotDatasetReader SnapshotChunkDataset ListSnapshotChunksDataset
        FixedLengthRecordReader LMDBReader TFRecordReader TextLineReader WholeFileReader""",
    "uses the network": """
        Rpc TryRpc RpcCall RpcClient RpcServer RpcServerStart DataServiceDataset RegisterDataset
        BigQueryReader GenerateBigQueryReaderPartitions""",
    "writes checkpoints": "Save SaveSlices MergeV2Checkpoints",
    "reads checkpoints": "Restore RestoreSlice DTensorRestore",
}
OP_EFFECTS = {op: effect for effect, names in _EFFECTS.items() for op in names.split()}


def effect_of(op: str) -> str | None:
    """What `op` can do outside the graph, such as "writes files"; None for an op that only computes."""
    return OP_EFFECTS.get(op) or OP_EFFECTS.get(re.sub(r"^Experimental|V\d+$", "", op))


def summarize(model: Any) -> dict[str, Any]:
    """Everything about a Model, or the one at a path, except its nodes; as JSON values."""
    model = load(model)
    graph, counts = model.meta_graph.graph_def, count_ops(model)
    used = sorted(op for op in counts if op not in model.functions)
    effects = {effect: [op for op in used if effect_of(op) == effect] for effect in _EFFECTS}
    definitions = {op: op_def for op in used if (op_def := model.op_def(op))}
    return {
        "kind": model.kind,
        "tags": list(model.tags),
        "tensorflow_version": model.tensorflow_version,
        "tensorflow_git_version": model.tensorflow_git_version,
        "estimated_release": _estimated_release(model.producer),
        "producer": model.producer,
        "min_consumer": model.min_consumer,
        "node_count": counts.total(),
        "top_level_node_count": len(graph.node),
        "function_count": len(graph.library.function),
        "signatures": {
            name: {
                "method_name": signature.method_name,
                "inputs": {key: _describe(spec) for key, spec in signature.inputs.items()},
                "outputs": {key: _describe(spec) for key, spec in signature.outputs.items()},
            }
            for name, signature in model.signatures.items()
        },
        "endpoints": None if model.signatures else _endpoints(model),
        "saved_functions": saved_functions(model.meta_graph.object_graph_def),
        "assets": model.assets,
        "ops": {op: counts[op] for op in sorted(used, key=counts.__getitem__, reverse=True)},
        "custom_ops": [op for op in used if model.is_custom(op)],
        "deprecated_ops": {
            op: model.deprecation_advice(op)
            for op, op_def in definitions.items()
            if op_def.HasField("deprecation")
        },
        "side_effects": {effect: found for effect, found in effects.items() if found},
    }


def _estimated_release(producer: int) -> str | None:
    """The first release to reach a GraphDef version; None where the version is too old or new to tell."""
    versions = {release: ops.registry(release).graph_def_version for release in ops.releases()}
    if producer <= min(versions.values()):
        return None
    return next((release for release, version in versions.items() if version >= producer), None)


def _describe(spec: TensorSpec) -> dict[str, Any]:
    dtype = None if spec.dtype is None else spec.dtype.name
    described = {"name": spec.name, "dtype": dtype, "shape": shape_list(spec.shape)}
    if spec.composite:
        return described | {"composite": spec.composite, "components": list(spec.components)}
    return described


def _endpoints(model: Model) -> dict[str, Any]:
    """In place of a signature: the placeholders and the likely outputs."""
    inputs = {}
    for node in model.meta_graph.graph_def.node:
        if node.op in ("Placeholder", "PlaceholderV2"):
            inputs[node.name] = _placeholder(node, model.producer)
    return {"inputs": inputs, "outputs": [output.name for output in likely_outputs(model)]}


def _placeholder(node: Message, producer: int) -> dict[str, Any]:
    dtype, shape = node.attr.get("dtype"), node.attr.get("shape")
    dims = plain_value(shape) if shape and shape.HasField("shape") else None
    if dims == [] and producer <= 21:  # Until then, an empty shape here meant an unknown one.
        dims = None
    return {"dtype": type_name(dtype.type) if dtype else None, "shape": dims}
