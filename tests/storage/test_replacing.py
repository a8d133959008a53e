"""What a write must leave as it was."""

import os
import stat
import sys
import threading

import numpy as np
import pytest

import tfless
from tfless import errors
from tfless.storage import local_path

from builders import copy_fixture

VALUE = "scale/.ATTRIBUTES/VARIABLE_VALUE"
ONES = {"a": np.ones(3)}
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("in_place", [False, True])
def test_a_saved_model_replaces_only_its_own_files(tmp_path, in_place):
    target = copy_fixture("model", tmp_path / "target")
    source = target if in_place else copy_fixture("model", tmp_path / "source")
    (source / "notes.txt").write_text("the source's")
    for name in ("notes.txt", "assets/mine.txt", "variables/mine.txt", "assets.extra/warm/up"):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_text("mine")
    tfless.convert(source, target / "runs/best", replace={VALUE: np.float32([7, 8])})
    before = files_in(target)
    with tfless.open(target / "runs/best") as values:
        tfless.convert(source, target, saved_model=True, overwrite=True, replace=values, max_shard_size=1)
    after = files_in(target)
    is_own = ("fingerprint.pb", os.path.join("variables", "variables."))
    assert {name: data for name, data in after.items() if not name.startswith(is_own)} == {
        name: data for name, data in before.items() if not name.startswith(is_own)
    }
    assert "fingerprint.pb" not in after and not any(
        name.endswith("-of-00001") and "best" not in name for name in after
    )
    assert tfless.open(target)[VALUE].tolist() == [7, 8]
    assert not any(".tfless-" in name for name in os.listdir(target) + os.listdir(target.parent))


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize("name", ["model", "model.safetensors", "model.npz"])
def test_of_two_writers_one_wins(tmp_path, monkeypatch, name, has_locks):
    if not has_locks:
        monkeypatch.setattr(local_path, "_lock", lambda descriptor: None)
    together = threading.Barrier(2)
    locked = local_path.LocalPath.locked

    def locked_together(self):
        if threading.current_thread().name not in arrived:
            arrived.add(threading.current_thread().name)
            together.wait(10)
        return locked(self)

    def write(path, value):
        try:
            tfless.save(path, {"a": np.full(10, value)})
            winners.append(value)
        except FileExistsError:
            pass

    monkeypatch.setattr(local_path.LocalPath, "locked", locked_together)
    for attempt in range(15):
        arrived, winners, path = set(), [], tmp_path / str(attempt) / name
        threads = [threading.Thread(target=write, args=(path, value)) for value in (1, 2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert winners == [tfless.load(path)["a"][0]]
        assert not any(".tfless-" in left for left in os.listdir(path.parent))


@needs_posix
@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_a_replaced_file_keeps_its_mode(tmp_path, name):
    tfless.save(tmp_path / name, ONES)
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    tfless.save(tmp_path / name, ONES | {"b": np.ones(3)}, overwrite=True, max_shard_size=1)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


@needs_posix
def test_a_replaced_saved_model_keeps_its_modes(tmp_path):
    model = copy_fixture("model", tmp_path)
    (model / "fingerprint.pb").unlink()
    modes = {path: 0o700 if path.is_dir() else 0o600 for path in [model, *model.rglob("*")]}
    for path, mode in modes.items():
        path.chmod(mode)
    tfless.convert(model, model, saved_model=True, overwrite=True)
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in modes} == modes


def test_an_unreadable_assets_folder_is_an_error(tmp_path, monkeypatch):
    model, scandir = copy_fixture("model", tmp_path), os.scandir

    def refusing(path):  # Root can read any folder.
        if str(path) == str(model / "assets"):
            raise PermissionError
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.raises(errors.PermissionDeniedError, match="assets"):
        tfless.convert(model, tmp_path / "copy", saved_model=True)
    assert os.listdir(tmp_path) == ["model"]


def test_another_checkpoints_state_file_stays(tmp_path):
    text = 'model_checkpoint_path: "/mnt/unmounted/model.ckpt-900"\n'
    (tmp_path / "checkpoint").write_text(text)
    assert "model.ckpt-900" in tfless.save(tmp_path / "new", ONES).notes[0]
    assert (tmp_path / "checkpoint").read_text() == text


def test_a_meta_graph_made_stale_is_named(tmp_path):
    tfless.save(tmp_path / "model", ONES)
    (tmp_path / "model.meta").write_bytes(b"\n\0")
    assert not tfless.save(tmp_path / "model", {"a": np.zeros(3)}, overwrite=True).notes
    (note,) = tfless.convert(tmp_path / "model", tmp_path / "model", overwrite=True, rename={"a": "b"}).notes
    assert "model.meta is now stale" in note


def test_dropped_metadata_is_named(tmp_path):
    from safetensors.numpy import save_file

    save_file(ONES, tmp_path / "a.safetensors", {"lora_alpha": "16", "format": "pt"})
    assert not tfless.convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors").notes
    for name in ("c/model", "c.npz"):
        (note,) = tfless.convert(tmp_path / "a.safetensors", tmp_path / name).notes
        assert "'lora_alpha'" in note and "'format'" not in note


@needs_posix
def test_macos_flushes_the_drive(tmp_path, monkeypatch):
    import fcntl

    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: commands.append(command))
    monkeypatch.setattr(os, "fsync", None)
    tfless.save(tmp_path / "model.npz", ONES)
    assert set(commands) == {51}
