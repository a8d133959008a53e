"""Checkpoints to measure on. TensorFlow writes them; the values are random, from a fixed seed."""

import os

import numpy as np
import tensorflow as tf


def floats(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.random(shape, np.float32) - np.float32(0.5) for name, shape in shapes.items()}


def bert_shapes(layers=12, width=768):
    """BERT-base: 199 tensors, 438 MB."""
    shapes = {
        f"embeddings/{name}": (rows, width)
        for name, rows in (("word", 30522), ("position", 512), ("type", 2))
    }
    dense, norms = {"pooler": (width, width)}, ["embeddings"]
    for layer in (f"encoder/layer_{number}" for number in range(layers)):
        dense |= {f"{layer}/attention/{part}": (width, width) for part in ("query", "key", "value", "output")}
        dense |= {f"{layer}/intermediate": (width, 4 * width), f"{layer}/output": (4 * width, width)}
        norms += [f"{layer}/attention", f"{layer}/output"]
    for name, shape in dense.items():
        shapes |= {f"{name}/kernel": shape, f"{name}/bias": shape[1:]}
    return shapes | {f"{name}/LayerNorm/{part}": (width,) for name in norms for part in ("beta", "gamma")}


def small_shapes(count=50_000):
    return {f"model/block_{number // 10:04d}/weight_{number % 10}": (8, 8) for number in range(count)}


def mixed_shapes():
    """Like a convolutional network: 2,000 tensors from 100 B to 2 MB."""
    return {f"conv{number}/w": (int(size),) for number, size in enumerate(np.geomspace(25, 500_000, 2000))}


def save(prefix, tensors, version=2, slices=None):
    """`tensors` is a dict, or (name, array) pairs to go with the `slices` strings."""
    names, arrays = zip(*(tensors.items() if isinstance(tensors, dict) else tensors), strict=True)
    slices = slices or [""] * len(names)
    if version == 1:
        tf.raw_ops.SaveSlices(filename=str(prefix), tensor_names=names, shapes_and_slices=slices, data=arrays)
    else:
        tf.raw_ops.SaveV2(prefix=str(prefix), tensor_names=names, shape_and_slices=slices, tensors=arrays)
    return str(prefix)


def save_partitioned(prefix, name, array, parts, axis=0):
    pieces = np.split(array, parts, axis)
    size = pieces[0].shape[axis]
    extents = (
        ":".join(f"{n * size},{size}" if at == axis else "-" for at in range(array.ndim))
        for n in range(parts)
    )
    slices = [" ".join([*map(str, array.shape), extent]) for extent in extents]
    return save(prefix, [(name, piece) for piece in pieces], slices=slices)


def read_all(prefix, module=tf):
    """The loop that TensorFlow's users write. `module` may be tfless too."""
    reader = module.train.load_checkpoint(prefix)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def restore_v2(prefix):
    dtypes = tf.train.load_checkpoint(prefix).get_variable_to_dtype_map()
    return tf.raw_ops.RestoreV2(
        prefix=prefix,
        tensor_names=list(dtypes),
        shape_and_slices=[""] * len(dtypes),
        dtypes=list(dtypes.values()),
    )


def evict(folder):
    """Drop a folder's files from the page cache."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def clear(folder):
    for path in folder.iterdir():
        path.unlink()
