"""Casting and averaging on tmpfs, beside TensorFlow and NumPy scripts in the same running process."""

import tempfile
from functools import partial
from pathlib import Path

import keras
import ml_dtypes
import numpy as np
import tensorflow as tf

import tfless

from harness import Row, best_of

ARCHITECTURES = ("MobileNetV2", "DenseNet121", "ResNet50")
SMALL_TENSORS = 40_000


def write(prefix, tensors):
    names = list(tensors)
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=names,
        shape_and_slices=[""] * len(names),
        tensors=list(tensors.values()),
    )


def cast_script(source, destination, dtype):
    reader = tf.train.load_checkpoint(str(source))
    tensors = {}
    for name, stored in reader.get_variable_to_dtype_map().items():
        value = reader.get_tensor(name)
        tensors[name] = value.astype(dtype) if stored.is_floating else value
    write(destination, tensors)


def average_script(sources, destination):
    readers = [tf.train.load_checkpoint(str(source)) for source in sources]
    tensors = {}
    for name, stored in readers[-1].get_variable_to_dtype_map().items():
        tensors[name] = readers[-1].get_tensor(name)
        if stored.is_floating:
            total = tensors[name].astype(np.float64)
            for reader in readers[:-1]:
                total += reader.get_tensor(name)
            tensors[name] = (total / len(readers)).astype(stored.as_numpy_dtype)
    write(destination, tensors)


def interleaved(ours, theirs, repeat=5):
    times = [(best_of(ours, 1), best_of(theirs, 1)) for _ in range(repeat)]
    return map(min, zip(*times, strict=True))


def cast_row(work, source, dtype, target, repeat=5):
    ours, theirs = interleaved(
        partial(tfless.convert, source, source.parent / "ours/m", cast=dtype, overwrite=True),
        partial(cast_script, source, source.parent / "theirs/m", dtype),
        repeat,
    )
    return Row(f"`convert` to {np.dtype(dtype).name}, {work}", ours, "TensorFlow and NumPy", theirs, target)


def run(scratch):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else scratch) as name:
        folder = Path(name)
        for architecture in ARCHITECTURES:
            checkpoint = tf.train.Checkpoint(model=getattr(keras.applications, architecture)(weights=None))
            checkpoint.write(str(folder / architecture))
            for dtype in (np.float16, ml_dtypes.bfloat16):
                yield cast_row(architecture, folder / architecture, dtype, 2)

        sources = [checkpoint.write(str(folder / f"run/ckpt-{step}")) for step in range(3)]
        ours, theirs = interleaved(
            partial(tfless.average, sources, folder / "ours/m", overwrite=True),
            partial(average_script, sources, folder / "theirs/m"),
            3,
        )
        yield Row(f"`average` of three {architecture}", ours, "TensorFlow and NumPy", theirs, 2)

        values = np.random.default_rng(0).normal(size=(SMALL_TENSORS, 64)).astype(np.float32)
        write(folder / "small", {f"block_{index // 8}/w{index % 8}": row for index, row in enumerate(values)})
        row = cast_row(f"{SMALL_TENSORS:,} small tensors", folder / "small", np.float16, None, repeat=2)
        yield row._replace(note=f"{row.ours / SMALL_TENSORS * 1e6:.1f} µs a tensor; the aim is 25")
