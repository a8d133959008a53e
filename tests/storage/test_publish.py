"""A kill or a full disk at every step of a write loses nothing and never yields mixed values."""

import errno
import itertools
import os
import re
import shutil
import signal
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import tfless
from tfless import errors
from tfless.storage.local_path import LocalPath

from builders import copy_fixture

VALUE = "scale/.ATTRIBUTES/VARIABLE_VALUE"


def fail_at(step, fail, monkeypatch):
    """Call `fail` before the step-th change to the disk. A failing file is first left half written."""
    steps = itertools.count()

    def guarded(call):
        def attempt(*args, **options):
            if next(steps) == step:
                fail()
            return call(*args, **options)

        return attempt

    for name in ("replace", "rename", "link", "remove", "unlink", "rmdir", "fsync"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    create, sync_dir = LocalPath.create, guarded(LocalPath.sync_dir)

    def flush_folder(self):
        """A step even on Windows, which cannot do it."""
        with suppress(OSError):
            sync_dir(self)

    monkeypatch.setattr(LocalPath, "sync_dir", flush_folder)

    @contextmanager
    def cut_short(self, **options):
        with create(self, **options) as file:
            yield file
            if next(steps) == step:
                file.truncate(file.tell() // 2)
                fail()

    monkeypatch.setattr(LocalPath, "create", cut_short)
    return lambda: next(steps) > step


def full_disk(step, write):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as monkeypatch:
        was_reached = fail_at(step, fail, monkeypatch)
        try:
            write()
        except errors.StorageError as error:
            assert "No space left" in str(error)
        return was_reached()


def kill(step, write):
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    if not (child := os.fork()):
        status = 1
        try:
            fail_at(step, lambda: os.kill(os.getpid(), signal.SIGKILL), pytest.MonkeyPatch())
            write()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def recover(path):
    """The values at `path`, or else those of the whole leftover that the error names."""
    try:
        return tfless.load(path)
    except errors.MissingFileError as error:
        folder = path if path.is_dir() else path.parent
        assert all(name in str(error) for name in os.listdir(folder) if ".tfless-" in name)
        return tfless.load(re.search(r"is whole at (.*?)\. Open", str(error))[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("interrupt", [kill, full_disk])
@pytest.mark.parametrize("onto_source", [False, True])
@pytest.mark.parametrize("name", ["model", "model.safetensors", "sharded.safetensors"])
def test_every_step(tmp_path, interrupt, onto_source, name):
    seen = set()
    for step in itertools.count():
        target = tmp_path / str(step) / name
        source = target if onto_source else tmp_path / f"source{step}" / name
        shards = {"max_shard_size": 800} if name != "model.safetensors" else {}
        for path in {source, target}:
            tfless.save(path, dict.fromkeys("ab", np.ones(100)), **shards)

        def write(source=source, target=target, shards=shards):
            tfless.convert(
                source, target, overwrite=True, transform=dict.fromkeys("ab", np.negative), **shards
            )

        if not interrupt(step, write):
            break
        values = np.concatenate([recover(target)[key] for key in "ab"])
        assert len(set(values)) == 1
        seen.add(values[0])
        assert onto_source or tfless.load(source)["b"][0] == 1
        if interrupt is full_disk and values[0] == 1:
            assert not any(".tfless-" in left for left in os.listdir(target.parent))
    assert seen == {1, -1}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("interrupt", [kill, full_disk])
def test_every_step_of_a_saved_model(tmp_path, interrupt):
    seen = set()
    for step in itertools.count():
        shutil.rmtree(tmp_path)
        model = copy_fixture("model", tmp_path)
        edits = {"saved_model": True, "overwrite": True, "transform": {VALUE: np.negative}}
        if not interrupt(step, lambda model=model, edits=edits: tfless.convert(model, model, **edits)):
            break
        seen.add(tuple(recover(model)[VALUE]))
    assert seen == {(2, 3), (-2, -3)}
