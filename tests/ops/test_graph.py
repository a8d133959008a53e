import pytest

from tfless import errors, graph, ops


def test_each_node_and_constant_has_a_name_of_its_own():
    built = ops.Graph()
    x = built.placeholder("float32", [None], name="AddV2/y")
    total = built.add("AddV2", built.add("AddV2", x, 1.0), 2.0)
    assert total == ops.TensorRef("AddV2_1", "float32")
    assert {node.name: node.input for node in built.nodes} == {
        "AddV2/y": [],
        "AddV2/y_1": [],
        "AddV2": ["AddV2/y", "AddV2/y_1"],
        "AddV2_1/y": [],
        "AddV2_1": ["AddV2", "AddV2_1/y"],
    }


def test_a_bound_call_refuses_to_be_its_own_input():
    add = ops.ApiInfo.from_op("AddV2")
    with pytest.raises(ValueError, match=r"its own input.*ops\.Graph"):
        add.bind(add.bind(1, 2).outputs[0], 3).to_node_def()


def test_defaults_are_left_out_so_that_older_releases_load_it():
    built = ops.Graph()
    built.add("MatMul", [[1.0]], [[2.0]], transpose_a=False, transpose_b=True)
    assert sorted(built.nodes[-1].attr) == ["T", "transpose_b"]
    assert graph.check(built, release="1.15") == []


def test_what_add_returns():
    built = ops.Graph("2.4")
    x = built.constant([1, 2], "int64")
    assert [part.name for part in built.add("Split", 0, x, 1)] == ["Split"]
    assert [part.name for part in built.add("Unique", x)] == ["Unique", "Unique:1"]
    assert built.add("NoOp", after=[x, "Unique:1", "Unique"], device="/device:CPU:0") == "NoOp"
    assert (built.nodes[-1].input, built.nodes[-1].device) == (["^Const", "^Unique"], "/device:CPU:0")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda built: built.add("Neg", ops.TensorRef("elsewhere", "float32")), "no node 'elsewhere'"),
        (lambda built: built.add("NoOp", after=["elsewhere"]), "no node 'elsewhere'"),
        (lambda built: built.add("NoOp", after="x"), "a list"),
        (lambda built: built.add("DisableCopyOnRead"), "not registered"),
        (lambda built: built.constant(1.5, "int32"), "must be int32"),
    ],
)
def test_a_wrong_call_adds_nothing(build, message):
    built = ops.Graph("2.4")
    with pytest.raises(errors.Error, match=message):
        build(built)
    assert len(built.nodes) == 0


@pytest.mark.parametrize("name", ["graph.pb", "graph.pbtxt"])
def test_saving(name, tmp_path):
    built = ops.Graph("2.4")
    built.add("AddV2", built.placeholder("float32"), 1.0)
    built.save(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(b"node {") == name.endswith("txt")
    assert graph.load(tmp_path / name).to_message() == built.as_graph_def()
    with pytest.raises(FileExistsError):
        built.save(tmp_path / name)
