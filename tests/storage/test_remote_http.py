import io
import os
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

import tfless
from tfless import errors
from tfless.storage.paths import as_location

from servers import WebServer, dead_address
from stored_cases import MODEL, assert_same, everything_said, flip, offset_of, weights
from support import DATA, run_python

pytest.importorskip("fsspec", reason="needs tfless[remote]")
aiohttp_retry = pytest.importorskip("aiohttp_retry", reason="needs tfless[remote]")

TENSORS = weights()
SHARD = "model.ckpt.data-00000-of-00001"
SIGNED = "X-Signature=s3cr3t%2Fsig&Expires=99"


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setattr(aiohttp_retry.ExponentialRetry, "get_timeout", lambda *args, **options: 0)
    tfless.save(tmp_path / "run/model.ckpt", TENSORS)
    with WebServer(tmp_path) as server:
        yield server


@pytest.mark.parametrize("listings", [False, True])
@pytest.mark.parametrize("missing", [404, 403, "page"])
@pytest.mark.parametrize(
    "path", ["run", "run/", "run/checkpoint", "run/model.ckpt", "run/model.ckpt.index", f"run/{SHARD}"]
)
def test_every_spelling_opens_however_the_server_says_no(web, path, missing, listings):
    web.missing, web.listings = missing, listings
    assert_same(tfless.load(f"{web.url}/{path}"), TENSORS)


@pytest.mark.parametrize("missing", [404, 403, "page"])
@pytest.mark.parametrize("name", ["w.safetensors", "w.npz"])
def test_single_files(web, name, missing):
    web.missing = missing
    tfless.save(web.folder / name, TENSORS)
    (web.folder / "download").write_bytes((web.folder / name).read_bytes())
    assert_same(tfless.load(f"{web.url}/{name}"), TENSORS)
    assert_same(tfless.load(f"{web.url}/download"), TENSORS)


@pytest.mark.parametrize(
    "path",
    [
        "graphs/frozen.pb",
        "xla/snapshot.pb",
        "graphs/tf1",
        "checkpoints/v1-dtypes",
        "checkpoints/v1-partitioned-?????-of-00002",
        "checkpoints/v2-partitioned",
    ],
)
def test_other_formats_match_their_local_reading(path):
    with WebServer(DATA) as server:
        assert_same(tfless.load(f"{server.url}/{path}"), tfless.load(DATA / path))


def test_a_listing_finds_a_checkpoint_without_a_state_file(web):
    (web.folder / "run/checkpoint").unlink()
    with pytest.raises(errors.MissingFileError, match="lists no folders"):
        tfless.open(f"{web.url}/run")
    web.listings = True
    assert_same(tfless.load(f"{web.url}/run"), TENSORS)


def test_a_checkpoint_at_the_root_looks_at_no_other_host(web):
    web.folder /= "run"
    assert_same(tfless.load(web.url), TENSORS)
    assert {request.path for request in web.log} == {"/checkpoint", "/model.ckpt.index", f"/{SHARD}"}


@pytest.mark.skipif(os.name == "nt", reason="Windows does not allow these names")
@pytest.mark.parametrize("name", ["a b#c?d%41 é+[1]", "x::y"])
def test_odd_names_from_a_state_file(web, name):
    tfless.save(web.folder / "odd" / name, TENSORS)
    assert_same(tfless.load(f"{web.url}/odd"), TENSORS)
    assert_same(tfless.load(tfless.train.latest_checkpoint(f"{web.url}/odd")), TENSORS)


def test_a_shard_pattern_is_not_a_query():
    place = as_location("http://127.0.0.1/v1/m-?????-of-00002?sig=1")
    assert (place.name, str(place)) == ("m-?????-of-00002", "http://127.0.0.1/v1/m-?????-of-00002")


@pytest.mark.parametrize("path", ["run", "run/", "run/model.ckpt", "run/model.ckpt.index"])
def test_listing_fetches_only_the_index(web, cli, path):
    assert cli("ls", f"{web.url}/{path}", "--json").json["tensors"][1]["shape"] == [3000, 100]
    assert len(web.log) <= 4
    assert not web.sent(".data")


def test_listing_a_saved_model_takes_five_requests(web, cli):
    shutil.copytree(MODEL, web.folder / "model")
    assert (
        cli("ls", f"{web.url}/model", "--json").json["tensors"] == cli("ls", MODEL, "--json").json["tensors"]
    )
    assert len(web.log) <= 5


def test_one_tensor_costs_its_own_bytes(web):
    with tfless.open(f"{web.url}/run") as file:
        np.testing.assert_array_equal(file["kernel"], TENSORS["kernel"])
    assert web.sent(".data") == TENSORS["kernel"].nbytes
    web.log.clear()
    with tfless.open(f"{web.url}/run", verify=False) as file:
        np.testing.assert_array_equal(file.lazy("embedding")[10:20], TENSORS["embedding"][10:20])
    assert web.sent(".data") == 10 * 400 + 1  # And one byte, to learn the file's size.


def test_small_reads_are_merged_and_large_ones_split(web):
    tensors = {f"small/{n}": np.full(8, n) for n in range(5000)} | {"z": np.arange(5 << 20)}
    tfless.save(web.folder / "big/m", tensors)
    assert_same(tfless.load(f"{web.url}/big/m"), tensors)
    sizes = [request.nbytes for request in web.log if ".data" in request.path]
    assert (len(sizes), max(sizes), sum(sizes)) == (12, 4 << 20, 5000 * 64 + (40 << 20) + 1)


def test_many_headers_are_read_ahead(web):
    tensors = {f"t{n}": np.full(100, n) for n in range(2000)}
    np.savez(web.folder / "many.npz", **tensors)
    assert_same(tfless.load(f"{web.url}/many.npz"), tensors)
    assert len(web.log) < 20


@pytest.mark.parametrize("lengths", [True, False])
def test_a_server_that_ignores_range_is_downloaded_from_once(web, lengths):
    web.ranges, web.lengths = False, lengths
    tfless.save(web.folder / "w.safetensors", TENSORS)  # It has no checksum to catch wrong bytes.
    with tfless.open(f"{web.url}/w.safetensors") as file:
        assert_same(dict(file), TENSORS)
        np.testing.assert_array_equal(file.lazy("embedding")[2000:, 3], TENSORS["embedding"][2000:, 3])
    assert sum(request.path == "/w.safetensors" for request in web.log) <= 3


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("fault", ["drop", "cut", "less", "shift", "mislabel", 500, 503, 429])
def test_faults_never_give_wrong_bytes(web, fault, every):
    tfless.save(web.folder / "w.safetensors", TENSORS)
    web.fault = lambda number, path: fault if number % every == 0 else None
    if every == 1 and fault not in ("less", "shift", "mislabel"):
        with pytest.raises(errors.UnavailableError, match="could not be reached, or kept failing"):
            tfless.load(f"{web.url}/w.safetensors")
    else:
        with tfless.open(f"{web.url}/w.safetensors") as file:
            assert_same(dict(file), TENSORS)


def test_a_file_that_changes_while_open_is_refused(web):
    tfless.save(web.folder / "w.safetensors", TENSORS)
    with tfless.open(f"{web.url}/w.safetensors") as file:
        tfless.save(web.folder / "w.safetensors", weights(1), overwrite=True)
        with pytest.raises(errors.DataLossError, match="changed after it was opened"):
            file["embedding"]


def test_damage_is_reported_as_it_is_locally(web, cli):
    flip(web.folder / "run" / SHARD, offset_of(web.folder / "run", "kernel") + 5)
    (problem,) = tfless.verify(f"{web.url}/run").problems
    assert (type(problem), problem.tensor) == (errors.ChecksumError, "kernel")
    os.truncate(web.folder / "run" / SHARD, 1000)
    with pytest.raises(errors.TruncatedError, match="it has 1,000 bytes"):
        tfless.load(f"{web.url}/run", ["step"])
    (web.folder / "run" / SHARD).write_bytes(b"")
    with pytest.raises(errors.TruncatedError, match="it has 0 bytes"):
        tfless.load(f"{web.url}/run")
    (web.folder / "run" / SHARD).unlink()
    with pytest.raises(errors.MissingFileError, match="the data file is missing"):
        tfless.load(f"{web.url}/run")


def test_an_outage_is_not_reported_as_damage(web, cli):
    web.fault = lambda number, path: 503 if ".data" in path else None
    outcome = cli("verify", f"{web.url}/run")
    assert (outcome.status, outcome.out) == (2, "")
    assert "HTTP 503" in outcome.err


def test_a_login_page_is_named(web):
    web.missing = "page"
    with pytest.raises(errors.DataLossError, match="HTML or XML page"):
        tfless.open(f"{web.url}/private/model.ckpt")


OPENERS = [tfless.open, tfless.verify, tfless.graph.load, tfless.train.load_checkpoint]


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("path", ["gone", "gone/", "run/gone.ckpt", "gone.zip/inner"])
def test_missing_forbidden_and_unreachable_differ_and_keep_secrets(web, opener, path):
    def failure(host):
        with pytest.raises(tfless.Error) as caught:
            opener(f"http://me:hunter2@{host}/{path}?{SIGNED}")
        said = everything_said(caught.value)
        assert f"http://{host}/" in said
        assert "hunter2" not in said
        assert "s3cr3t" not in said
        return caught.value

    host = web.url.removeprefix("http://")
    assert isinstance(failure(host), FileNotFoundError)
    web.query = "another"
    assert isinstance(failure(host), PermissionError)
    with dead_address() as address:
        assert isinstance(failure(address), ConnectionError)


def test_a_refusal_is_not_taken_for_no_checkpoint_yet(web):
    assert tfless.train.latest_checkpoint(f"{web.url}/gone") is None
    web.authorization = "Bearer t0ken"
    with pytest.raises(PermissionError, match="HTTP 401"):
        tfless.train.latest_checkpoint(f"{web.url}/run")


@pytest.mark.parametrize(
    "url", ["http://me:hun/ter2@127.0.0.1:0/m", "http:/me:hunter2@127.0.0.1:0/m?sig=hunter2"]
)
def test_a_mangled_url_is_not_echoed(url):
    with pytest.raises(errors.InvalidArgumentError) as caught:
        tfless.open(url)
    assert "ter2" not in everything_said(caught.value)


def test_a_signed_query_reaches_every_file_and_no_output(web, cli, tmp_path):
    web.query = SIGNED
    shutil.copytree(MODEL, web.folder / "model")
    url = f"{web.url}/model?{SIGNED}"
    for command in (["ls"], ["verify"], ["stats"], ["graph"], ["check"], ["diff", MODEL]):
        for flags in ([], ["--json"]):
            outcome = cli(*command, url, *flags)
            assert outcome.status == 0, outcome
            assert "s3cr3t" not in outcome.out + outcome.err
    assert {request.query for request in web.log} == {SIGNED}
    with tfless.open(f"{web.url}/run?{SIGNED}") as file:
        assert "s3cr3t" not in repr(file) + file._repr_html_() + repr(file.location)
        assert_same(dict(pickle.loads(pickle.dumps(file))), TENSORS)
    assert_same(tfless.load(tfless.train.latest_checkpoint(f"{web.url}/run?{SIGNED}")), TENSORS)


def test_files_that_differ_only_in_their_query_are_checked_apart(web, tmp_path):
    shutil.copytree(web.folder / "run", tmp_path / "damaged/run")
    flip(tmp_path / "damaged/run" / SHARD, 2)
    web.versions = {"v=2": tmp_path / "damaged"}
    with pytest.raises(errors.ChecksumError):
        tfless.diff(f"{web.url}/run?v=1", f"{web.url}/run?v=2")


def test_storage_options_reach_every_call(web, tmp_path):
    web.authorization = "Bearer t0ken"
    shutil.copytree(MODEL, web.folder / "model")
    url, given = f"{web.url}/run", {"storage_options": {"headers": {"Authorization": "Bearer t0ken"}}}
    assert tfless.verify(url, **given).ok
    assert tfless.stats(url, **given)["step"].max == 1
    assert tfless.diff(url, url, **given).same
    assert_same(dict(tfless.edit(url, **given)), TENSORS)
    tfless.convert(url, tmp_path / "copy.npz", **given)
    tfless.average([url, f"{web.url}/copy.npz"], tmp_path / "mean.npz", **given)
    assert_same(tfless.load(tmp_path / "copy.npz"), tfless.load(tmp_path / "mean.npz"))
    train = tfless.train
    assert train.load_variable(url, "step", **given) == 1
    assert train.list_variables(url, **given)[0] == ("bias", [7])
    assert train.load_checkpoint(url, **given).has_tensor("bias")
    assert train.NewCheckpointReader(url, **given).has_tensor("bias")
    assert train.latest_checkpoint(url, **given) == f"{url}/model.ckpt"
    assert train.get_checkpoint_state(url, **given).model_checkpoint_path == f"{url}/model.ckpt"
    assert tfless.graph.load(f"{web.url}/model", **given).signatures == tfless.graph.load(MODEL).signatures


def test_storage_options_reach_every_command(web, cli, tmp_path):
    web.authorization, web.listings = "12345", True
    shutil.copytree(MODEL, web.folder / "model")
    url, model = f"{web.url}/run", f"{web.url}/model"
    for command in (
        ["ls", url],
        ["show", url, "bias"],
        ["verify", url],
        ["stats", url],
        ["diff", url, url],
        ["convert", url, tmp_path / "copy.npz"],
        ["convert", model, tmp_path / "copy", "--saved-model"],
        ["average", url, f"{web.url}/copy.npz", "-o", tmp_path / "mean.npz"],
        ["graph", model],
        ["check", model],
        ["inspect-checkpoint", "--file_name", url],
    ):
        assert "HTTP 401" in cli(*command).err
        outcome = cli(*command, "--storage-option", "http.headers.Authorization=12345")
        assert outcome.status == 0, outcome
    assert (tmp_path / "copy/assets/words.txt").read_bytes() == (MODEL / "assets/words.txt").read_bytes()


def test_a_saved_model_is_not_copied_without_a_listing(web, tmp_path):
    shutil.copytree(MODEL, web.folder / "model")
    with pytest.raises(errors.InvalidArgumentError, match="cannot be listed"):
        tfless.convert(f"{web.url}/model", tmp_path / "copy", saved_model=True)
    assert not (tmp_path / "copy").exists()


def test_bad_options_are_explained_without_their_values(web, cli):
    outcome = cli("ls", f"{web.url}/run", "--storage-option", "secret=hunter2")
    assert (outcome.status, "s3.anon=true" in outcome.err, "hunter2" in outcome.err) == (2, True, False)
    outcome = cli("ls", f"{web.url}/run", "--storage-option", "hunter2")
    assert (outcome.status, "KEY=VALUE" in outcome.err, "hunter2" in outcome.err) == (2, True, False)


def test_a_state_file_leads_neither_to_another_server_nor_to_the_disk(web, tmp_path):
    (web.folder / "bait").mkdir()
    with WebServer(tmp_path) as other:
        elsewhere = f"{other.url}/run/model.ckpt"
        for path in (
            elsewhere,
            elsewhere.removeprefix("http:"),
            f"x::{elsewhere}",
            "../" * 9 + elsewhere.removeprefix("http://"),
            (tmp_path / "run/model.ckpt").as_posix(),
        ):
            (web.folder / "bait/checkpoint").write_text(f'model_checkpoint_path: "{path}"')
            for folder in (f"{web.url}/bait", web.folder / "bait")[: 1 + ("127.0.0.1" in path)]:
                with pytest.raises(errors.MissingFileError):
                    tfless.open(folder)
                assert tfless.train.latest_checkpoint(folder) is None
        assert not other.log


def test_writing_is_refused(web):
    with pytest.raises(errors.InvalidArgumentError, match="cannot be written to"):
        tfless.save(f"{web.url}/new.npz", TENSORS)


def test_a_stored_zip_is_read_in_place(web):
    with zipfile.ZipFile(web.folder / "m.zip", "w") as archive:
        for file in (web.folder / "run").iterdir():
            archive.write(file, f"a/b/{file.name}")
    web.query = SIGNED
    for inner in ("", "/a/b/model.ckpt"):
        web.log.clear()
        assert tfless.load(f"{web.url}/m.zip{inner}?{SIGNED}", ["step"]) == {"step": 1}
        assert web.sent() < 200_000


@pytest.mark.parametrize("name", ["m.tar.gz", "1"])
def test_a_compressed_tar_is_fetched_once(web, name):
    tensors = TENSORS | {"noise": np.random.default_rng(0).integers(0, 256, 20 << 20, np.uint8)}
    tfless.save(web.folder / "big/m", tensors)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=0) as archive:
        archive.add(web.folder / "big", "big")
    (web.folder / name).write_bytes(packed.getvalue())
    for tensor, value in tensors.items():
        np.testing.assert_array_equal(tfless.train.load_variable(f"{web.url}/{name}", tensor), value)
    assert web.sent() < 1.05 * packed.tell()


def test_a_missing_extra_gives_the_install_command():
    script = "import sys; sys.modules['fsspec'] = None; from tfless.cli import main; sys.exit(main())"
    with dead_address() as address:
        done = run_python("-c", script, "ls", f"http://{address}/m")
    assert (done.returncode, "pip install 'tfless[remote]'" in done.stderr) == (2, True)


def test_a_local_listing_imports_none_of_this():
    script = "import sys; from tfless.cli import main; main(); print(*sys.modules)"
    loaded = set(run_python("-c", script, "ls", MODEL, check=True).stdout.split())
    assert "tfless.locate" in loaded
    assert not loaded & {
        "fsspec",
        "aiohttp",
        "dask",
        "tarfile",
        "tfless.storage.remote",
        "tfless.storage.archive",
    }
