"""Real TensorFlow's verdict on models: None if one loads, else the error."""

from support import ask_judge

JUDGES = {"1.15": "TF115", "2.4": "TF24", "2.13": "TF213", "2.22": "TF"}

_SCRIPT = """
import logging, os
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2

logging.disable(logging.CRITICAL)
v1 = getattr(tf.compat, "v1", tf)
v1.enable_eager_execution()

def read(path, message):
    with open(path, "rb") as file:
        data = file.read()
    try:
        message.ParseFromString(data)
        assert not path.endswith(".pbtxt")
    except Exception:
        message.Clear()
        text_format.Merge(data, message)
    return message

def has_objects(meta):
    if hasattr(meta, "object_graph_def"):
        return meta.HasField("object_graph_def")
    return any(field.field_number == 7 for field in meta.UnknownFields())

def load_saved_model(folder):
    name = next(name for name in os.listdir(folder) if name.startswith("saved_model.pb"))
    metas = read(os.path.join(folder, name), saved_model_pb2.SavedModel()).meta_graphs
    if has_objects(metas[0]):
        return v1.saved_model.load_v2(folder)
    for meta in metas:
        with v1.Session(graph=tf.Graph()) as session:
            v1.saved_model.loader.load(session, list(meta.meta_info_def.tags), folder, clear_devices=True)

def load(path):
    if os.path.isdir(path):
        return load_saved_model(path)
    with tf.Graph().as_default():
        if "meta" in os.path.basename(path):
            meta = read(path, v1.MetaGraphDef())
            tf.import_graph_def(meta.graph_def, name="", producer_op_list=meta.meta_info_def.stripped_op_list)
        else:
            tf.import_graph_def(read(path, v1.GraphDef()), name="")

def verdict(path):
    # In a process of its own: some of these crash TensorFlow.
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        try:
            load(path)
        except Exception as error:
            os.write(writer, (type(error).__name__ + ": " + str(error))[:2000].encode())
        os._exit(0)
    os.close(writer)
    with open(reader, errors="replace") as pipe:
        error = pipe.read()
    return "crash" if os.waitpid(child, 0)[1] else error or None

answer = tf.__version__, {name: verdict(path) for name, path in given.items()}
"""


def verdicts(judge, paths):
    """The judge's minor release, and its verdict on each path."""
    version, answers = ask_judge(judge, _SCRIPT, {name: str(path) for name, path in paths.items()})
    return ".".join(version.split(".")[:2]), answers
