"""An 8 GB checkpoint on two Dask workers that may use 500 MB each."""

import os
import resource
import time

import distributed
import numpy as np
from served import served, traffic

import tfless

from harness import Row, best_of

MEMORY_LIMIT = "500MB"


def write(prefix):
    """A 6 GB embedding and eight 250 MB kernels. tfless streams them, where TensorFlow would hold them."""
    block = np.random.default_rng(0).standard_normal((1000, 250), np.float32)
    tensors = {f"dense_{number}": np.broadcast_to(block, (250, 1000, 250)) for number in range(8)}
    tfless.save(prefix, tensors | {"embedding": np.broadcast_to(block, (6000, 1000, 250))})


def peak_memory():
    # Not getrusage, which counts the peak of the parent too.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_SELF)[:2])


def on_cluster(scratch, threads, work):
    """The time of `work(mapper)`, the client's CPU time, and a note. The client runs the scheduler too."""
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=threads,
            memory_limit=MEMORY_LIMIT,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            local_directory=str(scratch),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        pids, theirs, ours = client.run(os.getpid), client.run(time.process_time), cpu_seconds()
        seconds = best_of(lambda: work(tfless.dask.Cluster(client)), 1)
        ours = cpu_seconds() - ours
        theirs = sum(client.run(time.process_time).values()) - sum(theirs.values())
        assert client.run(os.getpid) == pids, "a worker was restarted"
        peak = max(client.run(peak_memory).values())
    note = f"worker peak {peak:.0f} MB; CPU: workers {theirs:.1f} s, client and scheduler {ours:.1f} s"
    return seconds, ours, note


def run(scratch):
    write(prefix := scratch / "model.ckpt")
    for tool in (tfless.stats, tfless.verify):
        theirs = best_of(lambda tool=tool: tool(prefix), 1)
        ours, _, note = on_cluster(scratch, 1, lambda mapper, tool=tool: tool(prefix, mapper=mapper))
        yield Row(f"{tool.__name__}, 8 GB on disk", ours, "local threads", theirs, note=note)
    with served(scratch) as url:
        ours, client, note = on_cluster(
            scratch, 8, lambda mapper: tfless.stats(f"{url}/model.ckpt", mapper=mapper)
        )
        requests, nbytes = traffic(url)
        note += f"; {requests:,} requests, {nbytes / 1e6:,.1f} MB"
        yield Row("stats, 8 GB at 30 ms and 50 MB/s a connection, 8 threads a worker", ours, note=note)
    # 125 times the data on 32 times the workers, but still one client.
    workers, client = ours * 125 / 32, client * 125
    note = f"not measured: the larger of {workers:.0f} s on each worker and {client:.0f} s on the client"
    yield Row("estimate: the same for 1 TB on 64 workers", max(workers, client), note=note)
