"""The fuzz targets call internals, so a change there can break them unnoticed until the next long run."""

import sys
from pathlib import Path

import pytest

from support import run_python

FUZZ = Path(__file__).parent.parent / "fuzz"
SCRIPT = """
import sys
from contextlib import suppress

sys.path.insert(0, sys.argv[1])
from run import all_targets
from tfless import Error

for name, target in all_targets().items():
    for seed in list(target.seeds())[:3]:
        with suppress(Error):
            target(seed)
        print(name)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the fuzzer runs on Linux")
def test_every_target_takes_its_seeds(tmp_path):
    done = run_python("-c", SCRIPT, FUZZ, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert {"bundle", "hdf5", "keras_config", "tflite", "freeze", "repairing", "url"} <= set(
        done.stdout.split()
    )
