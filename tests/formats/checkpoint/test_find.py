"""Any path that a person would give."""

import os
import shutil

import numpy as np
import pytest

import tfless
from tfless import errors

from builders import CHECKPOINTS, bundle, copy_fixture


def save(prefix, step):
    return bundle(prefix, {"step": np.array(step)})


def step(path):
    return tfless.open(path)["step"]


def state(folder, *paths):
    quoted = [str(path).replace("\\", "\\\\") for path in paths]
    lines = [
        f'model_checkpoint_path: "{quoted[-1]}"',
        *(f'all_model_checkpoint_paths: "{path}"' for path in quoted),
    ]
    folder.mkdir(exist_ok=True)
    (folder / "checkpoint").write_text("\n".join(lines) + "\n", encoding="utf-8")


@pytest.mark.parametrize("folder_name", ["run", "run [1] (copy)", "模型 é"])
@pytest.mark.parametrize("has_state", [False, True])
def test_every_spelling(tmp_path, monkeypatch, folder_name, has_state):
    folder = tmp_path / folder_name
    save(folder / "model[0].ckpt-1000", 7)
    (folder / "model[0].ckpt-1000.meta").write_bytes(b"\n\0")
    (folder / "._model[0].ckpt-1000.index").write_bytes(b"\0\5\x16\7")
    (folder / "faiss.index").write_bytes(b"IxF2" * 100)
    names = ["", ".", "model[0].ckpt", "model[0].ckpt.index", "model[0].ckpt*", "model[0].ckpt-*"]
    names += [
        "model[0].ckpt-1000" + suffix for suffix in ("", ".index", ".meta", ".data-00000-of-00001", ".data*")
    ]
    if has_state:
        state(folder, "model[0].ckpt-1000")
        names.append("checkpoint")
    for name in names:
        path = os.path.join(folder, name)
        assert step(path) == step(os.fsencode(path)) == step(folder / name) == 7
        assert tfless.train.load_variable(path, "step") == 7
    monkeypatch.chdir(folder)
    assert [step(name) for name in names[1:]] == [7] * (len(names) - 1)


def test_the_working_directory_may_change_after_opening(tmp_path, monkeypatch):
    monkeypatch.chdir(save(tmp_path / "a/model", 1).parent)
    file = tfless.open("model")
    file.release()
    monkeypatch.chdir(save(tmp_path / "b/model", 2).parent)
    assert file["step"] == 1


@pytest.mark.parametrize("prefix", ["", "-500", "checkpoint", "a.index", "model.npz"])
def test_odd_prefixes(tmp_path, prefix):
    save(f"{tmp_path}/{prefix}", 3)
    assert step(tmp_path) == step(f"{tmp_path}/{prefix}") == step(f"{tmp_path}/{prefix}.index") == 3


@pytest.mark.parametrize(
    "name",
    ["", "saved_model.pb", "variables", "variables/variables", "variables/variables.index", "fingerprint.pb"],
)
def test_saved_model(name):
    assert tfless.open(CHECKPOINTS / "model" / name)["scale/.ATTRIBUTES/VARIABLE_VALUE"].tolist() == [2, 3]


@pytest.mark.parametrize(
    "suffix", ["", "-?????-of-00002", "-?????-of-?????", "-*", "-00001-of-00002", ".meta", None]
)
def test_v1_shards(tmp_path, suffix):
    prefix = copy_fixture("v1-partitioned", tmp_path)
    prefix.with_suffix(".meta").write_bytes(b"\n\0")
    assert tfless.open(tmp_path if suffix is None else f"{prefix}{suffix}")["rows"].shape == (70, 3)


@pytest.mark.parametrize(
    "written",
    [
        "model-2",
        "./model-2",
        "/gone/run/model-2",
        "D:\\my runs\\model-2",
        "../old name/model-2",
        "gs://bucket/model-2",
        "//host/share/model-2",
    ],
)
def test_state_files_from_elsewhere(tmp_path, written):
    for number in (1, 2, 10):
        save(tmp_path / f"model-{number}", number)
    state(tmp_path, "model-1", written)
    assert step(tmp_path) == step(tmp_path / "model") == step(tfless.train.latest_checkpoint(tmp_path)) == 2
    file = tmp_path / "checkpoint"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    os.rename(file, tmp_path / "latest.txt")
    assert step(tmp_path / "latest.txt") == 2


def test_octal_escapes_in_a_state_file(tmp_path):
    save(tmp_path / "é", 1), save(tmp_path / "e", 2)
    (tmp_path / "checkpoint").write_text("# comment\nmodel_checkpoint_path: '\\303\\251'")
    assert step(tmp_path) == 1


def test_a_relative_path_wins_if_it_resolves(tmp_path):
    save(tmp_path / "model", 1), save(tmp_path / "best/model", 2)
    for written in ("best/model", "best\\model"):
        state(tmp_path, written)
        assert step(tmp_path) == 2


def test_a_copied_folder_never_reads_the_original(tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    state(original, save(original / "old", 0), save(original / "model", 1))
    shutil.copytree(original, copy)
    save(copy / "model", 2)
    found = tfless.train.get_checkpoint_state(copy)
    assert step(copy) == step(tfless.train.latest_checkpoint(copy)) == step(found.model_checkpoint_path) == 2
    assert list(found.all_model_checkpoint_paths) == [str(copy / "old"), str(copy / "model")]
    (copy / "model.index").unlink()
    with pytest.raises(FileNotFoundError, match="index is missing"):
        step(copy)
    (copy / "model.data-00000-of-00001").unlink()
    with pytest.raises(errors.AmbiguousPathError, match="another folder"):
        step(copy)
    assert tfless.train.latest_checkpoint(copy) is None


def test_an_absolute_path_is_followed_from_an_empty_folder(tmp_path):
    state(tmp_path / "pointer", save(tmp_path / "real/model", 4))
    assert step(tmp_path / "pointer") == step(tfless.train.latest_checkpoint(tmp_path / "pointer")) == 4


def test_several_are_listed_not_guessed(tmp_path):
    save(tmp_path / "model-9", 9), save(tmp_path / "model-10", 10)
    for path in (tmp_path, tmp_path / "model"):
        with pytest.raises(errors.AmbiguousPathError, match=r"model-9\n.*model-10"):
            tfless.open(path)
    (tmp_path / "checkpoint").write_text("<<<<<<< HEAD")
    with pytest.raises(errors.AmbiguousPathError, match="state file cannot be read"):
        tfless.open(tmp_path)


def test_a_renamed_checkpoint_stands_in(tmp_path):
    save(tmp_path / "bert_model.ckpt", 1)
    state(tmp_path, "/gone/model.ckpt-1000000")
    assert step(tmp_path) == 1


@pytest.mark.parametrize(
    ("left", "recorded"),
    [
        ("ckpt-1", ["ckpt-2"]),
        ("ckpt-3", ["ckpt-2"]),
        ("ckpt-1", ["/elsewhere/ckpt-2"]),
        ("best-1", ["ckpt-2"]),
        ("ckpt-1", ["ckpt"]),
        ("cp-0004.ckpt", ["cp-0005.ckpt"]),
        ("best", ["best", "last"]),
    ],
)
def test_another_step_never_stands_in(tmp_path, left, recorded):
    save(tmp_path / left, 1)
    state(tmp_path, *recorded)
    for path in (tmp_path, tmp_path / "checkpoint", tmp_path / "*"):
        with pytest.raises(errors.AmbiguousPathError, match=f"another step(?s:.*){left}"):
            tfless.open(path)
        with pytest.raises(ValueError, match="another step"):
            tfless.train.load_variable(path, "step")
    assert step(tmp_path / left) == 1


def test_paths_that_lead_nowhere(tmp_path):
    save(tmp_path / "export/1/model.ckpt", 1)
    with pytest.raises(FileNotFoundError, match=r"Did you mean 'model\.ckpt'"):
        tfless.open(tmp_path / "export/1/modle.ckpt")
    with pytest.raises(ValueError, match=r"Folders below it do.*\n.*export.1"):
        tfless.open(tmp_path)
    for path, kind in (
        (None, TypeError),
        ("", ValueError),
        ("a\0b", ValueError),
        (tmp_path / "a/b", FileNotFoundError),
    ):
        with pytest.raises(kind) as caught:
            tfless.open(path)
        assert isinstance(caught.value, tfless.Error)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"<html><body>Sign in", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", "empty"),
        (bytes(5000), "zero-filled"),
        (b"just some text", "not a checkpoint"),
    ],
)
def test_spoilt_files_are_named(tmp_path, content, said):
    (tmp_path / "model.ckpt").write_bytes(content)
    with pytest.raises(errors.DataLossError, match=said):
        tfless.open(tmp_path / "model.ckpt")
