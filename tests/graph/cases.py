"""The models that real TensorFlow judges: the corpus, the fixtures, and each fault in each place."""

import re
import shutil
from pathlib import Path

from tfless.proto.schema import parse
from tfless.proto.text import parse_text

from support import CORPUS, DATA

GRAPHS = DATA / "graphs"


def node(name, op, *inputs, **attrs):
    """A NodeDef as text. Attribute values are the text of an AttrValue."""
    fields = [f'name: "{name}" op: "{op}"', *(f'input: "{source}"' for source in inputs)]
    fields += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attrs.items()]
    return " ".join(fields)


def const(name, dtype="DT_FLOAT", shape=(1, 1), values=""):
    dims = " ".join(f"dim {{ size: {size} }}" for size in shape)
    value = f"tensor {{ dtype: {dtype} tensor_shape {{ {dims} }} {values} }}"
    return node(name, "Const", dtype=f"type: {dtype}", value=value)


def graph_text(nodes, rest=""):
    return "".join(f"node {{ {text} }}\n" for text in nodes) + rest


FLOAT = "type: DT_FLOAT"
C, IMAGE = const("c"), const("c", shape=(1, 1, 1, 1))
ONES = "list { i: [1, 1, 1, 1] }"

# Each is a few nodes that stand alone.
FAULTS = {
    "none": [C, node("n", "Neg", "c", T=FLOAT)],
    "custom-op": [node("n", "ZeroOut")],
    "new-op": [IMAGE, node("n", "Conv", "c", "c", T=FLOAT, strides=ONES, padding='s: "SAME"')],
    "removed-op": [const("c", "DT_STRING", ()), node("n", "Rpc", "c", "c", "c")],
    "new-attr": [C, node("n", "MatMul", "c", "c", T=FLOAT, grad_a="b: true")],
    "new-attr-default": [C, node("n", "MatMul", "c", "c", T=FLOAT, grad_a="b: false")],
    "unheard-of-attr": [C, node("n", "Neg", "c", T=FLOAT, colour="i: 3")],
    "private-attr": [C, node("n", "Neg", "c", T=FLOAT, _colour="i: 3")],
    "missing-attr": [IMAGE, node("n", "AvgPool", "c", T=FLOAT, ksize=ONES, strides=ONES)],
    "empty-attr": [C, node("n", "LeakyRelu", "c", T=FLOAT, alpha="")],
    "empty-list": [C, node("n", "Squeeze", "c", T=FLOAT, squeeze_dims="list {}")],
    "wrong-kind": [C, node("n", "LeakyRelu", "c", T=FLOAT, alpha="i: 1")],
    "placeholder-attr": [C, node("n", "LeakyRelu", "c", T=FLOAT, alpha='placeholder: "a"')],
    "new-dtype": [const("c", "DT_UINT64"), node("n", "AddV2", "c", "c", T="type: DT_UINT64")],
    "new-data-type": [node("n", "Placeholder", dtype="type: DT_INT4")],
    "ref-dtype": [node("n", "Placeholder", dtype="type: DT_FLOAT_REF")],
    "bad-string": [C, node("n", "BiasAddGrad", "c", T=FLOAT, data_format='s: "CHWN"')],
    "below-minimum": [C, node("n", "ParallelConcat", T=FLOAT, N="i: 0", shape="shape { dim { size: 1 } }")],
    "deprecated-op": [C, node("n", "TopK", "c", T=FLOAT, k="i: 1")],
    "input-count": [C, node("n", "Neg", "c", "c", T=FLOAT)],
    "input-dtype": [const("c", "DT_INT32"), node("n", "Neg", "c", T=FLOAT)],
    "input-not-ref": [C, node("n", "AssignSub", "c", "c", T=FLOAT)],
    "unknown-input": [node("n", "Neg", "nowhere", T=FLOAT)],
    "unknown-control-input": [node("n", "NoOp", "^nowhere")],
    "unknown-output": [C, node("n", "Neg", "c:1", T=FLOAT)],
    "control-first": [C, node("n", "Neg", "^c", "c", T=FLOAT)],
    "repeated-name": [C, C],
    "bad-name": [const("a b")],
    "lost-colocation": [node("n", "NoOp", _class='list { s: "loc:@nowhere" }')],
    "cycle": [node("n", "NoOp", "^m"), node("m", "NoOp", "^n")],
    "missing-function": [
        node("n", "PartitionedCall", Tin="list {}", Tout="list {}", f='func { name: "nowhere" }')
    ],
}

TABLE = [
    node("lookup", "HashTableV2", key_dtype="type: DT_STRING", value_dtype="type: DT_INT64"),
    node("fill", "InitializeTableFromTextFileV2", "lookup", "words", key_index="i: -2", value_index="i: -1"),
]

VERSIONS = {
    "min-consumer": "producer: 27 min_consumer: 1000",
    "bad-consumer": "producer: 27 bad_consumers: [561, 1482]",
    "future-producer": "producer: 100000",
}

# What a newer TensorFlow would have put in `stripped_op_list` for the faults that have a default.
WRITER_OPS = 'op { name: "MatMul" attr { name: "grad_a" type: "bool" default_value { b: false } } }'


def _function(name, nodes):
    """A function of no arguments. Inside one, an input is `node:output_name:index`."""
    body = " ".join(f"node_def {{ {text} }}" for text in nodes)
    body = re.sub(r'input: "(\w+)(?::(\d))?"', lambda m: f'input: "{m[1]}:output:{m[2] or 0}"', body)
    return f'function {{ signature {{ name: "{name}" }} {body} }}'


def _placed(nodes, place):
    """A graph with `nodes` at the top level or in a function."""
    inner, no_types = 'func { name: "inner" }', {"Tin": "list {}", "Tout": "list {}"}
    branches = {"then_branch": inner, "else_branch": inner}
    top = {
        "top": nodes,
        "uncalled": [],
        "called": [node("call", "inner")],
        "called-by-attr": [node("call", "PartitionedCall", f=inner, **no_types)],
        "called-statefully": [node("call", "StatefulPartitionedCall", f=inner, **no_types)],
        "called-blindly": [node("call", "inner", _disable_call_shape_inference="b: true")],
        "branch": [C, node("call", "If", "c", Tcond=FLOAT, **branches, **no_types)],
        "nested": [node("call", "outer")],
    }[place]
    functions = [_function("inner", nodes)] * (place != "top")
    functions += [_function("outer", [node("call", "inner")])] * (place == "nested")
    text = graph_text([node("anchor", "NoOp"), *top], f"library {{ {' '.join(functions)} }}")
    return parse_text("graph", "GraphDef", text.encode())


def _write_graph(path, graph, versions="producer: 27"):
    graph.versions.CopyFrom(parse_text("tensor", "VersionDef", versions.encode()))
    path.write_bytes(graph.SerializeToString())


def edited_copy(base, path, edit):
    """Copy a fixture SavedModel, and call `edit` on each of its MetaGraphs."""
    shutil.copytree(GRAPHS / base, path)
    model = parse("graph", "SavedModel", (path / "saved_model.pb").read_bytes())
    for meta in model.meta_graphs:
        edit(meta)
    (path / "saved_model.pb").write_bytes(model.SerializeToString(deterministic=True))
    return path


def _adding(graph):
    def edit(meta):
        meta.graph_def.MergeFrom(graph)
        (writer_op,) = parse_text("op", "OpList", WRITER_OPS.encode()).op
        next(op for op in meta.meta_info_def.stripped_op_list.op if op.name == "MatMul").MergeFrom(writer_op)

    return edit


def _with_versions(text):
    return lambda meta: meta.graph_def.versions.CopyFrom(parse_text("tensor", "VersionDef", text.encode()))


def _replacing_variables(base, path, source):
    edited_copy(base, path, lambda meta: None)
    shutil.rmtree(path / "variables")
    if source:
        shutil.copytree(GRAPHS / source / "variables", path / "variables")


def _initialize_table(meta):
    meta.signature_def["__saved_model_init_op"].outputs["__saved_model_init_op"].name = "fill"


def _restore_table_into_w(meta):
    for names in meta.graph_def.node:
        if names.op == "Const" and names.name.endswith("/tensor_names"):
            keys = names.attr["value"].tensor.string_val
            keys[:] = [b"table" if key == b"w" else key for key in keys]


def _reshape_variable(meta):
    for saved in meta.object_graph_def.nodes:
        if saved.HasField("variable"):
            saved.variable.shape.dim[0].size = 5


def _retype_variable(meta):
    for saved in meta.object_graph_def.nodes:
        if saved.HasField("variable"):
            saved.variable.dtype = "DT_DOUBLE"


def made_to_fail(folder):
    """Write the faulty models into `folder`, and return their paths by name."""
    paths = {}

    def path(*parts):
        return paths.setdefault("/".join(parts), Path(folder, ".".join(parts)))

    for fault, nodes in FAULTS.items():
        for place in ("top", "uncalled", "called"):
            _write_graph(path("graph", place, fault), _placed(nodes, place))
        for base in ("tf1", "tf2"):
            for place in ("top", "uncalled"):
                edited_copy(base, path(base, place, fault), _adding(_placed(nodes, place)))
    for place in ("called-by-attr", "called-statefully", "called-blindly", "branch", "nested"):
        _write_graph(path("graph", place, "custom-op"), _placed(FAULTS["custom-op"], place))
    for number in range(22, 35):
        placeholder = node("n", "Placeholder", dtype=f"type: {number}")
        _write_graph(path("graph", "data-type", str(number)), _placed([placeholder], "top"))
    for name, versions in VERSIONS.items():
        _write_graph(path("graph", "versions", name), _placed([], "top"), versions)
        for base in ("tf1", "tf2"):
            edited_copy(base, path(base, "versions", name), _with_versions(versions))
    for name, version in (("before-deprecation", 6), ("at-deprecation", 7)):
        deprecated = _placed(FAULTS["deprecated-op"], "top")
        _write_graph(path("graph", "versions", name), deprecated, f"producer: {version}")
    shadow = parse_text("graph", "GraphDef", f"library {{ {_function('Conv', [])} }}".encode())
    _write_graph(path("graph", "functions", "named-like-an-op"), shadow)
    for base, other in (("tf1", "tf2"), ("tf2", "tf1")):
        _replacing_variables(base, path(base, "files", "no-variables"), None)
        _replacing_variables(base, path(base, "files", "other-variables"), other)
        for name, lost in (("no-shard", "variables/*.data-*"), ("no-asset", "assets/*")):
            next(edited_copy(base, path(base, "files", name), lambda meta: None).glob(lost)).unlink()
    _replacing_variables("keras2-no-slots", path("tf2", "files", "fewer-variables"), "tf2")
    _replacing_variables("newest", path("tf2", "files", "more-variables"), "keras2-no-slots")
    edited_copy("tf1", path("tf1", "files", "other-shape"), _restore_table_into_w)
    table = _adding(_placed(TABLE, "top"))
    for name in ("table", "table-without-asset"):
        edited_copy("tf1", path("tf1", "files", name), lambda meta: (table(meta), _initialize_table(meta)))
    (paths["tf1/files/table-without-asset"] / "assets/words.txt").unlink()
    edited_copy("tf2", path("tf2", "files", "other-shape"), _reshape_variable)
    edited_copy("tf2", path("tf2", "files", "other-dtype"), _retype_variable)
    return paths


def fixtures():
    return {f"fixture/{path.name}": path for path in sorted(GRAPHS.iterdir()) if path.suffix != ".json"}


def corpus():
    """Every undamaged graph in the corpus; empty without it."""
    patterns = ("sm-*", "gd-*/*", "mg-*/*", "v2-*/*.meta")
    paths = [path for pattern in patterns for path in sorted(CORPUS.glob(pattern))]
    return {f"corpus/{path.relative_to(CORPUS).as_posix()}": path for path in paths}


def parsed(nodes, rest=""):
    """A GraphDef message of these nodes."""
    return parse_text("graph", "GraphDef", graph_text(nodes, rest).encode())


def written(path, message):
    path.write_bytes(message.SerializeToString())
    return path
