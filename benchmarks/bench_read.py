"""Reading checkpoints, beside TensorFlow's reader. Opening is included and checksums are on."""

import os
import sys
from functools import partial

import numpy as np
import safetensors.numpy
import tensorflow as tf

import tfless

from harness import TFLESS, Row, apart, best_of, process
from workloads import (
    bert_shapes,
    clear,
    evict,
    floats,
    read_all,
    restore_v2,
    save,
    save_partitioned,
    small_shapes,
)

READER = "`get_tensor` loop"


def run(scratch):
    for part in (bert, large, small, v1, partitioned, strings):
        yield from part(scratch)
        clear(scratch)


def load_peak(prefix):
    nbytes = sum(array.nbytes for array in tfless.load(prefix, mmap=True).values())
    _, peak = process([sys.executable, "-c", f"import tfless; tfless.load({prefix!r})"], repeat=1)
    return f"peak {peak - nbytes / 1e6:.0f} MB over the result"


def our_loop(prefix):
    return read_all(prefix, tfless)


def whole(label, scratch, prefix, target, other_target=None):
    os.sync()
    load = partial(tfless.load, prefix)
    theirs, ours = apart(partial(read_all, prefix)), apart(load)
    yield Row(f"`load`, {label}", ours, READER, theirs, target, load_peak(prefix))
    yield Row(f"`load`, {label}", ours, "RestoreV2", apart(partial(restore_v2, prefix)), other_target)
    if os.path.exists(path := f"{prefix}.safetensors"):
        peer = apart(partial(safetensors.numpy.load_file, path))
        yield Row(f"`load`, {label}", ours, "safetensors, no checksums", peer, other_target)
    yield Row(f"`tfless.train` loop, {label}", apart(partial(our_loop, prefix)), READER, theirs, 2.5)
    yield Row(f"`load(mmap=True)`, {label}", apart(partial(load, mmap=True)), READER, theirs, 10)
    _, peak = process([TFLESS, "verify", prefix], repeat=1)
    yield Row(
        f"`verify`, {label}",
        apart(partial(tfless.verify, prefix)),
        READER,
        theirs,
        note=f"peak {peak:.0f} MB",
    )
    cold = partial(apart, repeat=2, before=partial(evict, scratch))
    yield Row(f"`load`, {label}, cold cache", cold(load), READER, cold(partial(read_all, prefix)))


def bert(scratch):
    tensors = floats(bert_shapes())
    prefix = save(scratch / "bert", tensors)
    safetensors.numpy.save_file(tensors, scratch / "bert.safetensors")
    del tensors
    yield from whole("BERT 438 MB", scratch, prefix, 4, 2)
    ours, peak = process([TFLESS, "ls", prefix], repeat=10)
    inspect = [sys.executable, "-m", "tensorflow.python.tools.inspect_checkpoint", "--file_name", prefix]
    theirs, their_peak = process(inspect, repeat=2)
    yield Row(
        "`tfless ls`, process",
        ours,
        "`inspect_checkpoint`",
        theirs,
        25,
        f"{peak:.0f} MB, against {their_peak:.0f} MB",
    )


def large(scratch):
    prefix = save(scratch / "large", floats({f"table_{number}": (1 << 17, 1024) for number in range(4)}))
    yield from whole("2 GiB in 4 tensors", scratch, prefix, 3)


def small(scratch):
    shapes = small_shapes()
    prefix = save(scratch / "small", floats(shapes))
    name = list(shapes)[31_415]
    theirs = apart(partial(read_all, prefix), repeat=2)
    yield Row(
        "`load`, 50,000 small tensors",
        apart(partial(tfless.load, prefix)),
        READER,
        theirs,
        20,
        load_peak(prefix),
    )
    yield Row("`tfless.train` loop, those", apart(partial(our_loop, prefix), repeat=2), READER, theirs)
    for label, work, target in (
        ("`list_variables`, those", lambda module: module.train.list_variables(prefix), 1),
        ("open those, read one", lambda module: module.train.load_checkpoint(prefix).get_tensor(name), 5),
        (
            "`load_variable`, 50 of those",
            lambda module: [module.train.load_variable(prefix, n) for n in list(shapes)[::1000]],
            None,
        ),
    ):
        yield Row(
            label,
            best_of(partial(work, tfless), 9),
            "the same call",
            best_of(partial(work, tf), 9 if target else 1),
            target,
        )


def compare(label, prefix, target):
    os.sync()
    return Row(
        f"`load`, {label}",
        apart(partial(tfless.load, prefix)),
        READER,
        apart(partial(read_all, prefix)),
        target,
    )


def v1(scratch):
    prefix = save(scratch / "v1", floats(bert_shapes()), version=1)
    yield compare("V1 BERT 438 MB", prefix, 3.5)._replace(note=load_peak(prefix))


def partitioned(scratch):
    (table,) = floats({"table": (128_000, 1000)}).values()
    prefix = save_partitioned(scratch / "rows", "table", table, 16)
    yield compare("512 MB in 16 partitions", prefix, 3.5)._replace(note=load_peak(prefix))


def strings(scratch):
    rng = np.random.default_rng(0)
    words = [
        b"%x" % (number >> shift)
        for number, shift in zip(
            rng.integers(1 << 62, size=2_000_000).tolist(),
            rng.integers(48, size=2_000_000).tolist(),
            strict=True,
        )
    ]
    prefix = save(scratch / "strings", {"vocabulary": np.array(words, object)})
    del words
    yield compare("2 million strings", prefix, 1.5)
