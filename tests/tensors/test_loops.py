"""Reading ahead of a loop over a file's tensors."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tfless
from tfless import errors
from tfless.tensors import loops

from builders import bundle, patch

COUNT, SIZE = 300, 400
TENSORS = {f"w{number:03d}": np.full(SIZE // 4, number, np.float32) for number in range(COUNT)}


@pytest.fixture
def prefix(tmp_path):
    return bundle(tmp_path / "m", TENSORS)


def test_a_loop_is_read_in_a_few_requests(prefix, fetched):
    reader = tfless.train.load_checkpoint(prefix)
    names = reader.get_variable_to_shape_map()
    fetched.clear()
    for name in names:
        np.testing.assert_array_equal(reader.get_tensor(name), TENSORS[name])
    assert len(fetched) < 10
    assert sum(fetched) == COUNT * SIZE


@pytest.mark.parametrize("order", ["shuffled", "backwards", "every third"])
def test_other_orders_read_only_what_they_ask_for(prefix, fetched, order):
    with tfless.open(prefix) as file:
        names = {
            "shuffled": random.Random(0).sample(list(file), COUNT),
            "backwards": list(file)[::-1],
            "every third": list(file)[::3],
        }[order]
        fetched.clear()
        for name in names:
            np.testing.assert_array_equal(file[name], TENSORS[name])
    assert fetched == [SIZE] * len(names)


def test_a_loop_that_keeps_skipping_stops_wasting_reads(prefix, fetched):
    with tfless.open(prefix) as file:
        names = [name for position, name in enumerate(file) if position % 100 < 6]
        fetched.clear()
        for name in names:
            np.testing.assert_array_equal(file[name], TENSORS[name])
    assert sum(fetched) < COUNT * SIZE / 3


def test_no_more_is_held_than_the_limit(prefix, fetched, monkeypatch):
    monkeypatch.setattr(loops, "MAX_READ_AHEAD_BYTES", 50 * SIZE)
    with tfless.open(prefix) as file:
        names = list(file)
        fetched.clear()
        ahead = []
        for taken, name in enumerate(names, 1):
            file[name]
            ahead.append(sum(fetched) - taken * SIZE)
    assert max(ahead) == 49 * SIZE


def test_damage_is_reported_for_its_own_tensor_only(prefix):
    patch(f"{prefix}.data-00000-of-00001", 20 * SIZE, 1)
    failed = []
    with tfless.open(prefix) as file:
        for name in file:
            try:
                np.testing.assert_array_equal(file[name], TENSORS[name])
            except errors.ChecksumError as error:
                failed.append((name, error.tensor))
    assert failed == [("w020", "w020")]


def test_each_look_up_is_a_fresh_array(prefix):
    with tfless.open(prefix) as file:
        for name in file:
            file[name][:] = -1
            np.testing.assert_array_equal(file[name], TENSORS[name])


def test_threads_never_share_an_array(prefix):
    with tfless.open(prefix) as file, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: [file[name] for name in file], range(4)))
    assert len({id(array) for arrays in results for array in arrays}) == 4 * COUNT
    for arrays in results:
        np.testing.assert_array_equal(arrays, list(TENSORS.values()))


def test_closing_ends_the_loop_and_frees_what_was_read_ahead(prefix):
    with tfless.open(prefix) as file:
        for name in list(file)[:10]:
            file[name]
        waiting = weakref.ref(file._loop.ready["w010"])
    gc.collect()
    assert waiting() is None
    with pytest.raises(errors.InvalidArgumentError, match="closed"):
        file["w010"]
