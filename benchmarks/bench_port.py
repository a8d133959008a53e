"""Porting BERT-base into PyTorch, beside transformers' own loader under TensorFlow.

It needs PyTorch and transformers 4 beside TensorFlow. If this environment has no PyTorch, the packages of
the interpreter in $TFLESS_TORCH_PYTHON are put last on the path; it must be the same version of Python.
"""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import tfless

from harness import Row, best_of

GOOGLE_NAMES = {
    "embeddings/word": "embeddings/word_embeddings",
    "embeddings/position": "embeddings/position_embeddings",
    "embeddings/type": "embeddings/token_type_embeddings",
    "attention/query": "attention/self/query",
    "attention/key": "attention/self/key",
    "attention/value": "attention/self/value",
    "attention/LayerNorm": "attention/output/LayerNorm",
    "output/kernel": "output/dense/kernel",
    "output/bias": "output/dense/bias",
    "intermediate": "intermediate/dense",
    "pooler": "pooler/dense",
}


def google_name(name):
    for old, new in GOOGLE_NAMES.items():
        name = name.replace(old, new)
    return f"bert/{name}"


def new_model():
    if not find_spec("torch"):
        ask = [
            os.environ["TFLESS_TORCH_PYTHON"],
            "-c",
            "import sysconfig; print(sysconfig.get_path('purelib'))",
        ]
        sys.path.append(subprocess.check_output(ask, text=True).strip())
    os.environ["USE_TF"] = (
        "0"  # The loader imports TensorFlow itself, and needs none of transformers' TF models.
    )
    import torch
    import transformers

    return torch.nn.ModuleDict({"bert": transformers.BertModel(transformers.BertConfig())})


def memory(field):
    """In MB. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000


def checksum(model):
    import zlib

    return [zlib.crc32(parameter.detach().numpy()) for parameter in model.parameters()]


def ours(prefix):
    model, port = new_model(), tfless.port
    before = memory("VmRSS") if sys.platform == "linux" else None
    first = best_of(lambda: port(prefix, model), 1)
    best = best_of(lambda: port(prefix, model))
    extra = f"peak memory is the model's and {memory('VmHWM') - before:.0f} MB" if before else ""
    return first, best, extra, best_of(lambda: tfless.load(prefix)), checksum(model)


def theirs(prefix):
    model = new_model()
    import tensorflow  # noqa: F401
    from transformers.models.bert.modeling_bert import load_tf_weights_in_bert

    def load():
        load_tf_weights_in_bert(model, None, prefix)
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()

    return best_of(load, 1), best_of(load, 3), checksum(model)


def in_new_process(work, prefix):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, prefix).result()


def run(scratch):
    from workloads import bert_shapes, floats, save

    tensors = floats({google_name(name): shape for name, shape in bert_shapes().items()})
    prefix = save(scratch / "bert_model.ckpt", tensors)
    del tensors
    first, best, extra, load, our_sums = in_new_process(ours, prefix)
    their_first, their_best, their_sums = in_new_process(theirs, prefix)
    assert our_sums == their_sums, "the two models differ"
    peer = "`load_tf_weights_in_bert`"
    yield Row("`port`, BERT-base (438 MB) into `BertModel`, first call", first, peer, their_first, 2, extra)
    yield Row("The same, in a running process", best, peer, their_best, 2)
    yield Row("The same", best, "`tfless.load`, which only reads", load, 1 / 3)
