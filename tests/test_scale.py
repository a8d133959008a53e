"""Many shards, slices and threads, and the things that happen to a process while it reads or writes."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import tfless
from tfless import errors
from tfless.formats.checkpoint import v1
from tfless.formats.checkpoint.slices import slice_key
from tfless.proto.schema import message_class
from tfless.storage import local
from tfless.storage.local_path import LocalPath
from tfless.tensors import read

from builders import CHECKPOINTS, Entry, Header, masked, table
from samples import assert_same, same, sample
from support import run_python

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits and file semantics")
LARGE = {name: sample("int32", (1200, 500), name) for name in "ab"}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("shards") / "model"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        tfless.save(prefix, {f"{n:04d}": np.float32([n]) for n in range(1000)}, max_shard_size=4)
    assert len(list(prefix.parent.glob("*.data-*"))) == 1000
    return prefix


@posix_only
def test_a_thousand_shards_within_the_usual_descriptor_limit(shards, tmp_path):
    script = """
        import os, resource, sys, tfless
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        os.fsync = lambda descriptor: None
        own = [open(os.devnull) for _ in range(500)]
        source, copy, mean = sys.argv[1:]
        loads = [tfless.load(source, mmap=True) for _ in range(5)]
        assert not loads[0]["0000"].flags.owndata
        tfless.convert(source, copy, max_shard_size=4)
        tfless.average([source, copy], mean, max_shard_size=4)
        assert tfless.verify(mean).ok and tfless.diff(source, mean).same
        for tensors in (*loads, tfless.load(mean)):
            assert [array[0] for array in tensors.values()] == list(range(1000))
        del loads, tensors
        assert not tfless.load(source, mmap=True)["0000"].flags.owndata
    """
    done = run_python("-c", textwrap.dedent(script), shards, tmp_path / "copy", tmp_path / "mean")
    assert (done.returncode, done.stderr) == (0, "")


def test_lost_shards_list_the_folder_once(shards, tmp_path, monkeypatch):
    (tmp_path / "model.index").write_bytes(shards.with_suffix(".index").read_bytes())
    file, listings = tfless.open(tmp_path / "model"), counted(monkeypatch, LocalPath, "children")
    assert len(tfless.verify(file).problems) == 1000
    assert len(listings) == 1


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


def in_tiles(path, array, version):
    """`array` as the tensor "w", in 2 by 2 slices that are listed in no order. Returns the table's blocks."""
    shape = {"dim": [{"size": size} for size in array.shape]}
    corners = [(2 * row, 2 * column) for row, column in np.ndindex(array[::2, ::2].shape)]
    random.Random(0).shuffle(corners)
    saved = message_class("checkpoint", "SavedTensorSlices")
    slices = [{"extent": [{"start": at, "length": 2} for at in corner]} for corner in corners]
    if version == 1:
        items = {b"": saved(meta={"tensor": [{"name": b"w", "shape": shape, "type": 1, "slice": slices}]})}
    else:
        items = {b"": Header(num_shards=1), b"w": Entry(dtype=1, shape=shape, slices=slices)}
    items, data = {key: message.SerializeToString() for key, message in items.items()}, b""
    for row, column in corners:
        tile, two = array[row : row + 2, column : column + 2].tobytes(), {"dim": [{"size": 2}] * 2}
        entry = Entry(dtype=1, shape=two, offset=len(data), size=16, crc32c=masked(tile)).SerializeToString()
        key = slice_key(b"w", [(row, 2), (column, 2)])
        items[key] = b"\x12\x14\x1a\x12\x2a\x10" + tile if version == 1 else entry
        data += tile
    if version == 2:
        path.with_suffix(".data-00000-of-00001").write_bytes(data)
    path.with_suffix(".index" * (version == 2)).write_bytes(table(sorted(items.items()), per_block=50))
    return -(-len(items) // 50)


@pytest.mark.parametrize("version", [1, 2])
def test_a_read_visits_only_the_slices_that_it_meets(tmp_path, monkeypatch, version):
    array = sample("float32", (80, 50))
    blocks = in_tiles(tmp_path / "model", array, version)
    scans = counted(monkeypatch, v1, "_scan_block")
    lazy = tfless.open(tmp_path / "model").lazy("w")
    for index in (*np.s_[:, 79, 5:5, 3:60:7, ::-1], np.s_[1:4, 48:], np.s_[2:4, 1:3]):
        assert same(lazy[index], array[index])
    assert len(scans) <= blocks
    visits = counted(monkeypatch, read, "intersect")
    assert same(lazy[7:9, 10], array[7:9, 10])
    assert len(visits) == 2


@pytest.mark.parametrize("name", ["v2-partitioned", "v2-dtypes", "v1-partitioned", "large"])
def test_many_threads_on_one_file(tmp_path, monkeypatch, name):
    tfless.save(tmp_path / "large", LARGE, max_shard_size=1)
    path = tmp_path / name if name == "large" else CHECKPOINTS / name
    expected = tfless.load(path)
    monkeypatch.setattr(local, "MAX_OPEN_FILES", 1)  # So that handles are dropped under the readers.
    file = tfless.open(path)

    def work(seed):
        for name in random.Random(seed).choices(list(expected), k=4):
            assert same(file[name], expected[name])
            assert not expected[name].ndim or same(file.lazy(name)[1::2], expected[name][1::2])
        assert_same(file.load(mmap=seed % 2), expected)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(work, range(32)))
    finally:
        sys.setswitchinterval(interval)


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_use_after_fork(tmp_path):
    tfless.save(tmp_path / "model", LARGE)
    file = tfless.open(tmp_path / "model")

    def work():
        for _ in range(5):
            assert_same(file.load(), LARGE)
        assert tfless.verify(file).ok and len(tfless.stats(file)) == 2

    work()  # The parent's threads now exist, and the children inherit none of them.
    children = [multiprocessing.get_context("fork").Process(target=work, daemon=True) for _ in range(3)]
    for child in children:
        child.start()
    work()
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0, 0, 0]


@pytest.fixture
def ctrl_c_enabled():
    """A shell starts its background jobs with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@posix_only
@pytest.mark.usefixtures("ctrl_c_enabled")
@pytest.mark.parametrize("functions", ["preadv", "fsync", "replace rename link remove"])
@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_ctrl_c_at_every_step_leaves_the_old_or_the_new(tmp_path, cli, functions, name):
    old, new = ({key: np.full(100, value) for key in "ab"} for value in (1, 2))
    tfless.save(tmp_path / "source", new)
    for step in range(100):
        target, calls = tmp_path / str(step) / name, iter(range(10**6))
        tfless.save(target, old)

        def interrupted(real, *args, calls=calls, step=step):
            result = real(*args)
            if next(calls) == step:
                signal.raise_signal(signal.SIGINT)
            return result

        with pytest.MonkeyPatch.context() as patch:
            for function in functions.split():
                patch.setattr(os, function, partial(interrupted, getattr(os, function)))
            outcome = cli("convert", tmp_path / "source", target, "--force")
        assert not [left for left in os.listdir(target.parent) if ".tfless-" in left]
        found = tfless.load(target)
        assert_same(found, old if found["a"][0] == 1 and outcome.status else new)
        if next(calls) <= step:
            break
        assert (outcome.status, outcome.err) == (130, "")
    assert step > 0 and outcome.status == 0


def test_ctrl_c_while_a_command_is_imported(cli, monkeypatch):
    monkeypatch.setattr("tfless.cli.import_module", lambda name: signal.default_int_handler(2, None))
    assert cli("ls", "model") == (130, "", "")


def test_a_file_is_usable_after_ctrl_c(tmp_path, monkeypatch):
    tfless.save(tmp_path / "model", LARGE)
    file = tfless.open(tmp_path / "model")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(local.LocalFile, "read_into", lambda *args: signal.default_int_handler(2, None))
        file.load()
    assert_same(file.load(), LARGE)


def command(*args, stdout):
    done = subprocess.run([sys.executable, "-m", "tfless", *args], stdout=stdout, stderr=subprocess.PIPE)
    return done.returncode, done.stderr.decode()


@posix_only
@pytest.mark.parametrize(
    "args", [["ls"], ["ls", "--json"], ["verify"], ["inspect-checkpoint", "--file_name"]]
)
def test_a_closed_pipe_is_quiet(shards, args):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert command(*args, shards, stdout=pipe) == (141, "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_to_a_full_disk(shards):
    with open("/dev/full", "wb") as full:
        status, message = command("ls", shards, stdout=full)
    assert (status, message) == (2, "tfless: error: [Errno 28] No space left on device\n")


@posix_only
def test_a_checkpoint_replaced_while_open_never_mixes_two_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    old, new = ({f"{n:02d}": np.int32([n, step]) for n in range(40)} for step in (1, 2))
    tfless.save(tmp_path / "model", old, max_shard_size=8)
    file = tfless.open(tmp_path / "model")
    tfless.save(tmp_path / "model", new, max_shard_size=8, overwrite=True)
    assert same(file["31"], old["31"])
    with pytest.raises(errors.DataLossError):  # Only the first 32 shards are held from the start.
        file["32"]


@posix_only
@pytest.mark.parametrize("name", ["model", "model.npz", "model.safetensors"])
def test_a_file_written_over_in_place_gives_no_new_values(tmp_path, name):
    for folder, values in (("old", LARGE["a"]), ("new", LARGE["b"])):
        tfless.save(tmp_path / folder / name, {"x": values})
    for path in (tmp_path / "old").iterdir():
        os.utime(path, (0, 0))
    file = tfless.open(tmp_path / "old" / name)
    assert same(file.lazy("x")[0], LARGE["a"][0])
    for path in (tmp_path / "new").iterdir():
        (tmp_path / "old" / path.name).write_bytes(path.read_bytes())  # As cp does.
    for attempt in (lambda: file.lazy("x")[1], file.load, lambda: file.load(mmap=True)):
        with pytest.raises(errors.DataLossError):
            attempt()
