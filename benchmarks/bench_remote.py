"""Reading over HTTP at 30 ms a request and 50 MB/s a connection, and from archives."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from served import fetch, served, traffic

import tfless

import workloads
from harness import TFLESS, Row, best_of, process

SAVED_MODEL = Path(__file__).parent.parent / "tests/data/graphs/tf2"


def counts(url, most=None):
    requests, nbytes = traffic(url)
    target = "" if most is None else f" (target: at most {most}{', **missed**' * (requests > most)})"
    return f"{requests} requests{target}, {nbytes / 1e6:,.3f} MB"


def download_then_load(url, names):
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            with fetch(f"{url}/{name}") as reply, open(Path(folder, name), "wb") as file:
                shutil.copyfileobj(reply, file, 1 << 20)
        if name.endswith(".tar.gz"):
            subprocess.run(["tar", "xzf", name], cwd=folder, check=True)
        return tfless.load(Path(folder, "model.ckpt"))


def run(scratch):
    bert = workloads.floats(workloads.bert_shapes())
    for folder, tensors, version in (
        ("bert", bert, 2),
        ("small", workloads.floats(workloads.small_shapes()), 2),
        ("v1", bert, 1),
    ):
        (scratch / folder).mkdir()
        workloads.save(scratch / folder / "model.ckpt", tensors, version)
        (scratch / folder / "checkpoint").write_text('model_checkpoint_path: "model.ckpt"')
    shutil.copytree(SAVED_MODEL, scratch / "saved")
    (scratch / "layers").mkdir()
    workloads.save(scratch / "layers/model.ckpt", dict(list(bert.items())[:20]))
    subprocess.run("tar cf - -C layers . | gzip -1 > m.tar.gz", shell=True, cwd=scratch, check=True)

    with served(scratch) as url:

        def measure(work, repeat=3):
            return best_of(work, repeat, before=lambda: traffic(url))

        for label, path in (
            ("BERT's prefix", "bert/model.ckpt"),
            ("BERT's folder", "bert"),
            ("a folder of 50,000 tensors", "small"),
            ("a SavedModel", "saved"),
        ):
            seconds, _ = process([TFLESS, "ls", f"{url}/{path}"], 2, before=lambda: traffic(url))
            yield Row(f"`tfless ls` of {label}, whole process", seconds, note=counts(url, 5))
        seconds = measure(lambda: tfless.load(f"{url}/bert/model.ckpt", ["pooler/kernel"]))
        yield Row("one 2.359 MB tensor of BERT", seconds, note=counts(url))
        seconds = measure(lambda: tfless.load(f"{url}/small"))
        yield Row("load 50,000 small tensors", seconds, note=counts(url, 50))

        peer = "download, then load"
        names = ["model.ckpt.index", "model.ckpt.data-00000-of-00001"]
        theirs = measure(lambda: download_then_load(f"{url}/bert", names), 1)
        ours = measure(lambda: tfless.load(f"{url}/bert"))
        yield Row("load BERT, 438 MB", ours, peer, theirs, 2, counts(url))
        theirs = measure(lambda: download_then_load(f"{url}/v1", ["model.ckpt"]), 1)
        ours = measure(lambda: tfless.load(f"{url}/v1/model.ckpt"), 1)
        yield Row("load BERT as V1", ours, peer, theirs, note=counts(url))
        theirs = measure(lambda: download_then_load(url, ["m.tar.gz"]), 1)
        ours = measure(lambda: tfless.load(f"{url}/m.tar.gz"), 2)
        size = (scratch / "m.tar.gz").stat().st_size / 1e6
        yield Row(
            f"load a {size:.0f} MB .tar.gz", ours, "download, `tar xzf`, load", theirs, note=counts(url)
        )
