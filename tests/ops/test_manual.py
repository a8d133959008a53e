import doctest

from support import ROOT

PAGE = ROOT / "docs/ops.md"


def test_the_python_examples_run():
    failed, attempted = doctest.testfile(str(PAGE), module_relative=False, encoding="utf-8")
    assert (failed, attempted > 20) == (0, True)


def test_the_command_prints_what_is_shown(cli):
    command, _, shown = PAGE.read_text("utf-8").split("$ tfless ")[1].split("```")[0].partition("\n")
    assert cli(*command.split()).out == shown
