"""The guide's scripts give TensorFlow's answers."""

import json

import numpy as np

import tfless

from builders import CHECKPOINTS
from support import ROOT, ask_judge, run_python

RUN = """
import contextlib, io, sys
source, sys.argv[1:] = given
with contextlib.redirect_stdout(io.StringIO()) as out:
    exec(source, {'__name__': '__main__'})
answer = out.getvalue()
"""
KERAS_MODEL = """
import keras, numpy as np, tensorflow as tf
layers = [keras.layers.Dense(4, name='hidden'), keras.layers.BatchNormalization(name='norm')]
model = keras.Sequential([keras.Input((3,)), *layers], name='net')
tf.train.Checkpoint(model=model).read(given).assert_existing_objects_matched().expect_partial()
answer = model(np.array([[1.0, 2.0, 3.0]])).numpy().tolist()
"""


def test_load_gpt2():
    script, model = ROOT / "examples/load_gpt2.py", str(ROOT / "examples/tiny-gpt")
    original = script.read_text().replace("import tfless as tf", "import tensorflow as tf")
    assert run_python(script, model, check=True).stdout == ask_judge("TF", RUN, (original, [model]))


def test_keras_to_torch(tmp_path):
    tfless.convert(CHECKPOINTS / "keras", tmp_path / "slim", drop_optimizer=True)
    script = (ROOT / "examples/keras_to_torch.py").read_text()
    ported = json.loads(ask_judge("TORCH", RUN, (script, [str(CHECKPOINTS / "keras")])))
    np.testing.assert_allclose(ported, ask_judge("TF", KERAS_MODEL, str(tmp_path / "slim")), rtol=1e-5)
