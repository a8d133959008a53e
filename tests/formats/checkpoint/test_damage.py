"""Damaged checkpoints: the error names the file, the tensor and the cause, and the rest stays readable."""

import os

import numpy as np
import pytest

import tfless
from tfless import errors
from tfless.formats.checkpoint.slices import slice_key

import samples
from builders import Entry, bundle, copy_fixture, patch, table, table_items
from samples import assert_same, same, sample

TENSORS = {
    name: sample("float32", (size,), name)
    for name, size in zip("abcd", (256, 256, 400_000, 256), strict=True)
}
READS = {
    "item": lambda path, name: tfless.open(path)[name],
    "load": lambda path, name: tfless.load(path, [name]),
    "mmap": lambda path, name: tfless.load(path, [name], mmap=True),
    "slice": lambda path, name: tfless.open(path).lazy(name)[:1],
    "train": lambda path, name: tfless.train.load_variable(path, name),
    "stats": lambda path, name: tfless.stats(path, [name]),
    "convert": lambda path, name: tfless.convert(path, path.parent / "out.safetensors", include=name),
}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


@pytest.fixture
def model(tmp_path):
    return bundle(tmp_path / "model", TENSORS)


def shard(prefix):
    return prefix.with_name("model.data-00000-of-00001")


def damaged(path):
    return [problem.tensor for problem in tfless.verify(path).problems]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(("name", "offset"), [("b", 2000), ("c", 1_500_000)])
def test_flipped_bit(model, read, name, offset):
    patch(shard(model), offset, 0x10)
    with pytest.raises(errors.DataLossError, match="flipped bit") as caught:
        READS[read](model, name)
    assert (caught.value.path, caught.value.tensor) == (str(shard(model)), name)
    assert sorted(os.listdir(model.parent)) == ["model.data-00000-of-00001", "model.index"]
    assert damaged(model) == [name]
    assert same(tfless.open(model)["a"], TENSORS["a"])
    assert not same(tfless.load(model, verify=False)[name], TENSORS[name])


@pytest.mark.parametrize("read", READS)
def test_truncation_counts_the_missing_bytes(model, read):
    os.truncate(shard(model), shard(model).stat().st_size - 5000)
    with pytest.raises(errors.TruncatedError, match=r"tensor 'c'.* 5,000 bytes are missing"):
        READS[read](model, "c")
    assert damaged(model) == ["c", "d"]
    assert same(tfless.open(model)["b"], TENSORS["b"])


def test_zero_filled_range(model):
    patch(shard(model), 512, bytes(8192))
    assert ["zero-filled" in str(problem) for problem in tfless.verify(model).problems] == [True] * 3


@pytest.mark.parametrize("read", READS)
def test_missing_shard_is_not_a_key_error(model, read):
    shard(model).unlink()
    with pytest.raises(FileNotFoundError, match=r"data-00000-of-00001: tensor 'a'.*missing") as caught:
        READS[read](model, "a")
    assert isinstance(caught.value, errors.NotFoundError) and not isinstance(caught.value, KeyError)
    assert list(tfless.open(model)) == list("abcd")


def test_a_text_mode_transfer(model):
    shard(model).write_bytes(shard(model).read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(errors.DataLossError, match="CRLF"):
        tfless.load(model)


def test_index_from_another_save(model, tmp_path):
    other = bundle(tmp_path / "other/model", {name: -array for name, array in TENSORS.items()})
    os.replace(shard(other), shard(model))
    with pytest.raises(errors.DataLossError, match="different saves"):
        tfless.open(model)["a"]


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
@pytest.mark.parametrize(
    ("content", "cause"), [(LFS, "git lfs pull"), (b"\n<!DOCTYPE html>" + b"x" * 2000, "HTML")]
)
def test_a_file_that_is_something_else(model, suffix, content, cause):
    model.with_name("model" + suffix).write_bytes(content)
    for path in (model, model.parent):
        with pytest.raises(errors.DataLossError, match=rf"{suffix}.*{cause}"):
            tfless.load(path)
        assert not tfless.verify(path).ok


@pytest.mark.parametrize("snappy", [False, True])
def test_truncated_index(tmp_path, snappy):
    model = bundle(tmp_path / "model", TENSORS, snappy=snappy)
    os.truncate(f"{model}.index", 100)
    with pytest.raises(errors.TruncatedError, match=r"model\.index"):
        tfless.open(model)


def test_a_damaged_index_block_does_not_vanish(tmp_path, cli):
    model = bundle(tmp_path / "model", TENSORS, per_block=2)
    patch(f"{model}.index", 60, 1)
    file = tfless.open(model)
    assert same(file["a"], TENSORS["a"]) and same(file["d"], TENSORS["d"])
    for attempt in (
        lambda: list(file),
        lambda: file.get("b"),
        lambda: "b" in file,
        lambda: tfless.load(model),
    ):
        with pytest.raises(errors.DataLossError, match=r"model\.index.*block"):
            attempt()
    assert damaged(model) == [None]
    listing = cli("ls", model, "--json")
    assert (listing.status, [tensor["name"] for tensor in listing.json["tensors"]]) == (1, ["a", "d"])


def test_a_missing_v1_shard_does_not_vanish(tmp_path):
    prefix = copy_fixture("v1-partitioned", tmp_path)
    (tmp_path / "v1-partitioned-00001-of-00002").unlink()
    file = tfless.open(prefix)
    for attempt in (lambda: list(file), lambda: file["rows"], lambda: file.get("unknown")):
        with pytest.raises(FileNotFoundError, match="00001-of-00002"):
            attempt()


def test_a_partial_v1_tensor_is_not_padded(tmp_path):
    copy_fixture("v1-partitioned", tmp_path)
    os.rename(tmp_path / "v1-partitioned-00000-of-00002", tmp_path / "half")
    with pytest.raises(errors.DataLossError, match=r"'rows'.*only 192 of its 210"):
        tfless.open(tmp_path / "half")["rows"]


def test_a_damaged_v1_block_spares_the_others(tmp_path):
    path = copy_fixture("v1-dtypes", tmp_path)
    path.write_bytes(table(table_items(path), per_block=1))
    expected = samples.every_dtype(samples.V1_DTYPES)
    patch(path, path.read_bytes().index(expected.pop("float64/matrix").tobytes()), 1)
    assert damaged(path) == ["float64/matrix"]
    assert_same(tfless.load(path, expected), expected)


def slices(*extents):
    """Make `a` partitioned, with each slice pointing at the start of its data."""

    def tamper(entries):
        whole = entries[b"a"]
        entries[b"a"] = Entry(dtype=1, shape=whole.shape)
        for start, length in extents:
            entries[b"a"].slices.add().extent.add(start=start, length=length)
            entries[slice_key(b"a", [(start, length)])] = Entry(
                dtype=1, shape={"dim": [{"size": length}]}, size=4 * length
            )

    return tamper


def setting(**fields):
    return lambda entries: entries[b"a"].MergeFrom(Entry(**fields))


def claim_terabyte(dtype):
    return lambda entries: entries.update(
        {b"a": Entry(dtype=dtype, shape={"dim": [{"size": 2**40}]}, size=2**42 if dtype == 1 else 900)}
    )


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (setting(size=8), "gives it 8 bytes"),
        (setting(offset=-4), "offset -4"),
        (setting(offset=-1), "offset -1"),
        (setting(crc32c=2**32 - 1), "checksum"),
        (setting(shard_id=3), "data file 3 of 1"),
        (setting(dtype=77), "number 77"),
        (setting(dtype=101), "number 101"),
        (setting(shape={"dim": [{"size": -1}]}), "impossible"),
        (setting(shape={"dim": [{"size": 2**62}]}), "impossible"),
        (setting(shape={"dim": [{"size": 1}] * 40}), "rank 41"),
        (claim_terabyte(1), "truncated"),
        (claim_terabyte(7), "checksum"),
        (claim_terabyte(21), "checksum"),
        (lambda entries: entries.update({b"a": b"\x08\x01\x12\xff"}), "malformed"),
        (slices((0, 100)), "only 100 of its 256"),
        (slices((0, 200), (100, 156)), "overlap"),
        (slices((0, 128), (100, 128)), "overlap"),
        (slices((0, 128), (200, 128)), "outside"),
    ],
)
@pytest.mark.parametrize("others", [0, 100])
def test_false_claims_in_the_index(tmp_path, tamper, message, others):
    crowd = {f"x{number}": np.ones(1) for number in range(others)}
    model = bundle(tmp_path / "model", TENSORS | crowd, tamper=tamper)
    with pytest.raises(tfless.Error, match=rf"model.*tensor 'a'.*{message}"):
        tfless.load(model)
    assert damaged(model) == ["a"]
    assert same(tfless.open(model)["b"], TENSORS["b"])


def test_a_future_version_is_refused(tmp_path):
    model = bundle(
        tmp_path / "model", TENSORS, tamper=lambda entries: entries[b""].version.bad_consumers.append(1)
    )
    with pytest.raises(errors.UnimplementedError, match="version"):
        tfless.open(model)


@pytest.mark.parametrize("per_block", [1, 100])
def test_an_unsorted_index_is_refused(model, per_block):
    index = model.with_suffix(".index")
    header, *items = table_items(index)
    index.write_bytes(table([header, *reversed(items)], per_block))
    with pytest.raises(errors.DataLossError, match=r"sorted|order"):
        list(tfless.open(model))


def test_an_unknown_name_suggests_the_nearest(tmp_path):
    names = ["encoder/layer_0/kernel", "encoder/layer_0/bias", "global_step"]
    file = tfless.open(bundle(tmp_path / "model", dict.fromkeys(names, np.zeros(1))))
    with pytest.raises(KeyError, match="Did you mean 'encoder/layer_0/kernel'") as caught:
        file["encoder/layer0/kernel:0"]
    assert isinstance(caught.value, errors.NotFoundError)
    assert file.get("nothing") is None and file.get(5) is None and 5 not in file


@pytest.mark.parametrize(("count", "size"), [(1, 100), (2, 17 << 20)])
def test_another_save_is_named_where_no_small_tensors_can_tell(tmp_path, count, size):
    for value in (1, 2):
        tfless.save(tmp_path / f"m{value}", {f"t{n}": np.full(size, value, np.uint8) for n in range(count)})
    (tmp_path / "m2.index").replace(tmp_path / "m1.index")
    reasons = [problem.reason for problem in tfless.verify(tmp_path / "m1").problems]
    assert [reason.count("different saves") for reason in reasons] == [1] * count
