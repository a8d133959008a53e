import numpy as np
import pytest

import tfless

from builders import CHECKPOINTS


def differences(a, b, **options):
    return tfless.diff(a, b, **options).differences


def test_kinds():
    a = {
        "gone": 1,
        "same": [np.nan, 1],
        "shape": [1, 2],
        "type": np.float32(1),
        "value": [1.0, 2, 4],
        "words": ["a", "b"],
    }
    b = {
        "new": 1,
        "same": [-np.nan, 1],
        "shape": [[1, 2]],
        "type": np.float16(1),
        "value": [1.5, 2, 5],
        "words": ["a", "c"],
    }
    assert [(it.name, it.kind, it.count, it.max_abs, it.max_rel) for it in differences(a, b)] == [
        ("gone", "removed", None, None, None),
        ("new", "added", None, None, None),
        ("shape", "reshaped", None, None, None),
        ("type", "retyped", 0, 0, 0),
        ("value", "changed", 2, 1, pytest.approx(1 / 3)),
        ("words", "changed", 1, None, None),
    ]


@pytest.mark.parametrize(
    ("a", "b", "gap"),
    [
        (np.int64(2**62), np.int64(2**62 + 1), 1),
        (np.int64(-(2**63)), np.int64(2**63 - 1), 2**64 - 1),
        (np.uint64(2**64 - 1), np.uint64(2**64 - 2), 1),
        (np.int64(2**62 + 1), np.uint64(2**62), 1),
        (np.int64(2**62 + 1), np.float64(2**62), 1),
        (np.int8(-128), np.int8(127), 255),
        (True, False, 1),
        (np.nan, 1.0, np.inf),
        (np.inf, -np.inf, np.inf),
        (0.0, -0.0, 0),
        (np.float32(0), np.float32(-0.0), 0),
        (np.float32(2**127), np.float32(-(2**127)), 2**128),
        (1j, 2j, 1),
        (complex(np.nan, 1), complex(np.nan, 2), np.inf),
    ],
)
def test_exact_by_default(a, b, gap):
    (found,) = differences({"x": a}, {"x": b}, ignore_dtype=True)
    assert (found.count, found.max_abs) == (1, gap)


def test_tolerances():
    a, b = {"x": [100.0, 0, np.inf]}, {"x": [101.0, -0.0, np.inf]}
    assert [
        bool(differences(a, b, **limit))
        for limit in ({"atol": 1}, {"atol": 0.9}, {"rtol": 0.01}, {"rtol": 0.009})
    ] == [False, True, False, True]
    assert differences({"x": np.nan}, {"x": 1.0}, atol=1e300, rtol=1e300)


def test_one_value_among_many_chunks(tmp_path):
    values = np.arange(3_000_000, dtype=np.float32)
    tfless.save(tmp_path / "a", {"x": values})
    values[2_999_990] += 2
    tfless.save(tmp_path / "b.npz", {"x": values})
    (found,) = tfless.diff(tmp_path / "a", tmp_path / "b.npz").differences
    assert (found.count, found.max_abs) == (1, 2)


def test_across_formats(tmp_path):
    assert tfless.diff(CHECKPOINTS / "v1-partitioned", CHECKPOINTS / "v2-partitioned").same
    assert tfless.diff(CHECKPOINTS / "objects", CHECKPOINTS / "objects").same
    tfless.convert(CHECKPOINTS / "keras", tmp_path / "a.safetensors")
    found = tfless.diff(CHECKPOINTS / "keras", tmp_path / "a.safetensors")
    assert found.same and found.ignored == ["_CHECKPOINTABLE_OBJECT_GRAPH"]
