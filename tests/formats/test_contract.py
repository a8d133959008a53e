"""What every row of the table of formats owes, whatever its bytes."""

import pickle
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import tfless
from tfless import errors, locate
from tfless.formats.table import FORMATS

from samples import assert_same
from servers import WebServer
from support import DATA

# For each row: the files of one model, the main one first. A dict is saved under that name.
SAMPLES = {
    "checkpoint.format": ["checkpoints/objects.index", "checkpoints/objects.data-00000-of-00001"],
    "safetensors": {"name": "model.safetensors"},
    "safetensors_shards": {"name": "model.safetensors.index.json", "max_shard_size": 100},
    "npz": {"name": "model.npz"},
    "keras": ["keras/keras3.keras"],
    "tflite": ["lite/cnn.tflite"],
    "tfjs": ["tfjs/layers/model.json", *(DATA / "tfjs/layers").glob("*.bin")],
    "hlo": ["xla/snapshot.pb"],
    "graphdef.format": ["graphs/frozen.pb"],
}
TENSORS = {"a/kernel": np.arange(30, dtype="f4").reshape(5, 6), "b": np.arange(20), "c": np.float16(3)}


@pytest.fixture(params=FORMATS, ids=lambda row: row.module_name)
def row(request):
    return request.param


@pytest.fixture
def main(row, tmp_path):
    """The main file of a model that is alone in its folder."""
    folder = tmp_path / "served/model"
    folder.mkdir(parents=True)
    sample = SAMPLES[row.module_name]
    if isinstance(sample, dict):
        tfless.save(folder / sample["name"], TENSORS, max_shard_size=sample.get("max_shard_size"))
        return folder / sample["name"]
    return [Path(shutil.copy(DATA / name, folder)) for name in sample][0]  # noqa: RUF015


def test_by_file_folder_zip_and_url(row, main, tmp_path):
    pytest.importorskip("aiohttp")
    assert locate.find(main).format is row
    expected = tfless.load(main)
    assert expected
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(tmp_path / f"served/{method}.zip", "w", method) as archive:
            for file in main.parent.iterdir():
                archive.write(file, f"export/{file.name}")
    with WebServer(tmp_path / "served") as server:
        server.listings = True
        paths = [main.parent, tmp_path / "served/0.zip", tmp_path / f"served/8.zip/export/{main.name}"]
        paths += [f"{server.url}/model/{main.name}", f"{server.url}/model", f"{server.url}/0.zip"]
        for path in paths:
            assert_same(tfless.load(path), expected)


def test_by_content_and_not_by_name(row, main):
    if not row.is_variables:  # Their files find each other by name.
        expected = tfless.load(main)
        assert_same(tfless.load(main.rename(main.with_name("download"))), expected)


def test_sliced_mapped_and_pickled(main):
    expected = tfless.load(main)
    assert_same(tfless.load(main, mmap=True), expected)
    with tfless.open(main) as file, pickle.loads(pickle.dumps(file)) as copy:
        assert_same(dict(copy), expected)
        sliced = {name: file.lazy(name)[..., 1::2] for name in file if file.info(name).shape}
    assert sliced
    assert_same(sliced, {name: expected[name][..., 1::2] for name in sliced})


def test_a_change_to_any_of_its_files_is_noticed(main):
    expected = tfless.load(main)
    for path in sorted(main.parent.iterdir()):
        original = path.read_bytes()
        with tfless.open(main) as file:
            pickled = pickle.dumps(file)
            path.write_bytes(original[: len(original) // 2] + bytes(len(original)))
            with pytest.raises(tfless.Error), pickle.loads(pickled) as copy:
                copy.load()
            with suppress(errors.DataLossError):
                assert_same(file.load(), expected)
        path.write_bytes(original)


def test_through_every_command(row, main, cli, tmp_path):
    listed = cli("ls", main, "--json").json["tensors"]
    name = next(tensor["name"] for tensor in listed if tensor["dtype"] == "float32")
    values = tfless.load(main, [name])[name]
    assert cli("show", main, name, "--json").json["values"] == values.tolist()
    assert cli("verify", main, "--json").json["tensors"] == len(listed)
    assert cli("stats", main, name, "--json").json["tensors"][0]["max"] == values.max()
    assert cli("diff", main, main.parent).status == 0
    only = ["--include", "^" + name.replace("(", ".").replace(")", ".") + "$"]
    assert [tensor["name"] for tensor in cli("ls", main, *only, "--json").json["tensors"]] == [name]
    assert cli("convert", main, tmp_path / "copy.safetensors", *only).status == 0
    assert cli("diff", main, tmp_path / "copy.safetensors", *only).status == 0
    twin = shutil.copytree(main.parent, tmp_path / "twin")
    assert cli("average", main, twin, "-o", tmp_path / "mean").status == 0
    assert_same(tfless.load(tmp_path / "mean", [name]), {name: values})
    described = cli("graph", main)
    assert described.status == (0 if row.has_graph else 2)
    assert "damaged" not in described.err + cli("check", main).err


def test_its_help_and_its_writer(row, cli, tmp_path):
    assert row.title in " ".join(cli("ls", "--help").out.split())
    assert hasattr(row.module, "writer") == bool(row.written)
