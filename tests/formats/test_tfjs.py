import json
import os
import shutil

import numpy as np
import pytest

import tfless
from tfless import errors

from servers import WebServer
from support import DATA

MODELS = DATA / "tfjs"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MODELS / "layers", tmp_path / "model")


def shard(folder, number):
    return folder / f"group1-shard{number}of4.bin"


def change(folder, edit):
    document = json.loads((folder / "model.json").read_text())
    edit(document["weightsManifest"][0])
    (folder / "model.json").write_text(json.dumps(document))


def lists(path):
    return {name: array.tolist() for name, array in tfless.load(path).items()}


def test_every_type_and_encoding():
    assert lists(MODELS / "manifest") == {
        "words": [[b"a", b""], ["été".encode(), b"last"]],
        "flags": [True, False, True],
        "ids": [-1, 70000],
        "wave": [1 + 2j, 3 - 4j],
        "rate": 0.5,
        "bytes": np.float32([code * 0.1 - 12.8 for code in (0, 1, 128, 255)]).tolist(),
        "shorts": [-1, -0.75, 63, 16382.75],
        "halves": [1, -2, np.inf, 2.0**-24],
        "rounded": [-1, 0, 0, 2],
    }


def test_a_slice_of_a_quantized_weight():
    with tfless.open(MODELS / "manifest") as file:
        assert file.lazy("shorts")[1::2].tolist() == [-0.75, 16382.75]


def test_tensors_span_shards(folder):
    joined = b"".join(shard(folder, number).read_bytes() for number in range(1, 5))
    order = json.loads((folder / "model.json").read_text())["weightsManifest"][0]["weights"]
    for mmap in (False, True):
        arrays = tfless.load(folder, mmap=mmap)
        assert b"".join(arrays[weight["name"]].tobytes() for weight in order) == joined
    with tfless.open(folder) as file:
        assert np.array_equal(file.lazy("scores/kernel")[3:40:2, 1], arrays["scores/kernel"][3:40:2, 1])


def test_every_way_to_name_a_model(folder, tmp_path):
    expected = lists(MODELS / "layers/model.json")
    (folder / "metadata.json").write_text('{"labels": ["weights", "paths"]}')
    archive = shutil.make_archive(tmp_path / "download", "zip", tmp_path, "model")
    with WebServer(tmp_path) as server:
        for path in (
            folder,
            shard(folder, 2),
            archive,
            f"{server.url}/model",
            f"{server.url}/model/model.json",
        ):
            assert lists(path) == expected
    text = (folder / "model.json").read_text()
    (folder / "model.json").unlink()
    (folder / "edited.json").write_text(json.dumps(json.loads(text), indent=2), "utf-8-sig")
    assert lists(folder) == expected


def test_a_missing_shard_is_named(folder, cli):
    shard(folder, 3).unlink()
    with pytest.raises(errors.MissingFileError, match=r"shard3of4\.bin.*missing"):
        tfless.load(folder)
    listing = cli("ls", folder)
    assert listing.status == 1 and "scores/kernel" in listing.out and "shard3of4.bin" in listing.err


@pytest.mark.parametrize("number", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("more", "message"), [(-3, "short by 3 bytes"), (-200, "short by 200"), (2, "2 bytes more")]
)
def test_a_shard_of_the_wrong_size_is_named(folder, number, more, message):
    os.truncate(shard(folder, number), shard(folder, number).stat().st_size + more)
    with pytest.raises(errors.DataLossError, match=message) as caught:
        tfless.load(folder, ["conv/kernel"])
    assert caught.value.path == str(shard(folder, number))
    assert len(tfless.verify(folder).problems) >= 1


def test_a_pointer_in_place_of_a_shard(folder):
    shard(folder, 1).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(errors.DataLossError, match=r"shard1of4.*git lfs pull"):
        tfless.load(folder)


def test_a_damaged_group_spares_the_others(tmp_path):
    folder = shutil.copytree(MODELS / "manifest", tmp_path / "model")
    os.truncate(folder / "plain.bin", 10)
    with tfless.open(folder) as file:
        assert file["rounded"].tolist() == [-1, 0, 0, 2]
        with pytest.raises(errors.TruncatedError, match=r"plain\.bin"):
            file["ids"]


@pytest.mark.parametrize(
    "path", ["../secret", "a/../../secret", "..\\secret", "{}", "C:secret", "http://127.0.0.1/x", ""]
)
def test_paths_never_leave_the_folder(folder, tmp_path, path):
    shutil.copy(shard(folder, 1), tmp_path / "secret")
    change(folder, lambda group: group["paths"].__setitem__(0, path.format(tmp_path / "secret")))
    with pytest.raises(errors.DataLossError, match="not in the model's folder"):
        tfless.open(folder)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_links_lead_only_where_the_model_is(folder, tmp_path):
    cache = tmp_path / "snapshot"  # As a download cache lays a model out.
    cache.mkdir()
    for file in folder.iterdir():
        (cache / file.name).symlink_to(file)
    assert lists(cache) == lists(folder)
    shard(folder, 1).rename(tmp_path / "secret")
    shard(folder, 1).symlink_to(tmp_path / "secret")
    with pytest.raises(errors.DataLossError, match="link out of it"):
        tfless.open(folder)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "int64"}, "'int64' is not one that TF.js reads"),
        ({"shape": [2.5]}, "whole numbers"),
        ({"shape": [-1]}, "impossible"),
        ({"shape": [1 << 40]}, "too short"),
        ({"shape": [1 << 40], "dtype": "string"}, "too short"),
        ({"quantization": {"dtype": "uint8"}}, "'scale' is missing"),
        ({"quantization": {"dtype": "int4"}}, "does not read"),
    ],
)
def test_a_bad_entry_is_explained(folder, fields, message):
    change(folder, lambda group: group["weights"][0].update(fields))
    with pytest.raises(tfless.Error, match=message):
        tfless.load(folder)


def test_a_repeated_name_hides_no_weight(folder):
    change(folder, lambda group: group["weights"][1].update(name="conv/kernel"))
    assert lists(folder)["conv/kernel@0.1"] == lists(MODELS / "layers")["conv/bias"]


def test_a_cut_or_flipped_manifest_raises_nothing_but_our_errors(folder):
    data = (folder / "model.json").read_bytes()
    for position in range(40, len(data), 23):
        (folder / "model.json").write_bytes(data[:position])
        with pytest.raises(errors.DataLossError, match="cut short"):
            tfless.load(folder)
        (folder / "model.json").write_bytes(
            data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]
        )
        try:
            with tfless.open(folder) as file:
                assert len(file.load()) == 8
                file.describe()
        except tfless.Error:
            pass
