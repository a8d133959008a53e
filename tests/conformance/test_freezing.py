"""TensorFlow trains and saves models; tfless freezes them; TensorFlow and OpenCV run the results."""

import numpy as np
import pytest

from tfless import errors, graph
from tfless.graph import model as models
from tfless.graph.references import control_inputs

from support import CORPUS, ROOT, ask_judge, needs_shared

MODELS = (ROOT / "tests/graph/freezing_models.py").read_text()
JUDGE = (ROOT / "tests/graph/freezing_judge.py").read_text()
EXACT = {"TF_ENABLE_ONEDNN_OPTS": "0"}  # oneDNN treats constant weights differently.
MAKERS = {"TF115": ["tf1"], "TF24": ["tf2"], "TF213": ["tf2"], "TF": ["tf2", "keras"]}
TRANSFORMER = "TF/keras2-transformer/export"
VARIABLE_OPS = {"VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather", "StatefulPartitionedCall"}

# A tf.train.Example whose feature "x" is 1.0.
EXAMPLE = bytes.fromhex("0a0f0a0d0a01781208 12060a040000803f")
# Public models that run with no custom op or data file, and the inputs that cannot be just anything.
PUBLIC = {
    "sm-2016-v1-variables": None,
    "sm-basic-pitch": None,
    "sm-debuginfo": None,
    "sm-distributed-int32": None,
    "sm-half-plus-two-pbtxt": None,
    "sm-hub-mini": None,
    "sm-java-python-model": None,
    "sm-litert-control-flow": None,
    "sm-rust-regression": None,
    "sm-serving-mlmd": None,
    "sm-tf-agents-policy": None,
    "sm-tfjs-multi-signature": None,
    "sm-tfx-transform": None,
    "v2-cloudml-two-shards/model.ckpt-1000.meta": None,
    "v2-deepmind-glassy/t044_s09.ckpt.meta": None,
    "v2-packt-lstm/model.ckpt.meta": {"dropout_keep_prob:0": 1.0},
    "v2-profiler-ckpt/ckpt.meta": None,
    "v2-session-bundle/export.meta": None,
    "v2-tf2onnx-regression/model.meta": None,
    "v2-tflearn-windows/model.tflearn.meta": None,
}


def frozen_case(path, target, signature=None, given=None):
    """Freeze a model both ways. A .meta's output is the likeliest, as a user would choose."""
    model = graph.load(path)
    outputs = None if model.signatures else [graph.likely_outputs(model)[0].name]
    case = {
        "path": model.path if outputs else str(path),
        "tags": list(model.tags),
        "given": dict(given or {}),
    }
    for form in ("frozen", "plain"):
        with pytest.MonkeyPatch.context() as patch:  # One streams its weights, and the other holds them.
            patch.setattr(models, "IN_MEMORY_BYTES", 0 if form == "frozen" else 1 << 30)
            frozen = graph.freeze(path, outputs, signature=signature, plain=form == "plain")
        case[form] = f"{target}-{form}.pb"
        frozen.save(case[form])
    for key, name in frozen.inputs.items():
        if name == "tf_example:0":
            case["given"][name] = [EXAMPLE]
        elif key.endswith(("/0", "/2")):  # A sparse input's indices and shape.
            case["given"][name] = [[0, 0], [1, 0]] if key.endswith("0") else [2, 1]
    inputs = [name for name in frozen.inputs.values() if name != "training:0"]
    outputs = list(frozen.outputs.values())
    return case | {
        "signature": frozen.signature,
        "inputs": inputs,
        "outputs": outputs,
        "set_up": frozen.set_up,
    }


class Trials:
    """Each judge's models and results, made when they are first wanted."""

    def __init__(self, root):
        self.root = root
        self._cases, self._results = {}, {}

    def cases(self, judge):
        if judge not in self._cases:
            folder = self.root / judge
            calls = "".join(f"\nmake_{maker}(given)" for maker in MAKERS[judge])
            ask_judge(judge, MODELS + calls, str(folder), EXACT)
            paths = [*folder.glob("*/export"), *folder.glob("*/run")]
            self._cases[judge] = {
                f"{judge}/{path.parent.name}/{path.name}": frozen_case(path, path)
                for path in sorted(paths)
                if not path.parent.name.startswith("refused")
            }
            if judge == "TF" and CORPUS.is_dir():
                self._cases[judge] |= self._public_cases()
        return self._cases[judge]

    def results(self, judge):
        if judge not in self._results:
            own = self.cases(judge)
            # The newest runs the oldest's graphs, and the others run the newest's.
            others = self.cases("TF115" if judge == "TF" else "TF")
            others = {name: case for name, case in others.items() if not name.startswith("public")}
            if judge == "TF115":
                repaired = str(self.root / "repaired.pb")
                graph.repair(others[TRANSFORMER]["frozen"], "1.15").save(repaired)
                others["repaired"] = others[TRANSFORMER] | {"frozen": repaired}
            script = JUDGE + "\nanswer = run_all(*given)"
            if judge == "TF":
                script += "\nfor name in filter(lambda name: '-cnn/' in name, given[0]):"
                script += "\n    answer[name]['opencv'] = attempt(run_opencv, given[0][name])"
            self._results[judge] = ask_judge(judge, script, (own, others), EXACT)
        return self._results[judge]

    def _public_cases(self):
        cases = {}
        for name, given in PUBLIC.items():
            signatures = [key for key in graph.load(CORPUS / name).signatures if not key.startswith("__")]
            for signature in signatures or [None]:
                if signature in (
                    "train",
                    "get_metadata",
                    "get_initial_state",
                ):  # They write, or give nothing.
                    continue
                target = self.root / f"public-{len(cases)}"
                cases[f"public/{name}/{signature}"] = frozen_case(CORPUS / name, target, signature, given)
        return cases


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    return Trials(tmp_path_factory.mktemp("freezing"))


def is_close(found, expected):
    if isinstance(found, str) or found.keys() != expected.keys():
        return False
    for name, (dtype, shape, values) in expected.items():
        if found[name][:2] != (dtype, shape):
            return False
        if found[name][2] != values and not np.allclose(found[name][2], values, rtol=1e-5, atol=1e-5):
            return False
    return True


@pytest.mark.parametrize("judge", MAKERS)
def test_frozen_graphs_give_the_same_bits(trials, judge):
    cases, results = trials.cases(judge), trials.results(judge)
    assert len(cases) >= 3
    failures = {}
    for name in cases:
        for form in ("frozen", "plain"):
            if isinstance(results[name][form], str) or results[name][form] != results[name]["original"]:
                failures[name, form] = str(results[name][form])[:600], str(results[name]["original"])[:600]
    assert not failures


@pytest.mark.parametrize("judge", MAKERS)
def test_other_releases_run_them(trials, judge):
    writer = "TF115" if judge == "TF" else "TF"
    expected = trials.results(writer)
    failures = {}
    for name, result in trials.results(judge).items():
        if name.startswith(f"{writer}/") and not is_close(result["frozen"], expected[name]["original"]):
            failures[name] = str(result["frozen"])[:600]
    if judge == "TF115":  # It has no kernel for Keras 2's layer norm, frozen or not. `repair` mends that.
        assert "only supports NHWC" in failures.pop(TRANSFORMER)
        assert is_close(trials.results(judge)["repaired"]["frozen"], expected[TRANSFORMER]["original"])
    assert failures == {}


@pytest.mark.parametrize("version", ["keras2", "keras3"])
def test_opencv_runs_a_plain_cnn(trials, version):
    name = f"TF/{version}-cnn/export"
    result = trials.results("TF")[name]
    ((_, _, expected),) = result["original"].values()
    assert not isinstance(result["opencv"], str), result["opencv"]
    assert np.max(expected) < 0.99  # A saturated softmax would hide mistakes.
    np.testing.assert_allclose(result["opencv"], expected, atol=1e-5)
    nodes = graph.load(trials.cases("TF")[name]["plain"]).nodes
    assert [node.name for node in nodes if node.op.startswith("Identity")] == [nodes[-1].name]
    assert not any(control_inputs(node.proto) for node in nodes)


@pytest.mark.parametrize("judge", MAKERS)
def test_no_variable_call_or_device_is_left(trials, judge):
    for name, case in trials.cases(judge).items():
        nodes = graph.load(case["frozen"]).nodes
        assert not {node.op for node in nodes} & VARIABLE_OPS, name
        assert not any(node.device for node in nodes), name


def test_the_likeliest_output_of_a_training_graph(trials):
    runs = [case for name, case in trials.cases("TF115").items() if name.endswith("/run")]
    assert [case["outputs"] for case in runs] == [["scores:0"]] * 12
    for case in runs:
        offered = " ".join(output.name for output in graph.likely_outputs(graph.load(case["path"])))
        assert not any(word in offered.lower() for word in ("gradients", "adam", "save", "assert", "assign"))


@pytest.mark.parametrize("judge", ["TF24", "TF213", "TF"])
def test_what_would_be_silently_wrong_is_refused(trials, judge):
    trials.cases(judge)
    with pytest.raises(errors.InvalidArgumentError, match=r"MutableHashTableV2.*wrong answers"):
        graph.freeze(trials.root / judge / "refused_table/export")
    with pytest.raises(errors.InvalidArgumentError, match=r"AssignAddVariableOp.*changes the variable"):
        graph.freeze(trials.root / judge / "refused_counter/export")


@needs_shared
def test_a_training_signature_is_refused():
    with pytest.raises(errors.InvalidArgumentError, match="changes the variable"):
        graph.freeze(CORPUS / "sm-rust-regression", signature="train")
