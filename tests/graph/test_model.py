import csv
import shutil

import numpy as np
import pytest
from graph import cases
from graph.cases import FLOAT, GRAPHS, node, parsed

from tfless import errors, graph, ops
from tfless.graph import model as model_module
from tfless.graph.summary import OP_EFFECTS, effect_of
from tfless.proto.schema import parse

from support import CORPUS, needs_shared


def test_a_tf2_model():
    model = graph.load(GRAPHS / "tf2")
    assert (model.kind, model.tags, model.producer) == ("TF2 SavedModel", ("serve",), 561)
    assert (model.tensorflow_version, model.assets) == ("2.4.4", ["words.txt"])
    x = model.signatures["serving_default"].inputs["x"]
    assert (x.name, x.dtype, x.shape) == ("serving_default_x:0", "float32", [None, 2])
    (product,) = (found for found in model.nodes if found.op == "MatMul")
    assert product.function.startswith("__inference_serve")
    assert product.inputs == ["x", "MatMul/ReadVariableOp:value:0"]
    assert "transpose_a" not in product.proto.attr
    assert (product.attrs["T"], product.attrs["transpose_a"]) == ("float32", False)
    assert graph.summarize(model)["saved_functions"]["scale"] == [
        "(x: int32[3], twice=True) -> int32[3]",
        "(x: float32[...], twice=False) -> float32[...]",
    ]


def test_tag_sets():
    assert [model.tags for model in graph.load_all(GRAPHS / "tf1")] == [("train",), ("serve",)]
    assert graph.load(GRAPHS / "tf1").tags == ("serve",)
    assert graph.load(GRAPHS / "tf1", "train").signatures == {}
    ids = graph.load(GRAPHS / "tf1", ["serve"]).signatures["serving_default"].inputs["ids"]
    assert (ids.composite, ids.components) == (
        "SparseTensor",
        ("ids/indices:0", "ids/values:0", "ids/shape:0"),
    )
    with pytest.raises(ValueError, match="'train' and 'serve'"):
        graph.load(GRAPHS / "tf1", "gpu,serve")


@pytest.mark.parametrize("limit", [0, 1 << 30], ids=["on-disk", "in-memory"])
def test_tensor_attributes_are_arrays(limit, monkeypatch):
    monkeypatch.setattr(model_module, "IN_MEMORY_BYTES", limit)
    nodes = {found.name: found for found in graph.load(GRAPHS / "frozen.pb").nodes}
    np.testing.assert_array_equal(nodes["large"].attrs["value"], np.arange(2048).reshape(64, 32))
    assert nodes["large_strings"].attrs["value"][-1] == b"word499"
    assert repr(nodes["large"].attrs) == "{'dtype': float32, 'value': <float32[64, 32]>}"
    assert graph.check(GRAPHS / "tf1") == []


def test_a_custom_op_takes_defaults_from_the_models_own_list():
    meta = parse("graph", "MetaGraphDef", b"")
    meta.graph_def.CopyFrom(parsed([node("n", "ZeroOut")]))
    meta.meta_info_def.stripped_op_list.op.add(name="ZeroOut").attr.add(name="keep", default_value={"i": 3})
    assert graph.load(meta).nodes[0].attrs == {"keep": 3}
    assert graph.load(meta.graph_def).nodes[0].attrs == {}
    assert graph.summarize(meta)["custom_ops"] == ["ZeroOut"]


def test_paths_as_people_give_them(tmp_path):
    for version in ("9", "10"):
        shutil.copytree(GRAPHS / ("tf2" if version == "10" else "tf1"), tmp_path / "served" / version)
    for given in ("", "10", "10/saved_model.pb", "10/variables", "10/variables/variables.index"):
        assert graph.load(tmp_path / "served" / given).path == str(tmp_path / "served/10/saved_model.pb")
    meta = cases.written(tmp_path / "model.ckpt-5.meta", graph.load(GRAPHS / "tf1").meta_graph)
    for given in ("", "model.ckpt-5", "model.ckpt-5.index", meta.name):
        assert graph.load(tmp_path / given).kind == "MetaGraph"
    (tmp_path / "model.ckpt-5").write_bytes(b"A V1 checkpoint is a file of the prefix's own name.")
    assert graph.load(tmp_path / "model.ckpt-5").kind == "MetaGraph"
    shutil.copy(GRAPHS / "frozen.pb", tmp_path)
    with pytest.raises(errors.AmbiguousPathError, match=r"frozen\.pb"):
        graph.load(tmp_path)


def test_paths_without_a_graph(tmp_path):
    with pytest.raises(FileNotFoundError, match="no saved_model"):
        graph.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="nothing"):
        graph.load(tmp_path / "nothing")
    (tmp_path / "weights.index").write_bytes(b"x")
    with pytest.raises(FileNotFoundError, match="only weights"):
        graph.load(tmp_path / "weights")
    (tmp_path / "notes.txt").write_text("a few words")
    with pytest.raises(errors.DataLossError, match=r"not a .*GraphDef"):
        graph.load(tmp_path / "notes.txt")


def test_summary_flags_ops():
    names = ["PyFunc", "WriteFile", "TFRecordDatasetV2", "ExperimentalCSVDataset", "TopK", "Neg", "Neg"]
    summary = graph.summarize(parsed([node(f"n{at}", op, T=FLOAT) for at, op in enumerate(names)]))
    assert summary["side_effects"] == {
        "runs Python": ["PyFunc"],
        "writes files": ["WriteFile"],
        "reads files": ["ExperimentalCSVDataset", "TFRecordDatasetV2"],
    }
    assert list(summary["deprecated_ops"]) == ["TopK"]
    assert next(iter(summary["ops"].items())) == ("Neg", 2)


def test_the_table_of_side_effects_keeps_up_with_the_registry():
    known = {name: op_def for release in ops.releases() for name, op_def in ops.registry(release).items()}
    assert [op for op in OP_EFFECTS if not any(op in name for name in known)] == []
    paths = {"filename", "filenames", "path", "file_pattern", "logdir", "directory", "address"}
    takes_path = {name for name, op in known.items() if paths & {a.name for a in (*op.input_arg, *op.attr)}}
    assert [name for name in takes_path if not effect_of(name)] == []


@needs_shared
def test_a_training_folder_means_its_latest_graph():
    assert graph.load(CORPUS / "v2-cloudml-two-shards").path.endswith("model.ckpt-1000.meta")


@needs_shared
def test_the_corpus_is_as_its_index_describes_it():
    rows = csv.DictReader((CORPUS / "SOURCES.tsv").read_text(encoding="utf-8").splitlines(), delimiter="\t")
    for row in (row for row in rows if row["kind"] in ("savedmodel", "graphdef", "metagraph")):
        model = graph.load(CORPUS / row["name"] / row["open_path"])
        top = sum(found.function is None for found in model.nodes)
        assert f"{top} nodes, {len(model.functions)} functions, producer {model.producer}" in row["special"]
        assert ("Hub module" in model.kind) == ("Hub module" in row["special"])
        assert len(list(graph.format_nodes(model.nodes))) >= len(model.nodes)
        custom = "/".join(graph.summarize(model)["custom_ops"])
        assert f"ops unknown to TF: {custom}" in row["special"] if custom else "unknown" not in row["special"]
