"""Checking the nodes that a loader is told to run or feed: the saver's, the set-up op and the signatures'."""

from __future__ import annotations

from collections.abc import Iterator

from tfless.graph.model import INIT_OP_SIGNATURE
from tfless.graph.references import node_of, output_index, upstream
from tfless.graph.release.loaders import FIRST_WITH_EAGER_LOADER, top_level_loaders
from tfless.graph.release.lookup import Lookup
from tfless.graph.release.problems import FAILS_WHEN_RUN, PYTHON, SESSION, Findings, Problem, before, since
from tfless.graph.signatures import Signature, TensorSpec

FIRST_WITH_SET_UP_SIGNATURE = "1.13"
FIRST_TO_WRAP_COMPOSITES = "2.1"


def check_entry_points(top_level: Lookup, found: Findings) -> None:
    model = top_level.model
    for message in _saver_faults(top_level):
        found.add(Problem("saver", message, loaders=top_level_loaders(model)))
    if model.file.kind != "SavedModel":
        return
    if not model.meta_graph.HasField("saver_def") and _has_variable_objects(top_level):
        message = "the model has no saver, so a session leaves its variables without values."
        found.add(Problem("saver", message, FAILS_WHEN_RUN, loaders=(SESSION,)))
    _check_set_up(top_level, found)
    for name, signature in model.signatures.items():
        if name != INIT_OP_SIGNATURE:
            _check_signature(name, signature, top_level, found)


def _has_variable_objects(top_level: Lookup) -> bool:
    return any(saved.HasField("variable") for saved in top_level.model.meta_graph.object_graph_def.nodes)


def _saver_faults(top_level: Lookup) -> Iterator[str]:
    meta = top_level.model.meta_graph
    if not meta.HasField("saver_def"):
        return
    for field in ("save_tensor_name", "restore_op_name"):
        if not getattr(meta.saver_def, field):
            yield f"the saver has no {field}. The program that last rewrote the file probably lost it."
            return
    if top_level.model.file.kind == "SavedModel":  # Importing a MetaGraph restores nothing.
        for field in ("filename_tensor_name", "restore_op_name"):
            name = getattr(meta.saver_def, field)
            if not top_level.has(name):
                yield f"the saver's {field} is {name!r}, which is not in the graph."


def _check_set_up(top_level: Lookup, found: Findings) -> None:
    meta, loaders = top_level.model.meta_graph, top_level_loaders(top_level.model)
    by_collection = None  # The releases that look for the set-up op in a collection.
    if INIT_OP_SIGNATURE in meta.signature_def:
        by_collection = before(FIRST_WITH_SET_UP_SIGNATURE)
        stored = meta.signature_def[INIT_OP_SIGNATURE].outputs.get(INIT_OP_SIGNATURE)
        name = "" if stored is None else stored.name
        if not top_level.has(name):
            message = f"the set-up op {name!r} is not in the graph."
            found.add(Problem("set-up", message, loaders=loaders), since(FIRST_WITH_SET_UP_SIGNATURE))
    for key in ("saved_model_main_op", "legacy_init_op"):
        if key in meta.collection_def:
            count = len(meta.collection_def[key].node_list.value)
            if count != 1:
                message = f"the collection {key!r} must name one set-up op, not {count:,}."
                found.add(Problem("set-up", message, loaders=loaders), by_collection)
            return


def _check_signature(name: str, signature: Signature, top_level: Lookup, found: Findings) -> None:
    """Python's loader makes each signature of a TF1 model into a function. A session waits to be asked."""
    model, eager = top_level.model, since(FIRST_WITH_EAGER_LOADER)
    inputs, outputs = _tensors(signature.inputs), _tensors(signature.outputs)
    lost = [tensor for tensor in inputs + outputs if not top_level.has(tensor)]
    if lost:
        problem = Problem(
            "signature", f"the signature {name!r} names {lost[0]!r}, which is not in the graph."
        )
        found.add(problem._replace(effect=FAILS_WHEN_RUN, loaders=top_level_loaders(model)))
        if not model.has_objects:
            found.add(problem._replace(loaders=(PYTHON,)), eager)
    if lost or model.has_objects:
        return
    if any(spec.composite for spec in signature.inputs.values()):
        message = (
            f"the signature {name!r} has a sparse or ragged input, which needs {FIRST_TO_WRAP_COMPOSITES}."
        )
        too_early = [release for release in before(FIRST_TO_WRAP_COMPOSITES) if release in eager]
        found.add(Problem("signature", message, loaders=(PYTHON,)), too_early)
    if unfed := _unfed_placeholders(inputs, outputs, top_level):
        message = f"the signature {name!r} needs the placeholder {unfed[0]!r}, which is not among its inputs."
        found.add(Problem("signature", message, loaders=(PYTHON,)), eager)


def _tensors(specs: dict[str, TensorSpec]) -> list[str]:
    return [name for spec in specs.values() for name in spec.components or (spec.name,)]


def _unfed_placeholders(inputs: list[str], outputs: list[str], top_level: Lookup) -> list[str]:
    fed = {node_of(name) for name in inputs if output_index(name) == 0}
    unfed = {name: node for name, node in top_level.nodes.items() if name not in fed}
    return sorted(name for name in upstream(unfed, outputs) if unfed[name].op == "Placeholder")
