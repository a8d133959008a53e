"""Files that Keras wrote: their values, names, layers and roles, wherever they are kept."""

import io
import json
import pickle
import shutil
import zipfile

import h5py
import numpy as np
import pytest

import tfless
from tfless import errors

from servers import WebServer
from support import DATA, SHARED, needs_shared, run_python

KERAS = DATA / "keras"
PUBLIC = SHARED / "corpus-keras-lite"
WHOLE = ["keras3.keras", "keras3.h5", "keras3-folder", "keras2.keras", "keras2.h5", "keras2-saved-model"]
WEIGHTS_ONLY = ["keras3.weights.h5", "sharded", "sharded/model.weights.json", "keras2-weights.h5"]


def expected(name, prefix=""):
    """The weights, or with "average/" their moving averages, as Keras had them."""
    with np.load(KERAS / f"keras{2 if 'keras2' in name else 3}-expected.npz") as saved:
        names = [it for it in saved if it.startswith("average/") == bool(prefix)]
        return {it.removeprefix(prefix): saved[it] for it in names}


def weights(source, **edits):
    with tfless.edit(source, names="variable", **edits) as view:
        return {name: view[name] for name in view if view.info(name).role == "weight"}


def by_h5py(path):
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            path = io.BytesIO(archive.read("model.weights.h5"))
    arrays = {}
    with h5py.File(path) as file:
        file.visititems(lambda key, it: arrays.update({key: it[()]} if isinstance(it, h5py.Dataset) else {}))
    return arrays


def rezipped(target, change=lambda name, data: (name, data), **options):
    with zipfile.ZipFile(KERAS / "keras3.keras") as old, zipfile.ZipFile(target, "w", **options) as new:
        for name in old.namelist():
            new.writestr(*change(name, old.read(name)))
    return target


@pytest.mark.parametrize("name", WHOLE + WEIGHTS_ONLY)
def test_weights_have_their_names(name):
    assert tfless.diff(weights(KERAS / name), expected(name)).same
    assert tfless.verify(KERAS / name).ok


@pytest.mark.parametrize("name", WHOLE)
def test_layers(name):
    with tfless.open(KERAS / name) as file:
        layers = file.layers()
        assert [(layer.name, layer.kind, list(layer.weights)) for layer in layers] == [
            ("hidden", "Dense", ["kernel", "bias"]),
            ("norm", "BatchNormalization", ["gamma", "beta", "moving_mean", "moving_variance"]),
            ("encoder", "Dense", ["kernel", "bias"]),
            ("drop", "Dropout", []),
            ("head", "Dense", ["kernel"]),
        ]
        assert layers[0].config["activation"] == "relu"
        assert np.array_equal(file[layers[2].weights["kernel"]], expected(name)["encoder/kernel"])


def test_layers_are_empty_where_their_order_is_unknown():
    with tfless.open(KERAS / "keras3.weights.h5") as file:
        assert file.layers() == ()


@pytest.mark.parametrize("name", WHOLE)
def test_optimizer_and_averages(name):
    with tfless.edit(KERAS / name, drop_optimizer=True) as view:
        roles = [view.info(key).role for key in view]
    assert (roles.count("weight"), roles.count("ema"), roles.count("optimizer")) == (9, 7, 0)
    assert tfless.diff(weights(KERAS / name, use_ema=True), expected(name) | expected(name, "average/")).same


@pytest.mark.parametrize(
    "names",
    [("keras3.h5", "keras3.keras"), ("keras2.h5", "keras2.keras"), ("keras2.h5", "keras2-saved-model")],
)
def test_diff_finds_a_trained_model_equal_in_its_other_files(cli, names):
    outcome = cli("diff", "--names", "variable", *(KERAS / name for name in names))
    assert outcome.status == 0, outcome.out


def test_ls_shows_variable_names(cli):
    lines = cli("ls", KERAS / "keras3.keras").out.splitlines()
    assert any(line.startswith("layers/dense_1/vars/0") and "encoder/kernel" in line for line in lines)
    assert any(line.endswith("adam/encoder_kernel_velocity") for line in lines)


@needs_shared
@pytest.mark.parametrize("path", sorted(PUBLIC.glob("[hk]*/*")), ids=lambda path: path.parent.name)
def test_public_files(path, cli):
    assert tfless.diff(path, by_h5py(path)).same
    assert tfless.verify(path).ok and cli("graph", path).status == 0
    with tfless.open(path) as file:
        keys = {key for key in file if file.info(key).role == "weight"}
        assert keys <= {key for key, label in file.labels().items() if label.variable}
        if not path.name.endswith(".weights.h5"):
            assert keys == {key for layer in file.layers() for key in layer.weights.values()}


@needs_shared
def test_backslashes_and_code(cli):
    names = list(weights(PUBLIC / "keras-215-windows-backslash"))
    assert names and all(name.count("/") == 1 and name.endswith(("/kernel", "/bias")) for name in names)
    facts = cli("graph", PUBLIC / "h5-keras20-lambda", "--json").json
    assert (facts["keras_version"], facts["layers_with_code"]) == ("2.0.9", ["lambda_1", "lambda_2"])


def test_code_is_reported_and_not_run(tmp_path, cli):
    def with_lambda(name, data):
        if name == "config.json":
            config = json.loads(data)
            function = {"class_name": "__lambda__", "config": {"code": "not bytecode"}}
            layer = {"class_name": "Lambda", "config": {"name": "odd\x1b[2J", "function": function}}
            config["config"]["layers"].append(layer)
            data = json.dumps(config)
        return name, data

    outcome = cli("graph", rezipped(tmp_path / "model.keras", with_lambda))
    assert "carry Python code" in outcome.out and outcome.out.endswith("  odd\\x1b[2J\n")
    assert "carry Python code" not in cli("graph", KERAS / "keras3.keras").out


@pytest.mark.parametrize("name", ["keras3.keras", "keras3.h5", "keras3.weights.h5"])
@pytest.mark.parametrize("alias", ["download", "model.keras", "model.h5", "model.zip"])
def test_known_by_content(tmp_path, name, alias):
    assert tfless.diff(shutil.copy(KERAS / name, tmp_path / alias), by_h5py(KERAS / name)).same


def test_archives(tmp_path):
    rezipped(tmp_path / "deflated.keras", compression=zipfile.ZIP_DEFLATED)
    rezipped(tmp_path / "by-hand.keras", lambda name, data: (f"model\\{name}", data))
    shutil.make_archive(tmp_path / "folder", "gztar", KERAS, "keras3-folder")
    shutil.make_archive(tmp_path / "shards", "zip", KERAS, "sharded")
    with zipfile.ZipFile(tmp_path / "outer.zip", "w", zipfile.ZIP_DEFLATED) as outer:
        outer.write(KERAS / "keras3.keras", "models/best.keras")
    for path in tmp_path.iterdir():
        assert tfless.diff(weights(path), expected("keras3")).same, path


def test_pickled_weights_are_refused(tmp_path):
    path = rezipped(tmp_path / "model.keras", lambda name, data: (name.replace(".h5", ".npz"), data))
    with pytest.raises(errors.UnimplementedError, match="pickled"):
        tfless.open(path)


def test_a_flipped_value_fails_the_archives_checksum(tmp_path):
    data = bytearray((KERAS / "keras3.keras").read_bytes())
    data[data.index(expected("keras3")["encoder/kernel"].tobytes())] ^= 1
    (tmp_path / "model.keras").write_bytes(data)
    for read in (lambda file: file.load(), lambda file: file["layers/dense_1/vars/0"]):
        with tfless.open(tmp_path / "model.keras") as file, pytest.raises(errors.ChecksumError):
            read(file)
    assert not tfless.verify(tmp_path / "model.keras").ok
    assert len(tfless.load(tmp_path / "model.keras", verify=False)) == 32


def test_a_broken_config_hinders_no_value(tmp_path, cli):
    path = rezipped(
        tmp_path / "m.keras", lambda name, data: (name, data[:99] if name == "config.json" else data)
    )
    assert len(tfless.load(path)) == 32
    outcome = cli("ls", path)
    assert outcome.status == 1 and "config.json is not valid JSON" in outcome.err
    assert not tfless.verify(path).ok


def test_shards_that_are_lost_or_elsewhere(tmp_path):
    folder = shutil.copytree(KERAS / "sharded", tmp_path / "model")
    (folder / "model_00001.weights.h5").rename(tmp_path / "model_00001.weights.h5")
    with pytest.raises(errors.MissingFileError, match=r"model_00001.weights.h5: this shard"):
        tfless.open(folder)
    index = folder / "model.weights.json"
    index.write_text(index.read_text().replace("model_00001", "../model_00001"))
    with pytest.raises(errors.DataLossError, match="not in the model's folder"):
        tfless.open(folder)


def test_a_long_list_of_names_is_split(tmp_path):
    path = shutil.copy(KERAS / "keras2.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        attributes = file["model_weights"].attrs
        names = [name.encode() for name in attributes.pop("layer_names")]
        attributes["layer_names0"], attributes["layer_names1"] = np.array(names[:2]), np.array(names[2:])
    with tfless.open(path) as file:
        assert [layer.name for layer in file.layers()] == ["hidden", "norm", "encoder", "drop", "head"]


def test_at_a_url():
    with WebServer(KERAS) as server:
        for name in ("keras3.keras", "keras2.h5", "sharded/model.weights.json", "keras3-folder/"):
            assert tfless.diff(weights(f"{server.url}/{name}"), expected(name)).same, name


def test_a_remote_listing_fetches_little(tmp_path, cli):
    with h5py.File(tmp_path / "model.weights.h5", "w") as file:
        for number in range(12):
            group = file.create_group(f"layers/dense_{number + 1}/vars")
            group.attrs["name"] = f"block{number}"
            group["0"], group["1"] = np.ones((1024, 512), "f4"), np.ones(512, "f4")
    with WebServer(tmp_path) as server:
        tensors = cli("ls", f"{server.url}/model.weights.h5", "--json").json["tensors"]
        assert {"block11/kernel", "block0/bias"} <= {tensor["variable"] for tensor in tensors}
        assert server.sent() < 0.02 * (tmp_path / "model.weights.h5").stat().st_size


def test_pickles_as_a_reference():
    with tfless.open(KERAS / "sharded") as file, pickle.loads(pickle.dumps(file)) as copy:
        assert tfless.diff(file, copy).same


def test_listing_imports_neither_numpy_nor_h5py():
    script = (
        "import sys, tfless.cli; tfless.cli.main(sys.argv[1:]); print({'numpy', 'h5py'} & {*sys.modules})"
    )
    assert run_python("-c", script, "ls", KERAS / "keras3.keras").stdout.endswith("set()\n")
