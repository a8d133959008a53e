import gzip
import io
import lzma
import os
import pickle
import shutil
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest

import tfless
from tfless import errors
from tfless.storage import members
from tfless.storage.scratch import Scratch

from stored_cases import MODEL, assert_same, flip, weights
from support import DATA, run_python

TENSORS = weights(rows=300)
KINDS = ["zip", "stored.zip", "tar", "tar.gz", "tgz", "tar.bz2", "tar.xz"]
LITTER = {"__MACOSX/zoo/._model.ckpt.index": b"\0\5\x16\7", "zoo/.DS_Store": b"x", "._zoo": b"\0\5\x16\7"}


def pack(path, files):
    """`files` maps names to bytes, or in a tar to a (type, target) link."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED * ("stored" not in path.name)) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w:" + {".tar": "", ".tgz": "gz"}.get(path.suffix, path.suffix[1:])) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                (info.type, info.linkname), data = data, b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def contents(folder, to):
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return {to + file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture
def run(tmp_path):
    tfless.save(tmp_path / "run/model.ckpt", TENSORS, max_shard_size=200_000)
    return tmp_path / "run"


@pytest.fixture
def unpacked(monkeypatch):
    """The temporary files that are opened, and how many bytes go to them."""
    files, sizes = [], []
    create, append = tempfile.TemporaryFile, Scratch.append
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **how: files.append(create(**how)) or files[-1])
    monkeypatch.setattr(Scratch, "append", lambda self, data: sizes.append(len(data)) or append(self, data))
    return files, sizes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("folder", ["", "./", "zoo/a/b/"])
def test_a_checkpoint_at_any_depth_beside_litter(tmp_path, run, kind, folder):
    files = contents(run, folder) | LITTER | {f"{folder}._model.ckpt.index": b"\0\5\x16\7", "README": b"hi"}
    path = pack(tmp_path / f"m.{kind}", files)
    assert_same(tfless.load(path), TENSORS)
    assert tfless.verify(path).ok


@pytest.mark.parametrize("kind", ["zip", "tar", "tgz"])
def test_a_saved_model_as_the_hub_ships_it(tmp_path, cli, kind):
    path = pack(tmp_path / f"m.{kind}", contents(MODEL, "./")).rename(tmp_path / "1")
    assert_same(tfless.load(path), tfless.load(MODEL))
    assert_same(tfless.load(path, constants=True), tfless.load(MODEL, constants=True))
    assert_same(tfless.load(path / "variables/variables"), tfless.load(MODEL))
    assert tfless.graph.load(path).signatures == tfless.graph.load(MODEL).signatures
    assert cli("check", path).status == 0
    assert cli("convert", path, tmp_path / "copy", "--saved-model").status == 0
    assert (tmp_path / "copy/assets/words.txt").read_bytes() == (MODEL / "assets/words.txt").read_bytes()


@pytest.mark.parametrize("name", ["v1-dtypes", "v1-partitioned"])
def test_a_v1_checkpoint_is_found_by_its_content(tmp_path, name):
    files = {f"slim/{file.name}": file.read_bytes() for file in (DATA / "checkpoints").glob(f"{name}*")}
    assert_same(tfless.load(pack(tmp_path / "m.tgz", files)), tfless.load(DATA / "checkpoints" / name))


def test_single_files_and_frozen_graphs(tmp_path):
    tfless.save(tmp_path / "w.safetensors", TENSORS)
    path = pack(tmp_path / "m.zip", {"a/w.safetensors": (tmp_path / "w.safetensors").read_bytes()})
    assert_same(tfless.load(path), TENSORS)
    path = pack(tmp_path / "m.tgz", {"a/frozen.pb": (DATA / "graphs/frozen.pb").read_bytes()})
    assert_same(tfless.load(path), tfless.load(DATA / "graphs/frozen.pb"))
    assert tfless.graph.load(path).path == str(path / "a/frozen.pb").replace(f"a{os.sep}", "a/")


def test_a_state_file_speaks_for_its_folder_as_it_does_unpacked(tmp_path, run):
    shutil.copytree(MODEL, run / "saved_model")
    path = pack(tmp_path / "m.tgz", contents(run, "ssd/"))
    assert_same(tfless.load(path), TENSORS)
    assert tfless.graph.load(path).signatures == tfless.graph.load(MODEL).signatures
    assert_same(tfless.load(tfless.train.latest_checkpoint(path)), TENSORS)


@pytest.mark.parametrize("kind", ["zip", "tgz"])
def test_several_candidates_are_listed_and_each_can_be_picked(tmp_path, run, kind):
    for seed in (1, 2):
        tfless.save(tmp_path / f"bare/step-{seed}", weights(seed, 2))
    (tmp_path / "bare/checkpoint").unlink()
    files = contents(run, "z/run/") | contents(MODEL, "z/export/1/") | contents(tmp_path / "bare", "z/")
    path = pack(tmp_path / f"m.{kind}", files)
    with pytest.raises(errors.AmbiguousPathError) as caught:
        tfless.open(path)
    choices = [line.strip() for line in str(caught.value).splitlines()[1:]]
    expected = [weights(1, 2), weights(2, 2), TENSORS, tfless.load(MODEL)]
    for choice, tensors in zip(choices, expected, strict=True):
        assert_same(tfless.load(choice), tensors)
    assert_same(tfless.load(f"{path}/z/export/"), tfless.load(MODEL))
    with pytest.raises(errors.MissingFileError, match="Did you mean 'run'"):
        tfless.open(path / "z/runn")


def test_what_only_looks_like_an_archive(tmp_path, run):
    tfless.save(tmp_path / "w.npz", TENSORS)
    assert_same(tfless.load((tmp_path / "w.npz").rename(tmp_path / "w.zip")), TENSORS)
    assert_same(tfless.load(run.rename(tmp_path / "folder.zip") / "model.ckpt"), TENSORS)
    (tmp_path / "page.tar.gz").write_text("<!DOCTYPE html>")
    with pytest.raises(errors.DataLossError, match="HTML"):
        tfless.open(tmp_path / "page.tar.gz")
    with pytest.raises(errors.UnimplementedError, match="PyTorch"):
        tfless.open(pack(tmp_path / "t.zip", {"t/data.pkl": b"x"}).rename(tmp_path / "t.pt"))
    with pytest.raises(errors.EmptyFolderError, match="It has: 'notes"):
        tfless.open(pack(tmp_path / "notes.zip", {"notes.txt": b"x"}))


def test_a_tar_that_the_browser_decompressed_and_a_zip_with_backslashes(tmp_path, run):
    assert_same(
        tfless.load(pack(tmp_path / "m.tar", contents(run, "")).rename(tmp_path / "m.tar.gz")), TENSORS
    )
    assert_same(tfless.load(pack(tmp_path / "m.zip", contents(run, "a\\b\\"))), TENSORS)


@pytest.mark.parametrize("kind", ["zip", "tgz"])
def test_one_pass_serves_every_tensor_and_closing_frees_the_space(tmp_path, run, unpacked, kind):
    files, sizes = unpacked
    path = pack(tmp_path / f"m.{kind}", stored := contents(run, "a/"))
    total = sum(map(len, stored.values()))
    with tfless.open(path) as file:
        assert_same(dict(file), TENSORS)
        assert_same(dict(pickle.loads(pickle.dumps(file))), TENSORS)
        assert [temporary.closed for temporary in files] == [False]
    assert files[0].closed
    assert total <= sum(sizes) < total + 20_000
    sizes.clear()
    for name, _ in tfless.train.list_variables(path):
        np.testing.assert_array_equal(tfless.train.load_variable(path, name), TENSORS[name])
    assert sum(sizes) < 2 * (total + 20_000)


@pytest.mark.parametrize("kind", ["stored.zip", "tar"])
def test_uncompressed_members_are_read_in_place(tmp_path, run, unpacked, kind):
    path = pack(tmp_path / f"m.{kind}", contents(run, "a/"))
    assert_same(mapped := tfless.load(path, mmap=True), TENSORS)
    assert not mapped["kernel"].flags.owndata
    assert unpacked == ([], [])


def test_a_replaced_archive_is_read_afresh(tmp_path, run):
    path = pack(tmp_path / "m.tgz", contents(run, ""))
    assert tfless.train.load_variable(path, "step") == 1
    tfless.save(run / "model.ckpt", weights(1, 2), overwrite=True)
    os.replace(pack(tmp_path / "new.tgz", contents(run, "")), path)
    assert tfless.train.load_variable(path, "step") == 2


@pytest.mark.parametrize("kind", ["zip", "tgz"])
def test_no_name_writes_or_reads_outside(tmp_path, run, monkeypatch, kind):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    escapes = {"../escaped": b"x", "a/../../escaped": b"x", (tmp_path / "escaped").as_posix(): b"x"}
    path = pack(tmp_path / f"m.{kind}", contents(run, "a/") | escapes)
    before = sorted(tmp_path.rglob("*"))
    assert_same(tfless.load(path), TENSORS)
    assert sorted(tmp_path.rglob("*")) == before
    for outside in ("../run/model.ckpt", (run / "model.ckpt").as_posix()):
        path = pack(tmp_path / f"bait.{kind}", {"checkpoint": f'model_checkpoint_path: "{outside}"'.encode()})
        for opened in (path, path / "checkpoint"):
            with pytest.raises(errors.MissingFileError):
                tfless.open(opened)


def test_links_are_followed_only_within_the_archive(tmp_path, run):
    names = sorted(os.listdir(run))
    blobs = {f"blobs/{number}": (run / name).read_bytes() for number, name in enumerate(names)}
    links = {f"a/{name}": (tarfile.SYMTYPE, f"../blobs/{number}") for number, name in enumerate(names)}
    links |= {"a/checkpoint": (tarfile.LNKTYPE, "blobs/0"), "a/loop": (tarfile.SYMTYPE, "loop")}
    assert_same(tfless.load(pack(tmp_path / "m.tar", blobs | links) / "a"), TENSORS)
    for kind, folder in ((tarfile.SYMTYPE, run), (tarfile.SYMTYPE, "../run"), (tarfile.LNKTYPE, run)):
        with pytest.raises(errors.EmptyFolderError):
            tfless.open(pack(tmp_path / "out.tar", {name: (kind, f"{folder}/{name}") for name in names}))


@pytest.mark.parametrize("kind", ["zip", "tgz"])
def test_expansion_is_limited(tmp_path, run, unpacked, monkeypatch, kind):
    path = pack(tmp_path / f"m.{kind}", {"m.data-00000-of-00001": bytes(20 << 20)})
    monkeypatch.setattr(members, "FREE_EXPANSION_BYTES", 1000)
    with pytest.raises(errors.ResourceExhaustedError, match="expands past the limit"):
        tfless.open(path)
    assert sum(unpacked[1]) <= members.MAX_EXPANSION * path.stat().st_size
    assert_same(tfless.load(pack(tmp_path / f"fine.{kind}", contents(run, ""))), TENSORS)


def tar_header(size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo("m.data-00000-of-00001")
    info.size, info.type = size, kind
    return info.tobuf()


@pytest.mark.parametrize(
    "start",
    [tar_header(2 << 30), tar_header(900 << 20, tarfile.XHDTYPE), tar_header(0), b""],
    ids=["member", "attributes", "padding", "zeros"],
)
def test_a_bomb_is_refused_before_much_is_unpacked(tmp_path, unpacked, start):
    (tmp_path / "m.tgz").write_bytes(gzip.compress(start) + gzip.compress(bytes(1 << 20)) * 2048)
    with pytest.raises(errors.ResourceExhaustedError, match="expands past the limit"):
        tfless.open(tmp_path / "m.tgz")
    assert sum(unpacked[1]) < 20 << 20


def test_a_bomb_of_many_modest_members_is_foreseen(tmp_path, unpacked):
    member = gzip.compress(tar_header(4 << 20) + bytes(4 << 20))
    (tmp_path / "m.tgz").write_bytes(member * 1000)
    with pytest.raises(errors.ResourceExhaustedError, match="expands past the limit"):
        tfless.open(tmp_path / "m.tgz")
    assert sum(unpacked[1]) < 130 << 20


def test_a_bomb_in_xz_is_foreseen_too(tmp_path, unpacked):
    member = lzma.compress(tar_header(16 << 20)) + lzma.compress(bytes(16 << 20), preset=1)
    (tmp_path / "m.tar.xz").write_bytes(member * 200)
    with pytest.raises(errors.ResourceExhaustedError, match="expands past the limit"):
        tfless.open(tmp_path / "m.tar.xz")
    assert sum(unpacked[1]) < 270 << 20


def test_a_tar_from_before_the_ustar_magic(tmp_path):
    tfless.save(tmp_path / "w.safetensors", {"w": np.arange(3)})
    data = bytearray(pack(tmp_path / "m.tar", contents(tmp_path, "")).read_bytes())
    data[257:265], data[148:156] = bytes(8), b" " * 8
    data[148:155] = b"%06o\0" % sum(data[:512])
    (tmp_path / "m.tar").write_bytes(data)
    assert tfless.load(tmp_path / "m.tar")["w"].tolist() == [0, 1, 2]


def test_a_bomb_of_empty_members_is_refused_before_many_are_parsed(tmp_path, monkeypatch):
    parsed, parse = [], tarfile.TarFile.next
    monkeypatch.setattr(tarfile.TarFile, "next", lambda tar: parsed.append(1) or parse(tar))
    (tmp_path / "m.tgz").write_bytes(gzip.compress(tar_header(0) * 1000) * 101)
    with pytest.raises(errors.ResourceExhaustedError, match="limit of 100,000 members"):
        tfless.open(tmp_path / "m.tgz")
    assert len(parsed) < 2000


def test_counting_ahead_passes_an_archive_at_the_limit(tmp_path, run, monkeypatch):
    files = {f"{'long' * 30}/{number}": b"x" * number for number in range(1100)} | contents(run, "a/")
    monkeypatch.setattr("tfless.storage.members.MAX_MEMBERS", len(files))
    assert_same(tfless.load(pack(tmp_path / "m.tgz", files) / "a"), TENSORS)


def test_zeros_before_real_data_are_not_taken_for_a_bomb(tmp_path, run):
    zeros = gzip.compress(tar_header(4 << 20) + bytes(4 << 20)) * 20
    noise = gzip.compress(tar_header(3 << 20) + os.urandom(3 << 20), 1)
    path = pack(tmp_path / "m.tgz", contents(run, "a/"))
    path.write_bytes(zeros + noise + path.read_bytes())
    assert_same(tfless.load(path / "a"), TENSORS)


def test_the_start_of_a_large_download_is_not_taken_for_a_bomb(tmp_path):
    (tmp_path / "m.tgz").write_bytes(gzip.compress(tar_header(2 << 30) + os.urandom(9000))[:-100])
    with pytest.raises(errors.TruncatedError):
        tfless.open(tmp_path / "m.tgz")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("kind", ["zip", "tgz"])
def test_forked_readers_do_not_disturb_each_other(tmp_path, kind):
    tensors = {f"t{number}": np.arange(2000) + number for number in range(30)}
    tfless.save(tmp_path / "run/m", tensors, max_shard_size=32_000)
    script = """if True:
        import os, sys, numpy as np, tfless
        file = tfless.open(sys.argv[1], verify=False)
        file["t0"]  # The other shards of a zip are unpacked after the fork.
        child = os.fork()
        for number in list(range(30))[:: 1 if child else -1] * 50:
            assert (file[f"t{number}"] == np.arange(2000) + number).all()
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]) if child else 0)
    """
    done = run_python("-c", script, pack(tmp_path / f"m.{kind}", contents(tmp_path / "run", "")))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_members_and_names_are_limited(tmp_path, run, monkeypatch, kind):
    deep = contents(run, "d/" * members.MAX_NAME_LENGTH)
    with pytest.raises(errors.EmptyFolderError):
        tfless.open(pack(tmp_path / f"deep.{kind}", deep))
    monkeypatch.setattr(members, "MAX_MEMBERS", 3)
    with pytest.raises(errors.ResourceExhaustedError, match="limit of 3 members"):
        tfless.open(pack(tmp_path / f"m.{kind}", contents(run, "")))


@pytest.mark.parametrize("kind", KINDS)
def test_truncation_and_flipped_bits_are_found(tmp_path, run, kind):
    path = pack(tmp_path / f"m.{kind}", contents(run, "a/"))
    whole = path.read_bytes()
    flip(path, len(whole) // 2)
    with pytest.raises(errors.DataLossError):
        tfless.load(path)
    assert not tfless.verify(path).ok
    for size in (600, len(whole) // 2):
        (cut := tmp_path / f"{size}.{kind}").write_bytes(whole[:size])
        with pytest.raises(errors.DataLossError, match="truncated"):
            tfless.load(cut)


def test_a_damaged_member_is_unpacked_once(tmp_path, unpacked):
    tfless.save(tmp_path / "run/m", {str(n): np.random.default_rng(n).random(20_000) for n in range(20)})
    path = pack(tmp_path / "m.zip", contents(tmp_path / "run", ""))
    flip(path, path.stat().st_size // 2)
    assert len(tfless.verify(path).problems) == 20
    assert 0 < sum(unpacked[1]) < 3_300_000


def test_no_damage_gives_a_traceback(tmp_path):
    tfless.save(tmp_path / "run/m", tensors := {"x": np.arange(5)})
    plain = pack(tmp_path / "m.tar", contents(tmp_path / "run", "a/")).read_bytes()
    zipped = pack(tmp_path / "m.zip", contents(tmp_path / "run", "a/")).read_bytes()
    refused = 0
    for kind, data, step in (("zip", zipped, 1), ("tar", plain[:4096], 11), ("tgz", gzip.compress(plain), 3)):
        for at in range(0, len(data), step):
            (path := tmp_path / f"{at}.{kind}").write_bytes(
                data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :]
            )
            try:
                assert_same(tfless.load(path), tensors)
            except tfless.Error:
                refused += 1
    assert refused > 300


def test_an_archive_is_not_written_to(tmp_path, run):
    path = pack(tmp_path / "m.zip", contents(run, ""))
    before = path.read_bytes()
    with pytest.raises(tfless.Error):
        tfless.save(path / "model.ckpt", TENSORS, overwrite=True)
    assert path.read_bytes() == before
