"""Which rule is applied where. tests/conformance/test_repairing.py has real releases run the results."""

import contextlib
import pickle
import random
import shutil

import pytest
from graph import cases
from graph.cases import FAULTS, FLOAT, GRAPHS, C, const, node, parsed

from tfless import errors, graph, ops
from tfless.graph.release.problems import KINDS
from tfless.graph.rewrite.repair_rules import RULES, needs_mending

from support import ROOT

BOOL = "DT_BOOL"


def placeholder(name, dtype, shape):
    dims = "unknown_rank: true" if shape is None else " ".join(f"dim {{ size: {size} }}" for size in shape)
    return node(name, "Placeholder", dtype=f"type: {dtype}", shape=f"shape {{ {dims} }}")


def made(*nodes):
    return parsed(nodes, "versions { producer: 27 }")


def ops_after(message, release):
    return {each.name: each.op for each in graph.repair(message, release).nodes}


def test_only_what_is_needed_is_changed():
    changes = {
        release: graph.repair(GRAPHS / "newest", release).changes for release in ("2.4", "2.9", "2.13")
    }
    replaced = "exact: replaced DisableCopyOnRead with NoOp (1 node)"
    assert list(map(str, changes["2.4"])) == ["exact: deleted VarHandleOp's debug_name (1 node)", replaced]
    assert list(map(str, changes["2.9"])) == [replaced]
    assert changes["2.13"] == graph.repair(GRAPHS / "new-attribute", "2.13").changes == []
    assert [str(change) for change in graph.repair(GRAPHS / "newest", "2.4", loader="python").changes] == [
        replaced
    ]


@pytest.mark.parametrize("is_gradient", [True, False])
def test_a_captured_tensor_goes_only_with_its_gradient(is_gradient):
    def capture(meta):
        objects = meta.object_graph_def
        trace = objects.concrete_functions["slope"]
        trace.canonicalized_input_signature.none_value.SetInParent()
        trace.output_signature.none_value.SetInParent()
        trace.bound_inputs.append(len(objects.nodes))
        objects.nodes.add().captured_tensor.name = "x:0"
        meta.graph_def.library.function.add().signature.name = "slope"
        if is_gradient:
            meta.graph_def.library.registered_gradients.add(
                gradient_func="slope", registered_op_type="Custom"
            )

    model = graph.load(GRAPHS / "tf2").edited(capture)
    assert [problem.repairable for problem in graph.check(model, "2.4")] == [is_gradient]
    if is_gradient:
        repaired = graph.repair(model, "2.4")
        assert [change.exact for change in repaired.changes] == [False]
        assert "slope" not in repaired.meta_graph.object_graph_def.concrete_functions
        assert not repaired.meta_graph.graph_def.library.registered_gradients


def test_the_original_is_left_alone():
    model = graph.load(GRAPHS / "newest")
    before = model.to_message()
    assert graph.check(graph.repair(model, "2.4"), "2.4") == []
    assert model.to_message() == before


def test_every_tag_set_is_repaired_and_files_come_along(tmp_path):
    source = cases.edited_copy("tf1", tmp_path / "model", cases.SURROUNDINGS["collected-nothing"])
    repaired = graph.repair(source)
    assert repaired.tags == ("serve",)
    repaired.save(tmp_path / "copy")
    assert [graph.review(model) for model in graph.load_all(tmp_path / "copy")] == [[], []]
    for name in ("assets/words.txt", "variables/variables.index", "variables/variables.data-00000-of-00001"):
        assert (tmp_path / "copy" / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.parametrize(
    ("condition", "choices", "is_mended"),
    [
        ([2, 2], [2, 2], True),
        ([], [2, 2], True),
        ([2], [2, 2], False),  # Select would pick rows, and not columns.
        ([-1, 2], [-1, 2], False),
        ([], None, False),
    ],
)
def test_select_needs_shapes(condition, choices, is_mended):
    inputs = [placeholder("if", BOOL, condition), *(placeholder(name, "DT_FLOAT", choices) for name in "ab")]
    message = made(*inputs, node("n", "SelectV2", "if", "a", "b", T=FLOAT))
    assert [problem.repairable for problem in graph.check(message, "1.13")] == [is_mended]
    if is_mended:
        assert ops_after(message, "1.13")["n"] == "Select"
    else:
        with pytest.raises(graph.NotRepairableError, match="op SelectV2 is not registered"):
            graph.repair(message, "1.13")


@pytest.mark.parametrize(("left", "is_mended"), [([3, -1, 2], True), ([1, 2, 2], False), ([2, 2], False)])
def test_batch_mat_mul_must_not_broadcast(left, is_mended):
    inputs = placeholder("a", "DT_FLOAT", left), placeholder("b", "DT_FLOAT", [3, 2, 2])
    message = made(*inputs, node("n", "BatchMatMulV2", "a", "b", T=FLOAT))
    assert [problem.repairable for problem in graph.check(message, "1.13")] == [is_mended]


def test_one_rule_can_lead_to_another():
    attrs = {"T": FLOAT, "U": FLOAT, "data_format": 's: "NCHW"', "exponential_avg_factor": "f: 0.5"}
    norm = node("n", "FusedBatchNormV3", "c", *"vvvv", **attrs)
    nodes = [cases.IMAGE, const("v", shape=[1]), norm]
    repaired = graph.repair(made(*nodes, node("mean", "Neg", "n:1", T=FLOAT)), "1.12")
    by_name = {each.name: each for each in repaired.nodes}
    assert (by_name["n"].op, by_name["n/nhwc"].op) == ("Transpose", "FusedBatchNormV2")
    assert by_name["mean"].inputs == ["n/nhwc:1"]
    assert sorted(change.exact for change in repaired.changes) == [False, True, True]
    with pytest.raises(graph.NotRepairableError):
        graph.repair(made(*nodes, node("sixth", "Neg", "n:5", T=FLOAT)), "1.12")


@pytest.mark.parametrize(
    ("device", "is_pinned"),
    [
        ("/device:GPU:0", True),
        ("/job:ps/task:0", True),
        ("/cpu:1", True),
        ("/cpu:0", False),
        ("/job:localhost/replica:0/task:0/device:CPU:0", False),
    ],
)
def test_devices(device, is_pinned):
    message = made(f'{C} device: "{device}"')
    assert [problem.effect for problem in graph.review(message)] == (["needs a device"] if is_pinned else [])
    assert graph.repair(message).nodes[0].device == ("" if is_pinned else device)
    assert graph.repair(message, leave=["device"]).nodes[0].device == device


def test_only_a_moving_average_stops_being_written():
    step = [C, node("gap", "Sub", "c", "c", T=FLOAT), node("step", "Mul", "gap", "c", T=FLOAT)]
    assert ops_after(made(*step, node("n", "AssignSub", "c", "step", T=FLOAT)), None)["n"] == "Sub"
    with pytest.raises(graph.NotRepairableError):
        graph.repair(made(*FAULTS["input-not-ref"]))


def test_an_optimizer_stays_if_a_function_uses_its_slots(tmp_path):
    def capture(meta):
        objects = meta.object_graph_def
        (slot, *_) = [slot for saved in objects.nodes for slot in saved.slot_variables]
        next(iter(objects.concrete_functions.values())).bound_inputs.append(slot.slot_variable_node_id)

    assert [change.exact for change in graph.repair(GRAPHS / "keras2-slots").changes] == [False]
    with pytest.raises(graph.NotRepairableError, match="add_slot"):
        graph.repair(cases.edited_copy("keras2-slots", tmp_path / "trains", capture))


def test_a_refusal_lists_what_remains():
    with pytest.raises(graph.NotRepairableError, match=r"(?s)loads empty.*--loader session") as caught:
        graph.repair(GRAPHS / "mutable-table", "1.15")
    assert [found.problem.kind for found in pickle.loads(pickle.dumps(caught.value)).findings] == ["table"]
    assert graph.repair(GRAPHS / "mutable-table", "1.15", loader="session").changes == []
    with pytest.raises(errors.InvalidArgumentError, match="no kind of problem 'tables'"):
        graph.repair(GRAPHS / "mutable-table", leave=["tables"])
    with pytest.raises(errors.InvalidArgumentError, match="'python' or 'session'"):
        graph.repair(GRAPHS / "mutable-table", loader="serving")


def test_check_foretells_repair(tmp_path):
    outcomes = set()
    for name, path in (cases.made_to_fail(tmp_path) | cases.fixtures()).items():
        if not name.startswith(("fixture/", "graph/top/", "meta/", "tf2/objects/")):
            continue
        models = graph.load_all(path)
        problems = [problem for model in models for problem in graph.review(model, "1.15")]
        assert {problem.kind for problem in problems} <= set(KINDS)
        foretold = all(problem.repairable for problem in problems if needs_mending(problem))
        outcomes.add(foretold)
        with contextlib.nullcontext() if foretold else pytest.raises(graph.NotRepairableError):
            assert graph.repair(models[0], "1.15"), name
    assert outcomes == {True, False}


@pytest.mark.parametrize("base", ["case", "nchw-batch-norm", "keras2-slots", "array-default"])
def test_random_damage_gives_only_our_errors(base, tmp_path):
    target = shutil.copytree(GRAPHS / base, tmp_path / "model") / "saved_model.pb"
    data, rng = target.read_bytes(), random.Random(0)
    for trial in range(10):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(7)
        target.write_bytes(damaged if trial % 5 else data[: rng.randrange(len(data))])
        with contextlib.suppress(errors.Error):
            graph.repair(target, "2.22" if base == "keras2-slots" else "1.15")


@pytest.mark.parametrize(
    ("algorithm", "dtype", "is_mended"),
    [(1, "int32", True), (3, "int64", True), (2, "int32", False), (1, "uint32", False)],
)
def test_a_random_op_gets_its_seed_only_if_it_would_draw_the_same(algorithm, dtype, is_mended):
    built = ops.Graph()
    key, counter = built.add("StatelessRandomGetKeyCounter", built.constant([1, 2], "int32", name="seed"))
    low, high = built.constant(0, dtype), built.constant(9, dtype)
    built.add("StatelessRandomUniformIntV2", [2], key, counter, algorithm, low, high, name="drawn")
    message = built.as_graph_def()
    assert [problem.repairable for problem in graph.check(message, "2.4")] == [is_mended]
    if is_mended:
        (drawn,) = [each for each in graph.repair(message, "2.4").nodes if each.name == "drawn"]
        assert (drawn.op, drawn.inputs[1:]) == ("StatelessRandomUniformInt", ["seed", low.name, high.name])


def test_the_manual_has_every_kind():
    page = (ROOT / "docs/graphs.md").read_text(encoding="utf-8")
    assert [kind for kind in KINDS if f"`{kind}`" not in page] == []
    assert {kind for rule in RULES for kind in rule.kinds} <= set(KINDS)
