"""A command that is given the wrong kind of file says what to do instead."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CHECKPOINT = ROOT / "examples" / "tiny-gpt"
KERAS_FILE = min((ROOT / "tests" / "data").rglob("*.keras"))


@pytest.mark.parametrize(
    ("command", "source", "step"),
    [
        ("freeze", CHECKPOINT, "--checkpoint"),
        ("freeze", KERAS_FILE, "model.export(folder)"),
        ("convert", CHECKPOINT, "`tfless freeze` writes a graph"),
    ],
)
def test_asking_for_a_graph(cli, tmp_path, command, source, step):
    outcome = cli(command, source, tmp_path / "out.pb")
    assert outcome.status != 0
    assert step in outcome.err
    assert not list(tmp_path.iterdir())
