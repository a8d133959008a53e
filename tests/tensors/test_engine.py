"""The read engine, with its sizes shrunk so that small tensors take every path."""

import os
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import tfless
from tfless import dtypes, errors
from tfless.storage.source import BytesSource, Tuning
from tfless.tensors.chunks import cut
from tfless.tensors.crc import combine, crc32c
from tfless.tensors.pieces import Piece, make_spec
from tfless.tensors.stored import StoredFile

import samples
from builders import CHECKPOINTS, bundle
from samples import same, sample


class Scattered(StoredFile):
    """One tensor, `x`, in the given boxes, each stored in an axis order of its own."""

    def __init__(self, array, boxes, orders, big_endian, tuning):
        blobs = [
            array[(*box, ...)].transpose(order).astype(">i4" if big_endian else "<i4").tobytes()
            for box, order in zip(boxes, orders, strict=True)
        ]
        self.data = bytearray(b"".join(blobs))
        source = BytesSource(self.data, "scattered")
        source.tuning = tuning
        super().__init__("scattered", source, True)
        self.spec_of_x = make_spec(dtypes.BY_NAME["int32"], array.shape)
        offsets = np.cumsum([0, *map(len, blobs)]).tolist()
        self.pieces = [
            Piece(
                source,
                offset,
                len(blob),
                crc32c(blob, 0),
                None,
                big_endian,
                None,
                tuple(axis.start for axis in box),
                array[(*box, ...)].shape,
                tuple(order),
            )
            for offset, blob, box, order in zip(offsets, blobs, boxes, orders, strict=False)
        ]

    def _names(self):
        return ["x"]

    def _find(self, name):
        return self.spec_of_x

    def _pieces(self, name, spec):
        return self.pieces


@st.composite
def scattered(draw):
    array = sample("int32", draw(npst.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=6)))
    boxes = [[slice(0, size) for size in array.shape]]
    for _ in range(draw(st.integers(0, 4)) if array.ndim else 0):
        box, axis = draw(st.sampled_from(boxes)), draw(st.integers(0, array.ndim - 1))
        at = draw(st.integers(box[axis].start, box[axis].stop))
        boxes.append([*box[:axis], slice(at, box[axis].stop), *box[axis + 1 :]])
        box[axis] = slice(box[axis].start, at)
    orders = [draw(st.permutations(range(array.ndim))) for _ in boxes]
    tuning = Tuning(
        draw(st.sampled_from([0, 8, 4096])),
        draw(st.sampled_from([6, 32, 4096])),
        draw(st.sampled_from([64, 8192])),
        3,
    )
    return array, Scattered(array, boxes, orders, draw(st.booleans()), tuning)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(scattered(), st.data())
def test_any_index_on_any_layout(case, data):
    array, file = case
    index = data.draw(npst.basic_indices(array.shape, allow_newaxis=True))
    found = file.lazy("x")[index]
    assert same(found, array[index]) and type(found) is type(array[index])
    assert same(file["x"], array)
    assert tfless.stats(file)["x"].max == array.max()


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(scattered(), st.data())
def test_any_flipped_bit_is_caught(case, data):
    _, file = case
    file.data[data.draw(st.integers(0, len(file.data) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    for read in (lambda: file["x"], lambda: file.lazy("x")[...], lambda: tfless.stats(file)):
        with pytest.raises(errors.ChecksumError):
            read()


@pytest.mark.parametrize("fixture", ["v1-partitioned", "v2-partitioned"])
@pytest.mark.parametrize(
    "index", [np.s_[1], np.s_[-1:], np.s_[::-2], np.s_[..., 1], np.s_[3:3], np.s_[None, 1:3, ...]], ids=str
)
def test_slices_of_partitions(fixture, index):
    with tfless.open(CHECKPOINTS / fixture) as file:
        for name, array in samples.partitioned().items():
            assert same(file.lazy(name)[index], array[index])


@pytest.mark.parametrize(
    "index", [70, (0, 0, 0), [0, 1], True, 1.5, (..., ...), slice(0, 1, 0), "a"], ids=str
)
def test_bad_indices(index):
    with pytest.raises(IndexError, match="'rows'") as caught:
        tfless.open(CHECKPOINTS / "v2-partitioned").lazy("rows")[index]
    assert isinstance(caught.value, tfless.Error)


def test_a_lazy_tensor_acts_like_an_array():
    rows, expected = tfless.open(CHECKPOINTS / "v2-partitioned").lazy("rows"), samples.partitioned()["rows"]
    assert (rows.shape, rows.dtype, rows.ndim, len(rows)) == ((70, 3), np.float32, 2, 70)
    assert same(np.asarray(rows), expected) and same(np.stack(list(rows)), expected)


def test_what_a_partial_read_fetches(tmp_path, fetched):
    array = sample("float32", (1000, 2000))
    model = bundle(tmp_path / "model", {"x": array})
    with tfless.open(model) as file:
        assert "x" in file and file.info("x").role == "weight" and not fetched
        for _ in range(3):
            assert same(file.lazy("x")[10:20], array[10:20])
    assert sum(fetched) == array.nbytes + 2 * array[10:20].nbytes
    fetched.clear()
    assert same(tfless.open(model, verify=False).lazy("x")[5:900:7, 3:5], array[5:900:7, 3:5])
    assert sum(fetched) == array[5:900:7, 3:5].nbytes


def test_streaming_reads_each_byte_once(tmp_path, fetched):
    array = sample("int32", (3, 1_200_000))
    tfless.convert(bundle(tmp_path / "model", {"x": array}), tmp_path / "copy.npz")
    assert sum(fetched) == array.nbytes


def test_small_reads_are_merged(tmp_path, fetched):
    tfless.load(bundle(tmp_path / "model", {f"t{number}": np.full(3, number) for number in range(500)}))
    assert len(fetched) == 1


def test_arrays_are_independent_and_maps_are_not_copies(tmp_path):
    model = bundle(tmp_path / "model", {"small": np.arange(3), "large": np.arange(100_000)})
    with tfless.open(model) as file:
        for name in file:
            array = file[name]
            assert array.flags.writeable and array.flags.aligned
            array[0] = 5
            assert file[name][0] == 0
    with pytest.raises(errors.InvalidArgumentError, match="closed"):
        file["small"]
    mapped = tfless.load(model, mmap=True)
    assert not mapped["large"].flags.writeable
    with open(f"{model}.data-00000-of-00001", "r+b") as data:
        data.write(b"\x09")
    assert mapped["small"][0] == 9


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot replace a mapped or open file")
def test_overwriting_leaves_readers_their_values(tmp_path):
    tfless.save(tmp_path / "model", {"x": np.arange(100_000)})
    mapped, file = tfless.load(tmp_path / "model", mmap=True), tfless.open(tmp_path / "model")
    tfless.save(tmp_path / "model", {"x": np.zeros(3)}, overwrite=True)
    assert mapped["x"][-1] == file["x"][-1] == 99_999
    file.release()
    with pytest.raises(errors.DataLossError, match="changed after it was opened"):
        file["x"]


def test_without_posix_only_calls(tmp_path, monkeypatch):
    for call in ("preadv", "sched_getaffinity", "posix_fadvise", "O_NONBLOCK"):
        monkeypatch.delattr(os, call, raising=False)
    tensors = {"x": sample("int64", (2_000_000,))}
    tfless.convert(bundle(tmp_path / "model", tensors), tmp_path / "copy")
    samples.assert_same(tfless.load(tmp_path / "copy"), tensors)


@pytest.mark.parametrize("is_zip", [False, True])
@pytest.mark.parametrize("at", [0, 1, 1000, 3392, 199_000, 200_000])
def test_crcs_combine(is_zip, at):
    data, crc = np.random.default_rng(0).bytes(200_000), zlib.crc32 if is_zip else crc32c
    assert combine(crc(data[:at], 0), crc(data[at:], 0), 200_000 - at, is_zip) == crc(data, 0)


@pytest.mark.parametrize("most", [1, 4, 7, 20, 59])
def test_chunks_follow_one_another(most):
    array = np.arange(60).reshape(3, 4, 5)
    chunks = [array[np.ix_(*region)].ravel() for region in cut(array.shape, most)]
    assert max(map(len, chunks)) <= most
    assert np.concatenate(chunks).tolist() == list(range(60))
