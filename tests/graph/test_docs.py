"""The examples in docs/graphs.md."""

import re
import shlex

import pytest
from graph.cases import GRAPHS

from support import ROOT

PAGE = (ROOT / "docs/graphs.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("command", "shown"), re.findall(r"(?s)```console\n\$ tfless (.*?)\n(.*?)```", PAGE))
def test_commands_print_what_is_shown(command, shown, cli, monkeypatch):
    monkeypatch.chdir(GRAPHS)
    pattern = ".*".join(map(re.escape, shown.split("\n...\n")))
    assert re.fullmatch(pattern, cli(*shlex.split(command)).out.replace("\\saved", "/saved"), re.DOTALL)


def test_the_python_example_runs(monkeypatch):
    monkeypatch.chdir(GRAPHS)
    (example,) = re.findall(r"(?s)```python\n(.*?)```", PAGE)
    exec(example, {})
