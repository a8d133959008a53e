"""gcsfs, adlfs and huggingface_hub themselves, against stand-ins for their servers."""

import os

import numpy as np
import pytest

import tfless
from tfless import errors
from tfless.storage.paths import as_location

from store_servers import OFFLINE, AzureServer, GcsServer, HubServer, Reply
from stored_cases import assert_same, everything_said, weights

SERVERS = {"gcsfs": GcsServer, "adlfs": AzureServer, "huggingface_hub": HubServer}
TENSORS = weights(rows=300)
only_hub = pytest.mark.parametrize("store", ["huggingface_hub"], indirect=True)
only_buckets = pytest.mark.parametrize("store", ["gcsfs", "adlfs"], indirect=True)


@pytest.fixture(params=SERVERS)
def store(request, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_", "HF_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    with SERVERS[request.param]() as server:
        here = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": server.url, "STORAGE_EMULATOR_HOST": server.url}
        for name, value in (OFFLINE | here).items():
            monkeypatch.setenv(name, value)
        pytest.importorskip(request.param)
        if isinstance(server, HubServer):  # It reads the variable once, on import.
            monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
            template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
            for module in ("constants", "file_download"):
                name = f"huggingface_hub.{module}.HUGGINGFACE_CO_URL_TEMPLATE"
                monkeypatch.setattr(name, template, raising=False)
        server.given = {"storage_options": server.options}
        yield server


@pytest.fixture
def put(store, tmp_path):
    """Saves under a key, past the driver and its caches."""

    def save(key, tensors):
        folder, _, name = key.rpartition("/")
        local = tmp_path / str(len(os.listdir(tmp_path)))
        tfless.save(local / name, tensors)
        for file in local.iterdir():
            store.objects[f"{folder}/{file.name}" if folder else file.name] = file.read_bytes()
        return f"{store.root}/{key}"

    return save


@pytest.fixture
def no_pauses(store, monkeypatch):
    if isinstance(store, AzureServer):
        policy = "azure.storage.blob._shared.policies_async.ExponentialRetry"
        monkeypatch.setattr(f"{policy}.get_backoff_time", lambda *args: 0)
    elif isinstance(store, GcsServer):
        monkeypatch.setattr("gcsfs.retry.min", lambda *args: 0, raising=False)
    else:
        monkeypatch.setattr("time.sleep", lambda seconds: None)


@pytest.mark.parametrize("path", ["run", "run/", "run/model.ckpt", "run/model.ckpt.index"])
def test_every_spelling(store, put, path):
    put("run/model.ckpt", TENSORS)
    put("run2/other.ckpt", weights(1, 2))
    assert_same(tfless.load(f"{store.root}/{path}", **store.given), TENSORS)


@pytest.mark.parametrize("name", ["model.ckpt", "w.safetensors"])
def test_writing_gives_the_same_bytes(store, tmp_path, name):
    tfless.save(tmp_path / "local" / name, TENSORS)
    tfless.save(f"{store.root}/out/{name}", TENSORS, **store.given)
    assert store.objects == {f"out/{file.name}": file.read_bytes() for file in (tmp_path / "local").iterdir()}
    assert_same(tfless.load(f"{store.root}/out", **store.given), TENSORS)
    with pytest.raises(errors.AlreadyExistsError):
        tfless.save(f"{store.root}/out/{name}", weights(1, 2), **store.given)


def test_a_failed_write_leaves_nothing(store, put):
    url = put("run/model.ckpt", TENSORS)
    shard = "run/model.ckpt.data-00000-of-00001"
    store.objects[shard] = store.objects[shard][:-1] + b"\xff"
    before = dict(store.objects)
    for name in ("copy.ckpt", "copy.npz"):
        with pytest.raises(errors.ChecksumError):
            tfless.convert(url, f"{store.root}/out/{name}", **store.given)
        assert store.objects == before


@only_buckets
def test_a_file_that_appears_during_a_write_is_kept(store):
    with (
        pytest.raises(errors.AlreadyExistsError),
        as_location(f"{store.root}/f", store.options).create() as sink,
    ):
        sink.write(b"ours")
        store.objects["f"] = b"theirs"
    assert store.objects == {"f": b"theirs"}


def test_a_replaced_file_is_seen(store, put):
    url = put("d/w.safetensors", TENSORS)
    with tfless.open(f"{store.root}/d", **store.given) as file:
        assert_same(dict(file), TENSORS)
        put("d/w.safetensors", weights(1, 300))
        with pytest.raises(errors.DataLossError, match="changed after it was opened"):
            file["kernel"]
    put("d/w.safetensors", weights(2, 400))
    assert_same(tfless.load(url, **store.given), weights(2, 400))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [(Reply(403), PermissionError), (Reply(503), ConnectionError), ("drop", ConnectionError)],
    ids=["refusal", "outage", "hang-up"],
)
def test_a_store_that_fails_is_not_called_damage(store, put, no_pauses, reply, expected):
    url = put("run/model.ckpt", TENSORS)
    store.fault = lambda call: ".data-" in call.path and reply
    with pytest.raises(expected) as caught:
        tfless.verify(url, **store.given)
    assert isinstance(caught.value, errors.StorageError)
    assert "dummy-token" not in everything_said(caught.value)


@only_buckets
def test_two_slashes_are_part_of_a_key(store, put):
    put("a/model.ckpt", weights(1, 2))
    put("a//model.ckpt", TENSORS)
    assert_same(tfless.load(f"{store.root}/a//model.ckpt", **store.given), TENSORS)
    assert_same(tfless.load(f"{store.root}/a//", **store.given), weights(1, 2))


@pytest.mark.parametrize("store", ["adlfs"], indirect=True)
@pytest.mark.parametrize("protocol", ["az", "abfss"])
def test_a_misspelt_container_is_not_created(store, protocol):
    with pytest.raises(FileNotFoundError):
        tfless.save(f"{protocol}://contianer/d/w.npz", TENSORS, **store.given)
    assert not [call for call in store.calls if call.method == "PUT" and "restype" in call.query]


@only_hub
def test_reading_tensors_costs_no_api_calls(store, put):
    tensors = {f"t{number}": np.full(10_000, number) for number in range(20)}
    with tfless.open(put("w.safetensors", tensors), **store.given) as file:
        assert store.api_calls() <= 3
        store.calls.clear()
        assert_same(dict(file), tensors)
    assert store.api_calls() == 0


@only_hub
@pytest.mark.parametrize("revision", ["", "@main", "@refs/pr/1", "@refs%2Fpr%2F1"])
def test_a_repository_is_a_folder_and_no_other_is_asked_for(store, put, revision):
    put("w.safetensors", TENSORS)
    assert_same(tfless.load(store.root + revision, **store.given), TENSORS)
    assert all("/owner/model/" in f"{call.path}/" or "/content/" in call.path for call in store.calls)


@only_hub
def test_what_is_missing_or_gated_is_named(store, put):
    url = put("w.safetensors", TENSORS)
    for wrong, cause in {
        "hf://owner/modle": "no repository owner/modle, or it is private",
        "hf://owner/modle/w.safetensors": "no repository owner/modle, or it is private",
        "hf://owner/model@v9/w.safetensors": "no such branch, tag or commit",
        "hf://owner/model/x.safetensors": "Did you mean 'w.safetensors'",
    }.items():
        with pytest.raises(errors.MissingFileError, match=cause):
            tfless.open(wrong, **store.given)
    store.is_gated = True
    with pytest.raises(errors.PermissionDeniedError, match="owner/model is gated"):
        tfless.open(url, **store.given)
