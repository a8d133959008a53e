import contextlib
import random
import shutil

import pytest
from graph import cases, recorded
from graph.cases import FAULTS, FLOAT, GRAPHS, C, node, parsed
from graph.judge import JUDGES

from tfless import errors, graph, ops
from tfless.graph.ports import PortIndex

from support import CORPUS, needs_shared

VERDICTS = recorded.read()

# Where TensorFlow refuses, or accepts, for a reason that the check does not cover. docs/graphs.md lists them.
KNOWN_DIFFERENCES = {
    ("corpus/sm-rust-regression", "python"): "1.15 to 2.1",  # Shape inference.
    ("corpus/mg-tfnet-kmeans/kmeans.meta", "python"): "1.14",  # A KeyError in that release's importer.
    # It never runs the set-up op, so it does not miss the file.
    ("tf1/files/table-without-asset", "python"): "1.12",
    ("tf1/files/table-without-asset", "session"): "1.12",
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return cases.made_to_fail(tmp_path_factory.mktemp("models")) | cases.fixtures() | cases.corpus()


def test_every_model_has_a_verdict(paths):
    for name, path in paths.items():
        for loader in ("python", "session") if path.is_dir() else ("python",):
            assert VERDICTS[name, loader].keys() >= JUDGES.keys()


@pytest.mark.parametrize("name", sorted({name for name, _ in VERDICTS}))
def test_agrees_with_tensorflow(name, paths):
    if name.startswith("corpus/") and not CORPUS.is_dir():
        pytest.skip("the public test files are not in ../shared")
    models = graph.load_all(paths[name])
    for loader in ("python", "session"):
        # A file that is no SavedModel has one loader.
        key = (name, loader) if paths[name].is_dir() else (name, "python")
        differing = recorded.disagreements(models, loader, VERDICTS[key])
        assert ops.release_ranges(differing) == KNOWN_DIFFERENCES.get(key, ""), loader


@pytest.mark.parametrize(
    ("name", "release", "kind", "effect", "words"),
    [
        ("graph/top/new-op", "2.4", "unknown-op", "stops loading", "it is in 2.14 to"),
        ("graph/top/removed-op", "2.13", "unknown-op", "stops loading", "it is in 1.12 to 2.4"),
        ("graph/uncalled/new-op", "2.4", "unknown-op", "fails when run", "Conv"),
        ("tf2/uncalled/custom-op", "2.13", "custom-op", "stops loading", "load_op_library"),
        ("graph/top/new-attr", "2.4", "unknown-attr", "stops loading", "no attribute 'grad_a'"),
        ("graph/top/new-attr", "2.13", "unknown-attr", "ignored", "results may differ"),
        ("graph/top/new-attr-default", "2.4", "default-attr", "stops loading", "deleting it"),
        ("graph/top/new-attr-default", "2.13", "default-attr", "harmless", "holds its default"),
        ("tf1/top/new-attr-default", "2.4", "default-attr", "harmless", "holds its default"),
        ("graph/top/missing-attr", "2.13", "missing-attr", "stops loading", "'padding'"),
        ("graph/top/new-dtype", "2.4", "dtype", "stops loading", "not uint64. Supported in"),
        ("graph/top/new-data-type", "2.13", "dtype", "stops loading", "int4"),
        ("graph/top/bad-string", "2.13", "attr-value", "stops loading", "'CHWN'"),
        ("graph/top/wrong-kind", "2.13", "attr-type", "stops loading", "holds int"),
        ("graph/top/deprecated-op", "2.13", "deprecated-op", "stops loading", "version 7 and later"),
        ("graph/top/input-count", "2.13", "input", "stops loading", "takes 1 input, not 2"),
        ("graph/top/input-not-ref", "2.13", "input", "stops loading", "float32_ref is expected"),
    ],
)
def test_names_the_node_and_the_cause(name, release, kind, effect, words, paths):
    (problem,) = graph.review(paths[name], release)
    function = "inner" if "uncalled" in name else None
    assert (problem.kind, problem.effect, problem.node, problem.function) == (kind, effect, "n", function)
    assert words in str(problem)
    assert graph.check(paths[name], release) == ([problem] if effect == "stops loading" else [])


@pytest.mark.parametrize(
    ("name", "effect", "words"),
    [
        ("tf1/files/no-variables", "stops loading", "variables.index is missing"),
        ("tf2/files/no-shard", "stops loading", "variables.data-00000-of-00001"),
        ("tf1/files/other-shape", "stops loading", "shape (2, 3) in the graph but (4, 2) in the checkpoint"),
        ("tf2/files/other-dtype", "stops loading", "'w' is float64 in the graph but float32"),
        ("tf2/files/no-asset", "fails when run", "'words.txt'"),
        ("tf1/files/table-without-asset", "stops loading", "'words.txt'"),
        ("fixture/keras2-slots", "stops loading", "pip install tf_keras"),
        ("fixture/registered-type", "stops loading", "'example.BoxSpec'"),
    ],
)
def test_problems_of_the_whole_model(name, effect, words, paths):
    (problem,) = graph.review(paths[name])
    assert (problem.effect, problem.node) == (effect, None)
    assert words in problem.message


def test_a_truncated_data_file_is_noticed_on_a_later_check(tmp_path):
    model = graph.load(shutil.copytree(GRAPHS / "tf1", tmp_path / "model"))
    assert graph.check(model) == []
    (tmp_path / "model/variables/variables.data-00000-of-00001").write_bytes(b"1234")
    (problem,) = graph.check(model)
    assert "truncated" in problem.message


def test_each_node_is_listed_with_its_own_values():
    nodes = [C, *(node(f"n{at}", "MatMul", "c", "c", T=FLOAT, grad_a=f"b: {at % 2}") for at in range(4))]
    found = {problem.node: problem.effect for problem in graph.review(parsed(nodes), "2.13")}
    assert found == {"n0": "harmless", "n1": "ignored", "n2": "harmless", "n3": "ignored"}


def test_releases_need_not_be_an_open_range():
    releases = graph.compatible_releases(parsed(FAULTS["removed-op"]))
    assert ops.release_ranges(releases) == "1.12 to 2.4"
    assert graph.nearest_release("2.13.1", releases) == "2.4"
    assert graph.nearest_release("2.4", ["2.3", "2.5"]) == "2.5"
    assert graph.nearest_release("2.4", []) is None
    custom = parsed(FAULTS["custom-op"])
    assert graph.compatible_releases(custom) == []
    assert graph.compatible_releases(custom, with_packages=True) == ops.releases()


def test_a_huge_count_costs_nothing():
    split = node("split", "Unpack", "c", T=FLOAT, num=f"i: {1 << 60}")
    nodes = [C, split, node("n", "AddN", "split:999999", T=FLOAT, N=f"i: {1 << 60}")]
    (problem,) = graph.check(parsed(nodes))
    assert "inputs, not 1." in problem.message
    assert len(list(graph.format_nodes(graph.load(parsed(nodes)).nodes))) == 3


def test_a_long_chain_in_reverse_order_is_no_cycle():
    chain = [node(f"n{at}", "NoOp", f"^n{at + 1}") for at in range(3000)] + [node("n3000", "NoOp")]
    assert graph.check(parsed(chain)) == []


@pytest.mark.parametrize("base", ["tf1", "keras2-slots"])
def test_random_damage_gives_only_our_errors(base, tmp_path):
    target = shutil.copytree(GRAPHS / base, tmp_path / "model") / "saved_model.pb"
    data, rng = target.read_bytes(), random.Random(0)
    for _ in range(40):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(7)
        target.write_bytes(damaged)
        with contextlib.suppress(errors.Error):
            for model in graph.load_all(target):
                graph.findings(model), graph.summarize(model), list(graph.format_nodes(model.nodes))


@needs_shared
def test_the_two_corpus_models_that_need_another_package():
    assert [problem.needs for problem in graph.check(CORPUS / "sm-basic-pitch")] == ["tf_keras"]
    assert [problem.needs for problem in graph.check(CORPUS / "sm-tf-agents-policy")] == [
        "tensorflow_probability"
    ]


@needs_shared
def test_a_hub_modules_variables_are_checked(tmp_path):
    module = shutil.copytree(
        CORPUS / "sm-hub-segmenter", tmp_path / "module", ignore=shutil.ignore_patterns("variables")
    )
    shutil.copytree(GRAPHS / "tf1/variables", module / "variables")
    assert [problem.kind for problem in graph.check(module)].count("variable") == 6


def test_an_input_is_judged_once_for_all_the_releases_that_agree(monkeypatch):
    built = ops.Graph()
    built.add("AddN", [built.placeholder("float32")] * 100)
    asked, type_at = [], PortIndex.type_at
    monkeypatch.setattr(PortIndex, "type_at", lambda *args: asked.append(args) or type_at(*args))
    assert graph.check(built) == []
    assert 100 <= len(asked) < 100 * len(ops.releases()) / 2
