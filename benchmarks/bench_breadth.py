"""Other shapes, dtypes and formats than the headline ones, and every command on a small input."""

import os
import sys
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
import tensorflow as tf

import tfless

from harness import TFLESS, Row, apart, best_of, process
from workloads import bert_shapes, clear, floats, mixed_shapes, read_all, save, save_partitioned

TINY = str(Path(__file__).parent.parent / "examples/tiny-gpt/model.ckpt-10")
rng = np.random.default_rng(0)


def run(scratch):
    for part in (loading, slicing, other_formats, editing, commands):
        yield from part(scratch)
        clear(scratch)


def versus(work, ours, peer, theirs, timer=best_of, **options):
    return Row(work, timer(ours, 3, **options), peer, timer(theirs, 3, **options))


def load_npz(path):
    return dict(np.load(path))


def mixed():
    return floats(mixed_shapes())


def loading(scratch):
    table = rng.random((100_000, 512), np.float32)
    cases = {
        "10 kB in 27 tensors": lambda path: TINY,
        "400 MB in 2,000 mixed sizes": lambda path: save(path, mixed()),
        "BERT in bfloat16": lambda path: save(
            path, {name: x.astype(ml_dtypes.bfloat16) for name, x in floats(bert_shapes()).items()}
        ),
        "205 MB cut into 8 column blocks": lambda path: save_partitioned(path, "table", table, 8, axis=1),
        "50,000 strings of about 2 kB": lambda path: save(
            path, {"s": np.array([rng.bytes(n) for n in rng.integers(4000, size=50_000)], object)}
        ),
        "V1, 2,000 mixed sizes": lambda path: save(path, mixed(), version=1),
        "V1, 10 million int64": lambda path: save(
            path, {"ids": rng.integers(1 << 30, size=10_000_000)}, version=1
        ),
        "V1, 500,000 strings": lambda path: save(
            path, {"s": np.array([b"%d" % n for n in range(500_000)], object)}, version=1
        ),
    }
    for label, make in cases.items():
        prefix = make(scratch / "model")
        os.sync()
        yield versus(
            f"`load`, {label}",
            partial(tfless.load, prefix),
            "`get_tensor` loop",
            partial(read_all, prefix),
            apart,
        )
        clear(scratch)


def slicing(scratch):
    prefix = save(scratch / "model", floats({"table": (200_000, 512)}))
    os.sync()

    def restore(extents):
        spec = [f"200000 512 {extents}"]
        return tf.raw_ops.RestoreV2(
            prefix=prefix, tensor_names=["table"], shape_and_slices=spec, dtypes=[tf.float32]
        )

    for label, index, extents in (
        ("100 rows", np.s_[500:600], "500,100:-"),
        ("16 columns", np.s_[:, :16], "-:0,16"),
    ):

        def ours(index=index):
            return tfless.open(prefix).lazy("table")[index]

        yield versus(f"`lazy`, {label} of 410 MB", ours, "RestoreV2", partial(restore, extents))


def other_formats(scratch):
    tensors = mixed()
    for name, peer, write, read in (
        ("a.npz", "NumPy", lambda path: np.savez(path, **tensors), load_npz),
        (
            "a.safetensors",
            "safetensors",
            partial(safetensors.numpy.save_file, tensors),
            safetensors.numpy.load_file,
        ),
    ):
        path, kind = scratch / name, name[2:]

        def flushed(path=path, write=write):
            write(path)
            with open(path, "rb") as file:
                os.fsync(file.fileno())

        ours = partial(tfless.save, path, tensors)
        yield versus(
            f"`save` {kind}, mixed sizes", ours, f"{peer} + fsync", flushed, before=partial(clear, scratch)
        )
        yield versus(
            f"`load` {kind}, mixed sizes", partial(tfless.load, path), peer, partial(read, path), apart
        )


def editing(scratch):
    sources = [save(scratch / f"run-{number}", mixed()) for number in range(3)]
    out = scratch / "out"
    out.mkdir()

    def write(tensors):
        with open(save(out / "model", tensors) + ".data-00000-of-00001", "rb") as file:
            os.fsync(file.fileno())

    def their_average():
        runs = list(map(read_all, sources))
        write(
            {
                name: (sum(run[name].astype(np.float64) for run in runs) / 3).astype(np.float32)
                for name in runs[0]
            }
        )

    os.sync()
    peer, timed = "TensorFlow + NumPy + fsync", partial(versus, before=partial(clear, out))
    yield timed(
        "`average` of three, mixed sizes",
        partial(tfless.average, sources, out / "model"),
        peer,
        their_average,
    )
    for dtype in (np.float16, ml_dtypes.bfloat16):

        def their_cast(dtype=dtype):
            write({name: array.astype(dtype) for name, array in read_all(sources[0]).items()})

        ours = partial(tfless.convert, sources[0], out / "model", cast=dtype)
        yield timed(f"`convert` to {dtype.__name__}, mixed sizes", ours, peer, their_cast)
    clear(out)
    out.rmdir()


def commands(scratch):
    inspect = [
        sys.executable,
        "-m",
        "tensorflow.python.tools.inspect_checkpoint",
        "--all_tensors",
        "--file_name",
        TINY,
    ]
    theirs, _ = process(inspect, repeat=2)
    for command in (
        ["ls", TINY],
        ["show", TINY, "model/wte"],
        ["verify", TINY],
        ["stats", TINY],
        ["diff", TINY, TINY],
        ["convert", TINY, scratch / "a.safetensors"],
        ["average", Path(__file__).parent.parent / "tests/data/freezing/run", "-o", scratch / "mean"],
        ["inspect-checkpoint", "--all_tensors", "--file_name", TINY],
    ):
        ours, peak = process([TFLESS, *command], repeat=5, before=partial(clear, scratch))
        yield Row(
            f"`tfless {command[0]}`, 10 kB, process",
            ours,
            "`inspect_checkpoint`",
            theirs,
            note=f"{peak:.0f} MB",
        )
