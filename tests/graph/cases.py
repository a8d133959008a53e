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


FLOAT, INT = "type: DT_FLOAT", "type: DT_INT32"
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
    functions = [] if place == "top" else [_function("inner", nodes)]
    if place == "nested":
        functions.append(_function("outer", [node("call", "inner")]))
    text = graph_text([node("anchor", "NoOp"), *top], f"library {{ {' '.join(functions)} }}")
    return parse_text("graph", "GraphDef", text.encode())


def _write_graph(path, graph, versions="producer: 27"):
    graph.versions.CopyFrom(parse_text("tensor", "VersionDef", versions.encode()))
    path.write_bytes(graph.SerializeToString())


def _read_saved_model(folder):
    return parse("graph", "SavedModel", (folder / "saved_model.pb").read_bytes())


def edited_copy(base, path, *edits):
    """Copy a fixture SavedModel, and call each edit on each of its MetaGraphs."""
    shutil.copytree(GRAPHS / base, path)
    model = _read_saved_model(path)
    for meta in model.meta_graphs:
        for edit in edits:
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
    edited_copy(base, path)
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


def _collecting(key, text):
    def edit(meta):
        meta.collection_def[key].CopyFrom(parse_text("graph", "CollectionDef", text.encode()))

    return edit


def _collecting_item(key, kind, text):
    item = parse_text("graph", kind, text.encode()).SerializeToString()
    return lambda meta: meta.collection_def[key].bytes_list.value.append(item)


def _setting(find, field, value):
    return lambda meta: setattr(find(meta), field, value)


def _saver(meta):
    return meta.saver_def


def _output(meta):
    return meta.signature_def["serving_default"].outputs["y"]


def _set_up_op(meta):
    return meta.signature_def["__saved_model_init_op"].outputs["__saved_model_init_op"]


def _forget_input(meta):
    _output(meta).name = _output(meta).name or "y:0"
    meta.signature_def["serving_default"].inputs.pop("x", None)


# What surrounds a graph. Each edit is made to a TF1 and a TF2 SavedModel, and to a MetaGraph.
SURROUNDINGS = {
    "sound": lambda meta: None,
    "collected-nothing": _collecting("train_op", 'node_list { value: "Adam" }'),
    "collected-output": _collecting("losses", 'node_list { value: "anchor:0" }'),
    "collected-op": _collecting("train_op", 'node_list { value: "anchor" }'),
    "collection-of-no-kind": _collecting("losses", ""),
    "unbound-inputs": _collecting("unbound_inputs", 'bytes_list { value: "$unbound_inputs_x" }'),
    "lost-variable": _collecting_item("model_variables", "VariableDef", 'variable_name: "gone:0"'),
    "lost-cond": _collecting_item("cond_context", "CondContextDef", 'pred_name: "gone:0"'),
    "lost-loop": _collecting_item("while_context", "WhileContextDef", 'pivot_name: "gone:0"'),
    "lost-queue": _collecting_item("queue_runners", "QueueRunnerDef", 'queue_name: "gone"'),
    "unreadable-item": _collecting("model_variables", 'bytes_list { value: "\\377" }'),
    "two-set-up-ops": _collecting("legacy_init_op", 'node_list { value: ["anchor", "anchor"] }'),
    "lost-set-up-op": _setting(_set_up_op, "name", "gone"),
    "no-save-tensor": _setting(_saver, "save_tensor_name", ""),
    "lost-save-tensor": _setting(_saver, "save_tensor_name", "gone:0"),
    "no-restore-op": _setting(_saver, "restore_op_name", ""),
    "lost-restore-op": _setting(_saver, "restore_op_name", "gone"),
    "lost-file-name": _setting(_saver, "filename_tensor_name", "gone:0"),
    "lost-output": _setting(_output, "name", "gone:0"),
    "unfed-placeholder": _forget_input,
}


def _object(kind):
    return lambda meta: next(saved for saved in meta.object_graph_def.nodes if saved.HasField(kind))


def _traces(meta):
    traces = meta.object_graph_def.concrete_functions
    return [traces[name] for name in sorted(traces)]


def _annotating(text):
    """A value that the loader decodes, and then has no use for."""

    def edit(meta):
        fields = _object("function")(meta).function.function_spec.fullargspec.named_tuple_value.values
        annotations = next(pair.value for pair in fields if pair.key == "annotations")
        annotations.dict_value.fields["x"].CopyFrom(parse_text("graph", "StructuredValue", text.encode()))

    return edit


def _adding_object(text):
    return lambda meta: meta.object_graph_def.nodes.append(parse_text("graph", "SavedObject", text.encode()))


SCALAR = "dtype: DT_FLOAT tensor_shape {} float_val: 1"

# The Python objects of a TF2 SavedModel.
OBJECTS = {
    "array": _annotating(f"numpy_value {{ {SCALAR} }}"),
    "tensor": _annotating(f"tensor_value {{ {SCALAR} }}"),
    "bounded-spec": _annotating(
        f"bounded_tensor_spec_value {{ dtype: DT_FLOAT minimum {{ {SCALAR} }} maximum {{ {SCALAR} }} }}"
    ),
    "empty-value": _annotating(""),
    "unknown-type": _annotating(
        'type_spec_value { type_spec_class: 275837168 type_spec_class_name: "_TFPTypeSpec" }'
    ),
    "no-kind": _adding_object(""),
    "lost-constant": _adding_object('constant { operation: "gone" }'),
    "lost-asset": _adding_object("asset { asset_file_def_index: 5 }"),
    "lost-trace": _adding_object('bare_concrete_function { concrete_function_name: "gone" }'),
    "lost-child": _adding_object('user_object {} children { node_id: 999 local_name: "gone" }'),
    "lost-capture": lambda meta: _traces(meta)[0].bound_inputs.append(999),
    "unknown-class": _adding_object('user_object { identifier: "unheard_of" }'),
}


def _in_restore_function(nodes):
    """Both loaders see such a fault, although only the session runs that function."""

    def edit(meta):
        (inner,) = _placed(nodes, "uncalled").library.function
        restore = next(each for each in meta.graph_def.library.function if "restore" in each.signature.name)
        restore.node_def.extend(inner.node_def)

    return edit


def _gathering(handle_data):
    def edit(function):
        text = f"""
            signature {{ input_arg {{ name: "w" type: DT_RESOURCE {handle_data} }} is_stateful: true }}
            attr {{ key: "_input_shapes" value {{ list {{ shape {{}} }} }} }}
            node_def {{ {const("at", "DT_INT32")} }}
            node_def {{ {node("n", "ResourceGatherNd", "w", "at:output:0", dtype=FLOAT, Tindices=INT)} }}
        """
        function.MergeFrom(parse_text("graph", "FunctionDef", text.encode()))

    return edit


# Faults of a function as a whole.
FUNCTIONS = {
    "lost-result": lambda function: function.signature.output_arg.add(name="out", type="DT_FLOAT"),
    "lost-effect": lambda function: function.signature.control_output.append("gone"),
    "recursive": lambda function: function.node_def.add(name="again", op="inner"),
    "gather": _gathering("handle_data { dtype: DT_FLOAT shape { dim { size: 2 } } }"),
    "gather-of-no-shape": _gathering(""),
}


def _write_functions(path):
    for name, edit in FUNCTIONS.items():
        for place in ("uncalled", "called"):
            if place == "called" and not name.startswith("lost"):
                continue  # Shape inference would never end, or the call would lack its argument.
            graph = _placed([], place)
            edit(graph.library.function[0])
            for base in ("tf1", "tf2"):
                edited_copy(base, path(base, "function", place, name), _adding(graph))


def _write_surroundings(path):
    anchored = _adding(_placed([], "top"))
    for name, edit in SURROUNDINGS.items():
        for base in ("tf1", "tf2"):
            edited_copy(base, path(base, "surroundings", name), anchored, edit)
        meta = _read_saved_model(GRAPHS / "tf1").meta_graphs[1]
        anchored(meta)
        edit(meta)
        written(path("meta", "surroundings", name), meta)
    for name, edit in OBJECTS.items():
        edited_copy("tf2", path("tf2", "objects", name), edit)
    for fault in ("new-attr", "new-dtype", "bad-string", "deprecated-op"):
        edited_copy("tf2", path("tf2", "restoring", fault), _in_restore_function(FAULTS[fault]))
    folder = path("tf1", "files", "only-a-graph")
    folder.mkdir()
    shutil.copy(GRAPHS / "frozen.pb", folder / "saved_model.pb")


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
            next(edited_copy(base, path(base, "files", name)).glob(lost)).unlink()
    _replacing_variables("keras2-no-slots", path("tf2", "files", "fewer-variables"), "tf2")
    _replacing_variables("newest", path("tf2", "files", "more-variables"), "keras2-no-slots")
    edited_copy("tf1", path("tf1", "files", "other-shape"), _restore_table_into_w)
    table = _adding(_placed(TABLE, "top"))
    for name in ("table", "table-without-asset"):
        edited_copy("tf1", path("tf1", "files", name), table, _initialize_table)
    (paths["tf1/files/table-without-asset"] / "assets/words.txt").unlink()
    edited_copy("tf2", path("tf2", "files", "other-shape"), _reshape_variable)
    edited_copy("tf2", path("tf2", "files", "other-dtype"), _retype_variable)
    _write_functions(path)
    _write_surroundings(path)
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
