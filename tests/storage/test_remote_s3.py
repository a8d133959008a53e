import os
import pickle
import shutil
import sys
import uuid

import numpy as np
import pytest

import tfless
from tfless import errors
from tfless.storage.paths import as_location

from servers import OFFLINE, S3Server, dead_address
from stored_cases import MODEL, assert_same, everything_said, flip, offset_of, weights

fsspec = pytest.importorskip("fsspec", reason="needs tfless[remote]")
s3fs = pytest.importorskip("s3fs", reason="needs tfless[remote]")
pytest.importorskip("moto", reason="needs moto[server]")

TENSORS = weights()
SHARD = "model.ckpt.data-00000-of-00001"


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in OFFLINE.items():
            patch.setenv(name, value)
        with S3Server() as started:
            yield started


class Bucket:
    """A new bucket. Its methods go past tfless, with a client of their own."""

    def __init__(self, server):
        self.server = server
        self.name = uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        self.given = {"storage_options": server.options}
        self.flags = [f"--storage-option={key}={value}" for key, value in server.options.items()]
        self.client = s3fs.S3FileSystem(**server.options, use_listings_cache=False)
        self.client.mkdir(self.name)

    def upload(self, folder, to):
        for file in folder.rglob("*"):
            if file.is_file():
                key = f"{to}/{file.relative_to(folder).as_posix()}".lstrip("/")
                self.client.pipe_file(f"{self.name}/{key}", file.read_bytes())
        self.server.log.clear()

    def objects(self):
        return [key.partition("/")[2] for key in self.client.find(self.name)]

    def unfinished_uploads(self):
        return self.client.call_s3("list_multipart_uploads", Bucket=self.name).get("Uploads", [])


@pytest.fixture
def bucket(server):
    server.refuse = None
    return Bucket(server)


@pytest.fixture
def local(tmp_path):
    tfless.save(tmp_path / "run/model.ckpt", TENSORS)
    return tmp_path / "run"


@pytest.mark.parametrize("path", ["run", "run/", "run/model.ckpt", "run/model.ckpt.index"])
def test_listing_takes_few_requests_and_no_data(bucket, local, cli, path):
    bucket.upload(local, "run")
    assert len(cli("ls", f"{bucket.url}/{path}", "--json", *bucket.flags).json["tensors"]) == len(TENSORS)
    assert len(bucket.server.log) <= 4
    assert not bucket.server.sent(".data")
    assert_same(
        tfless.load(f"{bucket.url}/{path}", ["kernel"], **bucket.given), {"kernel": TENSORS["kernel"]}
    )
    assert bucket.server.sent(".data") == TENSORS["kernel"].nbytes


def test_a_saved_model(bucket, cli):
    bucket.upload(MODEL, "model")
    assert cli("ls", f"{bucket.url}/model", *bucket.flags).status == 0
    assert len(bucket.server.log) <= 5
    assert (
        cli("convert", f"{bucket.url}/model", f"{bucket.url}/copy", "--saved-model", *bucket.flags).status
        == 0
    )
    assert {"copy/saved_model.pb", "copy/assets/words.txt"} < set(bucket.objects())
    assert_same(tfless.load(f"{bucket.url}/copy", **bucket.given), tfless.load(MODEL))
    assert cli("check", f"{bucket.url}/copy", *bucket.flags).status == 0
    outcome = cli("convert", MODEL, f"{bucket.url}/copy", "--saved-model", "--force", *bucket.flags)
    assert "cannot rename" in outcome.err


def test_the_root_of_a_bucket_looks_at_no_other(bucket, local):
    bucket.upload(local, "")
    assert_same(tfless.load(bucket.url, **bucket.given), TENSORS)
    assert {request.path.split("/")[1] for request in bucket.server.log} == {bucket.name}


def test_writing_gives_the_same_bytes_with_the_index_last(bucket, tmp_path):
    tfless.save(tmp_path / "model.ckpt", TENSORS, max_shard_size=500_000)
    bucket.server.log.clear()
    tfless.save(f"{bucket.url}/model.ckpt", TENSORS, max_shard_size=500_000, **bucket.given)
    written = [request.path for request in bucket.server.log if request.method in ("PUT", "POST")]
    names = sorted(os.listdir(tmp_path))
    assert [path.rpartition("/")[2] for path in dict.fromkeys(written)] == [*names[1:], "checkpoint"]
    for name in names:
        assert bucket.client.cat_file(f"{bucket.name}/{name}") == (tmp_path / name).read_bytes()


@pytest.mark.parametrize("name", ["w.safetensors", "w.npz"])
def test_a_single_file_is_replaced_only_when_asked_and_whole(bucket, local, name):
    url = f"{bucket.url}/{name}"
    tfless.save(url, weights(1), **bucket.given)
    with pytest.raises(errors.AlreadyExistsError, match="--force"):
        tfless.save(url, TENSORS, **bucket.given)
    assert_same(tfless.load(url, **bucket.given), weights(1))
    tfless.convert(local, url, overwrite=True, **bucket.given)
    flip(local / SHARD, offset_of(local, "kernel"))
    with pytest.raises(errors.ChecksumError):
        tfless.convert(local, url, overwrite=True, **bucket.given)
    assert_same(tfless.load(url, **bucket.given), TENSORS)
    assert (bucket.objects(), bucket.unfinished_uploads()) == ([name], [])


def test_a_checkpoint_is_never_overwritten(bucket, local):
    bucket.upload(local, "run")
    with pytest.raises(errors.AlreadyExistsError, match="cannot rename"):
        tfless.save(f"{bucket.url}/run/model.ckpt", weights(1), overwrite=True, **bucket.given)
    assert_same(tfless.load(f"{bucket.url}/run", **bucket.given), TENSORS)


def test_a_failed_write_leaves_nothing(bucket, local):
    url = f"{bucket.url}/m"
    bucket.server.refuse = lambda method, path: method == "PUT" and path.endswith(".index")
    with pytest.raises(PermissionError):
        tfless.convert(local, url, max_shard_size=500_000, **bucket.given)
    bucket.server.refuse = None
    flip(local / SHARD, offset_of(local, "kernel"))
    with pytest.raises(errors.ChecksumError):
        tfless.convert(local, url, max_shard_size=500_000, **bucket.given)
    assert (bucket.objects(), bucket.unfinished_uploads()) == ([], [])


def test_force_clears_what_an_interrupted_upload_left(bucket):
    bucket.client.pipe_file(f"{bucket.name}/m.data-00001-of-00002", b"half")
    with pytest.raises(errors.AlreadyExistsError, match="--force"):
        tfless.save(f"{bucket.url}/m", TENSORS, **bucket.given)
    tfless.save(f"{bucket.url}/m", TENSORS, overwrite=True, **bucket.given)
    assert bucket.objects() == ["checkpoint", "m.data-00000-of-00001", "m.index"]


def test_a_file_that_appears_during_a_write_is_kept(bucket):
    with (
        pytest.raises(errors.AlreadyExistsError),
        as_location(f"{bucket.url}/f", bucket.server.options).create() as sink,
    ):
        sink.write(b"ours")
        bucket.client.pipe_file(f"{bucket.name}/f", b"theirs")
    assert bucket.client.cat_file(f"{bucket.name}/f") == b"theirs"


def test_what_cannot_be_seen_is_not_written_over(bucket, local):
    bucket.upload(local, "run")
    bucket.server.refuse = lambda method, path: method in ("GET", "HEAD")
    with pytest.raises(PermissionError):
        tfless.save(f"{bucket.url}/run/model.ckpt", weights(1), **bucket.given)
    assert {request.method for request in bucket.server.log} <= {"GET", "HEAD"}


def test_an_empty_data_file_and_a_multipart_one(bucket):
    for name, tensors in {"none": {"e": np.zeros(0)}, "large": {"x": np.arange(1_500_000)}}.items():
        given = {"storage_options": bucket.server.options | {"default_block_size": 5 << 20}}
        tfless.save(f"{bucket.url}/{name}", tensors, **given)
        assert_same(tfless.load(f"{bucket.url}/{name}", **given), tensors)
        assert tfless.verify(f"{bucket.url}/{name}", **given).ok


def test_glob_characters_are_literal(bucket):
    for seed, folder in enumerate(["a1", "a[1]", "a*", "a?"]):
        tfless.save(f"{bucket.url}/{folder}/m", weights(seed, 2), **bucket.given)
    for seed, folder in enumerate(["a1", "a[1]", "a*", "a?"]):
        assert_same(tfless.load(f"{bucket.url}/{folder}", **bucket.given), weights(seed, 2))
    as_location(f"{bucket.url}/a*", bucket.server.options).remove()
    assert {key.partition("/")[0] for key in bucket.objects()} == {"a1", "a[1]", "a?"}


def test_each_call_sees_what_others_have_written_since(bucket, local, tmp_path):
    bucket.upload(local, "run")
    assert tfless.load(f"{bucket.url}/run", **bucket.given)["step"] == 1
    tfless.save(tmp_path / "later/model.ckpt-2", weights(1, 5))
    bucket.upload(tmp_path / "later", "run")
    assert tfless.load(f"{bucket.url}/run", **bucket.given)["step"] == 2


def test_a_file_without_checksums_that_changes_while_open_is_refused(bucket):
    tfless.save(url := f"{bucket.url}/w.safetensors", TENSORS, **bucket.given)
    with tfless.open(url, **bucket.given) as file:
        assert file["step"] == 1
        tfless.save(url, weights(1), overwrite=True, **bucket.given)
        with pytest.raises(errors.DataLossError, match="changed after it was opened"):
            file["embedding"]


def test_two_slashes_and_the_like_are_part_of_a_key(bucket, local, tmp_path):
    tfless.save(tmp_path / "other/model.ckpt", weights(1, 2))
    bucket.upload(tmp_path / "other", "a")
    for folder in ("a/", "a//b", "x::y", "lr?a=1"):
        bucket.upload(local, folder)
        assert_same(tfless.load(f"{bucket.url}/{folder}/model.ckpt", **bucket.given), TENSORS)
    assert_same(tfless.load(f"{bucket.url}/a//b", **bucket.given), TENSORS)
    assert as_location(f"{bucket.url}/a//x", bucket.server.options).parent.children() == [
        "b",
        *sorted(os.listdir(local)),
    ]
    tfless.save(f"{bucket.url}/new//m", TENSORS, **bucket.given)
    assert "new//m.index" in bucket.objects()
    with pytest.raises(errors.AlreadyExistsError):
        tfless.save(f"{bucket.url}/new//m", TENSORS, **bucket.given)


def test_a_version_never_gives_way_to_the_latest(bucket, tmp_path):
    bucket.client.make_bucket_versioned(bucket.name)
    first = {}
    for seed in (0, 1):
        folder = tmp_path / str(seed)
        tfless.save(folder / "model.ckpt", weights(seed, 2 + seed))
        shutil.make_archive(tmp_path / "m", "zip", folder)
        (tmp_path / "m.zip").rename(folder / "m.zip")
        tfless.save(folder / "w.safetensors", weights(seed, 2 + seed))
        for file in folder.iterdir():
            put = bucket.client.call_s3(
                "put_object", Bucket=bucket.name, Key=file.name, Body=file.read_bytes()
            )
            first.setdefault(file.name, f"?versionId={put['VersionId']}")
    single = f"{bucket.url}/w.safetensors{first['w.safetensors']}"
    for url in (single, *(f"{bucket.url}/m.zip{inner}{first['m.zip']}" for inner in ("", "/model.ckpt"))):
        for options in ({}, {"version_aware": False}):
            assert_same(tfless.load(url, storage_options=bucket.server.options | options), weights(0, 2))
    for path in ("", "model.ckpt", "model.ckpt.index"):
        with pytest.raises(tfless.Error, match="belongs to one object"):
            tfless.load(f"{bucket.url}/{path}{first['model.ckpt.index']}", **bucket.given)
    with pytest.raises(errors.InvalidArgumentError, match="without its query"):
        tfless.save(single, TENSORS, overwrite=True, **bucket.given)
    assert as_location(single).canonical() != as_location(f"{bucket.url}/w.safetensors").canonical()


def test_a_cold_cache_is_filled_before_threads_read_it(bucket, tmp_path):
    tensors = {"x": np.arange(3 << 20)}
    tfless.save(f"{bucket.url}/m", tensors, **bucket.given)
    options = {"s3": bucket.server.options, "simplecache": {"cache_storage": str(tmp_path)}}
    bucket.server.log.clear()
    assert_same(tfless.load(f"simplecache::{bucket.url}/m", storage_options=options), tensors)
    assert bucket.server.sent(".data") == tensors["x"].nbytes


def test_reading_needs_no_right_to_list(bucket, local):
    bucket.upload(local, "run")
    there = {f"/{bucket.name}/{key}" for key in bucket.objects()}
    bucket.server.refuse = lambda method, path: path not in there
    for path in ("run", "run/", "run/model.ckpt"):
        assert_same(tfless.load(f"{bucket.url}/{path}", **bucket.given), TENSORS)


def test_failures_are_told_apart_and_keep_secrets(bucket, local):
    def failure(url, **options):
        with pytest.raises(tfless.Error) as caught:
            tfless.load(url, storage_options=bucket.server.options | options)
        assert "dummy-" not in everything_said(caught.value)
        return caught.value

    bucket.upload(local, "run")
    assert "Did you mean 'model.ckpt'" in str(failure(f"{bucket.url}/run/modle.ckpt"))
    assert isinstance(failure("s3://no-such-bucket/run"), FileNotFoundError)
    assert "anon=true" in str(failure(f"{bucket.url}/run", key=None, secret=None))
    assert isinstance(failure(f"{bucket.url}/run", misspelt="dummy-value"), errors.InvalidArgumentError)
    bucket.server.refuse = lambda method, path: True
    assert isinstance(failure(f"{bucket.url}/run"), PermissionError)
    with dead_address() as address, pytest.MonkeyPatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        once = {"retries": {"total_max_attempts": 1}}
        assert isinstance(
            failure(bucket.url, endpoint_url=f"http://{address}", config_kwargs=once), ConnectionError
        )


def test_a_misspelt_bucket_is_not_created(bucket):
    with pytest.raises(FileNotFoundError, match="no such bucket"):
        tfless.save(f"{bucket.url}x/m", TENSORS, **bucket.given)
    assert not bucket.client.exists(f"{bucket.name}x")


def test_a_pickle_carries_its_options(bucket, local):
    bucket.upload(local, "run")
    with tfless.open(f"{bucket.url}/run", **bucket.given) as file:
        assert_same(dict(pickle.loads(pickle.dumps(file))), TENSORS)


def test_the_stats_page_can_be_uploaded(bucket, local, cli):
    for flags, status in (([], 0), ([], 2), (["--force"], 0)):
        assert cli("stats", local, "--html", f"{bucket.url}/s.html", *flags, *bucket.flags).status == status
    assert b"embedding" in bucket.client.cat_file(f"{bucket.name}/s.html")


# Other drivers.


def test_memory_file_and_chained_urls(local, tmp_path):
    name = uuid.uuid4().hex
    for url in (f"memory://{name}.ckpt", f"memory://{name}/a/m", f"memory://{name}.npz"):
        tfless.save(url, TENSORS)
        assert_same(tfless.load(url), TENSORS)
    assert_same(tfless.load(f"memory://{name}/a"), TENSORS)
    cache = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
    assert_same(tfless.load(f"simplecache::memory://{name}/a", storage_options=cache), TENSORS)
    assert_same(tfless.load(local.as_uri()), TENSORS)


def test_a_missing_or_unknown_driver(monkeypatch):
    monkeypatch.setitem(sys.modules, "some_driver", None)
    fsspec.register_implementation("absent", "some_driver.FileSystem", clobber=True)
    with pytest.raises(ImportError, match="pip install some_driver"):
        tfless.open("absent://bucket/m")
    with pytest.raises(errors.InvalidArgumentError, match="misspelt"):
        tfless.open("nosuch://bucket/m")
