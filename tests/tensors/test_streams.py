"""`stream` on local cores, where the caller works beside the helpers."""

import subprocess
import sys
import threading
import time

import pytest

from tfless.tensors import threads
from tfless.tensors.threads import stream


@pytest.fixture(params=[1, 2, 8])
def cores(request, monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda wanted=None: request.param)
    return request.param


def test_results_come_in_order_and_little_is_done_ahead(cores):
    begun = []

    def work(task):
        begun.append(task)
        time.sleep(task % 3 / 2000)
        return -task

    for number, result in enumerate(stream(work, range(200))):
        assert result == -number
        assert len(begun) <= number + cores + 2
    assert sorted(begun) == list(range(200))


def test_the_caller_works_too(cores):
    workers = max(cores, 2)
    together = threading.Barrier(workers, timeout=30)

    def work(_):
        together.wait()
        return threading.get_ident()

    assert threading.get_ident() in set(stream(work, range(workers)))


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_no_task_outlives_a_failure(cores, failure):
    running, results = set(), []

    def work(task):
        if task == 20:
            raise failure
        running.add(task)
        time.sleep(0.002)
        running.remove(task)
        return task

    with pytest.raises(failure):
        for result in stream(work, range(100)):
            results.append(result)
    assert not running
    assert results == list(range(20 if failure is ValueError else len(results)))


def test_a_stream_within_a_stream(cores):
    assert list(stream(lambda count: sum(stream(abs, range(count))), range(30))) == [
        sum(range(count)) for count in range(30)
    ]


def test_a_process_ends_with_a_stream_half_read():
    script = """
import time
from tfless.tensors.threads import stream
results = stream(abs, range(99))
next(results)
time.sleep(0.1)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
