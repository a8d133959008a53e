"""Checkpoints and checks that the tests of URLs, archives and clusters share."""

import traceback

import numpy as np

import tfless

from support import DATA

MODEL = DATA / "graphs/tf2"  # A SavedModel that TensorFlow wrote, with an asset.


def weights(seed=0, rows=3000):
    rng = np.random.default_rng(seed)
    return {
        "bias": rng.random(7, np.float32),
        "embedding": rng.random((rows, 100), np.float32),
        "empty": np.zeros((0, 3), np.int32),
        "kernel": rng.random((300, 200)),
        "step": np.array(seed + 1, np.int64),
    }


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], strict=True)


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def offset_of(path, name):
    with tfless.open(path) as file:
        return file.layout(name)[1][0].offset


def everything_said(error):
    """An exception's text, attributes and whole chain, suppressed or not."""
    said = []
    while error:
        said += [*traceback.format_exception_only(error), repr(error), repr(vars(error))]
        error = error.__cause__ or error.__context__
    return "\n".join(said)
