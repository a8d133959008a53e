"""Real architectures in a process that is already running: both sides interleaved, opening included.

Checksums are on. Keras and TensorFlow write the inputs. The public corpus is used where it is present.
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import keras
import ml_dtypes
import numpy as np
import safetensors.numpy
import tensorflow as tf

import tfless
from tfless.tensors.crc import crc32c
from tfless.tensors.slabs import Pool
from tfless.tensors.threads import gather

import workloads
from harness import Row

ARCHITECTURES = ("MobileNetV2", "DenseNet121", "InceptionV3", "ResNet50")
ROOT = Path(__file__).parent.parent
CORPUS = ROOT.parent / "shared" / "corpus"
TMPFS = "/dev/shm" if os.path.isdir("/dev/shm") else None
SMALL_COUNT = 40_000
SECONDS_PER_COMPARISON = 1.0
LOOP = "TensorFlow's `get_tensor` loop"


def interleaved(*works, before=tuple):
    """The shortest time of each, in turns: 2 to 25 rounds, as time allows. Freeing a result is not timed."""
    best = [float("inf")] * len(works)
    began = time.perf_counter()
    for rounds_done in range(25):
        elapsed = time.perf_counter() - began
        # The first rounds pay for fresh pages on both sides, so there are six unless each takes seconds.
        if rounds_done >= 2 and elapsed > SECONDS_PER_COMPARISON * (1 if rounds_done >= 6 else 8):
            break
        for index, work in enumerate(works):
            before()
            start = time.perf_counter()
            result = work()
            best[index] = min(best[index], time.perf_counter() - start)
            del result
    return best


def drop_each(prefix, module=tf):
    reader = module.train.load_checkpoint(prefix)
    for name in reader.get_variable_to_shape_map():
        reader.get_tensor(name)


def index_each(prefix):
    with tfless.open(prefix) as file:
        return {name: file[name] for name in file}


def saved_by_keras(scratch, name):
    prefix = str(scratch / name / "m")
    if not os.path.exists(f"{prefix}.index"):
        tf.train.Checkpoint(model=getattr(keras.applications, name)(weights=None)).write(prefix)
    return prefix


def saved_floats(scratch, name, shapes, version=2):
    prefix = scratch / name / "m"
    if not prefix.parent.exists():
        prefix.parent.mkdir()
        workloads.save(prefix, workloads.floats(shapes), version)
    return str(prefix)


def numbers(prefix):
    arrays = {name: np.asarray(value) for name, value in workloads.read_all(prefix, tfless).items()}
    return {name: array for name, array in arrays.items() if array.dtype.kind in "fiu"}


def reading(title, prefix, loop_target, load_target):
    theirs, drop_in, indexed, loaded = interleaved(
        partial(workloads.read_all, prefix),
        partial(workloads.read_all, prefix, tfless),
        partial(index_each, prefix),
        partial(tfless.load, prefix),
    )
    yield Row(f"{title}: `tfless.train` loop", drop_in, LOOP, theirs, loop_target)
    yield Row(f"{title}: `file[name]` loop", indexed, LOOP, theirs, loop_target)
    yield Row(f"{title}: `load`", loaded, LOOP, theirs, load_target)


def first_sight(title, prefix, others):
    """tfless remembers its parse of the last few small indexes. Opening others in between defeats that."""

    def forget():
        for other in others:
            tfless.train.list_variables(other)

    for what, work in (("`tfless.train` loop", workloads.read_all), ("`list_variables`", list_variables)):
        theirs, ours = interleaved(partial(work, prefix), partial(work, prefix, tfless), before=forget)
        yield Row(f"{title}: {what}, index not seen before", ours, "TensorFlow's", theirs)


def list_variables(prefix, module=tf):
    return module.train.list_variables(prefix)


def listing(title, prefix):
    theirs, ours = interleaved(partial(list_variables, prefix), partial(list_variables, prefix, tfless))
    return Row(f"{title}: `list_variables`", ours, "TensorFlow's", theirs, 1)


def beside_the_limit(title, prefix):
    """The least that a reader must do: copy the bytes into warm memory and checksum them, on every core."""
    step = 2 << 20
    with open(f"{prefix}.data-00000-of-00001", "rb") as file:
        size = os.fstat(file.fileno()).st_size
        memory = memoryview(Pool().take(size))

        def read(start):
            os.preadv(file.fileno(), [memory[start : start + step]], start)
            return crc32c(memory[start : start + step], 0)

        bare, ours = interleaved(partial(gather, read, range(0, size, step)), partial(tfless.load, prefix))
    return Row(f"{title}: `load`, beside the limit", ours, "a bare read and checksum of the data file", bare)


def safetensors_load(title, prefix):
    path = os.path.dirname(prefix) + ".safetensors"
    if not os.path.exists(path):
        safetensors.numpy.save_file(numbers(prefix), path)
    theirs, ours = interleaved(partial(safetensors.numpy.load_file, path), partial(tfless.load, path))
    return Row(f"{title}: `load` of safetensors", ours, "safetensors", theirs, 1.5)


def cast_by_script(prefix, target, dtype):
    tensors = workloads.read_all(prefix)
    for name, value in tensors.items():
        if getattr(value, "dtype", None) == np.float32:
            tensors[name] = value.astype(dtype)
    workloads.save(target, tensors)


def casting(title, prefix, out):
    for dtype in (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)):
        theirs, ours = interleaved(
            partial(cast_by_script, prefix, out / "m", dtype),
            partial(tfless.convert, prefix, out / "m", cast=dtype.name),
            before=partial(workloads.clear, out),
        )
        yield Row(f"{title}: `convert` to {dtype.name}", ours, "a TensorFlow and NumPy script", theirs, 2)


def architectures(scratch, out):
    for name in ARCHITECTURES:
        prefix = saved_by_keras(scratch, name)
        yield from reading(name, prefix, 3, 4)
        yield listing(name, prefix)
        yield safetensors_load(name, prefix)
        yield beside_the_limit(name, prefix)


def conversions(scratch, out):
    for name in ARCHITECTURES:
        yield from casting(name, saved_by_keras(scratch, name), out)


def large(scratch, out):
    title, prefix = "BERT-base, 440 MB", saved_floats(scratch, "bert", workloads.bert_shapes())
    yield from reading(title, prefix, 2.5, 4)
    theirs, ours = interleaved(partial(drop_each, prefix), partial(drop_each, prefix, tfless))
    yield Row(f"{title}: `tfless.train` loop, each array dropped", ours, LOOP, theirs, 2.5)
    theirs, ours = interleaved(partial(workloads.read_all, prefix), partial(tfless.load, prefix, mmap=True))
    yield Row(f"{title}: `load(mmap=True)`", ours, LOOP, theirs, 8)
    yield beside_the_limit(title, prefix)


def many(scratch, out):
    title = f"{SMALL_COUNT:,} small tensors"
    prefix = saved_floats(scratch, "small", workloads.small_shapes(SMALL_COUNT))
    yield from reading(title, prefix, 12, None)
    yield safetensors_load(title, prefix)
    loaded, verified = interleaved(partial(tfless.load, prefix), partial(tfless.verify, prefix))
    yield Row(f"{title}: `verify`", verified, "`tfless.load`", loaded, 1)


def many_with_tools(scratch, out):
    title = f"{SMALL_COUNT:,} small tensors"
    prefix = saved_floats(scratch, "small", workloads.small_shapes(SMALL_COUNT))
    clear = partial(workloads.clear, out)
    summed, cast = interleaved(
        partial(tfless.stats, prefix),
        partial(tfless.convert, prefix, out / "m", cast="float16"),
        before=clear,
    )
    yield Row(f"{title}: `stats`, per tensor", summed / SMALL_COUNT, "the budget", 25e-6, 1)
    yield Row(f"{title}: a casting `convert`, per tensor", cast / SMALL_COUNT, "the budget", 25e-6, 1)
    tensors = numbers(prefix)
    theirs, ours = interleaved(
        partial(workloads.save, out / "m", tensors), partial(tfless.save, out / "m", tensors), before=clear
    )
    yield Row(f"{title}: `save`", ours, "SaveV2", theirs, 5)


def tiny(scratch, out):
    found = {"tiny-gpt": tf.train.latest_checkpoint(ROOT / "examples" / "tiny-gpt")}
    for index in sorted(CORPUS.glob("**/*.index")):
        found.setdefault(index.relative_to(CORPUS).parts[0], str(index.with_suffix("")))
    others = [saved_floats(scratch, f"other{count}", workloads.small_shapes(count)) for count in range(1, 6)]
    yield from first_sight("tiny-gpt", found["tiny-gpt"], others)
    yield from first_sight("MobileNetV2", saved_by_keras(scratch, "MobileNetV2"), others)
    ratios = {}
    for name, prefix in found.items():
        try:
            count = len(workloads.read_all(prefix))
        except (tf.errors.OpError, ValueError, IndexError, TypeError):  # Variants, or an index alone.
            continue
        if name == "tiny-gpt":
            yield from reading(f"{name}, {count} tensors", prefix, 1, 1)
        elif count < 100:
            for row in reading(name, prefix, 1, 1):
                ratios.setdefault(row.work.removeprefix(name), []).append(row)
    for work, rows in ratios.items():
        rows.sort(key=lambda row: row.theirs / row.ours)
        for which, row in (("median", rows[len(rows) // 2]), ("worst", rows[0])):
            title = f"{len(rows)} public checkpoints of under 100 tensors, the {which}{work}"
            yield row._replace(work=title, note=row.work.removesuffix(work))


def version_1(scratch, out):
    mixed = saved_floats(scratch, "mixed", workloads.mixed_shapes(), version=1)
    yield from reading("V1, 2,000 mixed sizes", mixed, None, 2)
    words = {"words": np.array([b"word%d" % number for number in range(1_000_000)], object)}
    strings = workloads.save(scratch / "v1-strings", words, version=1)
    theirs, ours = interleaved(partial(workloads.read_all, strings), partial(tfless.load, strings))
    yield Row("V1, a million strings: `load`", ours, LOOP, theirs, 2)


GROUPS = (architectures, large, many, tiny, conversions, many_with_tools, version_1)


def run(scratch):
    with tempfile.TemporaryDirectory(dir=TMPFS or scratch) as out:
        for group in GROUPS:
            yield from group(scratch, Path(out))
