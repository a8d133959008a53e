"""Have TensorFlow 2 write the models in tests/data/freezing."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import tensorflow as tf

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests/graph"))
import freezing_models as models  # noqa: E402

v1 = tf.compat.v1


def training_run(folder):
    """As many scripts do, it saves the graph with the first step only."""
    with v1.Session(graph=tf.Graph()) as session:
        x, labels = v1.placeholder(tf.float32, [None, 4], "x"), v1.placeholder(tf.int64, [None], "labels")
        kernel = v1.get_variable("kernel", initializer=models.noise(4, 3), use_resource=False)
        bias = v1.get_variable("bias", initializer=models.noise(3), use_resource=False)
        logits = tf.add(tf.matmul(x, kernel), bias, name="logits")
        scores = tf.nn.softmax(logits, name="probabilities")
        is_right = tf.equal(tf.argmax(scores, 1, name="classes"), labels)
        v1.summary.scalar("accuracy_summary", tf.reduce_mean(tf.cast(is_right, tf.float32), name="accuracy"))
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits), name="loss")
        train = v1.train.AdamOptimizer(0.1).minimize(loss)
        saver = v1.train.Saver(save_relative_paths=True)
        session.run(v1.global_variables_initializer())
        for step in (1, 2):
            session.run(train, {x: models.noise(2, 4), labels: [0, 2]})
            saver.save(session, str(folder / "model"), step, write_meta_graph=step == 1)


def saved_model(build, folder):
    module = tf.Module()
    os.chdir(tempfile.mkdtemp())  # So that the asset's first path, which is saved, is a relative one.
    function, spec = build(module, "")
    module.serve = tf.function(function, input_signature=[spec])
    tf.saved_model.save(module, str(folder), module.serve)


if __name__ == "__main__":
    fixtures = ROOT / "tests/data/freezing"
    shutil.rmtree(fixtures, ignore_errors=True)
    (fixtures / "run").mkdir(parents=True)
    training_run(fixtures / "run")
    saved_model(models.control_flow, fixtures / "loop")
    saved_model(models.table_in_asset, fixtures / "lookup")
