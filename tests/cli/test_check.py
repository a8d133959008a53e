import shutil

from graph.cases import FLOAT, GRAPHS, C, node, parsed, written


def test_all_releases(cli):
    status, out, _ = cli("check", GRAPHS / "new-op")
    assert status == 0
    assert "\nLoads in TensorFlow 2.14 to 2.22.\n" in out
    assert "  1.14 to 2.13: op Conv is not registered; it is in 2.14 to 2.22. (node 'Conv' in function" in out
    assert "not kernels or shapes" in out


def test_one_release(cli):
    status, out, _ = cli("check", GRAPHS / "new-attribute", "--tf", "2.4.1")
    assert status == 1
    assert "TensorFlow 2.4 cannot load it. The nearest release that can is 2.5." in out
    assert " The nearest that ignores nothing is 2.16.\n" in out
    assert "Stops loading:\n  MatMul has no attribute 'grad_a'. Supported in " in out
    assert "\n    node 'MatMul' in function '__inference_" in out
    status, out, _ = cli("check", GRAPHS / "new-attribute", "--tf", "2.5")
    assert status == 0
    assert "TensorFlow 2.5 can load it." in out
    assert "Silently ignored:\n  MatMul has no attribute 'grad_a', so its value is ignored" in out


def test_a_missing_package(cli):
    status, out, _ = cli("check", GRAPHS / "keras2-slots")
    assert status == 0
    assert "Loads in 2.16 to 2.22 given tf_keras.\n" in out
    status, out, _ = cli("check", GRAPHS / "registered-type")
    assert status == 1
    assert "No known release (1.12 to 2.22) loads it as it is." in out


def test_a_missing_asset_is_a_finding_although_the_model_loads(cli, tmp_path):
    model = shutil.copytree(GRAPHS / "tf2", tmp_path / "model", ignore=shutil.ignore_patterns("*.txt"))
    status, out, _ = cli("check", model)
    assert status == 1
    assert "the asset 'words.txt' is not in" in out


def test_many_nodes_with_one_problem(cli, tmp_path):
    nodes = [C, *(node(f"n{at}", "Neg", "c", T=FLOAT, colour="i: 1") for at in range(12))]
    command = "check", written(tmp_path / "g.pb", parsed(nodes)), "--tf", "2.4"
    assert "    node 'n9'\n    and 2 more; --all names them\n" in cli(*command).out
    assert "    node 'n11'\n" in cli(*command, "--all").out
    outcome = cli(*command, "--json")
    (report,) = outcome.json["graphs"]
    assert (outcome.status, outcome.json["ok"], report["nearest_release"]) == (1, False, "2.5")
    assert [problem["node"] for problem in report["problems"]] == [f"n{at}" for at in range(12)]


def test_could_not_check(cli, tmp_path):
    status, _, err = cli("check", GRAPHS / "tf2", "--tf", "9.9")
    assert (status, "known are 1.12 to" in err) == (2, True)
    assert cli("check", tmp_path / "nothing").status == 2


def test_each_loader_has_a_verdict(cli):
    command = "check", GRAPHS / "array-default", "--tf", "2.13"
    status, out, _ = cli(*command)
    assert status == 1
    assert "  python   tf.saved_model.load: no (loads in 2.14 to 2.22)\n" in out
    assert "as a default argument, which needs 2.14. [python loader; repair mends it]" in out
    assert [cli(*command, "--loader", name).status for name in ("python", "session")] == [1, 0]
    (report,) = cli(*command, "--json").json["graphs"]
    assert {name: each["loads"] for name, each in report["loaders"].items()} == {
        "python": False,
        "session": True,
    }
    assert [(each["loaders"], each["repairable"]) for each in report["problems"]] == [(["python"], True)]


def test_what_loads_and_then_goes_wrong(cli):
    status, out, _ = cli("check", GRAPHS / "mutable-table", "--tf", "1.15")
    assert (status, "can load it, but gives wrong results." in out) == (0, True)
    assert "repair cannot mend it" in out
    assert "no CPU kernel" in cli("check", GRAPHS / "nchw-batch-norm", "--tf", "1.15").out


def test_a_label_is_no_alarm(cli):
    status, out, _ = cli("check", GRAPHS / "newest", "--tf", "2.13")
    assert (status, "ignore" in out, "differ" in out) == (0, False, False)
