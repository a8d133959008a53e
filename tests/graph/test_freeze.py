"""What freezing chooses and refuses. tests/conformance/test_freezing.py has TensorFlow run the results."""

import contextlib
import random
import shutil
import tracemalloc

import numpy as np
import pytest
from graph.cases import GRAPHS

import tfless
from tfless import errors, graph, ops
from tfless.graph import model as models
from tfless.proto import writing
from tfless.proto.text import parse_text

from support import CORPUS, DATA, needs_shared

RUN, LOOP, LOOKUP = (DATA / "freezing" / name for name in ("run", "loop", "lookup"))


def constant(frozen, name):
    return next(node for node in frozen.nodes if node.name == name).attrs["value"]


def with_variable(shape=(2,)):
    """A graph with no saver, whose variable is therefore found by name."""
    built = ops.Graph()
    handle = built.add("VarHandleOp", "float32", shape, shared_name="w", name="w")
    return built, handle, built.add("ReadVariableOp", handle, "float32", name="read")


def test_likely_outputs_come_best_first(cli):
    offered = cli("graph", RUN, "--json").json["graphs"][0]["endpoints"]["outputs"]
    assert offered[:3] == ["probabilities", "logits", "classes"]
    assert not [name for name in offered if name.startswith(("gradients", "save", "kernel", "Adam"))]
    assert [output.name for output in graph.likely_outputs(RUN)] == offered


@needs_shared
@pytest.mark.parametrize(
    ("path", "best"),
    [
        ("gd-cloudml-estimator-pbtxt", "dnn/logits/BiasAdd"),
        ("gd-haskell-mnist", "Wx_b/Softmax"),
        ("mg-tfnet-xor", "Sigmoid"),
        ("v2-packt-lstm", "final_layer/softmax/predictions"),
        ("v2-tf2onnx-regression", "pred"),
        ("v2-tflearn-windows/model.tflearn.meta", "FullyConnected_2/Softmax"),
    ],
)
def test_the_likeliest_output_of_public_models(path, best):
    assert graph.likely_outputs(graph.load(CORPUS / path))[0].name == best


@pytest.mark.parametrize(
    ("flattened", "loss"), [("Reshape", "SoftmaxCrossEntropyWithLogits"), ("xent/Reshape", "xent")]
)
def test_the_logits_are_offered_and_not_the_loss_s_flattened_copy(flattened, loss):
    built, _, kernel = with_variable((2, 2))
    logits = built.add("MatMul", built.placeholder("float32", [None, 2], name="x"), kernel, name="layer")
    labels = built.placeholder("float32", [None, 2], name="y")
    flat = built.add("Reshape", logits, [-1, 2], name=flattened)
    built.add("SoftmaxCrossEntropyWithLogits", flat, labels, name=loss)
    assert [output.name for output in graph.likely_outputs(graph.load(built))] == ["layer", loss]


def test_the_command_lists_candidates_and_then_prints_the_names(cli, tmp_path):
    asked = cli("freeze", RUN, tmp_path / "out.pb")
    assert asked.status == 2 and "--outputs" in asked.err and "\n  probabilities (Softmax)" in asked.err
    assert not (tmp_path / "out.pb").exists()
    done = cli("freeze", RUN, tmp_path / "out.pb", "--outputs", "probabilities, classes:0", "--json")
    assert done.json["inputs"] == {"x": "x:0"}
    assert list(done.json["outputs"].values()) == ["probabilities:0", "classes:0"]
    assert "--force" in cli("freeze", RUN, tmp_path / "out.pb", "--outputs", "logits").err
    assert cli("freeze", RUN, tmp_path / "out.pb", "--outputs", "logits", "--force").status == 0


@pytest.mark.parametrize(
    ("path", "options", "step"),
    [
        (RUN, {}, 2),  # Only step 1 has a graph.
        (RUN / "model-1.meta", {}, 1),
        (RUN / "model-1.index", {}, 1),
        (RUN / "model-1.meta", {"checkpoint": RUN / "model-2"}, 2),
    ],
)
def test_the_values_are_those_of_the_step_that_was_meant(path, options, step):
    frozen = graph.freeze(path, ["logits"], **options)
    np.testing.assert_array_equal(constant(frozen, "kernel"), tfless.load(RUN / f"model-{step}")["kernel"])
    assert frozen.checkpoint == str(RUN / f"model-{step}")


def test_a_loaded_run_still_means_its_latest_step():
    loaded = graph.load(RUN)
    for model in (loaded, loaded.edited(lambda meta: None), graph.repair(RUN)):
        assert graph.freeze(model, ["logits"]).checkpoint == str(RUN / "model-2")
    assert graph.freeze(graph.load(RUN / "model-1"), ["logits"]).checkpoint == str(RUN / "model-1")


def test_the_inputs_of_a_graph_that_reads_a_dataset():
    built = ops.Graph()
    types = {"output_types": ["float32"] * 3, "output_shapes": [[2]] * 3}
    iterator = built.add(
        "IteratorFromStringHandleV2", built.placeholder("string", [], name="handle"), **types
    )
    first, _labels, last = built.add("IteratorGetNext", iterator, name="batch", **types)
    built.add("Mul", built.add("Sub", last, first), built.placeholder("float32", [], name="scale"), name="y")
    assert graph.freeze(built, "y").inputs == {"batch": "batch:0", "batch:2": "batch:2", "scale": "scale:0"}


def test_a_meta_file_without_its_checkpoint_takes_no_other_step(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run", ignore=shutil.ignore_patterns("model-1.[di]*"))
    with pytest.raises(FileNotFoundError, match="--checkpoint"):
        graph.freeze(run / "model-1.meta", ["logits"])


def test_a_bare_graph_takes_a_checkpoint():
    bare = graph.load(RUN).meta_graph.graph_def
    with pytest.raises(FileNotFoundError, match="does not say which checkpoint"):
        graph.freeze(bare, "logits")
    frozen = graph.freeze(bare, "logits", checkpoint=tfless.edit(RUN, transform={"bias": np.negative}))
    np.testing.assert_array_equal(constant(frozen, "bias"), -tfless.load(RUN)["bias"])


def test_outputs_may_be_keys_of_the_signature_or_nodes_inside_a_call():
    assert graph.freeze(LOOP, ["y"]).outputs == {"y": "StatefulPartitionedCall:1"}
    inner = next(node.name for node in graph.freeze(LOOP).nodes if node.op == "While")
    frozen = graph.freeze(LOOP, [f"{inner}:3"])
    assert frozen.nodes[len(frozen.meta_graph.graph_def.node) - 1].name == inner


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["probabilites"]}, "Did you mean 'probabilities'"),
        ({"outputs": ["logits:1"]}, "not among the 1 outputs"),
        ({"outputs": []}, "at least one"),
        ({"outputs": [3]}, "a list of names"),
        ({"signature": "predict"}, "no signature 'predict'"),
        ({"outputs": ["Adam"]}, r"ApplyAdam\), which changes the variable"),
        ({"outputs": "logits", "checkpoint": {"kernel": np.ones((4, 3), "f4")}}, "'bias'.*not found"),
        (
            {"outputs": "kernel", "checkpoint": {"kernel": np.ones((3, 4), "f4")}},
            r"takes float32 of shape \(4, 3",
        ),
        ({"outputs": "kernel", "checkpoint": {"kernel": np.ones((4, 3), "f8")}}, "it is float64"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(errors.Error, match=message):
        graph.freeze(RUN, **options)


def test_a_variable_that_the_saver_leaves_out_is_never_found_by_name():
    def forget_bias(meta):
        nodes = {node.name: node for node in meta.graph_def.node}
        restore = nodes["save/restore_all"]
        restore.input[:] = [name for name in restore.input if nodes[name[1:]].input[0] != "bias"]

    with pytest.raises(
        errors.InvalidArgumentError, match=r"'bias', which the graph's saver does not restore"
    ):
        graph.freeze(graph.load(RUN).edited(forget_bias), ["logits"])


def test_a_seed_that_reaches_an_output_is_a_write_like_any_other():
    built = ops.Graph()
    seed = built.add("VarHandleOp", "int64", [2], name="seed")
    read = built.add("ReadVariableOp", seed, "int64")
    write = built.add("AssignVariableOp", seed, built.add("AddV2", read, [0, 1]))
    built.add("Identity", 1.0, after=[write], name="steady")
    built.add("StatelessRandomUniform", [3], read, after=[write], name="random")
    assert graph.freeze(built, "steady").variables == []
    with pytest.raises(errors.InvalidArgumentError, match="changes the variable 'seed'"):
        graph.freeze(built, "random")


def test_assets_get_their_full_path_or_are_refused(tmp_path, monkeypatch):
    model = shutil.copytree(LOOKUP, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    frozen = graph.freeze("model")
    assert (frozen.set_up, frozen.asset_paths) == ("NoOp", [str(model / "assets/words.txt")])
    with pytest.raises(errors.InvalidArgumentError, match="unpack it"):
        graph.freeze(shutil.make_archive("packed", "zip", model))
    (model / "assets/words.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"words\.txt"):
        graph.freeze("model")


def test_a_set_up_op_that_the_outputs_do_not_need_is_dropped():
    frozen = graph.freeze(LOOKUP, ["Variable"])
    assert (frozen.set_up, frozen.asset_paths, [node.op for node in frozen.nodes]) == (None, [], ["Const"])


def test_a_sparse_input_is_its_tensors():
    assert list(graph.freeze(GRAPHS / "tf1").inputs) == ["ids/0", "ids/1", "ids/2", "x"]


def test_plain_keeps_what_an_assertion_needs():
    built, _, read = with_variable()
    x = built.add("Identity", built.placeholder("float32", name="x"), after=[read])
    check = built.add("Assert", built.add("All", built.add("Greater", x, 0.0), 0), [x])
    built.add("Mul", built.add("Identity", x, after=[check], name="checked"), read, name="y")
    frozen = graph.freeze(built, "y", checkpoint={"w": np.ones(2, "f4")}, plain=True)
    inputs = {node.name: node.inputs for node in frozen.nodes}
    assert (inputs["y"], inputs["checked"], inputs["Assert"]) == (
        ["checked", "w"],
        ["x", "^Assert"],
        ["All", "x"],
    )


def test_large_weights_stream_and_are_checked(tmp_path, monkeypatch):
    values = np.arange(12 << 20, dtype=np.float32).reshape(3, -1)
    tfless.save(tmp_path / "ckpt", {"w": values})
    built, _, _ = with_variable(values.shape)
    tracemalloc.start()
    graph.freeze(built, "read", checkpoint=tmp_path / "ckpt").save(tmp_path / "out.pb")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    assert np.array_equal(tfless.load(tmp_path / "out.pb")["w"], values)

    with open(tmp_path / "ckpt.data-00000-of-00001", "r+b") as file:
        file.write(b"\1")
    with pytest.raises(errors.ChecksumError):
        graph.freeze(built, "read", checkpoint=tmp_path / "ckpt").save(tmp_path / "damaged.pb")
    assert not list(tmp_path.glob("damaged*"))
    monkeypatch.setattr(writing, "MAX_PROTO_BYTES", values.nbytes)
    with pytest.raises(errors.ResourceExhaustedError, match="2 GiB"):
        graph.freeze(built, "read", checkpoint=tmp_path / "ckpt")


def test_streamed_and_held_weights_are_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "IN_MEMORY_BYTES", 0)
    built, _, _ = with_variable([500])
    built.add("Mul", ops.TensorRef("read", "float32"), np.arange(500, dtype="f4"), name="y")
    built.save(tmp_path / "graph.pb")
    frozen = graph.freeze(tmp_path / "graph.pb", "y", checkpoint={"w": np.ones(500, "f4")})
    frozen.save(tmp_path / "out.pbtxt")
    assert [int(it.sum()) for it in tfless.load(tmp_path / "out.pbtxt").values()] == [500, 124750]
    assert constant(frozen, "w").sum() == 500


@pytest.mark.parametrize(("calls", "depth", "message"), [(2, 40, "more nodes"), (1, 70, "nest deeper")])
def test_calls_past_a_limit_are_refused(calls, depth, message):
    functions = ""
    for level in range(depth):
        nodes = "".join(f'node_def {{ name: "n{at}" op: "f{level + 1}" }}' for at in range(calls))
        functions += f'function {{ signature {{ name: "f{level}" }} {nodes} }}'
    message_text = f'node {{ name: "call" op: "f0" }} library {{ {functions} }}'.encode()
    with pytest.raises(errors.ResourceExhaustedError, match=message):
        graph.freeze(parse_text("graph", "GraphDef", message_text), "call")


@pytest.mark.parametrize("path", [LOOP, LOOKUP])
def test_random_damage_gives_only_our_errors(path):
    data, values, rng = (path / "saved_model.pb").read_bytes(), tfless.load(path), random.Random(0)
    for _ in range(50):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(7)
        with contextlib.suppress(errors.Error):
            graph.freeze(damaged, checkpoint=values, plain=True).to_message()
