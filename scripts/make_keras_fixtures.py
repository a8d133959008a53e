"""Write tests/data/keras: one trained model in each kind of file. Needs TensorFlow, Keras 3 and tf_keras."""

import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import tf_keras

TESTS = Path(__file__).parent.parent / "tests"
FOLDER = TESTS / "data/keras"
sys.path.insert(0, str(TESTS))

import keras_models  # noqa: E402


def trained(library, prefix):
    """The classifier, with its weights and their moving averages recorded under their names."""
    model = keras_models.classifier(library)
    keras_models.randomise(model)
    keras_models.train(model, library.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5), "classifier")
    names = {
        id(weight): f"{layer.name}/{weight.name.split('/')[-1].split(':')[0]}"
        for layer in model.layers
        for weight in layer.weights
    }
    values = {names[id(weight)]: weight.numpy() for weight in model.weights}
    for weight, average in zip(
        model.trainable_weights, model.optimizer._model_variables_moving_average, strict=True
    ):
        values["average/" + names[id(weight)]] = average.numpy()
    np.savez(FOLDER / f"{prefix}-expected.npz", **values)
    return model


shutil.rmtree(FOLDER, ignore_errors=True)
(FOLDER / "sharded").mkdir(parents=True)

model = trained(keras, "keras3")
model.save(FOLDER / "keras3.keras")
model.save(FOLDER / "keras3.h5")
model.save(FOLDER / "keras3-folder", zipped=False)
model.save_weights(FOLDER / "keras3.weights.h5")
model.save_weights(FOLDER / "sharded/model.weights.json", max_shard_size=6e-7)

model = trained(tf_keras, "keras2")
model.save(str(FOLDER / "keras2.keras"))
model.save(str(FOLDER / "keras2.h5"))
model.save_weights(str(FOLDER / "keras2-weights.h5"))
model.save_weights(str(FOLDER / "keras2-checkpoint/model"))
model.save(str(FOLDER / "keras2-saved-model"), save_traces=False)
