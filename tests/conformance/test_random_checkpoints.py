"""Seeded random checkpoints: TensorFlow writes what we read, and reads what we write."""

import random

import numpy as np
import pytest

import tfless

import samples
from samples import assert_same, same, sample
from support import ask_judge

SEEDS = range(150)
JUDGES = {"TF": samples.V2_DTYPES, "TF115": samples.TF115_DTYPES}
PRELUDE = """
import numpy as np, tensorflow as tf
if tf.__version__.startswith("1."):
    tf.enable_eager_execution()
def to_tensor(dtype, shape, stored):
    kind = tf.as_dtype(dtype)
    if dtype == "string":
        return tf.reshape(tf.constant(stored, kind), shape)
    array = np.frombuffer(stored, dtype[1:] if kind.is_quantized else kind.as_numpy_dtype).reshape(shape)
    return tf.bitcast(array, kind) if kind.is_quantized else tf.convert_to_tensor(array, kind)
def plain(value):
    value = np.asarray(value, object if isinstance(value, bytes) else None)
    return value.shape, value.ravel().tolist() if value.dtype == object else value.tobytes()
"""


def plain(array):
    return array.shape, array.ravel().tolist() if array.dtype == object else array.tobytes()


def random_tensors(rng, dtypes):
    """Names to dtypes and arrays. Names share prefixes; one axis may be long enough for longer slice keys."""
    tensors = {}
    for _ in range(rng.randint(1, 8)):
        name = "".join(
            rng.choices(["a", "b/", "layer_1/", ".", " ", "é", "層", "z" * 90], k=rng.randint(1, 5))
        )
        shape = rng.choices([0, 1, 2, 3, 5], [1, 6, 8, 8, 8], k=rng.choice([0, 1, 1, 2, 2, 3, 5]))
        if 0 < len(shape) < 3 and rng.random() < 0.3:
            shape[rng.randrange(len(shape))] = rng.choice([70, 300, 9000, 40_000])
        dtype = rng.choice(dtypes)
        tensors[name] = dtype, sample(dtype, tuple(shape), rng.random())
    return tensors


def random_tiling(rng, box, depth):
    """The box, a range for each axis, cut again and again along any axis."""
    axes = [axis for axis, extent in enumerate(box) if len(extent) > 1]
    if not axes or not all(box) or not depth or rng.random() < 0.25:
        return [box]
    axis = rng.choice(axes)
    at = rng.randrange(1, len(box[axis]))
    halves = ((*box[:axis], half, *box[axis + 1 :]) for half in (box[axis][:at], box[axis][at:]))
    return [tile for half in halves for tile in random_tiling(rng, half, depth - 1)]


def random_shards(rng, tensors):
    """For each shard, the name, slice string and value of each of its pieces."""
    pieces = []
    for name, (dtype, array) in tensors.items():
        tiles = random_tiling(rng, tuple(map(range, array.shape)), rng.choice([0, 2, 6]))
        for tile in tiles:
            extents = ":".join(
                "-" if len(axis) == size and rng.random() < 0.5 else f"{axis.start},{len(axis)}"
                for axis, size in zip(tile, array.shape, strict=True)
            )
            spec = " ".join([*map(str, array.shape), extents]) if len(tiles) > 1 else ""
            pieces.append((name, spec, (dtype, *plain(array[samples.region(extents)] if spec else array))))
    rng.shuffle(pieces)
    count = rng.randint(1, min(len(pieces), 6))
    return [pieces[shard::count] for shard in range(count)]


def random_index(rng, shape):
    def bound(size):
        return rng.choice([None, rng.randint(-size, size)])

    return tuple(slice(bound(size), bound(size), rng.choice([1, 1, 2, -1, -3])) for size in shape)


@pytest.mark.parametrize("judge", JUDGES)
def test_we_read_what_they_write(tmp_path, judge):
    cases, orders = {}, []
    for seed in SEEDS:
        rng, version = random.Random(f"{judge} {seed}"), 1 + seed % 2
        path = str(tmp_path / f"{seed}" / f"v{version}")
        cases[path] = random_tensors(rng, samples.V1_DTYPES if version == 1 else JUDGES[judge])
        orders.append((path, version, random_shards(rng, cases[path])))
    script = """
for path, version, shards in given:
    tf.io.gfile.makedirs(path[:-3])
    parts = ["%s-%05d-of-%05d" % (path, number, len(shards)) for number in range(len(shards))]
    for part, shard in zip(parts, shards):
        names, specs, values = zip(*shard)
        values = [to_tensor(*value) for value in values]
        if version == 1:
            tf.raw_ops.SaveSlices(filename=part, tensor_names=names, shapes_and_slices=specs, data=values)
        else:
            tf.raw_ops.SaveV2(prefix=part, tensor_names=names, shape_and_slices=specs, tensors=values)
    if version == 2:
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix=path, delete_old_dirs=False)
"""
    ask_judge(judge, PRELUDE + script, orders)
    rng = random.Random(0)
    for path, tensors in cases.items():
        with tfless.open(path) as file:
            for name, (dtype, array) in tensors.items():
                index = (*random_index(rng, array.shape), ...)
                assert file.info(name).dtype == dtype and same(file.lazy(name)[index], array[index]), path
            for mmap in (False, True):
                assert_same(file.load(mmap=mmap), {name: array for name, (_, array) in tensors.items()})
            assert tfless.verify(file).problems == []


@pytest.mark.parametrize("judge", JUDGES)
def test_they_read_what_we_write(tmp_path, judge):
    expected = {}
    for seed in SEEDS:
        rng, path = random.Random(f"{judge} {seed} ours"), str(tmp_path / f"{seed}" / "model")
        tensors = random_tensors(rng, [dtype for dtype in JUDGES[judge] if dtype[0] != "q"])
        arrays = {name: np.array(array, order=rng.choice("CF")) for name, (_, array) in tensors.items()}
        tfless.save(path, arrays, max_shard_size=rng.choice([None, 1, 1000]))
        expected[path] = {name: (dtype, *plain(array)) for name, (dtype, array) in tensors.items()}
    script = """
answer = {}
for path in given:
    reader = tf.train.load_checkpoint(path)
    dtypes = reader.get_variable_to_dtype_map()
    answer[path] = {name: (dtypes[name].name,) + plain(reader.get_tensor(name)) for name in dtypes}
"""
    theirs = ask_judge(judge, PRELUDE + script, list(expected))
    assert [path for path in expected if theirs[path] != expected[path]] == []
