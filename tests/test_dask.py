import copy
import os
import pickle
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tfless
from tfless import errors
from tfless.storage.local import LocalFile
from tfless.tensors.crc import crc32c
from tfless.tensors.pieces import Piece, make_spec
from tfless.tensors.stored import StoredFile

from servers import OFFLINE, S3Server, WebServer, dead_address
from stored_cases import MODEL, assert_same, flip, offset_of, weights
from support import DATA, run_python

TENSORS = weights(rows=60_000) | {"words": np.array([b"a" * n for n in range(300)], object)}
SHARD = "model.ckpt.data-00000-of-00001"


@pytest.fixture
def run(tmp_path):
    tfless.save(tmp_path / "run/model.ckpt", TENSORS)
    return tmp_path / "run"


@pytest.fixture
def web(tmp_path):
    pytest.importorskip("aiohttp_retry", reason="needs tfless[remote]")
    with WebServer(tmp_path) as server:
        yield server


def damage(run):
    flip(run / SHARD, offset_of(run, "embedding") + 20_000_000)


# References.


@pytest.mark.parametrize("path", [MODEL, DATA / "graphs/frozen.pb", DATA / "xla/snapshot.pb"])
def test_any_format_pickles(path):
    with tfless.open(path) as file:
        assert_same(dict(pickle.loads(pickle.dumps(file))), dict(file))


def test_a_pickle_is_a_small_independent_reference(run, monkeypatch):
    monkeypatch.chdir(run)
    with tfless.open("model.ckpt") as file:
        lazy = file.lazy("embedding")
        copy.copy(file).close()
        assert file["step"] == 1
    pickled = pickle.dumps(lazy)
    assert len(pickled) < 2000
    monkeypatch.chdir(run.parent)
    np.testing.assert_array_equal(pickle.loads(pickled)[5:9], TENSORS["embedding"][5:9])


def test_a_reference_keeps_its_options_and_its_checkpoint(run):
    damage(run)
    pickled = {verify: pickle.dumps(tfless.open(run, verify=verify)) for verify in (True, False)}
    tfless.save(run / "later", weights(1, 2))
    (run / "checkpoint").write_text('model_checkpoint_path: "later"')
    assert pickle.loads(pickled[False])["embedding"].shape == (60_000, 100)
    with pytest.raises(errors.ChecksumError):
        pickle.loads(pickled[True])["embedding"]
    tfless.save(run / "model.ckpt", TENSORS | {"step": np.array(7)}, overwrite=True)
    with pytest.raises(errors.DataLossError, match="changed after it was opened"):
        pickle.loads(pickled[True])


def test_views_pickle():
    view = tfless.edit(MODEL, cast="float16", rename={"^": "x/"})
    assert_same(dict(pickle.loads(pickle.dumps(view))), dict(view))


def test_a_missing_extra_gives_the_install_command():
    script = "import sys; sys.modules['dask'] = None; from tfless.cli import main; sys.exit(main())"
    with dead_address() as address:
        done = run_python("-c", script, "verify", MODEL, "--scheduler", address)
    assert (done.returncode, "pip install 'tfless[dask]'" in done.stderr) == (2, True)


# Arrays.


@pytest.fixture
def dask():
    return pytest.importorskip("dask", reason="needs tfless[dask]")


class Tiled(StoredFile):
    """GRID in uneven pieces, as a partitioned variable is stored."""

    GRID = np.arange(600).reshape(20, 30)
    BOXES = ((0, 0, 7, 30), (7, 0, 13, 10), (7, 10, 13, 20))

    def __init__(self, path):
        super().__init__(str(path), LocalFile(str(path), str(path)), True)
        self.reopen = partial(Tiled, path)

    @classmethod
    def stored(cls):
        return [cls.GRID[y : y + h, x : x + w].tobytes() for y, x, h, w in cls.BOXES]

    def _names(self):
        return ["grid"]

    def _find(self, name):
        return make_spec(tfless.as_dtype(self.GRID.dtype), self.GRID.shape)

    def _pieces(self, name, spec):
        offset = 0
        pieces = []
        for box, data in zip(self.BOXES, self.stored(), strict=True):
            crc = crc32c(data, 0)
            pieces.append(Piece(self.sources[0], offset, len(data), crc, start=box[:2], shape=box[2:]))
            offset += len(data)
        return pieces


@pytest.mark.parametrize("chunk_size", [300_000, None])
def test_every_tensor_as_an_array(dask, run, chunk_size):
    with tfless.open(run) as file:
        arrays = tfless.dask.arrays(file, chunk_size=chunk_size)
    assert_same(dask.compute(arrays)[0], TENSORS)
    assert arrays["embedding"].chunksize == (750 if chunk_size else 60_000, 100)
    assert arrays["words"].npartitions == 1


def test_chunks_follow_the_pieces_and_damage_stays_in_its_own(dask, tmp_path):
    (path := tmp_path / "tiles").write_bytes(b"".join(Tiled.stored()))
    assert tfless.dask.array(Tiled(path), "grid").chunks == ((7, 13), (10, 20))
    assert tfless.dask.array(Tiled(path), "grid", chunk_size=800).chunks == ((5, 2, 5, 5, 3), (10, 20))
    for chunk_size in (None, 800, 50):
        grid = tfless.dask.array(Tiled(path).lazy("grid"), chunk_size=chunk_size)
        np.testing.assert_array_equal(grid.compute(), Tiled.GRID)
    flip(path, path.stat().st_size - 1)
    grid = tfless.dask.array(Tiled(path), "grid", chunk_size=800)
    np.testing.assert_array_equal(grid[:, :10].compute(), Tiled.GRID[:, :10])
    with pytest.raises(errors.ChecksumError, match="'grid'"):
        grid[7, 10].compute()


def test_a_fortran_order_tensor_is_cut_by_columns(dask, tmp_path):
    np.savez(tmp_path / "f.npz", grid=np.asfortranarray(Tiled.GRID))
    grid = tfless.dask.array(tmp_path / "f.npz", "grid", chunk_size=1600)
    assert grid.chunksize == (20, 10)
    np.testing.assert_array_equal(grid.compute(), Tiled.GRID)


def test_an_edited_tensor_is_checked_too(dask, run):
    def first_rows():
        return tfless.dask.array(tfless.edit(run, cast="float16"), "embedding", chunk_size=1 << 20)[
            :5
        ].compute()

    np.testing.assert_array_equal(first_rows(), TENSORS["embedding"][:5].astype(np.float16), strict=True)
    damage(run)
    with pytest.raises(errors.ChecksumError):
        first_rows()


def test_bad_arguments(dask, run):
    with pytest.raises(KeyError, match="Did you mean 'embedding'"):
        tfless.dask.array(run, "embeding")
    with pytest.raises(TypeError, match="name"):
        tfless.dask.array(run)
    with pytest.raises(ValueError, match="chunk_size"):
        tfless.dask.array(run, "bias", chunk_size=0)


# A cluster of processes.


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    distributed = pytest.importorskip("distributed", reason="needs tfless[dask]")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path_factory.mktemp("dask")),
            env=OFFLINE,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as started,
    ):
        yield started


@pytest.fixture
def cluster(client):
    client.wait_for_workers(2, timeout=60)
    return tfless.dask.Cluster(client)


def test_an_array_costs_one_checksum_pass_however_many_chunks(client, run, web):
    table = TENSORS["embedding"]
    for options, index, passes in (({}, ..., 2), ({}, slice(5000), 1 + 1 / 12), ({"verify": False}, ..., 1)):
        web.log.clear()
        array = tfless.dask.array(f"{web.url}/run", "embedding", chunk_size=2_000_000, **options)
        np.testing.assert_array_equal(client.compute(array[index]).result(), table[index])
        assert web.sent(".data") == pytest.approx(passes * table.nbytes, abs=10)
        assert sum(request.path.endswith("ckpt.index") for request in web.log) <= 5  # Two a worker.
    damage(run)
    with pytest.raises(errors.ChecksumError):
        client.compute(tfless.dask.array(run, "embedding", chunk_size=2_000_000)[0]).result()


def test_commands_give_the_local_result_and_read_no_data_here(client, cli, run, fetched, monkeypatch):
    tfless.save(run.parent / "other/m", TENSORS | {"embedding": TENSORS["embedding"] * 2})
    monkeypatch.chdir(run.parent)  # Not the workers' working directory.
    for command in (["verify", "run"], ["stats", "run"], ["diff", "run", "other"]):
        local = cli(*command, "--json")
        fetched.clear()
        assert cli(*command, "--json", "--scheduler", client.scheduler.address) == local
        assert not fetched
    for command in (["convert", "run", "--cast", "float16"], ["average", "run", "other", "-o"]):
        assert cli(*command, "here/m", "--max-shard-size", "1MB", "--force").status == 0
        fetched.clear()
        flags = ["--max-shard-size", "1MB", "--force", "--scheduler", client.scheduler.address]
        assert cli(*command, "there/m", *flags).status == 0
        assert not fetched
        here, there = (
            {it.name: it.read_bytes() for it in Path(name).iterdir()} for name in ("here", "there")
        )
        assert here == there


@pytest.mark.parametrize(
    "name", ["v1-dtypes", "v1-partitioned", "v2-dtypes", "v2-partitioned", "shard-policy"]
)
def test_what_tensorflow_wrote(client, cluster, name):
    path = DATA / "checkpoints" / name
    assert tfless.verify(path, mapper=cluster).ok
    assert repr(tfless.stats(path, mapper=cluster)) == repr(tfless.stats(path))
    arrays = tfless.dask.arrays(path, chunk_size=64)
    arrays = {key: it for key, it in arrays.items() if it.dtype.name != "float8_e5m2"}  # Dask cannot send it.
    assert_same(client.compute(arrays, sync=True), tfless.load(path, arrays))


@pytest.mark.parametrize(
    "name",
    [
        "sharded safetensors",
        "keras/keras2.h5",
        "keras/keras3.keras",
        "keras/sharded",
        "lite/cnn_int8.tflite",
        "lite/sparse.tflite",
        "tfjs/layers",
        "tfjs/manifest",
    ],
)
def test_other_formats(client, cluster, tmp_path, name):
    path = DATA / name
    if name == "sharded safetensors":
        path = tmp_path / "shards"
        tfless.save(path / "model.safetensors", weights(rows=300), max_shard_size=200_000)
        assert len(os.listdir(path)) > 2
    assert tfless.verify(path, mapper=cluster).ok
    assert repr(tfless.stats(path, mapper=cluster)) == repr(tfless.stats(path))
    for dequantize in (False, True):
        expected = tfless.load(path, dequantize=dequantize)
        largest = max(array.nbytes for array in expected.values())
        arrays = tfless.dask.arrays(path, chunk_size=largest // 3, dequantize=dequantize)
        assert_same(client.compute(arrays, sync=True), expected)
    tfless.convert(path, tmp_path / "copy/m", max_shard_size=2000, mapper=cluster)
    tfless.convert(path, tmp_path / "local/m")
    assert_same(tfless.load(tmp_path / "copy/m"), tfless.load(tmp_path / "local/m"))


def test_workers_refuse_a_shard_that_was_replaced(client, tmp_path):
    tfless.save(tmp_path / "model.safetensors", weights(rows=300), max_shard_size=200_000)
    array = tfless.dask.array(tmp_path, "kernel")
    tfless.save(tmp_path / "model.safetensors", weights(1, 300), max_shard_size=200_000, overwrite=True)
    with pytest.raises(errors.DataLossError, match="changed after it was opened"):
        client.compute(array).result()


def test_each_byte_is_read_once(cluster, run, web):
    url, size = f"{web.url}/run", (run / SHARD).stat().st_size
    for work, expected in (
        (partial(tfless.verify, url), size),
        (partial(tfless.stats, url), size),
        (partial(tfless.diff, url, url), 2 * size),
        (partial(tfless.convert, url, run.parent / "copy/m", max_shard_size=1 << 20), size),
    ):
        web.log.clear()
        work(mapper=cluster)
        assert web.sent(".data") == pytest.approx(expected, rel=0.01)


def test_damage_is_found_before_anything_is_reported_or_published(cluster, run, fetched):
    damage(run)
    flip(run / SHARD, offset_of(run, "words") + 2000)
    problems = tfless.verify(run, mapper=cluster).problems
    assert sum(fetched) < 1_000_000  # A few small tensors, to tell the cause.
    assert list(map(str, problems)) == list(map(str, tfless.verify(run).problems))
    assert [problem.tensor for problem in problems] == ["embedding", "words"]
    for work in (partial(tfless.stats, run), partial(tfless.diff, run, run)):
        with pytest.raises(errors.ChecksumError):
            work(mapper=cluster)
    for exclude in ((), "words"):
        with pytest.raises(errors.ChecksumError):
            tfless.convert(run, run.parent / "copy/m", exclude=exclude, max_shard_size=1000, mapper=cluster)
        assert not os.listdir(run.parent / "copy")


def test_tasks_are_shared_out_from_the_start(cluster):
    assert len(set(cluster(lambda task: os.getpid(), range(2)))) == 2


def test_a_failure_waits_for_the_tasks_that_are_running(cluster, tmp_path):
    def work(task):
        import time

        if task:
            (tmp_path / "started").touch()
            time.sleep(0.5)
            return (tmp_path / "finished").touch()
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
        raise errors.DataLossError("damaged")

    with pytest.raises(errors.DataLossError):
        list(cluster(work, [0, 1]))
    assert (tmp_path / "finished").exists()


def test_a_saved_model_in_an_archive_with_a_transform(cluster, tmp_path):
    import shutil

    archive = shutil.make_archive(tmp_path / "m", "gztar", MODEL)
    assert tfless.verify(archive, mapper=cluster).ok
    expected = tfless.load(MODEL)
    name = next(name for name, value in expected.items() if value.dtype == np.float32)
    transform = {name: lambda value: value + 1}
    tfless.convert(archive, tmp_path / "copy", saved_model=True, transform=transform, mapper=cluster)
    assert_same(tfless.load(tmp_path / "copy"), expected | {name: np.asarray(expected[name] + 1)})


def test_workers_write_to_s3(cluster, run, monkeypatch):
    s3fs = pytest.importorskip("s3fs", reason="needs tfless[remote]")
    pytest.importorskip("moto", reason="needs moto[server]")
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    with S3Server() as server:
        s3fs.S3FileSystem(**server.options).mkdir("workers")
        given = {"mapper": cluster, "storage_options": server.options}
        tfless.convert(run, "s3://workers/m", max_shard_size=1 << 20, **given)
        assert tfless.diff(run, "s3://workers/m", **given).same


@pytest.mark.parametrize("tool", ["stats", "convert"])
def test_killing_a_worker_changes_nothing(client, cluster, run, web, tool):
    import psutil

    def outcome(source, folder, **options):
        if tool == "stats":
            return tfless.stats(source, **options)
        tfless.convert(source, folder / "m", max_shard_size=100_000, **options)
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    expected = outcome(f"{web.url}/run", run.parent / "here")
    pids, killed, lock = client.run(os.getpid), [], threading.Lock()

    def kill_a_reader(number, path):
        with lock:
            if ".data" in path and not killed and web.sent(".data") > 1_000_000:
                busy = next(worker for worker, keys in client.processing().items() if keys)
                killed.append(psutil.Process(pids[busy]))
                killed[0].kill()

    web.log.clear()
    web.fault = kill_a_reader
    assert outcome(f"{web.url}/run", run.parent / "there", mapper=cluster) == expected
    assert not killed[0].is_running()


def test_workers_need_the_same_release(client, monkeypatch):
    monkeypatch.setattr("tfless.dask.cluster.__version__", "99")
    with pytest.raises(ImportError, match=r"pip install 'tfless\[dask,remote\]==99'"):
        tfless.dask.Cluster(client)


def test_what_a_cluster_cannot_do_is_explained(cluster, cli, run, monkeypatch):
    with pytest.raises(errors.InvalidArgumentError, match="only V2 checkpoints"):
        tfless.convert(run, run.parent / "w.npz", exclude="words", mapper=cluster)
    with tfless.open(run) as file:
        if os.name != "nt":
            run.rename(run.parent / "moved")
            with pytest.raises(errors.MissingFileError, match="a worker cannot find it"):
                tfless.stats(file, mapper=cluster)
    monkeypatch.setattr("tfless.dask.cluster.CONNECT_SECONDS", 0.3)
    with dead_address() as address:
        for scheduler, words in (
            (address, "cannot be reached"),
            ("", "give the"),
            (f"no://{address}", "not a sch"),
        ):
            outcome = cli("stats", MODEL, "--scheduler", scheduler)
            assert (outcome.status, words in outcome.err) == (2, True), outcome
