"""Fresh dumps of jitted functions, from JAX and from TensorFlow."""

import numpy as np
import pytest

import tfless

from support import ask_judge
from xla_cases import ELEMENT_TYPES, assert_same, named_arrays, random_array_shape, random_value

# JAX has no arrays of the 1-bit integers or the 6-bit floats on the CPU.
TYPES = [member for member in ELEMENT_TYPES if member.bits != 6 and member.name not in ("S1", "U1")]

RUN = """
import jax, jax.numpy as jnp, numpy as np
from jax.experimental.layout import Format, Layout
jax.config.update("jax_enable_x64", True)
def flip(*arrays):
    return tuple(jnp.flip(array) for array in arrays)
device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
arrays = [np.frombuffer(data, dtype).reshape(shape) for data, dtype, shape, _ in given]
formats = tuple(Format(Layout(major_to_minor=order), device) if order else None for *_, order in given)
outputs = jax.jit(flip, out_shardings=formats, keep_unused=True)(*arrays)
answer = [np.asarray(output).tobytes() for output in outputs]
"""


def xla_flags(folder, flags):
    return {"XLA_FLAGS": " ".join(f"--xla_dump_{flag}" for flag in (f"to={folder}", *flags.split()))}


@pytest.mark.parametrize(
    "flags",
    [
        "hlo_snapshots",
        "hlo_unoptimized_snapshots",
        "hlo_unoptimized_snapshots hlo_as_proto",
        "hlo_unoptimized_snapshots hlo_as_text",
    ],
)
def test_every_type_in_and_out_of_a_jitted_function(flags, tmp_path):
    rng = np.random.default_rng(len(flags))
    shapes = [random_array_shape(rng, member) for member in TYPES for _ in range(3)]
    arrays = [random_value(rng, shape) for shape in shapes]
    if "text" in flags:  # Text does not keep the bits of a NaN.
        arrays = [np.where(a == a, a, np.ones((), a.dtype)) if a.dtype.kind in "fc" else a for a in arrays]
    given = [
        (a.tobytes(), a.dtype.name, a.shape, s.minor_to_major[::-1])
        for a, s in zip(arrays, shapes, strict=True)
    ]
    outputs = ask_judge("JAX", RUN, given, xla_flags(tmp_path, flags))

    expected = named_arrays("arg", arrays)
    if flags == "hlo_snapshots":
        results = [
            np.frombuffer(data, a.dtype).reshape(a.shape) for data, a in zip(outputs, arrays, strict=True)
        ]
        expected |= named_arrays("result", results)
    [path] = tmp_path.glob("*jit_flip*snapshot*")
    with tfless.open(path) as dump:
        assert {name for name in dump if name.startswith(("arg", "result"))} == expected.keys()
        for name, array in expected.items():
            assert_same(dump[name], array)


def test_constants_and_source_lines_through_control_flow(tmp_path):
    script = """
import jax, jax.numpy as jnp, numpy as np
table = np.arange(5000, dtype="f4").reshape(50, 100)
def model(x):
    with jax.named_scope("loop"):
        total = jax.lax.fori_loop(0, 3, lambda i, t: t * table, x)
    return total, jnp.sqrt(x)
jax.block_until_ready(jax.jit(model)(np.ones((50, 100), "f4")))
answer = model.__code__.co_firstlineno
"""
    first = ask_judge("JAX", script, env=xla_flags(tmp_path, "hlo_snapshots hlo_as_proto compress_protos"))
    table = np.arange(5000, dtype="f4").reshape(50, 100)
    paths = [*tmp_path.glob("*jit_model*.hlo.pb.gz"), *tmp_path.glob("*jit_model*snapshot*")]
    assert len(paths) == 3
    for path in paths:
        arrays = tfless.load(path)
        assert any(np.array_equal(arrays[name], table) for name in arrays if name.startswith("constant"))
    with tfless.open(paths[-1]) as dump:
        assert dump.origin("result0").startswith("jit(model)/loop/while ")
        assert dump.origin("result0").endswith(f"judge.py:{first + 2}")
        assert dump.origin("result1").endswith(f"judge.py:{first + 3}")


def test_a_tensorflow_snapshot_with_a_lost_size(tmp_path):
    script = """
import tensorflow as tf
@tf.function(jit_compile=True)
def model(x):
    return tf.unique(x)[0], x * 2
model(tf.constant([5, -1, 5, 300]))
"""
    ask_judge("TF213", script, env=xla_flags(tmp_path, "hlo_snapshots"))
    [path] = tmp_path.glob("*hlo_snapshot.pb")
    with tfless.open(path) as dump:
        assert dump["result1"].tolist() == [10, -2, 10, 600]
        assert dump.origin("result1").startswith("mul ")
        with pytest.raises(tfless.Error, match="padding"):
            dump["result0"]
    assert tfless.load(path, padding=True)["result0"][:3].tolist() == [5, -1, 300]
