"""No file stays open after an error, even while the error is kept. Windows cannot delete an open file."""

import gc
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import tfless
from tfless import graph

from support import DATA

MODELS = [
    "checkpoints/objects.*",
    "checkpoints/shard-policy.*",
    "checkpoints/v1-dtypes",
    "graphs/frozen.pb",
    "keras/keras2.h5",
    "keras/keras3.keras",
    "lite/cnn.tflite",
    "tfjs/layers/*",
    "training/named-averages.npz",
    "xla/snapshot.pb",
    "safetensors",
    "zip",
]
JOBS = {
    "load": tfless.load,
    "map": lambda path: tfless.load(path, mmap=True),
    "verify": tfless.verify,
    "stats": tfless.stats,
    "convert": lambda path: tfless.convert(path, path.parent / "out/copy", overwrite=True),
    "train": lambda path: tfless.train.list_variables(path),
    "graph": lambda path: graph.load(path) and None,
}


def is_held(file):
    held = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            held.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return str(file) in held


def damaged(data):
    yield data[: len(data) // 2]
    for at in (12, len(data) // 2, len(data) - 60):
        yield data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="asks /proc which files are open")
@pytest.mark.parametrize("model", MODELS)
def test_nothing_is_held(tmp_path, model, no_collector):
    folder = tmp_path / "model"
    folder.mkdir()
    if model == "safetensors":
        tfless.convert(DATA / "lite/cnn.tflite", folder / "model.safetensors")
    elif model == "zip":
        folder = Path(shutil.make_archive(folder / "model", "zip", DATA / "graphs/tf2"))
    for path in DATA.glob(model):
        shutil.copy(path, folder)
    held = []
    for file in sorted(folder.iterdir()) if folder.is_dir() else [folder]:
        original = file.read_bytes()
        for number, data in enumerate(damaged(original) if len(original) > 60 else []):
            for job, work in JOBS.items():
                file.unlink()
                file.write_bytes(data)
                try:
                    work(folder)
                except tfless.Error:
                    if is_held(file):
                        held.append((file.name, number, job))
        file.write_bytes(original)
    assert not held, str(held)
