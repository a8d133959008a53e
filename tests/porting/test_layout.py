"""Layouts need no framework. tests/conformance/test_porting.py holds them to TensorFlow's outputs."""

import cProfile
import shutil

import numpy as np
import pytest

import tfless
from tfless.cli import main
from tfless.porting import PortError, flat_graph
from tfless.porting.inventory import take_inventory
from tfless.porting.renaming import renamed_layers
from tfless.storage.local import LocalFile

from support import CORPUS, DATA, needs_shared, run_python


def arrays(**shapes):
    random = np.random.default_rng(0)
    return {name.replace("__", "/"): random.normal(size=shape).astype("f4") for name, shape in shapes.items()}


def laid_out(source, layout="torch", **options):
    with tfless.edit(source, layout=layout, **options) as view:
        return tfless.load(view)


def test_names_and_axes():
    source = arrays(
        conv__weights=(3, 2, 4, 5),
        conv__BatchNorm__beta=5,
        conv__BatchNorm__moving_mean=5,
        conv__BatchNorm__moving_variance=5,
        mix__depthwise_weights=(3, 3, 5, 2),
        fc__kernel=(4, 4),
        word_embeddings=(4, 4),
    )
    torch, flax = laid_out(source), laid_out(source, "flax")
    assert torch["conv.weight"][4, 3, 2, 1] == source["conv/weights"][2, 1, 3, 4]
    assert torch["mix.weight"][7, 0, 1, 2] == source["mix/depthwise_weights"][1, 2, 3, 1]
    assert flax["mix.kernel"][1, 2, 0, 7] == source["mix/depthwise_weights"][1, 2, 3, 1]
    np.testing.assert_array_equal(torch["fc.weight"], flax["fc.kernel"].T)
    np.testing.assert_array_equal(torch["word_embeddings.weight"], source["word_embeddings"])
    np.testing.assert_array_equal(flax["word_embeddings.embedding"], source["word_embeddings"])
    assert torch["conv.BatchNorm.weight"].tolist() == [1] * 5
    assert {name for name in flax if "Norm" in name} == {
        f"conv.BatchNorm.{it}" for it in ("bias", "mean", "var")
    }


@pytest.mark.parametrize("layout", ["torch", "flax"])
def test_a_matrix_of_unknown_kind_is_refused_until_the_user_says(layout):
    source = arrays(table__weights=(4, 4))
    with pytest.raises(PortError, match=r"could be dense or embedding.*--kind 'table' dense"):
        laid_out(source, layout)
    (kernel,) = laid_out(source, layout, kinds={"table": "dense"}).values()
    (table,) = laid_out(source, layout, kinds={"table": "embedding"}).values()
    np.testing.assert_array_equal(table, source["table/weights"])
    np.testing.assert_array_equal(kernel, table.T if layout == "torch" else table)


@pytest.mark.parametrize(
    "shapes, words",
    [
        ({"mix__kernel": (3, 3, 8, 1)}, "or depthwise"),
        ({"heads__kernel": (8, 2, 4)}, "dense or conv"),
        ({"gru__kernel": (2, 6), "gru__recurrent_kernel": (2, 6), "gru__bias": 6}, "reset_after=False"),
        ({"a__b__kernel": (2, 2), "a.b__kernel": (2, 2)}, "two weights would be called 'a.b.weight'"),
    ],
)
def test_refusals(shapes, words):
    with pytest.raises(PortError, match=words):
        laid_out(arrays(**shapes))


def test_a_kind_that_the_weights_cannot_have_is_refused():
    with pytest.raises(PortError, match="cannot be lstm"):
        laid_out(arrays(fc__kernel=(3, 3)), kinds={"fc": "lstm"})


def test_a_forget_bias_that_no_graph_records_must_be_given(tmp_path, capsys):
    source = arrays(rnn__lstm_cell__kernel=(5, 8), rnn__lstm_cell__bias=8)
    stored = source["rnn/lstm_cell/bias"][4:6]
    tfless.save(tmp_path / "in", source)
    out = tmp_path / "out.safetensors"
    command = ["convert", str(tmp_path / "in"), str(out), "--layout", "torch", "--force"]
    assert main(command) == 2
    assert "--forget-bias 1" in capsys.readouterr().err and not out.exists()
    assert main([*command, "--forget-bias", "nan"]) == 2
    for added in (1, 0):
        assert main([*command, "--forget-bias", str(added)]) == 0
        np.testing.assert_array_equal(tfless.load(out)["rnn.bias_ih_l0"][2:4], stored + added)


def test_a_dense_layer_beside_a_cell_needs_no_forget_bias():
    assert laid_out(arrays(rnn__dense__kernel=(5, 8), rnn__dense__bias=8))["rnn.dense.weight"].shape == (8, 5)


def test_a_bias_shows_which_way_round_a_kernel_is():
    source = arrays(a__w=(4, 3), a__b=4, b__w=(4, 4), b__b=(4, 1))
    torch = laid_out(source)
    np.testing.assert_array_equal(torch["a.weight"], source["a/w"])
    np.testing.assert_array_equal(torch["b.weight"], source["b/w"])
    source |= arrays(b__b=4)
    with pytest.raises(PortError, match=r"b cannot be laid out.*either way round"):
        laid_out(source)
    source |= arrays(c__w=(4, 2), c__b=2)  # So `a` is the exception, as a sampled softmax is.
    np.testing.assert_array_equal(laid_out(source)["b.weight"], source["b/w"].T)


def test_a_square_kernel_of_tensorflows_own_layers_is_not_in_doubt():
    sampled = arrays(softmax__weights=(9, 4), softmax__biases=9)
    gru = arrays(
        gru__kernel=(12, 6), gru__recurrent_kernel=(2, 6), gru__bias=(2, 6)
    )  # As many biases as rows.
    for other in (sampled, gru):
        source = other | arrays(fc__kernel=(4, 4), fc__bias=4)
        np.testing.assert_array_equal(laid_out(source)["fc.weight"], source["fc/kernel"].T)


def test_a_large_kernel_streams(tmp_path):
    source = arrays(fc__kernel=(1500, 1100))
    tfless.save(tmp_path / "in", source)
    with tfless.edit(tmp_path / "in", layout="torch") as view:
        assert view.is_splittable("fc.weight")
        np.testing.assert_array_equal(view.lazy("fc.weight")[5:9, ::7], source["fc/kernel"].T[5:9, ::7])
    assert (
        main(["convert", str(tmp_path / "in"), str(tmp_path / "out.safetensors"), "--layout", "torch"]) == 0
    )
    np.testing.assert_array_equal(
        tfless.load(tmp_path / "out.safetensors")["fc.weight"], source["fc/kernel"].T
    )


@pytest.mark.parametrize("cast", [None, "float16"])
def test_a_large_kernel_is_not_read_a_row_at_a_time(tmp_path, monkeypatch, cast):
    monkeypatch.setattr("tfless.tensors.chunks.thread_count", lambda _: 2)
    kernel = np.random.default_rng(0).random((1500, 2500), np.float32)
    tfless.save(tmp_path / "in", {"fc/kernel": kernel})
    reads, read_into = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda *args: reads.append(1) or read_into(*args))
    tfless.convert(tmp_path / "in", tmp_path / "out.safetensors", layout="torch", cast=cast)
    assert 0 < len(reads) < 150
    written = tfless.load(tmp_path / "out.safetensors")["fc.weight"]
    np.testing.assert_array_equal(written, kernel.T.astype(cast or "float32"))


@pytest.mark.parametrize("is_on_the_left", [False, True])
@pytest.mark.parametrize("has_transpose", [False, True])
@pytest.mark.parametrize("has_attribute", [False, True])
def test_a_graph_shows_which_way_round_a_kernel_is(tmp_path, is_on_the_left, has_transpose, has_attribute):
    (stored,) = arrays(weights=(3, 3)).values()
    graph = tfless.ops.Graph()
    x, operand = graph.placeholder("float32"), graph.constant(stored, name="fc/weights")
    if has_transpose:
        operand = graph.add("Transpose", operand, [1, 0])
    used = stored if has_transpose == has_attribute else stored.T
    if is_on_the_left:
        graph.add("MatMul", operand, x, transpose_a=has_attribute)
    else:
        graph.add("MatMul", x, operand, transpose_b=has_attribute)
    graph.save(tmp_path / "graph.pb")
    np.testing.assert_array_equal(
        laid_out(tmp_path / "graph.pb")["fc.weight"], used if is_on_the_left else used.T
    )


def test_optimizer_state_is_left_out():
    names = {name.rpartition(".")[2] for name in laid_out(DATA / "checkpoints/keras")}
    assert names == {"weight", "bias", "running_mean", "running_var"}


def test_a_lite_op_with_no_equivalent_is_named():
    with pytest.raises(PortError, match=r"the weights of \w*LSTM"):
        laid_out(DATA / "lite/lstm.tflite")


def test_no_framework_is_imported():
    script = "import sys, tfless; tfless.edit(sys.argv[1], layout='flax'); print(*sys.modules)"
    done = run_python("-c", script, DATA / "checkpoints/keras", check=True)
    assert not {"torch", "jax", "flax"} & set(done.stdout.split())


def test_a_model_is_needed():
    with pytest.raises(TypeError, match=r"port\(source, model\)"):
        tfless.port({}, "model.ckpt")


@needs_shared
def test_the_graph_says_what_the_names_do_not():
    source, result = tfless.load(CORPUS / "gd-frozen-lstm"), laid_out(CORPUS / "gd-frozen-lstm")
    np.testing.assert_array_equal(result["model.w1.weight"], source["model/w1"].T)
    bias = np.split(source["rnn/basic_lstm_cell/bias"], 4)
    np.testing.assert_array_equal(
        result["rnn.bias_ih_l0"], np.concatenate([bias[0], bias[2] + 1, bias[1], bias[3]])
    )


@needs_shared
@pytest.mark.parametrize(
    "path, words",
    [
        ("h5-keras1-lstm/lstm_tf_model.h5", "kept each gate apart"),
        ("h5-keras1-theano-weights/my_nn_weights.h5", "may be flipped"),
    ],
)
def test_keras_1_is_refused_by_name(path, words):
    with pytest.raises(PortError, match=words):
        laid_out(CORPUS.with_name("corpus-keras-lite") / path)


@needs_shared
def test_a_graph_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(flat_graph, "MAX_FOLLOWED_NODES", 10)
    with tfless.open(CORPUS / "v2-packt-lstm") as file, pytest.raises(tfless.Error, match="over 10 nodes"):
        take_inventory(file)


def test_a_rename_rule_for_each_layer_costs_in_step_with_the_layers():
    def calls(count):
        source = tfless.edit({f"fc{n}/kernel": np.ones((2, 2), "f4") for n in range(count)})
        weights = take_inventory(source).weights
        with cProfile.Profile() as profile:
            layers = renamed_layers(weights, {f"fc{n}": f"new{n}" for n in range(count)}, None)
        assert {layer.name for layer in layers} == {f"new{n}" for n in range(count)}
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(800) < 4.5 * calls(200)


@pytest.mark.parametrize("kept", [0, 1, 5000])
def test_a_cut_graph_is_not_passed_over(tmp_path, kept):
    for path in (DATA / "training").glob("named.*"):
        shutil.copy(path, tmp_path)
    meta = tmp_path / "named.meta"
    meta.write_bytes(meta.read_bytes()[:kept])
    with pytest.raises(tfless.Error, match=r"named\.meta.*could be wrong without it"):
        laid_out(tmp_path / "named")


def test_a_damaged_object_graph_is_not_passed_over(tmp_path):
    for path in (DATA / "checkpoints").glob("keras.*"):
        shutil.copy(path, tmp_path)
    data = tmp_path / "keras.data-00000-of-00001"
    data.write_bytes(data.read_bytes().replace(b"hidden", b"hidder"))
    with pytest.raises(tfless.errors.ChecksumError, match="_CHECKPOINTABLE_OBJECT_GRAPH"):
        laid_out(tmp_path / "keras")
