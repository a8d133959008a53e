import gc
import mmap
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tfless
from tfless.tensors import slabs
from tfless.tensors.slabs import pool

SIZE = 700_001
on_linux = pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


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


@on_linux
def test_one_kept_tensor_does_not_keep_the_others_in_memory(model):
    pool.empty()
    tensors = tfless.load(model)
    kept, before = [tensors["t03"], tensors["t29"]], resident()
    del tensors
    assert before - resident() > 25 * 4 * SIZE
    assert [array[-1] for array in kept] == [3, 29]


@on_linux
def test_the_pool_is_bounded_and_empties_itself(monkeypatch):
    monkeypatch.setattr(slabs, "MAX_POOLED_BYTES", 40 << 20)
    monkeypatch.setattr(slabs, "_IDLE_SECONDS", 0.4)
    own, before, kept = slabs.Pool(), resident(), []
    for _ in range(2):
        blocks = [own.take(4 << 20) for _ in range(24)]
        for block in blocks:
            block[::4096] = 1
        del blocks, block
        kept.append((resident() - before) >> 20)
    assert kept[0] < 8 and 16 < kept[1] < 48
    deadline = time.monotonic() + 10
    while resident() - before > 8 << 20:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@on_linux
def test_blocks_in_use_are_never_shared_or_given_back():
    own = slabs.Pool()

    def churn(seed):
        chance, live = random.Random(seed), []
        for step in range(300):
            block = own.take(chance.choice([70_000, 300_000, 300_000, 3 << 20, 17 << 20]))
            mark = 1 + (step + 60 * seed) % 255
            block[::4096] = mark
            live.append((block, mark))
            chance.shuffle(live)
            assert all((block[::4096] == mark).all() for block, mark in live)
            del live[chance.choice([0, 3, 6, 6, 6]) :]
            if step % 100 == 99:
                own.empty()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(3)))


def test_without_huge_pages(model, monkeypatch):
    monkeypatch.setattr("tfless.tensors.memory._HAS_HUGE_PAGES", False)
    array = tfless.load(model)["t05"]
    assert array.ctypes.data % 64 == 0 and set(array.tolist()) == {5}


def test_the_collector_stays_on_while_loading(model):
    def names():
        yield "t00"
        assert gc.isenabled()

    assert list(tfless.load(model, names())) == ["t00"]
