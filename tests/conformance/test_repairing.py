"""TensorFlow saves models; tfless repairs them; each release loads and runs the results in each loader."""

import numpy as np
import pytest
from graph import cases, judge

import tfless
from tfless import graph

from support import CORPUS, ROOT, ask_judge, judge_python, needs_shared


def script(*names):
    return "\n".join((ROOT / f"tests/graph/{name}.py").read_text() for name in names) + "\n"


MODELS = script("freezing_models", "repairing_models")
JUDGE = script("freezing_judge", "repairing_judge")
EXACT = {"TF_ENABLE_ONEDNN_OPTS": "0"}
PUBLIC = ("sm-basic-pitch", "sm-litert-control-flow", "sm-java-python-model", "sm-distributed-int32")
# Its copies give the original's bits in the newest release, and are 3.7e-5 from those in 1.15 and 2.4.
TOLERANCES = {"sm-basic-pitch": 1e-4}
# In 1.15 a mutable table loads empty.
REFUSED = {"1.15": {"refused_table"}}

oldest_and_newest = pytest.mark.parametrize(("release", "name"), [("1.15", "TF115"), ("2.22", "TF")])


class Trials:
    """The newest release's models, their copies for each release, and what the judges make of those."""

    def __init__(self, root):
        self.root = root
        calls = "make_tf2(given); make_keras(given); make_for_old_releases(given)"
        ask_judge("TF", MODELS + calls, str(root / "originals"), EXACT)
        self.originals = {path.parent.name: path for path in sorted(root.glob("originals/*/export"))}
        if CORPUS.is_dir():
            self.originals |= {name: CORPUS / name for name in PUBLIC}
        self.copies, self.refused = {}, {}
        for release in judge.JUDGES:
            for name, path in self.originals.items():
                self._repair(release, name, path)
        # The newest runs the originals, its own copies, and the oldest's, which have the most changes.
        asked = {("original", name): path for name, path in self.originals.items()}
        asked |= {key: path for key, path in self.copies.items() if key[0] in ("1.15", "2.22")}
        for name in ("keras2-trained", "sm-basic-pitch"):  # Only the newest's copies lose the optimizer.
            asked.pop(("1.15", name), None)
        self.in_newest = self.run("TF", asked)

    def _repair(self, release, name, path):
        try:
            repaired = graph.repair(path, release)
        except graph.NotRepairableError:
            self.refused.setdefault(release, set()).add(name)
            return
        if repaired.changes or release != "2.22":
            self.copies[release, name] = self.root / release / name
            repaired.save(self.copies[release, name])

    def run(self, judge_name, paths):
        given = {}
        for key, path in paths.items():
            names = [name for name in graph.load(path).signatures if not name.startswith("__")]
            given[key] = str(path), "serving_default" if "serving_default" in names else names[0]
        return ask_judge(judge_name, JUDGE + "answer = run_saved_models(given)", given, EXACT)

    def failures(self, results, is_equal):
        """A session is the measure for both loaders, since Python's cannot load every original."""
        failures = {}
        for (release, name), result in results.items():
            original = self.in_newest["original", name]
            expected = {"session": original["session"], "python": original["session"]}
            if "defaults" in original:
                expected["defaults"] = original["defaults"]
            for way, values in expected.items():
                if isinstance(result[way], str) or not is_equal(name, result[way], values):
                    failures[release, name, way] = str(result[way])[:600]
            if result["c"]:
                failures[release, name, "c"] = result["c"]
        return failures


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    return Trials(tmp_path_factory.mktemp("repairing"))


def is_close(name, found, expected):
    if {key: value[:2] for key, value in found.items()} != {
        key: value[:2] for key, value in expected.items()
    }:
        return False
    tolerance = TOLERANCES.get(name, 1e-5)
    pairs = [(found[key][2], expected[key][2]) for key in expected]
    return all(ours == theirs or np.allclose(ours, theirs, rtol=0, atol=tolerance) for ours, theirs in pairs)


def test_only_what_would_be_wrong_is_refused(trials):
    assert trials.refused == REFUSED


def test_the_writer_gets_the_same_bits(trials):
    results = {key: result for key, result in trials.in_newest.items() if key[0] != "original"}
    assert len(results) > 15
    assert trials.failures(results, lambda _, found, expected: found == expected) == {}


@pytest.mark.parametrize("release", ["1.15", "2.4", "2.13"])
def test_old_releases_run_the_copies(trials, release):
    copies = {key: path for key, path in trials.copies.items() if key[0] == release}
    assert trials.failures(trials.run(judge.JUDGES[release], copies), is_close) == {}


def test_the_optimizer_was_in_the_way(trials):
    assert "add_slot" in trials.in_newest["original", "keras2-trained"]["python"]
    assert ("2.22", "keras2-trained") in trials.copies


@oldest_and_newest
def test_every_repair_of_a_faulty_model_loads(release, name, tmp_path):
    judge_python(name)
    (tmp_path / "made").mkdir()
    copies = {}
    for model, path in (cases.made_to_fail(tmp_path / "made") | cases.fixtures() | cases.corpus()).items():
        try:
            repaired = graph.repair(path, release)
        except graph.NotRepairableError:
            continue
        if repaired.changes:
            copies[model] = tmp_path / f"{len(copies)}-{path.name}"
            repaired.save(copies[model])
    _, answers = judge.verdicts(name, copies)
    assert len(copies) > 30
    assert {key: error for key, (mark, error) in answers.items() if mark != judge.LOADS} == {}


@pytest.fixture(scope="module")
def badly_frozen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    return folder, ask_judge("TF115", MODELS + "answer = make_badly_frozen(given)", str(folder))


@oldest_and_newest
def test_old_frozen_batch_norms(release, name, badly_frozen, tmp_path):
    folder, expected = badly_frozen
    with pytest.raises(graph.NotRepairableError, match="float32_ref is expected"):
        graph.repair(folder / "counter.pb", release)
    paths = {}
    for norm in expected.keys() - {"counter"}:
        paths[norm] = str(folder / f"{norm}.pb"), str(tmp_path / f"{norm}.pb")
        graph.repair(paths[norm][0], release).save(paths[norm][1])
    asking = "answer = {norm: [attempt(run_graph, path) for path in pair] for norm, pair in given.items()}"
    for norm, (before, after) in ask_judge(name, JUDGE + asking, paths, EXACT).items():
        assert "float_ref" in before
        np.testing.assert_allclose(after, expected[norm], rtol=0, atol=0 if release == "1.15" else 1e-5)


@needs_shared
def test_a_tflearn_checkpoint_restores(tmp_path):
    prefix = CORPUS / "v2-tflearn-windows/model.tflearn"
    graph.repair(prefix).save(tmp_path / "model.meta")
    given = str(tmp_path / "model.meta"), str(prefix)
    restored = ask_judge("TF", JUDGE + "answer = restore_meta(*given)", given)
    assert restored
    assert restored == {
        name: array.tolist() for name, array in tfless.load(prefix).items() if name in restored
    }
