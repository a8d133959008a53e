import pytest

from tfless.cli import main


@pytest.mark.parametrize(("option", "is_an_edit"), [("--use-ema", True), ("--output-node-names", False)])
def test_an_unknown_option_gets_the_usage_of_its_command(option, is_an_edit, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["freeze", "run", "frozen.pb", option])
    err = capsys.readouterr().err
    assert err.startswith("usage: tfless freeze") and f"unrecognized arguments: {option}" in err
    assert ("belongs to `tfless convert`" in err) == is_an_edit
