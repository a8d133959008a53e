"""The manual's examples run, its commands print what it shows, and its links lead somewhere."""

import doctest
import re
import shlex
import shutil
import subprocess

import pytest

import tfless
from tfless.cli import COMMANDS

from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"(?s)```(console|python|pycon)\n(.*?)```")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_examples(page, cli, tmp_path, monkeypatch):
    if "tfless.dask" in page.read_text("utf-8"):
        pytest.importorskip("dask")
    for folder in ("examples", "tests/data"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    scope = {}
    for language, text in EXAMPLE.findall(page.read_text("utf-8")):
        if text.startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(text, scope, page.name, None, 0)
            assert not doctest.DocTestRunner().run(session, clear_globs=False).failed
            scope = session.globs
        elif language == "python":
            exec(text, scope)
        for command, shown in re.findall(r"(?ms)^\$ tfless (.*?)\n(.*?)(?=^\$|\Z)", text):
            outcome = cli(*shlex.split(command))
            pattern = ".*".join(map(re.escape, re.split(r"(?m)^\.\.\.\n", shown)))
            printed = (outcome.err + outcome.out).replace("\\", "/")
            assert outcome.status != 2 and re.fullmatch(pattern, printed, re.DOTALL), printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_every_command_has_help_and_a_reference_entry(cli):
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    for command in COMMANDS:
        assert f"`{command} " in reference and cli(command, "--help").status == 0
    assert cli("--version").out == f"tfless {tfless.__version__}\n"
    assert f"## {tfless.__version__}" in (ROOT / "CHANGELOG.md").read_text("utf-8")


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("typed", "offered"), [("conv", "convert"), ("convert --drop", "--drop-optimizer"), ("ls LIC", "LICENSE")]
)
def test_bash_completion(cli, typed, offered):
    script = cli("completion", "bash").out
    function = re.search(r"complete .*-F (\w+) tfless", script)[1]
    script += f"COMP_WORDS=(tfless {typed}); COMP_CWORD={len(typed.split())}; {function}; echo $COMPREPLY"
    done = subprocess.run(["bash"], input=script, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == offered
