"""Keras files, beside h5py and Keras itself. Keras writes every file here."""

import sys
from functools import partial

from served import served, traffic

import tfless

from harness import TFLESS, Row, apart, process

H5PY_LISTING = """
import sys, h5py
def show(name, item):
    if isinstance(item, h5py.Dataset):
        print(name, item.dtype, item.shape)
with h5py.File(sys.argv[1]) as file:
    file.visititems(show)
"""


def h5py_loop(path):
    import h5py

    arrays = {}

    def read(name, item):
        if isinstance(item, h5py.Dataset):
            arrays[name] = item[()]

    with h5py.File(path) as file:
        file.visititems(read)
    return arrays


def keras_load(path):
    import keras

    return keras.saving.load_model(path)


def save_models(scratch):
    import keras

    def stack(count, width, initializer):
        layers = [keras.layers.Dense(width, kernel_initializer=initializer) for _ in range(count)]
        return keras.Sequential([keras.Input((width,)), *layers])

    class Wide(keras.Model):
        """Wiring thousands of layers together would take Keras longer than all the rest."""

        def __init__(self, count):
            super().__init__()
            self.blocks = [keras.layers.Dense(32, kernel_initializer="ones") for _ in range(count)]
            for block in self.blocks:
                block.build((None, 32))
            self.built = True

    large = stack(24, 2048, "random_uniform")
    large.save(scratch / "large.keras")
    large.save_weights(scratch / "large.weights.h5")
    Wide(2500).save_weights(scratch / "many.weights.h5")
    densenet = keras.applications.DenseNet121(weights=None)
    densenet.save_weights(scratch / "densenet.weights.h5")
    densenet.save(scratch / "densenet.h5")


def run(scratch):
    save_models(scratch)
    files = [
        ("403 MB in 48 weights", "large.weights.h5", 2),
        ("5,000 weights", "many.weights.h5", 10),
        ("DenseNet121", "densenet.weights.h5", 5),
        ("DenseNet121", "densenet.h5", 5),
    ]
    for title, name, target in files:
        path, suffix = scratch / name, name[name.index(".") :]
        ours, theirs = (apart(partial(load, path), 3) for load in (tfless.load, h5py_loop))
        yield Row(f"Load {title}, `{suffix}`", ours, "h5py loop", theirs, target)
    path = scratch / "large.keras"
    ours, theirs = apart(partial(tfless.load, path)), apart(partial(keras_load, path), 2)
    yield Row("Load 403 MB, `.keras`, CRC checked", ours, "Keras `load_model`", theirs, 15)
    for title, name, _ in files:
        path, suffix = scratch / name, name[name.index(".") :]
        (ours, peak), (theirs, _) = (
            process([TFLESS, "ls", path]),
            process([sys.executable, "-c", H5PY_LISTING, path]),
        )
        yield Row(
            f"`ls` {title}, `{suffix}`, whole process", ours, "h5py script", theirs, 1, f"peak {peak:.0f} MB"
        )
    with served(scratch) as url:
        for name in ("large.weights.h5", "large.keras"):
            seconds, _ = process([TFLESS, "ls", f"{url}/{name}"], 1)
            requests, sent = traffic(url)
            share = sent / (scratch / name).stat().st_size
            yield Row(f"`ls` {name} over HTTP", seconds, note=f"{requests} requests, {share:.2%} of the file")
