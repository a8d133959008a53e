"""Every command takes every way of naming a model, and a wrong path names the right one."""

import pickle
import shutil
import zipfile

import numpy as np
import pytest

import tfless
from tfless import errors, graph

from builders import bundle
from servers import WebServer
from support import DATA, ROOT

TF1 = DATA / "graphs/tf1"
# What is typed, and the checkpoint and graph that it means.
RUN = "run/model.ckpt-20", "run/model.ckpt-20.meta"
MODEL = "hub/variables/variables", "hub/saved_model.pb"
BARE = "bare/", "bare/.meta"
SERVED = "serving/10/variables/variables", "serving/10/saved_model.pb"
SPELLINGS = {
    "run": RUN,
    "run/": RUN,
    "run/.": RUN,
    "run/checkpoint": RUN,
    "run/model.ckpt": RUN,
    "run/model.ckpt-*": RUN,
    "run/model.ckpt-20": RUN,
    "run/model.ckpt-20.index": RUN,
    "run/model.ckpt-20.meta": RUN,
    "run/model.ckpt-20.data-00000-of-00001": RUN,
    "run.zip": tuple(f"run.zip/{path}" for path in RUN),
    "hub": MODEL,
    "hub/saved_model.pb": MODEL,
    "hub/tfhub_module.pb": MODEL,
    "hub/variables": MODEL,
    "hub/variables/": MODEL,
    "hub/variables/variables": MODEL,
    "hub/variables/variables.index": MODEL,
    "bare": BARE,
    "bare/.index": BARE,
    "bare/.meta": BARE,
    "bare/.data-00000-of-00001": BARE,
    "serving": SERVED,
    "serving.zip": tuple(f"serving.zip/{path}" for path in SERVED),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    top = tmp_path_factory.mktemp("spellings")
    meta = graph.load(TF1).meta_graph.SerializeToString()
    for prefix in ("run/model.ckpt-3", "run/model.ckpt-20", "bare/"):
        (top / prefix.partition("/")[0]).mkdir(exist_ok=True)
        for file in (TF1 / "variables").iterdir():
            shutil.copy(file, f"{top}/{prefix}{file.suffix}")
        (top / f"{prefix}.meta").write_bytes(meta)
    (top / "run/checkpoint").write_text('model_checkpoint_path: "model.ckpt-20"\n')
    for folder in ("hub", "serving/9", "serving/10"):
        shutil.copytree(TF1, top / folder)
    (top / "hub/tfhub_module.pb").write_bytes(b"\x08\x03")
    for folder in ("run", "serving"):
        shutil.make_archive(top / folder, "zip", top, folder)
    return top


@pytest.mark.parametrize("typed", SPELLINGS)
def test_every_command_takes_every_spelling(models, typed, cli, monkeypatch):
    monkeypatch.chdir(models)
    checkpoint, graph_file = SPELLINGS[typed]

    def path_in(outcome):
        assert outcome.status != 2, outcome.err
        return outcome.json["path"].replace("\\", "/").replace("/./", "/")

    for command in ("ls", "verify", "stats"):
        assert path_in(cli(command, typed, "--json")) == checkpoint
    for command in (["graph"], ["check"], ["ls", "--constants"]):
        assert path_in(cli(*command, typed, "--json")) == graph_file
    assert cli("diff", typed, TF1).status == cli("convert", typed, "copy", "--dry-run").status == 0
    assert tfless.train.list_variables(typed) == tfless.train.list_variables(TF1)


def test_commands_name_the_source_that_they_chose(models, cli, tmp_path):
    name = next(iter(tfless.open(TF1)))
    for command, *rest in (["show", name], ["stats"], ["diff", TF1], ["convert", tmp_path / "copy"]):
        assert "model.ckpt-20." in cli(command, models / "run", *rest).err
    assert cli("show", models / "run/model.ckpt-20.index", name).err == ""


def test_a_training_script_does_not_resume_from_an_export(tmp_path):
    shutil.copytree(TF1, tmp_path / "export")
    assert list(tfless.open(tmp_path))
    with pytest.raises(ValueError, match="export"):
        tfless.train.load_checkpoint(tmp_path)


def test_the_right_neighbour_is_named(models, tmp_path):
    run = shutil.copytree(models / "run", tmp_path / "run")
    (run / "notes.txt").write_text("learning rate 0.1")
    for wrong in ("notes.txt", "weights"):
        with pytest.raises(tfless.Error, match=r"Beside it(?s:.*)model\.ckpt-20"):
            tfless.open(run / wrong)
    (run / "model.ckpt-3.data-00000-of-00001").rename(run / "model.ckpt-3.data")
    for typed in ("model.ckpt-3.data", "model.ckpt-3"):
        with pytest.raises(tfless.Error, match=r"(?i)rename.*model\.ckpt-3\.data-00000-of-00001"):
            tfless.load(run / typed)
    for lost in ("model.ckpt-3.data", "model.ckpt-3.index"):
        (run / lost).unlink()
    with pytest.raises(FileNotFoundError, match=r"Only model\.ckpt-3\.meta is there"):
        tfless.open(run / "model.ckpt-3")
    with pytest.raises(tfless.Error, match=r"\.index"):
        tfless.open(run / "model.ckpt-3.meta")


def test_a_placeholder_at_the_prefix_is_passed_over(tmp_path):
    prefix = bundle(tmp_path / "model.ckpt", {"a": np.array(5)})
    prefix.touch()
    assert tfless.open(prefix)["a"] == tfless.train.load_variable(prefix, "a") == 5


def test_the_named_file_outranks_an_index_beside_it(tmp_path):
    pytest.importorskip("aiohttp")
    tfless.save(tmp_path / "model.safetensors", {"a": np.array(1)})
    bundle(tmp_path / "model.safetensors", {"a": np.array(2)})
    shutil.copy(DATA / "checkpoints/v1-dtypes", tmp_path / "old")
    assert tfless.open(tmp_path / "model.safetensors")["a"] == 1
    with WebServer(tmp_path) as server:
        server.missing = "page"
        assert list(tfless.open(f"{server.url}/old")) == list(tfless.open(tmp_path / "old"))
        server.fault = lambda _, path: 500 if path.endswith(".index") else None
        assert tfless.open(f"{server.url}/model.safetensors")["a"] == 1


def write_torch_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", "")


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (write_torch_zip, "PyTorch"),
        (lambda path: path.write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, 2)), "PyTorch"),
        (lambda path: path.write_bytes(b"\x81\xa6params\x80"), "Flax msgpack"),
        (lambda path: path.write_bytes(b"\x08\x07\x12\x07pytorch\x1a\x032.1"), "ONNX"),
    ],
)
def test_a_sound_foreign_file_is_never_called_damaged(tmp_path, write, said, cli):
    write(path := tmp_path / "model.ckpt")
    for typed in (path, tmp_path):
        for call in (tfless.open, tfless.verify, graph.load):
            with pytest.raises(errors.UnimplementedError, match=said):
                call(typed)
    assert cli("verify", path).status == 2
    with pytest.raises(errors.DataLossError, match=said):
        tfless.train.load_checkpoint(path)
    with pytest.raises(ValueError, match=said):
        tfless.train.load_checkpoint(tmp_path)


def test_a_format_that_the_command_does_not_take():
    with pytest.raises(errors.UnimplementedError, match="XLA dump"):
        graph.load(DATA / "xla/snapshot.pb")
    with pytest.raises(errors.UnimplementedError, match="Keras"):
        graph.load(ROOT / "tests/data/keras/keras3.keras")
    with pytest.raises(errors.DataLossError, match="Keras"):
        tfless.train.load_checkpoint(DATA / "keras/keras3.keras")


def test_a_folder_of_dumps_is_named_to_graph(tmp_path):
    for name in ("a.pb", "b.pb"):
        shutil.copy(DATA / "xla/snapshot.pb", tmp_path / name)
    with pytest.raises(errors.UnimplementedError, match="XLA dump"):
        graph.load(tmp_path)


def test_a_config_is_not_called_damaged_but_a_saved_error_is(tmp_path):
    for name in ("config.json", "failed.safetensors"):
        (tmp_path / name).write_text('{"error": "none"}')
    tfless.save(tmp_path / "model.npz", {"w": np.ones(1)})
    with pytest.raises(errors.UnimplementedError, match=r"(?s)is JSON.*model\.npz"):
        tfless.open(tmp_path / "config.json")
    with pytest.raises(errors.DataLossError):
        tfless.open(tmp_path / "failed.safetensors")
