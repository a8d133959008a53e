"""HDF5 itself, judged by h5py: what the walker reads, what it hands over, what it refuses, and damage."""

import importlib.util
import random
import struct

import h5py
import ml_dtypes
import numpy as np
import pytest

import tfless
from tfless import errors
from tfless.formats.keras.hdf5 import read_contents
from tfless.formats.keras.meaning import Meaning
from tfless.storage.source import BytesSource

from support import DATA

VALUES = np.arange(24, dtype="f4").reshape(4, 6)


@pytest.fixture
def without_h5py(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "h5py" else find(name))


def write(path, arrays, **options):
    with h5py.File(path, "w", **options) as file:
        file.update(arrays)
    return path


def test_types_and_shapes(tmp_path, without_h5py):
    arrays = {
        order + code: VALUES.astype(order + code) for order in "<>" for code in ("f2", "f8", "i2", "u8")
    }
    arrays |= {"scalar": np.int64(7), "empty": np.zeros((0, 3), "f4"), "bool": VALUES > 3}
    arrays |= {f"many/{number}": np.float32(number) for number in range(300)}  # A B-tree of two levels.
    bfloat16 = VALUES.astype(ml_dtypes.bfloat16)
    path = write(tmp_path / "data.h5", arrays | {"bfloat16": bfloat16.view("V2")})
    assert tfless.diff(path, arrays | {"bfloat16": bfloat16}).same
    with tfless.open(path) as file:
        assert file.format == "HDF5 file" and file.layers() == ()
        assert np.array_equal(file.lazy(">f8")[1:, ::2], VALUES[1:, ::2])


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 1024}], ids=str)
def test_what_keras_does_not_write_goes_to_h5py(tmp_path, options):
    path = tmp_path / "model.weights.h5"
    with h5py.File(path, "w", **options) as file:
        group = file.create_group("layers/dense/vars")
        group.attrs["name"] = "encoder"
        group.create_dataset("0", data=VALUES, compression="gzip", shuffle=True, chunks=(3, 4))
        group["1"] = VALUES[0].astype(">f4")
        file["alias"], file["é"] = h5py.SoftLink("/layers/dense/vars/1"), ["a", "bcd"]
    with tfless.edit(path, names="variable") as view:
        wanted = {"encoder/kernel": VALUES, "encoder/bias": VALUES[0], "alias": VALUES[0]}
        assert tfless.diff(view.load(wanted), wanted).same
        assert view["é"].tolist() == [b"a", b"bcd"]
        assert np.array_equal(view.lazy("encoder/kernel")[2], VALUES[2])


def test_a_missing_h5py_is_named(tmp_path, without_h5py):
    path = write(tmp_path / "new.h5", {"a": VALUES}, libver="latest")
    with pytest.raises(errors.MissingPackageError, match=r"newer layout.*tfless\[keras\]"):
        tfless.open(path)
    with pytest.raises(errors.MissingPackageError, match=r"tfless\[keras\]"):
        tfless.convert(DATA / "keras/keras2.h5", tmp_path / "new.weights.h5")


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("how", ["link", "storage", "virtual"])
def test_other_files_are_never_reached(tmp_path, libver, how):
    other = str(write(tmp_path / "other.h5", {"values": VALUES}))
    with h5py.File(tmp_path / "model.h5", "w", libver=libver) as file:
        group = file.create_group("vars")
        group["1"] = VALUES
        if how == "link":
            group["0"] = h5py.ExternalLink(other, "values")
        elif how == "storage":
            group.create_dataset("0", (4,), "u1", external=[(other, 0, 4)])
        else:
            layout = h5py.VirtualLayout(VALUES.shape, "f4")
            layout[:] = h5py.VirtualSource(other, "values", VALUES.shape)
            group.create_virtual_dataset("0", layout)
    with pytest.raises(errors.UnimplementedError, match="leads to another file"):
        tfless.open(tmp_path / "model.h5")


def test_a_group_inside_itself(tmp_path):
    with h5py.File(tmp_path / "loop.h5", "w") as file:
        group = file.create_group("a/b")
        group["back"] = file["a"]
    with pytest.raises(errors.DataLossError, match="its own member"):
        tfless.open(tmp_path / "loop.h5")


def test_values_that_were_never_written_are_not_zeros(tmp_path):
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file["whole"] = VALUES
        file.create_dataset("lost", VALUES.shape, "f4")
    with tfless.open(tmp_path / "model.h5") as file:
        assert np.array_equal(file["whole"], VALUES)
        with pytest.raises(errors.DataLossError, match=r"'lost'.*never written"):
            file.load()


def test_long_paths_are_bounded(tmp_path):
    with h5py.File(tmp_path / "long.h5", "w") as file:
        group = file.create_group("x" * 50_000)
        group["0"] = VALUES
        for number in range(1, 200):
            group[str(number)] = group["0"]
    with pytest.raises(errors.ResourceExhaustedError, match="8 times"):
        tfless.open(tmp_path / "long.h5")


def test_h5py_is_stopped_when_it_hangs(tmp_path):
    """An empty entry in the heap of strings keeps HDF5 from ever reaching the heap's end."""
    path = tmp_path / "model.h5"
    with h5py.File(path, "w") as file:
        file.attrs["name"] = "text"
        file.create_dataset("a", data=VALUES, compression="gzip")
    data = bytearray(path.read_bytes())
    start = data.index(b"GCOL") + 16
    data[start : start + 64] = bytes(64)
    path.write_bytes(data)
    with pytest.raises(errors.DataLossError, match="h5py"):
        tfless.open(path)


@pytest.mark.parametrize("name", ["keras2.h5", "keras3.keras"])
def test_cut_files(tmp_path, name):
    data = (DATA / "keras" / name).read_bytes()
    for size in (8, 50, 1000, len(data) // 2, len(data) - 1):
        (tmp_path / name).write_bytes(data[:size])
        with pytest.raises(errors.DataLossError, match="truncated"):
            tfless.load(tmp_path / name)


@pytest.mark.parametrize("name", ["keras2-weights.h5", "keras3.weights.h5"])
def test_flipped_bits_and_zeroed_sectors_lose_no_tensor_silently(name, without_h5py):
    data = (DATA / "keras" / name).read_bytes()
    count = len(read_contents(BytesSource(data)).specs)
    chance = random.Random(0)
    used = [place for place, byte in enumerate(data) if byte]
    changes = [(at, bytes([data[at] ^ 1 << chance.randrange(8)])) for at in chance.sample(used, 400)]
    changes += [(at, bytes(512)) for at in range(0, len(data) - 512, 512)]
    for at, new in changes:
        try:
            contents = read_contents(BytesSource(data[:at] + new + data[at + len(new) :]))
            Meaning([contents], contents.specs, None, {})
        except tfless.Error:
            continue
        assert len(contents.specs) + len(contents.unreadable) == count, at


def test_an_address_that_points_at_other_values(tmp_path):
    path = write(tmp_path / "model.h5", {"a": VALUES, "b": -VALUES})
    data = path.read_bytes()
    first, second = (struct.pack("<QQ", data.index(it.tobytes()), it.nbytes) for it in (VALUES, -VALUES))
    path.write_bytes(data.replace(second, first))
    with pytest.raises(errors.DataLossError, match="overlap"):
        tfless.open(path)
