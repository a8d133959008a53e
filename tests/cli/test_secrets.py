import pytest

from builders import CHECKPOINTS
from support import run_python

URL = "http://me:hunter2@127.0.0.1:1/model?sig=hunter2"
KERAS = CHECKPOINTS / "keras"


@pytest.mark.parametrize(
    "arguments",
    [
        [URL],
        ["ls", KERAS, URL],
        ["ls", f"'{URL}'"],
        ["stats", KERAS, URL],
        ["ls", KERAS, "--storage-options", "headers.Authorization=Bearer hunter2"],
        ["convert", KERAS, "out", "--s=secret=hunter2"],
    ],
)
def test_a_mistyped_command_repeats_no_secret(arguments):
    done = run_python("-m", "tfless", *arguments)
    assert done.returncode == 2 and "error: " in done.stderr
    assert "hunter2" not in done.stdout + done.stderr
