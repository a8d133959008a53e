from tfless import ops


def test_signature_constraints_and_history(cli):
    status, out, err = cli("op", "ConcatV2", "--tf", "2.4")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (status, err) == (0, "")
    assert lines[:2] == ["ConcatV2(values, axis, name='ConcatV2')", "As in TensorFlow 2.4"]
    assert {
        "values N * T",
        "N int inferred; at least 2",
        "Tidx type inferred; default tf.int32; one of int32, int64",
        f"Releases: 1.12 to {ops.releases()[-1]}",
    } <= set(lines)
    assert "2.16  attribute grad_a added: bool = False" in cli("op", "tf.raw_ops.MatMul").out


def test_json(cli):
    report = cli("op", "LeakyRelu", "--json").json
    assert report["signature"] == "LeakyRelu(features, alpha=0.2, name='LeakyRelu')"
    assert report["inputs"] == [{"name": "features", "type": "T"}]
    assert [(attr["name"], attr["inferred"]) for attr in report["attrs"]] == [("alpha", False), ("T", True)]
    assert report["changes"][0] == {"release": report["releases"][0], "change": "added"}


def test_removed_and_deprecated_ops(cli):
    assert cli("op", "Rpc", "--json").json["release"] == "2.4"
    assert "deprecated (refused from GraphDef version 26 on)" in cli("op", "TensorArrayV2").out


def test_what_cannot_be_shown(cli):
    for args, words in [
        (["conv_2d"], "Did you mean 'Conv2D'"),
        (["Rpc", "--tf", "2.13"], "It is in 1.12 to 2.4"),
        (["AddV2", "--tf", "3.0"], "unknown TensorFlow release"),
    ]:
        status, out, err = cli("op", *args)
        assert (status, out) == (2, "")
        assert words in err
