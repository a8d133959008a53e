"""PyTorch and JAX take our tensors, and PyTorch and the safetensors library take our files."""

import numpy as np
import pytest

import tfless

import samples
from support import ask_judge

DTYPES = [
    "float32",
    "float64",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "int64",
    "uint8",
    "bool",
    "complex64",
]
TENSORS = samples.every_dtype(DTYPES) | {"bfloat16/large": samples.sample("bfloat16", (1000, 700))}
EXPECTED = {name: (array.dtype.name, array.shape, array.tobytes()) for name, array in TENSORS.items()}
# Records where the engine put each array, to see whether the framework kept it there.
SPY = """
import numpy as np, tfless
addresses, load = {}, tfless.TensorFile.load
def spy(*args, **options):
    arrays = load(*args, **options)
    addresses.update({name: array.ctypes.data for name, array in arrays.items()})
    return arrays
tfless.TensorFile.load = spy
"""


@pytest.fixture
def folder(tmp_path):
    tfless.save(tmp_path / "m", TENSORS | {"words": np.array([b"a"], object)})
    tfless.save(tmp_path / "m.safetensors", TENSORS)
    return str(tmp_path)


def test_torch(folder):
    script = """
import safetensors.torch, torch
def plain(tensors):
    data = lambda t: t.reshape(-1).view(torch.uint8).numpy().tobytes() if t.numel() else b''
    return {name: (str(t.dtype)[6:], tuple(t.shape), data(t)) for name, t in tensors.items()}
ours = tfless.load(given + '/m', framework='torch')
words = ours.pop('words').tolist()
shared = ours['bfloat16/large'].data_ptr() == addresses['bfloat16/large']
ours['float32/matrix'].requires_grad_()
tfless.save(given + '/back.safetensors', ours)
safetensors.torch.save_file(ours, given + '/theirs.safetensors')
answer = plain(ours), plain(safetensors.torch.load_file(given + '/m.safetensors')), words, shared
"""
    assert ask_judge("TORCH", SPY + script, folder) == (EXPECTED, EXPECTED, [b"a"], True)
    for name in ("back", "theirs"):
        samples.assert_same(tfless.load(f"{folder}/{name}.safetensors"), TENSORS)


def test_jax(folder):
    script = """
import jax
ours = tfless.load(given + '/m', framework='jax')
del ours['words']
answer = ({name: (t.dtype.name, t.shape, np.asarray(t).tobytes()) for name, t in ours.items()
           if isinstance(t, jax.Array)},
          ours['bfloat16/large'].unsafe_buffer_pointer() == addresses['bfloat16/large'])
"""
    assert ask_judge("JAX", SPY + script, folder) == (EXPECTED, True)
