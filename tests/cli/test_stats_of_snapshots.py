import json
import os

import numpy as np
import pytest

from tfless.proto.schema import message_class
from tfless.xla import Literal

from support import DATA

RESULTS = {
    "module_0001.step.snapshot.1.pb": 1,
    "module_0001.step.snapshot.2.pb": np.nan,
    "module_0001.step.snapshot.3.pb": np.nan,
    "module_0002.evaluate.snapshot.1.pb": np.nan,
    "module_0002.evaluate.snapshot.2.pb": 1,
}


@pytest.fixture
def copied(tmp_path):
    """A dump whose files all have the time of their copying."""
    snapshot = message_class("xla", "HloSnapshot").FromString((DATA / "xla/snapshot.pb").read_bytes())
    for name, result in RESULTS.items():
        snapshot.result.CopyFrom(Literal.from_numpy(np.float32(result)).to_proto())
        (tmp_path / name).write_bytes(snapshot.SerializeToString())
        os.utime(tmp_path / name, (1, 1))
    return tmp_path


def test_no_run_is_called_the_first_when_another_module_may_have_been(copied, cli):
    candidates = [
        str(copied / "module_0001.step.snapshot.2.pb"),
        str(copied / "module_0002.evaluate.snapshot.1.pb"),
    ]
    lines = cli("stats", copied).out.splitlines()
    assert lines[-3] == "Any of these may be the first with a NaN:"
    assert lines[-2:] == [f"  {path}, in 'result0'." for path in candidates]
    report = json.loads(cli("stats", copied, "--json").out)
    assert (report["first_with_nans"], report["candidates_for_first"]) == (None, candidates)


def test_the_page_does_not_call_a_run_s_tensors_weights(copied, cli):
    cli("stats", copied, "--html", copied / "page.html")
    page = (copied / "page.html").read_text("utf-8")
    assert "<h2>Arguments and results</h2>" in page and "Weights" not in page and "in weights" not in page
