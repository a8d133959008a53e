"""Saving, converting and comparing, beside the TensorFlow scripts that do the same."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

import tfless

from harness import TFLESS, Row, best_of, process
from workloads import bert_shapes, clear, floats, save, small_shapes

CONVERT_SCRIPT = """
import sys, safetensors.numpy, tensorflow as tf
reader = tf.train.load_checkpoint(sys.argv[1])
tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
safetensors.numpy.save_file(tensors, sys.argv[2])
"""


def run(scratch):
    for part in (saving, converting, looking, streaming):
        yield from part(scratch)
        clear(scratch)


def places(scratch):
    for label, parent in (("tmpfs", "/dev/shm"), ("disk", scratch)):
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            yield label, Path(folder)


def saving(scratch):
    for work, shapes, target in (
        ("BERT 438 MB", bert_shapes(), 2.5),
        ("50,000 small tensors", small_shapes(), 4),
    ):
        tensors = floats(shapes)
        for label, folder in places(scratch):
            timed = partial(best_of, repeat=3, before=partial(clear, folder))
            ours, theirs = (timed(partial(write, folder / "model", tensors)) for write in (tfless.save, save))
            note = "only tfless flushes to disk" * (label == "disk")
            yield Row(f"`save`, {work}, {label}", ours, "SaveV2", theirs, None if note else target, note)


def converting(scratch):
    prefix = save(scratch / "bert", floats(bert_shapes()))
    os.sync()
    for (label, folder), target in zip(places(scratch), (7, 4), strict=True):
        timed, out = partial(process, before=partial(clear, folder)), folder / "model.safetensors"
        ours, peak = timed([TFLESS, "convert", prefix, out])
        theirs, their_peak = timed([sys.executable, "-c", CONVERT_SCRIPT, prefix, out], repeat=2)
        note = f"{peak:.0f} MB, against {their_peak:,.0f} MB"
        yield Row(
            f"`tfless convert` BERT to safetensors, {label}", ours, "TensorFlow script", theirs, target, note
        )


def their_stats(prefix):
    reader = tf.train.load_checkpoint(prefix)
    for name in reader.get_variable_to_shape_map():
        x = reader.get_tensor(name)
        counts = np.count_nonzero(x == 0), np.count_nonzero(np.isnan(x)), np.count_nonzero(np.isinf(x))
        yield x.min(), x.max(), x.mean(), x.std(), counts, np.histogram(x, 32)


def their_diff(*prefixes):
    first, second = map(tf.train.load_checkpoint, prefixes)
    for name in first.get_variable_to_shape_map():
        x, y = first.get_tensor(name), second.get_tensor(name)
        if not np.array_equal(x, y):
            gap = np.abs(x - y)
            with np.errstate(invalid="ignore"):
                yield np.count_nonzero(gap), gap.max(), np.nanmax(gap / np.maximum(np.abs(x), np.abs(y)))


def looking(scratch):
    a, same, other = (
        save(scratch / name, floats(bert_shapes(), seed)) for name, seed in zip("abc", (0, 0, 1), strict=True)
    )
    os.sync()
    for work, ours, theirs, paths in (
        ("`stats`, BERT", tfless.stats, their_stats, [a]),
        ("`diff`, two equal BERTs", tfless.diff, their_diff, [a, same]),
        ("`diff`, every value changed", tfless.diff, their_diff, [a, other]),
    ):
        their_time = best_of(lambda theirs=theirs, paths=paths: list(theirs(*paths)), 3)
        yield Row(work, best_of(partial(ours, *paths), 3), "TensorFlow + NumPy loop", their_time, 2)


def streaming(scratch):
    """8 GB with one 4 GB tensor. Each command should stay under 300 MB."""
    (row,) = floats({"row": (1000,)}).values()
    rows = {"table": 1_000_000} | {f"dense_{number}": 125_000 for number in range(8)}
    source, out = scratch / "big", scratch / "out"
    tfless.save(source, {name: np.broadcast_to(row, (count, 1000)) for name, count in rows.items()})
    out.mkdir()
    for suffix in (".index", ".data-00000-of-00001"):  # A second name for it, since a mean needs two.
        os.link(f"{source}{suffix}", scratch / f"twin{suffix}")
    for command in (
        ["verify", source],
        ["convert", source, out / "model.safetensors"],
        ["convert", source, out / "model", "--cast", "bfloat16"],
        ["stats", source],
        ["diff", source, source],
        ["average", source, scratch / "twin", "-o", out / "mean"],
    ):
        seconds, peak = process([TFLESS, *command], repeat=1, before=partial(clear, out))
        words = " ".join(word for word in command if isinstance(word, str) and word != "-o")
        yield Row(f"`tfless {words}`, 8 GB", seconds, note=f"peak {peak:.0f} MB")
    clear(out)
    out.rmdir()
