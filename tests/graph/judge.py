"""Real TensorFlow's verdict on models, from each loader."""

from support import ask_judge

JUDGES = {"1.15": "TF115", "2.4": "TF24", "2.13": "TF213", "2.22": "TF"}

LOADS, REFUSED, MISBEHAVES = ".", "X", "!"

_SCRIPT = """
import json, logging, os, sys
sys.modules["tf_keras"] = None  # The verdict is plain TensorFlow's.
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2

logging.disable(logging.CRITICAL)
v1 = getattr(tf.compat, "v1", tf)
v1.enable_eager_execution()

class Misbehaves(Exception):
    pass

def probe(run):
    try:
        holds = bool(run())
    except Exception as error:
        raise Misbehaves(error)
    if not holds:
        raise Misbehaves("a wrong result")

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

def load_in_session(folder, meta):
    with v1.Session(graph=tf.Graph()) as session:
        v1.saved_model.loader.load(session, list(meta.meta_info_def.tags), folder, clear_devices=True)
        if "probe" in meta.signature_def:
            probe(lambda: session.run(meta.signature_def["probe"].outputs["ok"].name))

def load_in_python(folder, meta):
    if tf.__version__.startswith("1.") and not has_objects(meta):
        return load_in_session(folder, meta)  # There, this is what tf.saved_model.load is.
    model = v1.saved_model.load_v2(folder, list(meta.meta_info_def.tags))
    if "probe" in meta.signature_def:
        probe(lambda: model.signatures["probe"]()["ok"])

def load(path, loader):
    if os.path.isdir(path):
        name = next(name for name in os.listdir(path) if name.startswith("saved_model.pb"))
        metas = read(os.path.join(path, name), saved_model_pb2.SavedModel()).meta_graphs
        assert metas
        for meta in metas:
            (load_in_python if loader == "python" else load_in_session)(path, meta)
        return
    with tf.Graph().as_default():
        if "meta" in os.path.basename(path):
            v1.train.import_meta_graph(read(path, v1.MetaGraphDef()), clear_devices=True)
        else:
            tf.import_graph_def(read(path, v1.GraphDef()), name="")

def verdict(path, loader):
    try:
        load(path, loader)
    except Exception as error:
        mark = "!" if isinstance(error, Misbehaves) else "X"
        return mark, (type(error).__name__ + ": " + str(error))[:2000]
    return ".", ""

# In a child process, which is replaced when a model crashes it.
verdicts = []
while len(verdicts) < len(given):
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        with open(writer, "w") as pipe:
            for path, loader in given[len(verdicts):]:
                print(json.dumps(verdict(path, loader)), file=pipe, flush=True)
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        verdicts += map(json.loads, pipe)
    if os.waitpid(child, 0)[1]:
        verdicts.append(("X", "crash"))
answer = tf.__version__, verdicts
"""


def verdicts(judge, paths):
    """The judge's minor release, and {(name, loader): (mark, error)}.

    A file that is not a SavedModel has one loader, filed under "python". A model misbehaves if it loads, and
    its signature `probe` then fails or is false.
    """
    questions = [(name, "python") for name in paths]
    questions += [(name, "session") for name in paths if paths[name].is_dir()]
    given = [(str(paths[name]), loader) for name, loader in questions]
    version, answers = ask_judge(judge, _SCRIPT, given, {"TF_ENABLE_ONEDNN_OPTS": "0"})
    return ".".join(version.split(".")[:2]), dict(zip(questions, answers, strict=True))
