"""A usual size against ten times it, within 1,024 open files. The cost should grow about tenfold."""

import resource
import shutil
from functools import partial

import numpy as np

import tfless

import workloads
from harness import Row, best_of

ONE = np.arange(64, dtype=np.float32).reshape(8, 8)


def tensors(folder, scale, version=2):
    names = workloads.small_shapes(5_000 * scale * (10 if version == 2 else 1))
    if version == 1:
        return workloads.save(folder / "m", dict.fromkeys(names, ONE), version=1)
    tfless.save(folder / "m", dict.fromkeys(names, ONE))
    return folder / "m"


def shards(folder, scale):
    names = workloads.small_shapes(1_000 * scale)
    tfless.save(folder / "m", dict.fromkeys(names, ONE), max_shard_size=10 * ONE.nbytes)
    return folder / "m"


def slices(folder, scale, version=2):
    """64 KiB a slice, listed in no order."""
    count, piece = 1_000 * scale, np.ones((16, 1024), np.float32)
    order = np.random.default_rng(0).permutation(count)
    specs = [f"{16 * count} 1024 {16 * number},16:-" for number in order]
    return workloads.save(folder / "m", [("w", workloads.tf.constant(piece))] * count, version, specs)


def huge(folder, scale):
    tfless.save(
        folder / "m", {"w": np.broadcast_to(np.arange(1024, dtype=np.float32), (110_000 * scale, 1024))}
    )
    return folder / "m"


def rows(path):
    """A row of each tenth slice."""
    lazy = tfless.open(path).lazy("w")
    return [lazy[row] for row in range(0, len(lazy), 160)]


def verify_without_data(path):
    for shard in path.parent.glob("m.data-*"):
        shard.unlink()
    return tfless.verify(path)


JOBS = {
    "list": lambda path: tfless.open(path).specs(),
    "load": tfless.load,
    "verify": tfless.verify,
    "stats": tfless.stats,
}
CASES = {
    "500,000 tensors": (tensors, JOBS),
    "50,000 tensors, V1": (partial(tensors, version=1), JOBS),
    "1,000 shards": (
        shards,
        JOBS | {"map": partial(tfless.load, mmap=True), "verify, all shards lost": verify_without_data},
    ),
    "10,000 slices": (slices, JOBS | {"a row of each tenth slice": rows}),
    "10,000 slices, V1": (partial(slices, version=1), JOBS | {"a row of each tenth slice": rows}),
    "a tensor of 4.5 GB": (huge, {name: JOBS[name] for name in ("load", "verify", "stats")}),
}


def measure(scratch, case):
    make, jobs = CASES[case]
    times = {}
    for scale in (1, 10):
        (folder := scratch / str(scale)).mkdir()
        path = make(folder, scale)
        for name, job in jobs.items():
            times[name, scale] = best_of(partial(job, path), repeat=3 if scale == 1 else 2)
        shutil.rmtree(folder)
    for name in jobs:
        usual, large = times[name, 1], times[name, 10]
        note = f"{large / usual:.1f} times the {usual * 1e3:,.1f} ms of a tenth the size"
        yield Row(f"{case}: {name}", large, note=note)


def run(scratch):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    for case in CASES:
        yield from measure(scratch, case)
