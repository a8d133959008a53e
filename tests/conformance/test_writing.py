"""Copies and shards, loaded by the programs that they are for."""

import numpy as np
import pytest

import tfless
from tfless import errors

from support import ask_judge

PARTITIONED = """
import tensorflow.compat.v1 as tf
values = {"half": [[float(row)] * 4 for row in range(8)], "text": ["a", "bb", "", "d"]}
for name, dtype in (("half", tf.float16), ("text", tf.string)):
    initial = lambda shape, dtype, partition_info: tf.slice(
        tf.constant(values[name], dtype), partition_info.var_offset, shape)
    shape = [8, 4] if name == "half" else [4]
    tf.get_variable(name, shape, dtype, initial, trainable=False, partitioner=tf.fixed_size_partitioner(2))
saver = tf.train.Saver()
with tf.Session() as session:
    if given["save"]:
        session.run(tf.global_variables_initializer())
        saver.save(session, given["path"])
    else:
        saver.restore(session, given["path"])
    answer = [value.tolist() for value in session.run(tf.global_variables())]
"""


def test_a_copy_restores_into_partitioned_variables(tmp_path):
    saved = ask_judge("TF115", PARTITIONED, {"path": f"{tmp_path}/a/model", "save": True})
    tfless.convert(tmp_path / "a", tmp_path / "b/model", max_shard_size=40)
    assert ask_judge("TF115", PARTITIONED, {"path": f"{tmp_path}/b/model", "save": False}) == saved


def test_transformers_and_tfless_read_each_others_shards(tmp_path):
    script = """
        import shutil, torch, tfless
        from transformers import BertConfig, BertModel
        sizes = dict(vocab_size=99, hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
        model = BertModel(BertConfig(intermediate_size=24, **sizes)).eval()
        model.save_pretrained(given + "/theirs", max_shard_size="20KB")
        ours = tfless.load(given + "/theirs", framework="torch")
        assert ours.keys() == model.state_dict().keys()
        assert all(torch.equal(ours[name], value) for name, value in model.state_dict().items())
        tfless.save(given + "/plain.npz", ours)
        tfless.convert(given + "/plain.npz", given + "/ours/model.safetensors", max_shard_size=5000)
        shutil.copy(given + "/theirs/config.json", given + "/ours")
        loaded, report = BertModel.from_pretrained(given + "/ours", output_loading_info=True)
        tokens = torch.arange(10)[None]
        answer = any(report.values()), torch.equal(loaded(tokens)[0], model(tokens)[0])
    """
    assert ask_judge("TORCH", script, str(tmp_path), {"HF_HUB_OFFLINE": "1"}) == (False, True)
    assert (
        len(list(tmp_path.glob("theirs/*.safetensors"))) > 1 < len(list(tmp_path.glob("ours/*.safetensors")))
    )


def test_what_jax_programs_save_is_named(tmp_path):
    script = """
        import flax.serialization, numpy as np, orbax.checkpoint as ocp
        tree = {"params": {"kernel": np.ones((2, 3))}}
        open(given + "/flax_model.msgpack", "wb").write(flax.serialization.to_bytes(tree))
        with ocp.CheckpointManager(given + "/run") as manager:
            manager.save(3, args=ocp.args.StandardSave(tree))
    """
    ask_judge("JAX", script, str(tmp_path))
    for typed, said in (("flax_model.msgpack", "Flax"), ("run", "Orbax"), ("run/3/default", "Orbax")):
        with pytest.raises(errors.UnimplementedError, match=said):
            tfless.open(tmp_path / typed)


PROGRAM = """
import time, jax, jax.numpy as jnp, numpy as np
@jax.jit
def step(x): return jnp.log(x) * jnp.array(given["factors"]) + jnp.array([0.5, 0.25, 0.125]) - 1
@jax.jit
def report(x): return jnp.where(x > 1e9, jnp.nan, x + 1)
x, answer = np.float32([50, 60, 70]), []
for _ in range(given["steps"]):
    for function in (step, report):
        result = np.array(function(x))
        answer.append(result.tolist())
        x = result if function is step else x
        time.sleep(0.02)
"""


def run_dumping(folder, **given):
    flags = {"XLA_FLAGS": f"--xla_dump_to={folder} --xla_dump_hlo_snapshots"}
    return ask_judge("JAX", PROGRAM, given, flags)


def test_a_dump_folder_in_running_order(tmp_path, cli):
    results = run_dumping(tmp_path / "a", factors=[1.0, 2.0, 3.0], steps=12)
    first = next(index for index, result in enumerate(results) if np.isnan(result).any())
    report = cli("stats", tmp_path / "a", "--json").json
    assert [tfless.load(path)["result0"].tobytes() for path in report["snapshots"]] == [
        np.float32(result).tobytes() for result in results
    ]
    assert first > 2 and report["first_with_nans"] == report["snapshots"][first]

    run_dumping(tmp_path / "b", factors=[1.0, 2.0, 4.0], steps=1)
    (other,) = (tmp_path / "b").glob("*step.snapshot*")
    constant, result = tfless.diff(report["snapshots"][0], other).differences
    assert (constant.kind, constant.count, constant.max_abs, result.name) == ("changed", 1, 1, "result0")
