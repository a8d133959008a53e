"""Runs models and their frozen graphs. This runs in a judge's interpreter, as old as Python 3.7."""

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model.loader_impl import get_asset_tensors

v1 = tf.compat.v1


def session():
    """With graph optimisation off, as folding constants changes the last bits."""
    config = v1.ConfigProto(allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    # Otherwise each call is optimised by settings of its own. 1.15 breaks a call in a loop by inlining it.
    config.graph_options.optimizer_options.do_function_inlining = not tf.__version__.startswith("1.")
    return v1.Session(graph=tf.Graph(), config=config)


def example(tensor):
    """A value for an input, the same in every process."""
    shape = [1] if tensor.shape.rank is None else [size or 2 for size in tensor.shape.as_list()]
    random = np.random.RandomState(len(tensor.name))
    if tensor.dtype == tf.string:
        return np.array(random.choice([b"cat", b"bee", b"dog", b"yak"], shape), object)
    if tensor.dtype.is_floating:
        return np.array(random.uniform(0.1, 1, shape), tensor.dtype.as_numpy_dtype)
    return np.array(random.randint(0, 6, shape), tensor.dtype.as_numpy_dtype)


def run(running, inputs, outputs, given):
    feeds = {name: example(running.graph.get_tensor_by_name(name)) for name in inputs}
    feeds.update(given)
    results = map(np.asarray, running.run(outputs, feeds))
    return {name: (str(it.dtype), it.shape, it.tolist()) for name, it in zip(outputs, results)}  # noqa: B905


def tensor_names(info):
    sparse = info.coo_sparse
    if info.HasField("coo_sparse"):
        return [sparse.indices_tensor_name, sparse.values_tensor_name, sparse.dense_shape_tensor_name]
    return [part.name for part in info.composite_tensor.components] or [info.name]


def run_original(case):
    """A SavedModel's names are its signature's own, so that they judge those that tfless gives."""
    with session() as running, running.graph.as_default():
        if case["signature"]:
            meta = v1.saved_model.load(running, case["tags"], case["path"])
            if case["tags"] == ["transform"]:  # tf.Transform leaves filling the tables to its caller.
                running.run(v1.tables_initializer(), get_asset_tensors(case["path"], meta))
            signature = meta.signature_def[case["signature"]]
            inputs = [name for info in signature.inputs.values() for name in tensor_names(info)]
            return run(running, inputs, [info.name for info in signature.outputs.values()], case["given"])
        with open(case["path"], "rb") as file:
            meta = v1.MetaGraphDef.FromString(file.read())
        for key in set(meta.collection_def) - {"table_initializer"}:  # TFLearn's name ops that are not there.
            del meta.collection_def[key]
        saver = v1.train.import_meta_graph(meta, clear_devices=True)
        saver.restore(running, case["path"][: -len(".meta")])
        running.run(v1.tables_initializer())
        return run(running, case["inputs"], case["outputs"], case["given"])


def run_frozen(case, path):
    with open(path, "rb") as file:
        graph_def = v1.GraphDef.FromString(file.read())
    with session() as running, running.graph.as_default():
        tf.import_graph_def(graph_def, name="")
        if case["set_up"]:
            running.run(case["set_up"])
        return run(running, case["inputs"], case["outputs"], case["given"])


def attempt(work, *args):
    try:
        return work(*args)
    except Exception as error:
        return "{}: {}".format(type(error).__name__, error)[:600]  # noqa: UP032


def run_all(own, others):
    """Both sides of the models in `own`, and only the frozen graphs of the `others`."""
    results = {}
    for name, case in {**own, **others}.items():
        results[name] = {"frozen": attempt(run_frozen, case, case["frozen"])}
        if name in own:
            results[name]["plain"] = attempt(run_frozen, case, case["plain"])
            results[name]["original"] = attempt(run_original, case)
    return results


def run_opencv(case):
    import cv2

    network = cv2.dnn.readNetFromTensorflow(case["plain"])
    with session() as running, running.graph.as_default():
        v1.saved_model.load(running, case["tags"], case["path"])
        image = example(running.graph.get_tensor_by_name(case["inputs"][0]))
    network.setInput(image.transpose(0, 3, 1, 2))
    return network.forward().tolist()
