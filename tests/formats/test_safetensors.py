import json
import os
import struct

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import tfless
from tfless import errors

import samples
from samples import assert_same

TENSORS = samples.every_dtype(
    ["float64", "float32", "float16", "int64", "int8", "uint16", "bool", "complex64"]
)


def test_both_ways_with_the_library(tmp_path):
    safetensors.numpy.save_file(TENSORS, tmp_path / "theirs.bin", metadata={"format": "pt"})
    assert_same(tfless.load(tmp_path / "theirs.bin"), TENSORS)
    tfless.convert(tmp_path / "theirs.bin", tmp_path / "ours.safetensors")
    assert_same(safetensors.numpy.load_file(tmp_path / "ours.safetensors"), TENSORS)
    assert safetensors.safe_open(tmp_path / "ours.safetensors", "np").metadata() == {"format": "pt"}
    assert all(array.flags.aligned for array in tfless.load(tmp_path, mmap=True).values())


def test_verify_admits_that_there_are_no_checksums(tmp_path, cli):
    path = tmp_path / "a.safetensors"
    tfless.save(path, {"a": np.ones(100), "b": np.ones(100)})
    assert "structure only" in cli("verify", path).out
    os.truncate(path, path.stat().st_size - 900)
    with pytest.raises(errors.TruncatedError, match=r"'a'.* 900 bytes are missing"):
        tfless.load(path)
    os.truncate(path, 10_000)
    assert "follow the last tensor" in cli("verify", path).out


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    "header",
    [
        '{"a": ',
        '{"a": ' + "[" * 100_000,
        f'{{"a": {json.dumps(entry())}, "a": {json.dumps(entry())}}}',
        {"a": 5},
        {"a": entry(), "b": entry()},
        {"a": entry(offsets=(4, 8))},
        {"a": entry(offsets=(0,))},
        {"a": entry(shape=(2**40,))},
        {"a": entry(shape=(2**40,), offsets=(0, 2**40))},
        {"a": entry(shape=(-4, -1))},
        {"a": entry(shape=(4.0,))},
        {"a": entry(dtype="F4")},
        {"a": entry(dtype="F3")},
        {"a": entry(dtype=["U8"])},
        {"__metadata__": 3},
    ],
    ids=lambda header: str(header)[:70],
)
def test_bad_headers(tmp_path, header):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(8))
    with pytest.raises(tfless.Error, match=r"a\.safetensors"):
        tfless.load(tmp_path / "a.safetensors")
