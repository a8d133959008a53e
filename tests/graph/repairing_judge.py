"""Runs SavedModels in each loader. The text of freezing_judge.py comes before this in a judge's script."""
# ruff: noqa: F821

import ctypes
import sys

sys.modules["tf_keras"] = None  # It would rebuild the optimizers that plain TensorFlow cannot.

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

v1 = tf.compat.v1
v1.enable_eager_execution()
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


def value_for(spec):
    with tf.Graph().as_default():
        return example(v1.placeholder(spec.dtype, spec.shape, "x"))


def plain(results):
    arrays = {key: np.asarray(value) for key, value in results.items()}
    return {key: (str(array.dtype), array.shape, array.tolist()) for key, array in arrays.items()}


def in_session(path, name):
    with session() as running, running.graph.as_default():
        signature = v1.saved_model.load(running, ["serve"], path).signature_def[name]
        feeds = {}
        for info in signature.inputs.values():
            feeds[info.name] = value_for(running.graph.get_tensor_by_name(info.name))
        return plain(running.run({key: info.name for key, info in signature.outputs.items()}, feeds))


def in_python(path, name):
    model = v1.saved_model.load_v2(path, ["serve"])
    function = model.signatures[name]
    specs = zip(function._arg_keywords, function.inputs)  # noqa: B905
    return plain(function(**{key: tf.constant(value_for(spec), spec.dtype) for key, spec in specs}))


def in_c(path):
    """The error from the loader that Serving, C and Java share; empty if none. It has no soft placement."""
    with open("/proc/self/maps") as maps:
        files = {
            line.split()[-1] for line in maps if "tensorflow_cc" in line or "tensorflow_internal" in line
        }
    c = next(each for each in map(ctypes.CDLL, files) if hasattr(each, "TF_LoadSessionFromSavedModel"))
    for function in (c.TF_NewSessionOptions, c.TF_NewGraph, c.TF_NewStatus):
        function.restype = ctypes.c_void_p
    c.TF_Message.restype = ctypes.c_char_p
    options, graph, status = map(
        ctypes.c_void_p, (c.TF_NewSessionOptions(), c.TF_NewGraph(), c.TF_NewStatus())
    )
    tags = (ctypes.c_char_p * 1)(b"serve")
    c.TF_LoadSessionFromSavedModel(options, None, path.encode(), tags, 1, graph, None, status)
    return c.TF_Message(status).decode()[:600]


def with_defaults(path):
    model = v1.saved_model.load_v2(path)
    return plain({"y": model.layer(tf.ones([2, 3]))})


def run_saved_models(cases):
    results = {}
    for key, (path, signature) in cases.items():
        results[key] = {
            "session": attempt(in_session, path, signature),
            "python": attempt(in_python, path, signature),
            "c": attempt(in_c, path),
        }
        if "array_defaults" in path:
            results[key]["defaults"] = attempt(with_defaults, path)
    return results


def run_graph(path):
    with open(path, "rb") as file:
        graph_def = v1.GraphDef.FromString(file.read())
    with session() as running, running.graph.as_default():
        tf.import_graph_def(graph_def, name="")
        return running.run("y:0", {"x:0": np.ones((2, 3)), "training:0": False}).tolist()


def restore_meta(path, prefix):
    """The variables of a training graph."""
    with session() as running, running.graph.as_default():
        v1.train.import_meta_graph(path).restore(running, prefix)
        return {variable.op.name: running.run(variable).tolist() for variable in v1.trainable_variables()}
