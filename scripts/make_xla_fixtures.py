"""Have XLA write the dumps in tests/data/xla. Run it with the Python of an environment with JAX 0.10.2."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FIXTURES = Path(__file__).resolve().parent.parent / "tests/data/xla"

# The tests know these values and line numbers.
MODEL = """\
import jax, jax.numpy as jnp, ml_dtypes, numpy as np
from jax.experimental.layout import Format, Layout
def score(x):
    return jnp.log(x)
def step(x, ids, mask, nibbles):
    with jax.named_scope("head"):
        scores = score(x)
    return scores, ids + np.int32([10, 20, 30]), ~mask, nibbles[::-1]
by_column = Format(Layout(major_to_minor=(1, 0)), jax.sharding.SingleDeviceSharding(jax.devices()[0]))
jax.block_until_ready(jax.jit(step, out_shardings=(by_column, None, None, None))(
    np.float32([[1, 2, 3], [-4, 5, 6]]),
    np.int32([-1, 300, 70000]),
    np.array([1, 0, 0, 1, 1, 0, 0, 0, 1], bool),
    np.array([-8, 7, -1], ml_dtypes.int4),
))
"""

RUNS = {
    "hlo_snapshots hlo_as_proto compress_protos": {
        "snapshot.pb": "*.snapshot.*.pb",
        "module.hlo.pb.gz": "*.before_optimizations.hlo.pb.gz",
        "unrelated/memory-usage-report.pb.gz": "*report.pb.gz",
    },
    "hlo_unoptimized_snapshots": {"unoptimized.pb": "*unoptimized_snapshot.pb"},
    "hlo_unoptimized_snapshots hlo_as_proto": {"framed.pb": "*unoptimized_snapshot.pb"},
    "hlo_unoptimized_snapshots hlo_as_text": {"unoptimized.txt": "*unoptimized_snapshot.txt"},
}

if __name__ == "__main__":
    for flags, wanted in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            xla_flags = " ".join(f"--xla_dump_{flag}" for flag in ("to=.", *flags.split()))
            # Compiled under a relative name, so that no path of this machine gets into the dumps.
            program = f"exec(compile({MODEL!r}, 'model.py', 'exec'))"
            environment = os.environ | {"XLA_FLAGS": xla_flags, "JAX_PLATFORMS": "cpu"}
            subprocess.run([sys.executable, "-c", program], cwd=folder, env=environment, check=True)
            for name, pattern in wanted.items():
                [dump] = Path(folder).glob(pattern)
                (FIXTURES / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(dump, FIXTURES / name)
