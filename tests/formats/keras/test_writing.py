"""What the Keras writer puts where, and what it refuses. tests/conformance has Keras load the results."""

import itertools
import shutil
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
from storage.test_publish import full_disk, kill

import tfless
from tfless import errors

from support import DATA

KERAS = DATA / "keras"


def layout(path):
    """Each object's shape, if it is a dataset, and its attributes."""
    found = {}

    def add(name, item):
        attributes = {
            key: (item.attrs.get_id(key).dtype, np.asarray(it).tolist()) for key, it in item.attrs.items()
        }
        found[name] = (getattr(item, "shape", None), attributes)

    with h5py.File(path) as file:
        add("", file)
        file.visititems(add)
    return found


@pytest.mark.parametrize("name", ["keras2.h5", "keras2.keras", "keras2-saved-model", "keras3.h5"])
def test_weights_go_where_keras_3_puts_them(tmp_path, name):
    saved = tfless.convert(KERAS / name, tmp_path / "new.weights.h5")
    assert any("of the optimizer" in note for note in saved.notes)
    by_keras = {
        key: it for key, it in layout(KERAS / "keras3.weights.h5").items() if it[0] and "layers" in key
    }
    assert {key: it for key, it in layout(tmp_path / "new.weights.h5").items() if it[0]} == by_keras
    with (
        h5py.File(tmp_path / "new.weights.h5") as file,
        np.load(KERAS / f"{name[:6]}-expected.npz") as values,
    ):
        assert np.array_equal(file["layers/dense_1/vars/0"], values["encoder/kernel"])
        assert np.array_equal(file["layers/batch_normalization/vars/2"], values["norm/moving_mean"])


@pytest.mark.parametrize("name", ["keras2-checkpoint", "keras2-saved-model", "keras2.keras"])
def test_the_positional_layout(tmp_path, name):
    tfless.convert(KERAS / name, tmp_path / "new.h5")
    assert tfless.diff(tmp_path / "new.h5", KERAS / "keras2-weights.h5").same
    with h5py.File(tmp_path / "new.h5") as file:
        assert list(file.attrs["layer_names"]) == [b"hidden", b"norm", b"encoder", b"head"]


@pytest.mark.parametrize("name", ["keras2.h5", "keras3.h5", "keras3.weights.h5"])
def test_a_copy_changes_nothing(tmp_path, name):
    tfless.convert(KERAS / name, tmp_path / name)
    assert layout(tmp_path / name) == layout(KERAS / name)
    assert tfless.diff(tmp_path / name, KERAS / name).same


def test_an_archive_keeps_its_config_and_assets(tmp_path):
    folder = shutil.copytree(KERAS / "keras3-folder", tmp_path / "model")
    (folder / "assets/layers/lookup").mkdir(parents=True)
    (folder / "assets/layers/lookup/vocabulary.txt").write_text("a b")
    tfless.convert(folder, tmp_path / "first.keras")
    tfless.convert(tmp_path / "first.keras", tmp_path / "second.keras", drop_optimizer=True)
    with zipfile.ZipFile(tmp_path / "second.keras") as archive:
        assert archive.testzip() is None
        assert archive.read("config.json") == (folder / "config.json").read_bytes()
        assert archive.read("assets/layers/lookup/vocabulary.txt") == b"a b"
    assert len(tfless.load(tmp_path / "second.keras")) == 9


def test_a_shard_is_asked_only_about_its_own_tensors(tmp_path, monkeypatch):
    with tfless.open(KERAS / "sharded") as file:
        shard, *others = file.contents
        asked, attributes = set(), shard.attributes
        monkeypatch.setattr(shard, "attributes", lambda path: asked.add(path) or attributes(path))
        tfless.convert(file, tmp_path / "joined.weights.h5")
        assert others and asked & set(file) == set(shard.specs)


def test_shards_and_loaded_weights_become_one_file(tmp_path):
    tfless.convert(KERAS / "sharded", tmp_path / "joined.weights.h5")
    tfless.save(tmp_path / "dict.weights.h5", tfless.load(KERAS / "sharded"))
    for path in tmp_path.iterdir():
        assert tfless.diff(path, KERAS / "keras3.weights.h5").same


@pytest.mark.parametrize(
    ("source", "target", "edits", "message"),
    [
        ("keras2-checkpoint", "new.weights.h5", {}, r"classes of 'hidden', 'norm'.* such as new\.h5"),
        ("keras2-weights.h5", "new.weights.h5", {}, "classes of 'hidden'"),
        ("keras3.weights.h5", "new.h5", {}, "no recorded place"),
        ("keras2.h5", "new.keras", {}, "copy of another .keras"),
        ("keras3.keras", "new.keras", {"exclude": "dense_1"}, "without 'layers/dense_1/vars/0'"),
        (
            "keras3.keras",
            "new.keras",
            {"transform": {"layers/batch_normalization/vars/2": np.diag}},
            "fixes the shapes",
        ),
        ("keras2.h5", "new.h5", {"cast": "bfloat16"}, "cannot hold bfloat16"),
        ("keras2-expected.npz", "new.h5", {}, "records no Keras layers"),
    ],
)
def test_refusals(tmp_path, source, target, edits, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        tfless.convert(KERAS / source, tmp_path / target, **edits)
    assert not list(tmp_path.iterdir())


def test_damage_in_the_source_is_not_published(tmp_path):
    data = bytearray((KERAS / "keras3.keras").read_bytes())
    data[data.index(tfless.load(KERAS / "keras3.keras")["layers/dense/vars/0"].tobytes())] ^= 1
    (tmp_path / "model.keras").write_bytes(data)
    with pytest.raises(errors.ChecksumError):
        tfless.convert(tmp_path / "model.keras", tmp_path / "new.keras")
    assert [path.name for path in tmp_path.iterdir()] == ["model.keras"]


def test_writing_streams(tmp_path):
    values = np.arange(16 << 20, dtype="f4").reshape(4096, -1)
    with h5py.File(tmp_path / "old.weights.h5", "w") as file:
        file["vars/0"], file["vars/1"] = values, values[0]
    tracemalloc.start()
    try:
        tfless.convert(tmp_path / "old.weights.h5", tmp_path / "new.weights.h5")
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 2
    finally:
        tracemalloc.stop()
    with h5py.File(tmp_path / "new.weights.h5") as file:
        assert np.array_equal(file["vars/0"], values) and np.array_equal(file["vars/1"], values[0])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("interrupt", [kill, full_disk])
@pytest.mark.parametrize("name", ["keras3.keras", "keras3.h5"])
def test_an_interrupted_write_leaves_the_old_file_or_the_new(tmp_path, interrupt, name):
    counts = set()
    for step in itertools.count():
        path = shutil.copy(KERAS / name, tmp_path / f"{step}-{name}")
        if not interrupt(
            step, lambda path=path: tfless.convert(path, path, overwrite=True, drop_optimizer=True)
        ):
            break
        counts.add(len(tfless.load(path)))
    assert counts == {32, 9}


def test_keras_2_13s_numbers_become_keras_3s(tmp_path):
    """It counts a layer with weights twice. The second Dense here is shared, and stored elsewhere."""
    steps = {"dense": "dense", "dense_4": "dense_2", "dense_6": "dense_3", "wrapper_1": "wrapper_1"}
    with h5py.File(tmp_path / "old.weights.h5", "w") as file:
        file.create_group("_layer_checkpoint_dependencies/wrapper/vars")
        for value, step in enumerate(steps):
            file[f"_layer_checkpoint_dependencies/{step}/vars/0"] = np.full((2, 2), value, "f4")
    tfless.convert(tmp_path / "old.weights.h5", tmp_path / "new.weights.h5")
    values = {key: array[0, 0] for key, array in tfless.load(tmp_path / "new.weights.h5").items()}
    assert values == {f"layers/{step}/vars/0": value for value, step in enumerate(steps.values())}


def test_new_values_never_leave_averages_behind_in_silence(tmp_path):
    replace = {"layers/dense/vars/0": np.ones((4, 5), "f4")}
    source = KERAS / "keras3.weights.h5"
    for edits in ({"replace": replace}, {"transform": {"layers/dense/vars/0": np.negative}}):
        with pytest.raises(errors.InvalidArgumentError, match=r"'optimizer/vars/2'.*--drop-optimizer"):
            tfless.convert(source, tmp_path / "kept.weights.h5", **edits)
    saved = tfless.convert(source, tmp_path / "dropped.weights.h5", replace=replace, drop_optimizer=True)
    assert not any(name.startswith("optimizer") for name in saved.names)
    with pytest.raises(errors.InvalidArgumentError, match="finalize_variable_values"):
        tfless.edit(KERAS / "keras3.keras", use_ema=True, drop_optimizer=True, replace=source)

    folder = tmp_path / "model"
    with zipfile.ZipFile(KERAS / "keras3.keras") as archive:
        archive.extractall(folder)
    compiled = '{"optimizer": {"class_name": "Adafactor", "config": {"use_ema": true}}}'
    (folder / "config.json").write_text(
        f'{{"class_name": "Net", "config": {{}}, "compile_config": {compiled}}}'
    )
    with pytest.raises(errors.InvalidArgumentError, match="does not show whose"):
        tfless.convert(folder, tmp_path / "new.keras", replace=replace)


def test_bare_keras_2_weights_that_may_be_a_subclassed_models(tmp_path):
    with h5py.File(tmp_path / "old.weights.h5", "w") as file:
        file["metrics/mean/vars/0"] = np.float32(0)
        file["layers/dense/vars/0"], file["layers/dense_1/vars/0"] = np.ones((2, 3, 3), "f4")
    with pytest.raises(errors.InvalidArgumentError, match="may be a subclassed model"):
        tfless.convert(tmp_path / "old.weights.h5", tmp_path / "new.weights.h5")
    with h5py.File(tmp_path / "old.weights.h5", "a") as file:
        file.create_group("layers/input_layer/vars")
    tfless.convert(tmp_path / "old.weights.h5", tmp_path / "new.weights.h5")


def write_like_layers(path, scope="layers", others=()):
    with h5py.File(path, "w") as file:
        for owner in {"", scope.rpartition("/")[0], scope.rpartition("/ffn")[0]}:
            file.create_group(f"{owner}/vars")
        file[f"{scope}/dense/vars/0"], file[f"{scope}/dense_1/vars/0"] = np.arange(18.0).reshape(2, 3, 3)
        for key, value in dict(others).items():
            file[key] = value


@pytest.mark.parametrize("scope", ["layers", "encoder/layers", "layers/block/ffn/layers"])
def test_like_layers_of_an_unknown_release_are_refused_and_the_way_out_works(tmp_path, scope):
    old, new = tmp_path / "old.weights.h5", tmp_path / "new.weights.h5"
    write_like_layers(old, scope)
    with pytest.raises(
        errors.InvalidArgumentError, match=r"(?s)'layers/dense', 'layers/dense_1'.*safetensors"
    ):
        tfless.convert(old, new)
    tfless.convert(old, tmp_path / "between.safetensors")
    tfless.convert(tmp_path / "between.safetensors", new)
    assert tfless.diff(old, new).same


@pytest.mark.parametrize(
    ("scope", "others"),
    [
        ("blocks", {}),
        ("layers/sequential/layers", {}),
        ("layers", {"optimizer/vars/0": 3, "optimizer/vars/1": 0.1}),  # Only Keras 3 stores the rate.
        (
            "layers",
            {f"layers/attention/{it}_dense/vars/0": [1.0] for it in ("query", "key", "value", "output")},
        ),
    ],
)
def test_like_layers_whose_order_is_known_are_copied(tmp_path, scope, others):
    write_like_layers(tmp_path / "old.weights.h5", scope, others)
    tfless.convert(tmp_path / "old.weights.h5", tmp_path / "new.weights.h5")
    assert tfless.diff(tmp_path / "old.weights.h5", tmp_path / "new.weights.h5").same


@pytest.mark.parametrize("others", [{}, {"metrics/mean/vars/0": 0.0}])
def test_the_user_can_say_that_a_model_is_sequential(tmp_path, others):
    old, new = tmp_path / "old.weights.h5", tmp_path / "new.weights.h5"
    write_like_layers(old, "layers/block/ffn/layers", others)
    with pytest.raises(errors.InvalidArgumentError, match=r"--kind \. sequential"):
        tfless.convert(old, new, kinds={"decoder": "sequential"})
    tfless.convert(old, new, kinds={"ffn": "sequential"})
    assert tfless.load(new)["layers/block/ffn/layers/dense_1/vars/0"][0, 0] == 9


def test_a_model_that_is_shown_to_be_subclassed_cannot_be_called_sequential(tmp_path):
    write_like_layers(tmp_path / "old.weights.h5", "layers/encoder/layers", {"metrics/mean/vars/0": 0.0})
    with pytest.raises(errors.InvalidArgumentError, match="is a subclassed model") as caught:
        tfless.convert(tmp_path / "old.weights.h5", tmp_path / "new.weights.h5", kinds={".": "sequential"})
    assert "--kind" not in str(caught.value)


def test_new_values_keep_a_bare_files_paths(tmp_path):
    old, new = tmp_path / "old.weights.h5", tmp_path / "new.weights.h5"
    write_like_layers(old, others={"layers/attention/_query_dense/vars/0": [1.0]})
    with tfless.edit(old, replace={"layers/dense/vars/0": np.ones((3, 3))}) as view:
        saved = tfless.save(new, tfless.edit(view))
    assert layout(new) == layout(old) and tfless.load(new)["layers/dense/vars/0"].all()
    assert any("for the Keras that saved it" in note for note in saved.notes)
