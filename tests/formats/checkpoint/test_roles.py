import shutil
import sys

import numpy as np
import pytest

import tfless
from tfless.formats.checkpoint import roles
from tfless.formats.checkpoint.name_roles import roles_from_names
from tfless.proto.schema import message_class

from builders import CHECKPOINTS, copy_fixture
from support import DATA

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
NAMES = {
    "dense/kernel": ((2, 3), "weight"),
    "dense/kernel/Adam": ((2, 3), "optimizer"),
    "dense/kernel/Adam_1": ((2, 3), "optimizer"),
    "dense/kernel/adam_m": ((2, 3), "optimizer"),
    "dense/kernel/Momentum": ((2, 3), "optimizer"),
    "train/dense/kernel/RMSProp_1": ((2, 3), "optimizer"),
    "dense/kernel/Adafactor_1": ((3,), "optimizer"),
    "dense/kernel_slot_vr": ((2,), "optimizer"),
    "training/Adam/dense/kernel/m": ((2, 3), "optimizer"),
    "training/Adam/iter": ((), "optimizer"),
    "beta1_power": ((), "optimizer"),
    "dense/kernel/ExponentialMovingAverage": ((2, 3), "ema"),
    "global_step": ((), "bookkeeping"),
    "norm/moving_mean": ((3,), "weight"),
    "norm/moving_variance": ((3,), "weight"),
    "dense/kernel/AddSign": ((2, 3), "optimizer"),
    "dense/kernel/PowerSign": ((2, 3), "optimizer"),
    "dense/kernel/t_0/Adagrad": ((2, 3), "optimizer"),
    "good_steps": ((), "optimizer"),
    "current_loss_scale": ((), "optimizer"),
    "dense/kernel/generator_ema": ((2, 3), "ema"),
    # Each looks like optimizer state, but lacks the evidence.
    "encoder/Momentum": ((3,), "weight"),
    "dense/kernel/Adagrad": ((5,), "weight"),
    "Adam/embedding": ((3,), "weight"),
    "optimizer/kernel": ((3,), "weight"),
    "memory_slot_v": ((3,), "weight"),
    "dense/kernel_slot_m": ((4, 3), "weight"),
    "dense/kernel_slot_vc": ((2, 3), "weight"),
    "attention/v": ((3,), "weight"),
    "gone/ExponentialMovingAverage": ((3,), "weight"),
    "dense/kernel/x_0/Adagrad": ((2, 3), "weight"),
    "dense/kernel/grad_ema": ((2, 3), "weight"),
    "head/loss_scale": ((), "weight"),
    "flow/beta1_power": ((3,), "weight"),
}


@pytest.mark.parametrize("destination", ["model", "model.safetensors", "model.npz"])
def test_names(tmp_path, destination):
    tfless.save(tmp_path / destination, {name: np.zeros(shape) for name, (shape, _) in NAMES.items()})
    with tfless.open(tmp_path / destination) as file:
        assert {name: file.info(name).role for name in file} == {
            name: role for name, (_, role) in NAMES.items()
        }


def test_tf2_slots():
    with tfless.open(CHECKPOINTS / "objects") as file:
        assert {
            name.removesuffix(VALUE): file.info(name).role
            for name in file
            if file.info(name).role != "weight"
        } == {
            "_CHECKPOINTABLE_OBJECT_GRAPH": "bookkeeping",
            "iterator/.ATTRIBUTES/ITERATOR_STATE": "bookkeeping",
            "net/kernel/.OPTIMIZER_SLOT/optimizer/m": "optimizer",
            "net/kernel/.OPTIMIZER_SLOT/optimizer/v": "optimizer",
            "optimizer/beta1_power": "optimizer",
            "optimizer/beta2_power": "optimizer",
            "save_counter": "bookkeeping",
        }


def test_keras_3_keys_its_weights_under_the_optimizer():
    with tfless.open(CHECKPOINTS / "keras") as file:
        assert f"opt/_trainable_variables/0{VALUE}" in file
        for key, label in file.labels().items():
            expected = (
                "weight"
                if label.variable.startswith("net/")
                else "ema"
                if label.variable.endswith("_average")
                else "optimizer"
            )
            assert file.info(key).role == expected, key
        assert len(file.labels()) == len(file) - 1


def test_without_the_graph_a_tensor_in_doubt_is_a_weight(tmp_path):
    prefix = copy_fixture("keras", tmp_path)
    (tmp_path / "keras.data-00000-of-00001").unlink()
    with tfless.open(prefix) as file:
        assert {file.info(name).role for name in file if name.endswith(VALUE)} == {"weight"}


@pytest.mark.parametrize(
    ("others", "slot_of", "weights"),
    [
        (["table", "temperature"], None, {"iter", "learning_rate", "decay", "table", "temperature"}),
        (["momentum"], None, set()),
        (["momentum", "loss_scale", "base_optimizer"], None, set()),
        (["temperature"], "temperature", {"temperature"}),
    ],
)
def test_a_trainer_with_an_optimizers_attribute_names_keeps_its_weights(tmp_path, others, slot_of, weights):
    names = ["iter", "learning_rate", "decay", *others]
    keys = [f"it/{name}{VALUE}" for name in names]
    holder = {"children": [{"node_id": at, "local_name": name} for at, name in enumerate(names, 2)]}
    if slot_of:
        slot = {"original_variable_node_id": 2 + names.index(slot_of), "slot_variable_node_id": 2 + len(keys)}
        holder["slot_variables"] = [slot | {"slot_name": "m"}]
        keys.append(f"it/{slot_of}/.OPTIMIZER_SLOT/it/m{VALUE}")
    nodes = [{"children": [{"node_id": 1, "local_name": "it"}]}, holder]
    nodes += [{"attributes": [{"name": "VARIABLE_VALUE", "checkpoint_key": key}]} for key in keys]
    graph = message_class("checkpoint", "TrackableObjectGraph")(nodes=nodes).SerializeToString()
    tfless.save(tmp_path / "model", dict.fromkeys(keys, 1.0) | {"_CHECKPOINTABLE_OBJECT_GRAPH": graph})
    with tfless.open(tmp_path / "model") as file:
        assert {key.split("/")[1] for key in file if file.info(key).role == "weight"} == weights


def roles_in(path):
    with tfless.open(path) as file:
        return {name: file.info(name).role for name in file}


def test_the_training_graph_shows_what_the_user_named():
    assert roles_in(DATA / "training/named") == {
        "beta1_power": "optimizer",
        "beta2_power": "optimizer",
        "scale": "weight",
        "scale/ExponentialMovingAverage": "ema",
        "scale/trainer": "optimizer",
        "scale/trainer_1": "optimizer",
        "table": "weight",
        "table/slow": "ema",
        "table/trainer": "optimizer",
        "table/trainer_1": "optimizer",
    }


def test_a_training_graph_past_the_limit_is_not_read(monkeypatch):
    monkeypatch.setattr(roles, "MAX_TRAINING_GRAPH_BYTES", 100)
    assert roles_in(DATA / "training/named")["scale/trainer"] == "weight"


def test_a_cut_or_flipped_training_graph_never_drops_a_weight(tmp_path):
    shutil.copytree(DATA / "training", tmp_path / "run")
    meta = tmp_path / "run/named.meta"
    data = meta.read_bytes()
    for at in range(0, len(data), 397):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]):
            meta.write_bytes(damaged)
            found = roles_in(tmp_path / "run/named")
            assert (found["table"], found["scale"]) == ("weight", "weight")


def steps_taken(work):
    """Lines of Python that it runs: a measure of time that no other process disturbs."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def test_many_optimizers_take_linear_time(tmp_path):
    def steps(count):
        nodes, tensors = [{"children": []}], {}

        def add(parent, name, variable=None):
            nodes[parent]["children"].append({"node_id": len(nodes), "local_name": name})
            nodes.append({"children": []})
            if variable:
                key = f"{len(nodes)}{VALUE}"
                tensors[key] = np.ones(2)
                nodes[-1]["attributes"] = [
                    {"name": "VARIABLE_VALUE", "checkpoint_key": key, "full_name": variable}
                ]
            return len(nodes) - 1

        for number in range(count):
            add(0, f"w{number}", f"w{number}")
            averages = add(add(0, f"optimizer{number}"), "_model_variables_moving_average")
            add(averages, "0", f"average/w{number}")
        graph = message_class("checkpoint", "TrackableObjectGraph")(nodes=nodes).SerializeToString()
        tfless.save(tmp_path / f"m{count}", tensors | {"_CHECKPOINTABLE_OBJECT_GRAPH": graph})
        with tfless.open(tmp_path / f"m{count}") as file:
            taken = steps_taken(lambda: file.roles)
            assert len(file.roles.averages) == count
        return taken

    assert steps(300) < 12 * steps(30)


def test_a_long_slot_name_is_not_looked_up_at_every_slash():
    class Counting(dict):
        hashed = 0

        def __contains__(self, name):
            self.hashed += len(name)
            return super().__contains__(name)

    spec = tfless.edit({"a": np.ones(2)}).spec("a")
    name = "ab/" * 100_000 + "Adam"
    specs = Counting(dict.fromkeys([name, "ab/ab"], spec))
    assert roles_from_names(specs).slots == {name: "ab/ab"}
    assert specs.hashed < 3 * len(name)


@pytest.mark.parametrize(("owner", "role"), [("other", "weight"), ("train_function", "bookkeeping")])
def test_a_total_and_a_count_are_a_metric_only_in_a_compiled_model(tmp_path, owner, role):
    keys = [f"mean/{name}{VALUE}" for name in ("total", "count")]
    nodes = [
        {"children": [{"node_id": 1, "local_name": "mean"}, {"node_id": 4, "local_name": owner}]},
        {"children": [{"node_id": 2, "local_name": "total"}, {"node_id": 3, "local_name": "count"}]},
        *({"attributes": [{"name": "VARIABLE_VALUE", "checkpoint_key": key}]} for key in keys),
        {},
    ]
    graph = message_class("checkpoint", "TrackableObjectGraph")(nodes=nodes).SerializeToString()
    tfless.save(tmp_path / "m", dict.fromkeys([*keys, "w"], 1.0) | {"_CHECKPOINTABLE_OBJECT_GRAPH": graph})
    assert [roles_in(tmp_path / "m")[key] for key in keys] == [role, role]
    notes = " ".join(tfless.edit(tmp_path / "m", drop_optimizer=True).notes())
    assert ("mean/total" in notes) == (role == "weight")
