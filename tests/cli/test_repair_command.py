from graph.cases import GRAPHS


def test_a_copy_that_check_passes(cli, tmp_path):
    status, out, _ = cli("repair", GRAPHS / "new-attribute", tmp_path / "copy", "--tf", "2.4")
    assert status == 0
    assert "\n  exact for inference only: deleted MatMul's grad_a, which marks a gradient (1 node)\n" in out
    assert cli("check", tmp_path / "copy", "--tf", "2.4").status == 0


def test_an_existing_destination_needs_force(cli, tmp_path):
    command = "repair", GRAPHS / "newest", tmp_path / "copy", "--json"
    assert cli(*command).json["changes"] == []
    assert cli(*command, "--tf", "2.9").status == 2
    (change,) = cli(*command, "--tf", "2.9", "--force").json["changes"]
    assert (change["exact"], change["nodes"][0]["node"]) == (True, "Read/DisableCopyOnRead")


def test_nothing_is_written_if_anything_remains(cli, tmp_path):
    command = "repair", GRAPHS / "grouped-conv", tmp_path / "copy", "--tf", "2.4"
    status, _, err = cli(*command)
    assert (status, "kernel: there is no CPU kernel for a grouped Conv2D" in err) == (1, True)
    assert {problem["kind"] for problem in cli(*command, "--json").json["problems"]} == {"kernel"}
    assert list(tmp_path.iterdir()) == []
    assert cli(*command, "--leave", "kernel").status == 0


def test_a_saved_model_is_not_copied_without_its_variables(cli, tmp_path):
    refused = cli("repair", GRAPHS / "newest/saved_model.pb", tmp_path / "saved_model.pb", "--tf", "2.4")
    assert refused.status == 2 and "Name a folder" in refused.err
    assert not list(tmp_path.iterdir())
    assert cli("repair", GRAPHS / "newest", tmp_path / "copy").status == 0
    in_place = tmp_path / "copy/saved_model.pb"
    assert cli("repair", in_place, in_place, "--tf", "2.4", "--force").status == 0
    assert cli("check", tmp_path / "copy", "--tf", "2.4").status == 0
