import os
import zipfile

import numpy as np
import pytest

import tfless
from tfless import errors

import samples
from builders import patch
from samples import assert_same, same, sample

TENSORS = samples.every_dtype(["float64", "float16", "int64", "uint8", "bool", "complex128"])
WRITERS = [np.savez, np.savez_compressed]


@pytest.mark.parametrize("write", WRITERS)
def test_reads_what_numpy_writes(tmp_path, write):
    large = sample("int32", (500, 700))
    odd = {
        "fortran": np.asfortranarray(large),
        "big": large.astype(">i4"),
        "bytes": np.array([b"a", b"bc"]),
        "text": np.array("é"),
    }
    write(tmp_path / "a.npz", **TENSORS, **odd)
    expected = TENSORS | {
        "fortran": large,
        "big": large,
        "bytes": np.array([b"a", b"bc"], object),
        "text": np.array("é".encode(), object),
    }
    for mmap in (False, True):
        assert_same(tfless.load(tmp_path / "a.npz", mmap=mmap), expected)
    assert same(tfless.open(tmp_path / "a.npz").lazy("fortran")[3:9, ::5], large[3:9, ::5])
    assert tfless.verify(tmp_path / "a.npz").ok


@pytest.mark.parametrize("tensors", [TENSORS, {}, {"file": np.ones(2), "模型/allow_pickle": np.ones(3)}])
def test_numpy_reads_what_we_write(tmp_path, tensors):
    tfless.save(tmp_path / "a.npz", tensors)
    assert_same(dict(np.load(tmp_path / "a.npz")), tensors)
    assert_same(tfless.load(tmp_path / "a.npz"), tensors)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the array was unpickled",)


def test_pickles_are_never_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", fine=np.ones(2), trap=np.array([Trap()], object))
    with pytest.raises(errors.UnimplementedError, match=r"'trap'.*pickled"):
        tfless.load(tmp_path / "a.npz")
    assert tfless.convert(tmp_path / "a.npz", tmp_path / "b.npz", exclude="trap").names == ["fine"]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("count", [1000, 300_000])
def test_damage(tmp_path, write, count):
    path = tmp_path / "a.npz"
    write(path, a=sample("int32", (count,)), b=np.ones(2))
    patch(path, 2000, 1)
    with pytest.raises(errors.DataLossError, match="'a'"):
        tfless.load(path)
    assert [problem.tensor for problem in tfless.verify(path).problems] == ["a"]
    os.truncate(path, 3000)
    with pytest.raises(errors.DataLossError, match="truncated"):
        tfless.open(path)


def test_verify_finds_text_that_is_not_unicode(tmp_path):
    np.savez(tmp_path / "m.npz", a=np.array(["\ud800"]))
    assert "not valid Unicode" in str(*tfless.verify(tmp_path / "m.npz").problems)


def test_a_name_garbled_to_nothing(tmp_path):
    np.savez(tmp_path / "m.npz", a=np.int8(1))
    before, _, after = (tmp_path / "m.npz").read_bytes().rpartition(b"a.npy")
    (tmp_path / "m.npz").write_bytes(before + b"\0.npy" + after)
    with pytest.raises(tfless.errors.DataLossError, match="directory is damaged"):
        tfless.open(tmp_path / "m.npz").get("a")


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/x", "..\\x", "\\x", "C:/x", "C:..\\x"])
def test_a_member_s_name_never_climbs_out(tmp_path, name):
    with pytest.raises(errors.InvalidArgumentError, match="--rename"):
        tfless.save(tmp_path / "m.npz", {name: np.ones(2)})
    assert not os.listdir(tmp_path)


def test_names_that_only_look_odd_are_kept(tmp_path):
    tensors = {name: np.ones(2) for name in ("W:0", "a..b/..c", "..", "._x", "__MACOSX/y")}
    tfless.save(tmp_path / "m.npz", tensors)
    assert_same(dict(np.load(tmp_path / "m.npz")), tensors)
    assert_same(tfless.load(tmp_path / "m.npz"), tensors)


def test_members_that_are_not_arrays_are_passed_over(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(3))
    with zipfile.ZipFile(tmp_path / "m.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("notes.json", "{}")
        archive.writestr("__MACOSX/._x.npy", b"\0\5\x16\7")
    with pytest.raises(errors.DataLossError, match="no arrays"):
        tfless.open(tmp_path / "m.npz")
    with zipfile.ZipFile(tmp_path / "m.npz", "a") as archive:
        archive.write(tmp_path / "x.npy", "x.npy")
        archive.write(tmp_path / "x.npy", "bare")
    assert_same(tfless.load(tmp_path / "m.npz"), {"x": np.arange(3), "bare": np.arange(3)})
