"""Valid checkpoints: TensorFlow's own files, and layouts that it reads but no longer writes."""

import numpy as np
import pytest

import tfless
from tfless.formats.checkpoint.slices import slice_key
from tfless.formats.checkpoint.table import mask, unmask
from tfless.tensors.crc import crc32c

import samples
from builders import CHECKPOINTS, bundle, table, table_items
from samples import assert_same, sample

FIXTURES = {
    "v1-dtypes": samples.every_dtype(samples.V1_DTYPES),
    "v2-dtypes": samples.every_dtype(samples.V2_DTYPES),
    "v1-partitioned": samples.partitioned(),
    "v2-partitioned": samples.partitioned(),
}
LAYOUTS = [
    {"per_block": 1},
    {"per_block": 7, "restart": 1},
    {"restart": 3, "snappy": True},
    {"per_block": 2, "snappy": True},
]


def assert_reads(path, expected):
    """On every path through the engine."""
    assert_same(tfless.load(path), expected)
    assert_same(tfless.load(path, mmap=True), expected)
    assert_same(tfless.load(path, verify=False), expected)
    with tfless.open(path) as file:
        # Before anything lists the index, so that each name is searched for.
        assert_same({name: file[name] for name in expected}, expected)
        assert_same({name: file.lazy(name)[...] for name in expected}, expected)
        assert list(file) == sorted(expected)
    assert tfless.verify(path).ok


@pytest.mark.parametrize("fixture", FIXTURES)
def test_tensorflows_files(fixture):
    assert_reads(CHECKPOINTS / fixture, FIXTURES[fixture])


@pytest.mark.parametrize("fixture", ["v1-dtypes", "v2-dtypes"])
def test_info_has_the_stored_dtype(fixture):
    with tfless.open(CHECKPOINTS / fixture) as file:
        for name, array in FIXTURES[fixture].items():
            info = file.info(name)
            assert (info.name, info.dtype, info.shape) == (name, name.split("/")[0], array.shape)
            assert info.dtype.as_numpy_dtype == array.dtype
            assert info.nbytes == array.nbytes or array.dtype == object


def test_max_shard_size_policy():
    tensors = tfless.load(CHECKPOINTS / "shard-policy")
    for dtype in ("float32", "float16"):
        assert samples.same(tensors[f"{dtype}/.ATTRIBUTES/VARIABLE_VALUE"], sample(dtype, (6, 7)))


def test_variants():
    state = tfless.load(CHECKPOINTS / "objects")["iterator/.ATTRIBUTES/ITERATOR_STATE"]
    assert state.dtype == object
    assert {item.type_name for item in state} == {"tensorflow::Iterator"}


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("big_endian", [False, True])
def test_v2_layouts(tmp_path, layout, big_endian):
    tensors = FIXTURES["v2-dtypes"] | {"large": sample("complex64", (300, 400))}
    assert_reads(bundle(tmp_path / "model", tensors, big_endian, **layout), tensors)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_v1_layouts(tmp_path, layout):
    (tmp_path / "model").write_bytes(table(table_items(CHECKPOINTS / "v1-dtypes"), **layout))
    assert_reads(tmp_path / "model", FIXTURES["v1-dtypes"])


def test_odd_names(tmp_path):
    names = [
        "a b",
        "模型/权重",
        "x" * 300,
        "nul\0inside",
        "latin\udce9",
        "\x01",
        "a",
        "a/",
        "\U0001f600",
        "\uffff",
    ]
    tensors = {name: sample("int32", (2,), seed) for seed, name in enumerate(names)}
    assert_reads(bundle(tmp_path / "model", tensors, per_block=3), tensors)
    assert "" not in tfless.open(tmp_path / "model")


@pytest.mark.parametrize("lengths", [range(9), range(250, 260), [0], [3, 70_000]], ids=str)
def test_many_strings(tmp_path, lengths):
    rng = np.random.default_rng(0)
    count = 60_000 if max(lengths) < 10 else 300
    tensors = {
        "words": np.array(
            [rng.bytes(size) if size % 2 else bytes(size) for size in rng.choice(lengths, count)], object
        )
    }
    assert_reads(bundle(tmp_path / "model", tensors), tensors)


def test_empty_tensors_need_no_bytes(tmp_path):
    def tamper(entries):
        entries[b"numbers"].offset = 1000
        entries[b"words"].size, entries[b"words"].crc32c = 0, 0xA282EAD8

    tensors = {"numbers": np.zeros((0, 3), np.float32), "words": np.array([], object)}
    assert_reads(bundle(tmp_path / "model", tensors, tamper=tamper), tensors)


def test_published_crc_vector():
    assert mask(crc32c(b"123456789", 0)) == 0xC78AB0E5
    assert unmask(0xC78AB0E5) == 0xE3069283


@pytest.mark.parametrize(
    ("number", "encoded"),
    [(-1, "7f"), (63, "bf"), (64, "c040"), (8192, "e02000"), (2**55, "ff8080000000000000")],
)
def test_slice_keys(number, encoded):
    assert slice_key(b"a\0\xff", [(0, number)]).hex() == "006100ffff000001010180" + encoded
