import json
import os
import struct

import ml_dtypes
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


@pytest.mark.parametrize(("stored", "written"), [(None, "pt"), ("np", "pt"), ("flax", "flax")])
def test_the_format_is_one_that_transformers_reads(tmp_path, stored, written):
    metadata = {"by": "me"} | ({"format": stored} if stored else {})
    safetensors.numpy.save_file(TENSORS, tmp_path / "a.safetensors", metadata=metadata)
    tfless.convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    assert safetensors.safe_open(tmp_path / "b.safetensors", "np").metadata() == {
        "by": "me",
        "format": written,
    }


def test_float4_is_packed_across_chunks(tmp_path):
    codes = np.random.default_rng(0).integers(0, 16, (2, 1_000_001), np.uint8)
    tfless.save(tmp_path / "a.safetensors", {"w": codes.view(ml_dtypes.float4_e2m1fn)})
    ((_, found),) = safetensors.deserialize((tmp_path / "a.safetensors").read_bytes())
    assert (found["dtype"], found["shape"]) == ("F4", [2, 1_000_001])
    assert found["data"] == (codes.ravel()[0::2] | codes.ravel()[1::2] << 4).tobytes()
    assert np.array_equal(tfless.load(tmp_path / "a.safetensors")["w"].view(np.uint8), codes)
    with pytest.raises(errors.UnimplementedError, match=r"'w'.*in pairs"):
        tfless.save(tmp_path / "b.safetensors", {"w": codes[0].view(ml_dtypes.float4_e2m1fn)})


def test_float6_is_listed_and_sound_but_not_decoded(tmp_path):
    text = json.dumps({"a": entry("F6_E2M3", offsets=(0, 3))}).encode()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(3))
    assert tfless.verify(tmp_path / "a.safetensors").ok
    with pytest.raises(errors.UnimplementedError, match=r"'a'.*6-bit"):
        tfless.load(tmp_path / "a.safetensors")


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
