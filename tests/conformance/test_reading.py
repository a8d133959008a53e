"""Checkpoints whose tensors are partial, scattered over names or huge; and safetensors' rarer corners."""

import ml_dtypes
import numpy as np
import pytest

import tfless
from tfless import errors

from builders import patch
from samples import same
from support import ask_judge

MODEL = """
import tensorflow.compat.v1 as tf

def build(scope, parts):
    with tf.variable_scope(scope):
        partitioner = tf.fixed_size_partitioner(parts)
        table = tf.get_variable("emb", [24, 4], partitioner=partitioner)
        optimizer = tf.train.AdamOptimizer(0.1)
        step = optimizer.minimize(tf.reduce_sum(tf.square(tf.convert_to_tensor(table))))
    slots = {slot: tf.concat([optimizer.get_slot(part, slot) for part in table], 0) for slot in "mv"}
    return table, step, dict(slots, table=tf.convert_to_tensor(table))
"""
SCOPED = {"model": 2, "outer/a_rather_long_inner_scope": 12, "ab": 12}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scoped")
    script = """
folder, scoped = given
answer = {}
for scope, parts in scoped.items():
    with tf.Graph().as_default(), tf.Session() as session:
        table, step, wanted = build(scope, parts)
        session.run(tf.global_variables_initializer())
        session.run(step)
        answer[scope] = {name: value.tolist() for name, value in session.run(wanted).items()}
        for version in (1, 2):
            prefix = "%s/%d-%d" % (folder, len(scope), version)
            tf.train.Saver(write_version=version).save(session, prefix, write_state=False)
            half = tf.train.Saver(list(table)[: parts // 2], write_version=version)
            half.save(session, prefix + "-half", write_state=False)
"""
    return folder, ask_judge("TF115", MODEL + script, (str(folder), SCOPED))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("scope", SCOPED)
def test_slots_of_a_partitioned_variable_in_a_scope(trained, scope, version):
    folder, values = trained
    with tfless.open(folder / f"{len(scope)}-{version}") as file:
        assert tfless.verify(file).problems == [] and not file.gaps()
        for suffix, slot in (("/Adam", "m"), ("/Adam_1", "v")):
            names = [name for name in file if name.endswith(suffix)]
            assert len(names) == SCOPED[scope]
            assert all(file[name].tolist() == values[scope][slot] for name in names)


def test_tensorflow_restores_a_copy_of_those_slots(trained, tmp_path):
    folder, values = trained
    for scope in SCOPED:
        tfless.convert(folder / f"{len(scope)}-2", tmp_path / str(len(scope)))
    script = """
folder, scoped = given
answer = {}
for scope, parts in scoped.items():
    with tf.Graph().as_default(), tf.Session() as session:
        _, _, wanted = build(scope, parts)
        tf.train.Saver().restore(session, "%s/%d" % (folder, len(scope)))
        answer[scope] = {name: value.tolist() for name, value in session.run(wanted).items()}
"""
    assert ask_judge("TF115", MODEL + script, (str(tmp_path), SCOPED)) == values


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("scope", ["model", "ab"])
def test_a_tensor_that_lacks_slices(trained, scope, version):
    folder, values = trained
    name = f"{scope}/emb"
    with tfless.open(folder / f"{len(scope)}-{version}-half") as file:
        assert file.gaps() == {name: "[12:24, 0:4]"}
        assert file.lazy(name)[:12].tolist() == values[scope]["table"][:12]
        for read in (file.load, lambda: file.lazy(name)[11:13], lambda: tfless.stats(file)):
            with pytest.raises(errors.DataLossError, match=r"emb.*lack \[12:24, 0:4\]"):
                read()
        assert [problem.tensor for problem in tfless.verify(file).problems] == [name]


def test_regions_of_many_strings(tmp_path):
    words = [b"%d" % number * (number % 3 if number % 1000 else 70) for number in range(300_000)]
    expected = np.array(words, object).reshape(3, -1)
    script = """
        import tensorflow as tf
        tf.enable_eager_execution()
        folder, words = given
        data = [tf.reshape(tf.constant(words), [3, -1])]
        tf.raw_ops.SaveSlices(filename=folder + "/v1", tensor_names=["w"], shapes_and_slices=[""], data=data)
        tf.raw_ops.SaveV2(prefix=folder + "/v2", tensor_names=["w"], shape_and_slices=[""], tensors=data)
    """
    ask_judge("TF115", script, (str(tmp_path), words))
    written = (tmp_path / "v2.data-00000-of-00001").read_bytes()
    for version, data_file in (("v1", "v1"), ("v2", "v2.data-00000-of-00001")):
        with tfless.open(tmp_path / version) as file:
            for index in (np.s_[1, 5:9], np.s_[:, ::997], np.s_[2:, -3:], np.s_[...]):
                assert same(file.lazy("w")[index], expected[index])
        tfless.convert(tmp_path / version, tmp_path / f"{version}-copy")
        assert (tmp_path / f"{version}-copy.data-00000-of-00001").read_bytes() == written
        patch(tmp_path / data_file, len(written) - 1, 1)
        with pytest.raises(errors.ChecksumError, match="'w'"):
            tfless.open(tmp_path / version).lazy("w")[0, :2]


def test_float4_and_the_format_with_pytorch(tmp_path):
    codes = np.arange(24, dtype=np.uint8).reshape(4, 6) % 16
    tfless.save(tmp_path / "ours.safetensors", {"w": codes.view(ml_dtypes.float4_e2m1fn), "b": np.ones(2)})
    script = """
        import safetensors.torch, torch
        from transformers.modeling_utils import load_state_dict
        tensors = safetensors.torch.load_file(given + "/ours.safetensors")
        safetensors.torch.save_file(tensors, given + "/theirs.safetensors")
        metadata = safetensors.safe_open(given + "/ours.safetensors", "pt").metadata()
        names = sorted(load_state_dict(given + "/ours.safetensors"))
        answer = str(tensors["w"].dtype), tensors["w"].view(torch.uint8).tolist(), metadata, names
    """
    pairs = (codes[:, 0::2] | codes[:, 1::2] << 4).tolist()
    answer = ask_judge("TORCH", script, str(tmp_path))
    assert answer == ("torch.float4_e2m1fn_x2", pairs, {"format": "pt"}, ["b", "w"])
    assert same(tfless.load(tmp_path / "theirs.safetensors")["w"].view(np.uint8), codes)
    assert tfless.verify(tmp_path / "theirs.safetensors").ok
