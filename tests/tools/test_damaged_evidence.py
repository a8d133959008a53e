"""A damaged graph, config or state file never changes what a job gives. The tensors still list and copy."""

import shutil

import pytest

import tfless
from tfless import errors
from tfless.proto.wire import Scanner
from tfless.storage.local import LocalFile
from tfless.storage.source import BytesSource

from support import DATA

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 1234\n" % (b"a" * 64)
DAMAGE = {
    "empty": lambda data: b"",
    "cut early": lambda data: data[:7],
    "cut": lambda data: data[: len(data) // 2],
    "pointer": lambda data: POINTER,
}
BY_ROLE = [{"use_ema": True}, {"drop_optimizer": True}, {"replace": {}}, {"transform": {"kernel": abs}}]


def damaged_copy(folder, name, damage, tmp_path):
    copy = shutil.copytree(DATA / folder, tmp_path / "copy")
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    return copy


def assert_refused(source, sound, name, edits):
    assert tfless.diff(source, sound).same
    assert tfless.convert(source, source.parent / "plain.npz").names
    for edit in edits:
        with pytest.raises(errors.DataLossError, match=name):
            tfless.edit(source, **edit)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["config.json", "metadata.json"])
def test_a_keras_folder(tmp_path, name, damage):
    copy = damaged_copy("keras/keras3-folder", name, DAMAGE[damage], tmp_path)
    edits = [*BY_ROLE, {"names": "variable"}, {"layout": "torch"}]
    assert_refused(copy, DATA / "keras/keras3-folder", name, edits)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_training_graph(tmp_path, damage):
    copy = damaged_copy("training", "named.meta", DAMAGE[damage], tmp_path)
    assert_refused(copy / "named", DATA / "training/named", "named.meta", [*BY_ROLE, {"cast": "float16"}])
    with pytest.raises(errors.DataLossError, match=r"named\.meta"):
        tfless.average([DATA / "training/named", copy / "named"], tmp_path / "mean")
    (copy / "named.meta").unlink()
    assert tfless.edit(copy / "named", drop_optimizer=True)


def test_a_training_graph_that_may_not_be_read(monkeypatch):
    read_into = LocalFile.read_into

    def refusing(self, offset, buffer):
        if self.name.endswith(".meta"):
            raise errors.PermissionDeniedError("no.", path=self.name)
        read_into(self, offset, buffer)

    monkeypatch.setattr(LocalFile, "read_into", refusing)
    file = tfless.open(DATA / "training/named")
    assert "weight" in {file.info(name).role for name in file}
    with pytest.raises(errors.PermissionDeniedError, match=r"named\.meta"):
        tfless.edit(DATA / "training/named", drop_optimizer=True)


def test_a_training_graph_in_text_is_not_damaged(tmp_path):
    text = b'meta_info_def {\n}\ngraph_def {\n  node {\n    name: "a"\n    op: "NoOp"\n  }\n}\n'
    copy = damaged_copy("training", "named.meta", lambda _: text, tmp_path)
    assert tfless.edit(copy / "named", drop_optimizer=True)


def test_an_object_graph(tmp_path):
    name = "keras.data-00000-of-00001"
    copy = damaged_copy("checkpoints", name, lambda data: data.replace(b"hidden", b"hidder"), tmp_path)
    assert tfless.convert(copy / "keras", tmp_path / "plain.npz", exclude="moving_mean").names
    for edit in [*BY_ROLE, {"names": "path"}]:
        with pytest.raises(errors.ChecksumError, match="_CHECKPOINTABLE_OBJECT_GRAPH"):
            tfless.edit(copy / "keras", **edit)


def test_keras_metadata_that_ends_after_any_record(tmp_path):
    sound = DATA / "keras/keras2-saved-model"
    data = (sound / "keras_metadata.pb").read_bytes()
    records = list(Scanner(BytesSource(data)).fields())
    layers = [record for record in records if b"_tf_keras_metric" not in data[record.start : record.end]]
    for end in [0, *(record.end for record in layers[:-1])]:
        cut = data[:end]
        copy = damaged_copy(sound, "keras_metadata.pb", lambda _, cut=cut: cut, tmp_path / str(end))
        assert_refused(copy, sound, "keras_metadata.pb", [{"names": "variable"}, {"layout": "torch"}])


def test_keras_metadata_of_a_larger_model_that_was_saved_there_before(tmp_path):
    sound = DATA / "keras/keras2-saved-model"
    record = b"\x10\xff\x7f\x22\x0f_tf_keras_layer\x2a\x02{}"
    copy = damaged_copy(
        sound, "keras_metadata.pb", lambda data: data + b"\n%c" % len(record) + record, tmp_path
    )
    assert_refused(copy, sound, r"keras_metadata\.pb.*delete it", [{"names": "variable"}])
    (copy / "keras_metadata.pb").unlink()
    assert tfless.edit(copy, names="variable")


@pytest.mark.parametrize("state", [b"", b'model_checkpoint_path: "ck', b'model_checkpoint_path: "ckpt-3"'])
def test_a_state_file_that_does_not_tell_where_a_run_ends(tmp_path, state):
    for step in (1, 2, 10):
        tfless.save(tmp_path / f"run/ckpt-{step}", {"w": float(step)})
    (tmp_path / "run/checkpoint").write_bytes(state)
    with pytest.raises(errors.InvalidArgumentError, match=r"(?s)state file.*quoted pattern"):
        tfless.average(tmp_path / "run", tmp_path / "mean.npz", last=2)
    tfless.average(tmp_path / "run/ckpt-*", tmp_path / "mean.npz", last=2)
    assert tfless.load(tmp_path / "mean.npz")["w"] == 6
