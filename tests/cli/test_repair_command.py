from graph.cases import GRAPHS

from support import CORPUS, DATA, needs_shared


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


def test_a_refusal_offers_only_ways_out_that_work(cli, tmp_path):
    err = cli("repair", GRAPHS / "grouped-conv", tmp_path / "copy", "--tf", "2.4").err
    assert "will run on a GPU, give --leave kernel" in err
    err = cli("repair", GRAPHS / "tf2", tmp_path / "copy", "--tf", "1.13").err
    assert "give --loader session" in err and "--leave" not in err
    out = cli("repair", GRAPHS / "tf2", tmp_path / "copy", "--tf", "1.13", "--loader", "session").out
    assert "the session loader of TensorFlow 1.13" in out


@needs_shared
def test_a_fault_that_both_loaders_meet_is_listed_once(cli, tmp_path):
    err = cli("repair", CORPUS / "sm-tfdf-custom-ops", tmp_path / "copy", "--tf", "2.4").err
    assert err.count("op SimpleMLCreateModelResource is not registered") == 1
    assert "Only the" not in err and "--leave custom-op" in err


def test_keras_is_said_to_be_no_loader_of_a_newer_model(cli, tmp_path):
    model, advice = DATA / "keras/keras2-saved-model", "open this model with tf.saved_model.load"
    assert advice in cli("repair", model, tmp_path / "copy", "--tf", "2.4").err
    assert advice in cli("check", tmp_path / "copy", "--tf", "2.4").err
    assert advice not in cli("check", model, "--tf", "2.22").err
    assert advice not in cli("check", GRAPHS / "newest", "--tf", "2.4").err
