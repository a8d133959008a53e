import gc
import itertools
import linecache
import mmap
import multiprocessing
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import tfless
from tfless.tensors import slabs
from tfless.tensors.slabs import pool

SIZE = 700_001
on_linux = pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs Linux")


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
def test_a_loop_that_keeps_a_few_blocks_pools_no_gaps_between_them():
    own, before, kept = slabs.Pool(), resident(), []
    for _ in range(120):
        kept.append(own.take(64 << 10))
        own.take(6 << 20)[::4096] = 1
    assert resident() - before < 160 << 20
    own.empty()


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


def test_a_file_cut_while_open_names_the_tensor(tmp_path):
    np.savez(tmp_path / "m.npz", a=np.ones(9000), b=np.ones(9))
    with tfless.open(tmp_path / "m.npz") as file:
        file.info("b")
        os.truncate(tmp_path / "m.npz", 100)
        with pytest.raises(tfless.errors.TruncatedError, match="tensor 'b'"):
            file["b"]


def test_the_collector_stays_on_while_loading(model):
    def names():
        yield "t00"
        assert gc.isenabled()

    assert list(tfless.load(model, names())) == ["t00"]


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_and_its_parent_share_no_pages(model):
    for _ in range(2):  # The second time fills the pool.
        kept = tfless.load(model)["t03"]

    def work():
        for array in tfless.load(model).values():
            array[:] = -1
        assert (kept == 3).all()
        kept[:] = -1

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    tensors = tfless.load(model)
    child.join(120)
    assert child.exitcode == 0 and (kept == 3).all()
    assert all((array == number).all() for number, array in enumerate(tensors.values()))


@on_linux
def test_ctrl_c_at_any_line_of_the_pool_hands_out_no_block_twice():
    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            # Python takes no signal between the end of a block and its `finally` or `__exit__`.
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            if event == "line" and "_lock" not in text and "try:" not in text and next(lines) == line:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename == slabs.__file__ else None

        return trace

    def churn(own, live):
        for size in (17 << 20, 70_000, 70_000):
            own.take(size)[0] = 0
        for size in (17 << 20, 70_000):
            block = own.take(size)
            block[0] = len(live) + 1
            live.append(block)

    tracer = sys.gettrace()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "unraisablehook", lambda _: None)  # Of an interrupt while a block is freed.
        patch.setattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL)
        for line in range(300):
            own, live = slabs.Pool(), []
            own._allowance = slabs.MAX_POOLED_BYTES
            own._is_watched = True
            with suppress(KeyboardInterrupt):
                sys.settrace(interrupt_at(line))
                churn(own, live)
            sys.settrace(tracer)
            churn(own, live)
            assert [block[0] for block in live] == list(range(1, len(live) + 1))


def test_a_remembered_index_hides_no_change(tmp_path):
    prefix, data = tmp_path / "m", tmp_path / "m.data-00000-of-00001"
    for value in (1, 2, 1):
        tfless.save(prefix, {"x": np.full(4, value)}, overwrite=True)
        assert tfless.load(prefix)["x"][0] == tfless.train.load_variable(prefix, "x")[0] == value
    for path in (data, tmp_path / "m.index"):
        sound, found = path.read_bytes(), path.stat()
        path.write_bytes(sound[:12] + bytes([sound[12] ^ 1]) + sound[13:])
        os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))
        with pytest.raises(tfless.errors.ChecksumError):
            tfless.load(prefix)
        path.write_bytes(sound)
