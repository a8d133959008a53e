import json
import os

import numpy as np
import pytest

import tfless
from tfless import errors

from samples import assert_same

TENSORS = {name: np.arange(100, dtype="f4") + index for index, name in enumerate("abc")}
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    tfless.save(tmp_path / "model.safetensors", TENSORS, max_shard_size=400)
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


def edit_index(folder, **homes):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] = {name: home for name, home in (index["weight_map"] | homes).items() if home}
    (folder / INDEX).write_text(json.dumps(index))


def test_every_name_for_it(folder):
    assert sorted(os.listdir(folder)) == ["config.json", *SHARDS, INDEX]
    for typed in ("", INDEX, "model.safetensors"):
        assert_same(tfless.load(folder / typed), TENSORS)
    assert list(tfless.open(folder / SHARDS[1])) == ["b"]
    (folder / INDEX).unlink()
    assert_same(tfless.load(folder), TENSORS)


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("lost", [SHARDS[:1], SHARDS[1:]])
def test_a_missing_shard_is_named(folder, cli, has_index, lost):
    for name in lost if has_index else [*lost, INDEX]:
        (folder / name).unlink()
    for outcome in (
        cli("verify", folder),
        cli("convert", folder, folder / "out/half.npz"),
        cli("ls", folder),
    ):
        assert outcome.status and lost[0] in outcome.out + outcome.err
    assert not (folder / "out/half.npz").exists()


def test_an_index_from_another_save(folder):
    edit_index(folder, a=SHARDS[1], b=SHARDS[0])
    with pytest.raises(errors.DataLossError, match="different saves"):
        tfless.load(folder)
    edit_index(folder, a=None, b=SHARDS[1], c=SHARDS[0])
    with pytest.raises(errors.DataLossError, match=r"'a'.*does not list it"):
        tfless.load(folder)


@pytest.mark.parametrize("home", ["../other.safetensors", "/etc/passwd", "..\\other", "C:other", 5])
def test_a_shard_is_never_outside_the_folder(folder, home):
    edit_index(folder, a=home)
    with pytest.raises(errors.DataLossError, match="index of the shards"):
        tfless.open(folder)


def test_each_form_replaces_the_other(folder):
    target = folder / "model.safetensors"
    with pytest.raises(FileExistsError):
        tfless.save(target, TENSORS)
    tfless.convert(folder, target, overwrite=True, max_shard_size=10_000)
    assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors"]
    tfless.convert(folder, target, overwrite=True, max_shard_size=800)
    assert len(os.listdir(folder)) == 4 and not target.exists()
    assert_same(tfless.load(folder), TENSORS)


def test_a_variant_is_read_but_its_index_is_never_left_stale(tmp_path):
    target = tmp_path / "model.fp16.safetensors"
    (note,) = tfless.save(target, TENSORS, max_shard_size=400).notes
    assert "to model.safetensors.index.fp16.json" in note
    (tmp_path / "model.fp16.safetensors.index.json").rename(tmp_path / "model.safetensors.index.fp16.json")
    with pytest.raises(errors.InvalidArgumentError, match="another folder"):
        tfless.convert(tmp_path, target, max_shard_size=800, overwrite=True)
    assert_same(tfless.load(tmp_path), TENSORS)
