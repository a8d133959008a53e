"""Each job on a small model, a large one, and one with ten times its layers or ten times its bytes.

A row's time is that of a running process on the largest. It should be at most about ten times that on the
large one. It needs PyTorch as bench_port.py does, and JAX, here or in the interpreter $TFLESS_JAX_PYTHON.
"""

import contextlib
import io
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tfless
from tfless import cli, graph, ops

from harness import QUIET, TFLESS, Row, best_of, process


class Size(NamedTuple):
    blocks: int
    width: int

    def __str__(self):
        return f"{self.blocks}x{self.width}"


SMALL = Size(2, 32)
DEEP = Size(12, 32), Size(120, 32)
WIDE = Size(4, 768), Size(4, 2430)
LAYERS = {"480 layers": DEEP}
LAYERS_AND_BYTES = LAYERS | {"94 MB of weights": WIDE}


class Job(NamedTuple):
    """It runs among one size's files, and writes to out/. `prepare(size)` gives the call that is timed."""

    title: str
    prepare: Callable[[Size], Callable[[], object]]
    command: str = ""
    growths: dict[str, tuple[Size, Size]] = LAYERS_AND_BYTES


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def call(function, *arguments, **options):
    return lambda size: partial(function, *arguments, **options)


def listing(path):
    with tfless.open(path) as file:
        return [file.info(name) for name in file], file.labels()


def layers(path):
    with tfless.open(path) as file:
        return file.layers()


def converting(title, source, target, flags="", **options):
    work = call(tfless.convert, source, f"out/{target}", **options)
    return Job(title, work, f"convert {source} out/{target} {flags}")


def freeze(path, outputs=None, plain=False):
    graph.freeze(path, outputs, plain=plain).save("out/frozen.pb")


def repair(path):
    graph.repair(path, "2.4").save("out/repaired")


def build_graph(size):
    kernel = np.ones((size.width, size.width), np.float32)

    def work():
        built = ops.Graph()
        hidden = built.placeholder("float32", [None, size.width])
        for _ in range(size.blocks):
            branch = built.add("BiasAdd", built.add("MatMul", hidden, kernel), kernel[0])
            hidden = built.add("AddV2", hidden, built.add("Relu", branch))
        built.save("out/graph.pb")

    return work


PAGE = "stats checkpoint --html out/stats.html"


def stats_page():
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert cli.main(PAGE.split()) == 0


def torch_model(size):
    if not find_spec("torch"):
        ask = [os.environ["TFLESS_TORCH_PYTHON"], "-c", "import site; print(site.getsitepackages()[0])"]
        sys.path.append(subprocess.check_output(ask, text=True).strip())
    from torch import nn

    def block():
        return nn.Sequential(nn.Linear(size.width, size.width), nn.BatchNorm1d(size.width))

    return nn.Sequential(*(block() for _ in range(size.blocks)))


def porting(path):
    return lambda size: partial(tfless.port, path, torch_model(size), by_order=True)


def porting_back(size):
    model = torch_model(size)

    def work():
        with tfless.port_back(model, "model.keras", by_order=True) as tuned:
            tfless.save("out/tuned.keras", tuned)

    return work


FILES = {
    "`.keras`": "model.keras",
    "`.weights.h5`": "model.weights.h5",
    "`.h5`": "model.h5",
    "Lite": "model.tflite",
    "TF.js": "tfjs",
    "safetensors shards": "shards",
}
JOBS = [
    *(Job(f"List {kind}", call(listing, path), f"ls {path}", LAYERS) for kind, path in FILES.items()),
    *(Job(f"`load` {kind}", call(tfless.load, path)) for kind, path in FILES.items()),
    Job("List a Keras 2 SavedModel", call(listing, "saved"), "ls saved", LAYERS),
    Job("`layers()` of a `.keras`", call(layers, "model.keras"), "graph model.keras", LAYERS),
    converting("Keras 2 to 3, SavedModel", "saved", "new.weights.h5"),
    converting("Keras 2 to 3, checkpoint", "checkpoint", "new.h5"),
    converting("Rewrite a `.keras` with `--use-ema`", "model.keras", "new.keras", "--use-ema", use_ema=True),
    converting("Rewrite an `.h5`", "model.h5", "new.h5"),
    converting("`--dequantize` Lite", "model.tflite", "new.safetensors", "--dequantize", dequantize=True),
    converting("Write shards", "shards", "new.safetensors", "--max-shard-size 4000", max_shard_size=4000),
    converting("`--layout torch`", "export", "new.safetensors", "--layout torch", layout="torch"),
    converting("`--add`", "run", "new", "--add shards", add="shards"),
    converting(
        "`--values-from --resize`",
        "saved",
        "new",
        "--values-from resized.npz --resize",
        replace="resized.npz",
        resize=True,
    ),
    Job(
        "`average --last 2`",
        call(tfless.average, "steps", "out/mean", last=2),
        "average steps --last 2 -o out/mean",
        {"120 checkpoints": DEEP, "checkpoints of 24 MB": WIDE},
    ),
    Job("`freeze` an export", call(freeze, "export"), "freeze export out/frozen.pb"),
    Job("`freeze` a training run", call(freeze, "run", ["y"]), "freeze run out/frozen.pb --outputs y"),
    Job("`check` a Keras 2 SavedModel", call(graph.findings, "saved"), "check saved", LAYERS),
    Job("`repair` an export", call(repair, "export"), "repair export out/repaired --tf 2.4"),
    Job("`ops.Graph` and save", build_graph),
    Job(
        "`stats`",
        call(tfless.stats, "dump"),
        "stats dump",
        {"240 XLA snapshots": DEEP, "XLA snapshots of 470 MB in all": WIDE},
    ),
    Job("`stats --html`", call(stats_page), PAGE),
    # Last, since PyTorch's objects would slow the others' garbage collection.
    Job("`port` a `.keras`", porting("model.keras")),
    Job("`port` an export", porting("export")),
    Job("`port_back` and save", porting_back),
]


def write_models(folders):
    maker = str(Path(__file__).with_name("growing.py"))
    commands = [[sys.executable, maker, name, *folders] for name in ("keras2", "keras3", "tf1", "steps")]
    jax_python = os.environ.get("TFLESS_JAX_PYTHON", sys.executable)
    commands += [[jax_python, maker, "xla", folder] for folder in folders]
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(partial(subprocess.run, env=QUIET, capture_output=True, text=True), commands):
            if done.returncode:
                raise RuntimeError(f"{done.args} failed:\n{done.stderr[-2000:]}")


def clear_output():
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def time_call(position, size):
    work = JOBS[position].prepare(size)
    before = peak_megabytes()
    return Cost(best_of(work, 2, clear_output), peak_megabytes() - before)


def in_python(job, size):
    """In a fork, which has the imports but a peak memory of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(time_call, JOBS.index(job), size).result()


def as_command(job, size):
    return Cost(*process([TFLESS, *job.command.split()], 1, clear_output))


def figures(costs):
    times = " / ".join(f"{cost.seconds * 1e3:,.0f}" for cost in costs)
    peaks = " / ".join(f"{cost.megabytes:,.0f}" for cost in costs)
    return f"{times} ms, {peaks} MB"


def measure(job, scratch):
    def cost(way, size):
        with contextlib.chdir(scratch / str(size)):
            return way(job, size)

    with contextlib.chdir(scratch / str(SMALL)):
        best_of(job.prepare(SMALL), 1, clear_output)  # For its imports.
    small_call = cost(in_python, SMALL)
    small_command = cost(as_command, SMALL) if job.command else None
    for largest, sizes in job.growths.items():
        large, tenfold = (cost(in_python, size) for size in sizes)
        note = f"{tenfold.seconds / large.seconds:.1f} times the large one. Small / large / this: "
        note += f"Python {figures([small_call, large, tenfold])} more"
        if job.command:
            note += f"; command {figures([small_command, *(cost(as_command, size) for size in sizes)])}"
        yield Row(f"{job.title}: {largest}", tenfold.seconds, note=note)


def run(scratch):
    folders = [scratch / str(size) for size in (SMALL, *DEEP, *WIDE)]
    for folder in folders:
        folder.mkdir()
    write_models(folders)
    for job in JOBS:
        yield from measure(job, scratch)
