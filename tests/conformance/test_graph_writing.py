"""TensorFlow reads the graphs that tfless saves and builds."""

from graph.cases import GRAPHS

from tfless import graph, ops
from tfless.graph import model as models
from tfless.proto.schema import message_class

from support import CORPUS, ask_judge

JUDGE = """
import numpy as np, tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
v1 = tf.compat.v1
KINDS = {"GraphDef": v1.GraphDef, "MetaGraphDef": v1.MetaGraphDef, "SavedModel": SavedModel}

def read(kind, path):
    data = open(path, "rb").read()
    is_text = path.endswith(("txt", "metrics_export_meta_graph.pb"))
    message = text_format.Parse(data, KINDS[kind]()) if is_text else KINDS[kind].FromString(data)
    return message.SerializeToString(deterministic=True)

def fields(message, path, seen):
    for field in message.fields:
        yield path, field.name, field.number
        if field.message_type and field.message_type.full_name not in seen:
            seen.add(field.message_type.full_name)
            yield from fields(field.message_type, (*path, field.name), seen)

copies, built, folder = given
answer = {"unequal": [copy for kind, source, copy in copies if read(kind, source) != read(kind, copy)]}
answer["fields"] = list(fields(SavedModel.DESCRIPTOR, (), set()))
with v1.Session(graph=tf.Graph()) as session:
    tf.import_graph_def(v1.GraphDef.FromString(open(built, "rb").read()), name="")
    answer["built"] = session.run("y:0", {"x:0": [[1, 2]]}).tolist()
with v1.Session(graph=tf.Graph()) as session:
    v1.saved_model.load(session, ["serve"], folder)
    answer["restored"] = session.run("w:0").tolist()
"""


def test_tensorflow_finds_each_copy_equal_and_runs_what_was_built(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "IN_MEMORY_BYTES", 0)
    sources = [GRAPHS / "frozen.pb", *GRAPHS.glob("*/saved_model.pb")]
    for pattern in ("sm-*/saved_model.pb*", "[gm][dg]-*/*", "v*/*.meta"):
        sources += CORPUS.glob(pattern)
    copies = []
    for source in sources:
        model = graph.load(source)
        # The judge reads text slowly.
        is_quick = source.suffix == ".pbtxt" or source.stat().st_size < 250_000
        for suffix in ("pb", "pbtxt") if is_quick else ("pb",):
            copies.append((model.file.kind, str(source), str(tmp_path / f"{len(copies)}.{suffix}")))
            model.save(copies[-1][2])
    built = ops.Graph("2.4")
    shifted = built.add("AddV2", built.add("AddV2", built.placeholder("float32", [None, 2], "x"), 1.0), 1.0)
    built.add("MatMul", shifted, [[10.0, 1.0]], transpose_b=True, name="y")
    built.save(tmp_path / "built.pb")
    graph.load(GRAPHS / "tf1").save(tmp_path / "model", text=True)

    answer = ask_judge("TF", JUDGE, (copies, str(tmp_path / "built.pb"), str(tmp_path / "model")))
    assert answer["unequal"] == []
    assert (answer["built"], answer["restored"]) == ([[34.0]], [[0, 1, 2], [3, 4, 5]])
    assert len(answer["fields"]) > 250
    for path, name, number in answer["fields"]:
        message = message_class("graph", "SavedModel").DESCRIPTOR
        for step in path:
            message = message.fields_by_name[step].message_type
        assert message.fields_by_name[name].number == number, (path, name)
