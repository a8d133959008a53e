"""What the release check decodes around a graph's nodes, and the repairs."""

from graph import cases

from tfless import graph
from tfless.graph.rewrite.repair_rules import needs_mending
from tfless.proto.schema import message_class, parse

from support import DATA
from targets import target


def _trimmed(name):
    """Without the saver's nodes and the writer's ops, so that runs are quick and mutations count."""
    model = parse("graph", "SavedModel", (DATA / f"graphs/{name}/saved_model.pb").read_bytes())
    (meta,) = model.meta_graphs
    for field in ("meta_info_def", "saver_def", "signature_def", "collection_def"):
        meta.ClearField(field)
    del meta.graph_def.node[1:]
    functions = meta.graph_def.library.function
    for position in reversed(range(len(functions))):
        if "traced" in functions[position].signature.name or "wrapper" in functions[position].signature.name:
            del functions[position]
        else:
            del functions[position].node_def[8:]
    return model.SerializeToString()


def _models():
    for edit in cases.SURROUNDINGS.values():
        meta = message_class("graph", "MetaGraphDef")(graph_def=cases.parsed([cases.node("anchor", "NoOp")]))
        edit(meta)
        yield message_class("graph", "SavedModel")(meta_graphs=[meta]).SerializeToString()
    for op, inputs, attrs in (
        ("FusedBatchNormV3", "ccccc", {"U": cases.FLOAT, "data_format": 's: "NCHW"'}),
        ("BatchMatMulV2", "cc", {"grad_x": "b: true"}),
        ("SelectV2", "ccc", {}),
        ("Conv", "cc", {"strides": cases.ONES, "padding": 's: "SAME"'}),
        ("Assign", "cc", {}),
        ("RefSwitch", "cc", {}),
    ):
        nodes = [cases.IMAGE, cases.node("AssignMovingAvg", op, *inputs, T=cases.FLOAT, **attrs)]
        yield cases.parsed(nodes).SerializeToString()
    yield from map(_trimmed, ("case", "array-default", "keras2-slots", "mutable-table"))


@target(seeds=_models)
def repairing(data):
    model = graph.load(bytearray(data))
    release = ("1.12", "1.15", "2.22")[len(data) % 3]
    problems = list(filter(needs_mending, graph.review(model, release)))
    if any(problem.repairable for problem in problems):
        try:
            repaired = graph.repair(model, release)
        except graph.NotRepairableError:
            return
        assert graph.check(repaired, release) == []
