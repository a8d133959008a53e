import gc
import mmap
import os
from pathlib import Path

import numpy as np
import pytest

import tfless

SIZE = 700_001


@pytest.fixture
def model(tmp_path):
    tfless.save(tmp_path / "m", {f"t{number:02d}": np.full(SIZE, number, np.int32) for number in range(30)})
    return tmp_path / "m"


def test_a_view_outlives_its_array_and_its_neighbours(model):
    tensors = tfless.load(model)
    kept = [tensors["t07"][::-1].view(np.uint32), memoryview(tensors["t08"]), tensors["t10"].T]
    del tensors
    gc.collect()
    tfless.load(model)
    assert [set(np.asarray(view).tolist()) for view in kept] == [{7}, {8}, {10}]


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
def test_one_kept_tensor_does_not_keep_the_others_in_memory(model):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    tensors = tfless.load(model)
    kept, before = [tensors["t03"], tensors["t29"]], resident()
    del tensors
    assert before - resident() > 25 * 4 * SIZE
    assert [array[-1] for array in kept] == [3, 29]


def test_without_huge_pages(model, monkeypatch):
    monkeypatch.setattr("tfless.tensors.memory._HAS_HUGE_PAGES", False)
    array = tfless.load(model)["t05"]
    assert array.ctypes.data % 64 == 0 and set(array.tolist()) == {5}


def test_the_collector_stays_on_while_loading(model):
    def names():
        yield "t00"
        assert gc.isenabled()

    assert list(tfless.load(model, names())) == ["t00"]
