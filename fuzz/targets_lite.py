"""Targets for TensorFlow Lite, TF.js and the quantized constants of a graph."""

import json
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import quantized_graph
from graph.cases import parsed

import tfless
from tfless import Error
from tfless.formats import tfjs as formats_tfjs
from tfless.formats import tflite as formats_tflite
from tfless.formats.base import Found, Options
from tfless.formats.table import FORMATS
from tfless.storage.paths import as_location
from tfless.tensors.quantization import dequantized, with_scales

import lite_models
from lite_models import FLOAT16, INT4, INT8, Number, holding, tensor
from repair import SEPARATOR
from support import DATA
from targets import LARGEST_READ, exercise, target


def _read(module, path, data):
    """Every parser, straight from the format. One input in 32 takes the slower, shared ways too."""
    Path(path).write_bytes(data)
    is_thorough = zlib.crc32(data) % 32 == 0
    if is_thorough:
        exercise(path)
    with module.open(Found(as_location(path)), Options()) as file:
        with suppress(Error):
            json.dumps(file.describe().facts, allow_nan=False)
        with suppress(Error):
            file.layers()
        wide = dequantized(file)
        wide.load(name for name, spec in wide.specs().items() if spec.nbytes < LARGEST_READ)
        if is_thorough:
            with_scales(file).load()


def _import_everything():
    """Before the run, or the first thorough input would be timed with the imports."""
    for row in FORMATS:
        assert row.module
    exercise(DATA / "lite/sparse.tflite")


def _lite_seeds():
    _import_everything()
    for name in ("sparse", "signatures"):
        yield (DATA / f"lite/{name}.tflite").read_bytes()
    stored = holding(bytes(range(8)))
    yield lite_models.model(
        [
            tensor("blocks", [2, 4], 1, INT4, lite_models.blocks(1, -1, 2)),
            tensor("", [2, 2], 1, FLOAT16),
            tensor("channels", [2, 4], 1, INT8, lite_models.scales([1, 2], [0, 3])),
        ],
        [stored],
        custom_op="ethos-u",
    )
    strings = holding(np.int32([2, 16, 17, 19]).tobytes() + b"abc")
    external = {8: [{0: "model.tflite"}], 9: [{0: Number("I", 1), 3: Number("Q", 8)}]}
    tensors = [tensor("words", [2], 1, lite_models.STRING), tensor("far", [2], 0, more={10: Number("I", 1)})]
    yield lite_models.model(tensors, [strings], more=external)
    for name in ("cnn_int8", "unfused"):
        yield (DATA / f"lite/{name}.tflite").read_bytes()


@target(seeds=_lite_seeds)
def tflite(data):
    _read(formats_tflite, "model.tflite", data)


def _tfjs_seeds():
    _import_everything()
    for path in sorted((DATA / "tfjs").glob("*/*.json")):
        document = json.loads(path.read_text())
        groups = document if isinstance(document, list) else document["weightsManifest"]
        for group in list(groups):
            stored = b"".join((path.parent / name).read_bytes() for name in group["paths"])
            groups[:] = [group | {"paths": ["a", "b"]}]
            yield SEPARATOR.join([json.dumps(document, separators=(",", ":")).encode(), stored])


@target(seeds=_tfjs_seeds)
def tfjs(data):
    text, _, stored = data.partition(SEPARATOR)
    Path("a").write_bytes(stored[:11])
    Path("b").write_bytes(stored[11:])
    _read(formats_tfjs, "model.json", text)


def _quantized_graph_seeds():
    _import_everything()
    yield parsed(quantized_graph.NODES).SerializeToString()


@target(seeds=_quantized_graph_seeds)
def graph_quantization(data):
    Path("graph.pb").write_bytes(data)
    with tfless.open("graph.pb", constants=True, dequantize=True) as file:
        for name, spec in file.intact_specs()[0].items():
            if spec.nbytes < LARGEST_READ:
                with suppress(Error):
                    array = file[name]
                    assert not spec.dtype.is_quantized
                    assert (array.dtype, array.shape) == (spec.dtype.numpy, spec.shape)
    with tfless.open("graph.pb", constants=True) as file:
        with_scales(file).specs()
