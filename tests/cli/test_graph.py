import pytest
from graph.cases import FLOAT, GRAPHS, C, node, parsed, written

from support import run_python


def test_summary(cli):
    status, out, _ = cli("graph", GRAPHS / "tf2")
    assert status == 0
    for expected in (
        "TF2 SavedModel, tags: serve\nWritten by TensorFlow 2.4.4",
        "Signature serving_default (tensorflow/serving/predict)\n"
        "  input   x  float32  [None, 2]  serving_default_x:0\n"
        "  output  y  float32  [None, 3]  StatefulPartitionedCall:0\n",
        "  serve(x: float32[None, 2]) -> {'y': float32[None, 3]}\n",
        "Assets\n  words.txt\n",
        "MatMul 1",
        "reads checkpoints: RestoreV2",
    ):
        assert expected in out


def test_every_tag_set_is_shown_unless_one_is_chosen(cli):
    assert [found["tags"] for found in cli("graph", GRAPHS / "tf1", "--json").json["graphs"]] == [
        ["train"],
        ["serve"],
    ]
    out = cli("graph", GRAPHS / "tf1", "--tags", "serve").out
    assert "tags: train" not in out
    assert "SparseTensor(ids/indices:0, " in out


def test_a_frozen_graph_shows_its_ends(cli):
    out = cli("graph", GRAPHS / "frozen.pb").out
    assert "probably TensorFlow 1.15" in out
    assert "Placeholders\n  x: float32[None, 2]\n\nResults that no node uses\n  y\n" in out


def test_nodes_as_calls(cli, tmp_path):
    nodes = [
        C,
        node("leak", "LeakyRelu", "c", T=FLOAT, alpha="f: 0.1", _hidden="i: 1"),
        node("sum", "AddN", "c", "leak", "^c", T=FLOAT, N="i: 2") + ' device: "/gpu:0"',
        node("odd", "ZeroOut", "sum", mode='s: "\\377"'),
    ]
    assert cli("graph", written(tmp_path / "g.pb", parsed(nodes)), "--nodes").out.splitlines() == [
        "c = Const(dtype=float32, value=[[0.0]])  # float32",
        "leak = LeakyRelu(features=c, alpha=0.1)  # float32",
        "sum = AddN(inputs=[c, leak], after=[c], device='/gpu:0')  # float32",
        "odd = ZeroOut(sum, mode=b'\\xff')",
    ]


def test_filters(cli):
    _, header, call = cli("graph", GRAPHS / "tf2", "--op", "Mat.*").out.splitlines()
    assert header.startswith("def __inference_serve_")
    assert call == "    MatMul = MatMul(a=x, b=MatMul/ReadVariableOp:value:0)  # float32"
    assert cli("graph", GRAPHS / "tf2", "--function", "inference_serve").out.endswith(
        "return Identity:output:0\n"
    )
    assert cli("graph", GRAPHS / "tf2", "--op", "Mat") == (0, "", "tfless: no node matches.\n")
    assert cli("graph", GRAPHS / "tf2", "--name", "(").status == 2
    (report,) = cli("graph", GRAPHS / "frozen.pb", "--name", "^padd", "--json").json["graphs"]
    (found,) = report["nodes"]
    assert found["attrs"]["value"] == {"dtype": "int32", "shape": [5], "value": [1, 2, 2, 2, 2]}


@pytest.mark.parametrize("command", [["graph"], ["graph", "--nodes"], ["check"], ["check", "--tf", "2.4"]])
def test_names_cannot_steer_the_terminal_or_forge_lines(cli, tmp_path, command):
    nodes = [C, node("a\\033[2J\\nforged", "Op\\033[2J\\nforged", "c")]
    out = cli(*command, written(tmp_path / "g.pb", parsed(nodes))).out
    assert "\\x1b[2J\\nforged" in out
    assert "\033" not in out
    assert "\nforged" not in out


def test_a_summary_imports_no_array_library():
    script = (
        "import sys; from tfless.cli import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    )
    modules = run_python("-c", script, "graph", GRAPHS / "tf2").stderr.split()
    assert "tfless.graph" in modules
    assert not {"numpy", "ml_dtypes"} & set(modules)


def test_a_cut_keras_file_is_called_so(cli, tmp_path):
    (tmp_path / "cut.keras").write_bytes((GRAPHS.parent / "keras/keras3.keras").read_bytes()[:5000])
    assert "truncated" in cli("graph", tmp_path / "cut.keras").err
