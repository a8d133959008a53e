import os

import numpy as np
import pytest
import safetensors.numpy

import tfless
from tfless import errors

import samples
from builders import CHECKPOINTS, bundle, copy_fixture
from samples import assert_same, sample

FORMATS = ["model", "model.safetensors", "model.npz"]
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def test_the_bytes_are_tensorflows(tmp_path):
    tfless.convert(CHECKPOINTS / "v2-dtypes", tmp_path / "v2-dtypes")
    for suffix in (".index", ".data-00000-of-00001"):
        assert (tmp_path / f"v2-dtypes{suffix}").read_bytes() == (
            CHECKPOINTS / f"v2-dtypes{suffix}"
        ).read_bytes()


@pytest.mark.parametrize("destination", FORMATS)
@pytest.mark.parametrize("shape", [(4, 6), (2000, 700)])
def test_any_memory_layout(tmp_path, destination, shape):
    base = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    tensors = {
        "fortran": np.asfortranarray(base),
        "strided": base[::-1, ::2],
        "broadcast": np.broadcast_to(base[0], shape),
        "big": base.astype(">f4"),
        "scalar": np.array(1.5, ">f4"),
    }
    tfless.save(tmp_path / destination, tensors)
    expected = {name: array.astype("<f4") for name, array in tensors.items()}
    reader = {"model": tfless.load, "model.npz": np.load}.get(destination, safetensors.numpy.load_file)
    assert_same(dict(reader(tmp_path / destination)), expected)


def test_python_values(tmp_path):
    lazy = tfless.open(CHECKPOINTS / "v2-dtypes").lazy("qint8/matrix")
    tfless.save(
        tmp_path / "model", {"n": 3, "text": "é", "nuls": [b"a\0", b"\0"], "u": np.array(["x"]), "lazy": lazy}
    )
    with tfless.open(tmp_path / "model") as file:
        assert [file[name].tolist() for name in ("n", "text", "nuls", "u")] == [
            3,
            "é".encode(),
            [b"a\0", b"\0"],
            [b"x"],
        ]
        assert file.info("lazy").dtype == "qint8"


def test_variants_travel_whole(tmp_path):
    tensors = tfless.load(CHECKPOINTS / "objects")
    tfless.save(tmp_path / "model", tensors)
    assert_same(tfless.load(tmp_path / "model"), tensors)


@pytest.mark.parametrize(
    "tensors",
    [
        [1],
        {1: 2},
        {"": 1},
        {"\0a": 1},
        {"\udce9": 1},
        {"a": None},
        {"a": [[1], [1, 2]]},
        {"a": np.datetime64("2020")},
        {"a": np.ma.masked_less([1, 2], 2)},
    ],
    ids=ascii,
)
def test_bad_tensors(tmp_path, tensors):
    with pytest.raises(tfless.Error):
        tfless.save(tmp_path / "model", tensors)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["model.pt", "model.H5", "model.index", "model.safetensor", "", ".", "new/"])
def test_destinations_are_literal(tmp_path, name):
    with pytest.raises(errors.InvalidArgumentError):
        tfless.save(os.path.join(tmp_path, name), {"a": 1}, overwrite=True)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("destination", "dtype", "advice"),
    [
        ("a.npz", "bfloat16", "--cast"),
        ("a.npz", "float8_e5m2", "--cast"),
        ("a.npz", "string", "--exclude"),
        ("a.safetensors", "complex128", "--exclude"),
        ("a", "float8_e3m4", "--cast"),
    ],
)
def test_what_a_format_cannot_hold(tmp_path, destination, dtype, advice):
    with pytest.raises(errors.InvalidArgumentError, match=rf"cannot hold {dtype}.*'odd'.*{advice}"):
        tfless.save(tmp_path / "new" / destination, {"fine": 1, "odd": sample(dtype, (2,))})
    assert os.listdir(tmp_path) == []


def test_bookkeeping_is_left_out_and_named(tmp_path):
    saved = tfless.convert(CHECKPOINTS / "objects", tmp_path / "a.safetensors", exclude="table")
    assert saved.left_out == ["_CHECKPOINTABLE_OBJECT_GRAPH", "iterator/.ATTRIBUTES/ITERATOR_STATE"]
    assert "ITERATOR_STATE" in saved.notes[0]


def test_tf2_keys_without_their_object_graph_are_refused_with_ways_out(tmp_path):
    export, back, graph = tmp_path / "a.npz", tmp_path / "back", "_CHECKPOINTABLE_OBJECT_GRAPH"
    keys = tfless.convert(CHECKPOINTS / "keras", export).names
    with pytest.raises(errors.InvalidArgumentError, match=r"a\.npz.*would restore nothing.*--values-from"):
        tfless.convert(export, back)
    assert os.listdir(tmp_path) == ["a.npz"]
    tfless.convert(CHECKPOINTS / "keras", back, replace=export)
    assert tfless.diff(CHECKPOINTS / "keras", back).same
    by_name = tfless.convert(export, back, rename={"/.ATTRIBUTES/VARIABLE_VALUE": ""}, overwrite=True)
    assert "opt/_trainable_variables/0" in by_name.names
    assert tfless.convert(export, back, add={graph: b""}, overwrite=True).names == [graph, *keys]


@pytest.mark.parametrize("destination", FORMATS)
def test_overwriting_must_be_asked_for(tmp_path, destination):
    path = tmp_path / destination
    tfless.save(path, {"a": 1})
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(FileExistsError, match="--force"):
        tfless.save(path, {"a": 2})
    assert tfless.load(path)["a"] == 1
    tfless.save(path, {"a": 2}, overwrite=True)
    assert tfless.load(path)["a"] == 2
    assert sorted(os.listdir(tmp_path)) == before


def test_sharding_and_replacing_shards(tmp_path):
    tensors = {name: np.full(size, 1, np.uint8) for name, size in zip("abcd", (60, 40, 300, 10), strict=True)}
    tfless.save(tmp_path / "m", tensors, max_shard_size=100)
    assert [path.stat().st_size for path in sorted(tmp_path.glob("m.data-0000?-of-00003"))] == [100, 300, 10]
    bundle(tmp_path / "m-2", {})
    tfless.convert(tmp_path / "m", tmp_path / "m", overwrite=True)
    assert sorted(path.name for path in tmp_path.glob("m.*")) == ["m.data-00000-of-00001", "m.index"]
    assert_same(tfless.load(tmp_path / "m"), tensors)
    assert tfless.load(tmp_path / "m-2") == {}


def test_v1_becomes_v2_in_place(tmp_path):
    prefix = copy_fixture("v1-partitioned", tmp_path)
    with pytest.raises(FileExistsError):
        tfless.convert(prefix, prefix)
    tfless.convert(prefix, prefix, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == [
        "checkpoint",
        "v1-partitioned.data-00000-of-00001",
        "v1-partitioned.index",
    ]
    assert_same(tfless.load(tmp_path), samples.partitioned())


def test_a_state_file_only_for_a_lone_checkpoint(tmp_path):
    name = "é '1'" if os.name == "nt" else 'é "1"'
    tfless.save(tmp_path / "alone" / name, {"a": 1})
    assert tfless.train.latest_checkpoint(tmp_path / "alone") == str(tmp_path / "alone" / name)
    assert "still names" in tfless.save(tmp_path / "alone/second", {"a": 2}).notes[0]
    assert tfless.load(tmp_path / "alone")["a"] == 1
    tfless.save(bundle(tmp_path / "shared/old", {}).with_name("new"), {"a": 1})
    assert not (tmp_path / "shared/checkpoint").exists()


def files_under(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("target", ["copy", "copy/", "model"])
def test_saved_model_copy(tmp_path, target):
    model = copy_fixture("model", tmp_path)
    before = files_under(model)
    new = {f"scale{VALUE}": np.float32([5, 7])}
    tfless.convert(model, os.path.join(tmp_path, target), saved_model=True, replace=new, overwrite=True)
    after = files_under(tmp_path / target)
    assert before.keys() - after.keys() == {"fingerprint.pb"} and after.keys() <= before.keys()
    assert [name for name in after if after[name] != before[name] and not name.startswith("variables")] == []
    assert tfless.open(tmp_path / target)[f"scale{VALUE}"].tolist() == [5, 7]
    assert set(os.listdir(tmp_path)) == {"model", target.strip("/")}


def test_writing_into_a_saved_model_by_hand(tmp_path):
    model = copy_fixture("model", tmp_path)
    assert "fingerprint.pb" in tfless.convert(model, model / "variables/variables", overwrite=True).notes[0]
    assert not (model / "variables/checkpoint").exists()


def test_saved_model_refusals(tmp_path):
    model = copy_fixture("model", tmp_path)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/thesis.tex").write_text("precious")
    for source, target, edits, message in (
        (model, "copy", {"cast": "float16"}, "only values can change"),
        (model, "home", {}, "never replaced"),
        (model, "model/inner", {}, "inside one another"),
        (CHECKPOINTS / "keras", "copy", {}, "needs a SavedModel"),
    ):
        with pytest.raises(errors.InvalidArgumentError, match=message):
            tfless.convert(source, tmp_path / target, saved_model=True, overwrite=True, **edits)
    assert sorted(os.listdir(tmp_path)) == ["home", "model"]


@pytest.mark.parametrize("fixture", ["v2-partitioned", "v1-partitioned"])
def test_a_tf1_copy_keeps_its_slices(tmp_path, monkeypatch, fixture):
    monkeypatch.setattr(tfless.TensorFile, "tuning", tfless.TensorFile.tuning._replace(task=16))
    variables = tmp_path / "model/variables"
    variables.mkdir(parents=True)
    (tmp_path / "model/saved_model.pb").touch()
    for path in CHECKPOINTS.glob(f"{fixture}*"):
        (variables / path.name.replace(fixture, "variables")).write_bytes(path.read_bytes())
    tfless.convert(tmp_path / "model", tmp_path / "copy", saved_model=True, max_shard_size=40)

    def slices(file):
        return {name: [(piece.start, piece.shape) for piece in file.layout(name)[1]] for name in file}

    tfless.convert(tmp_path / "model", tmp_path / "plain")
    for copy in ("copy", "plain"):
        with tfless.open(tmp_path / "model") as old, tfless.open(tmp_path / copy) as new:
            assert max(map(len, slices(old).values())) > 1
            assert slices(new) == slices(old)
            assert tfless.diff(old, new).same
