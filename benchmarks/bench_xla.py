"""XLA literals and dumps, beside a plain copy and beside the protobuf classes that TensorFlow ships."""

import sys

import numpy as np
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.compiler.xla.service import hlo_pb2

import tfless
from tfless.xla import Literal, Shape

from harness import TFLESS, Row, best_of, process

CLASSES = "generated classes"
RNG = np.random.default_rng(0)


def to_numpy(data):
    return Literal.from_bytes(data).to_numpy()


def to_bytes(array):
    return Literal.from_numpy(array).to_bytes()


def values_of(literal, dtype):
    field = Shape.array(dtype).element_type.text + "s"
    return np.array(getattr(literal, field), dtype).reshape(literal.shape.dimensions)


def classes_to_numpy(data, dtype):
    return values_of(xla_data_pb2.LiteralProto.FromString(data), dtype)


def classes_to_bytes(array):
    shape = Shape.array(array.dtype, array.shape)
    fields = {shape.element_type.text + "s": array.ravel().tolist()}
    literal = xla_data_pb2.LiteralProto(shape=xla_data_pb2.ShapeProto.FromString(shape.to_bytes()), **fields)
    return literal.SerializeToString()


def floats(scratch):
    array = RNG.random((8192, 8192), np.float32)
    data = to_bytes(array)
    assert np.array_equal(classes_to_numpy(data, array.dtype), to_numpy(data))
    ours = best_of(lambda: to_numpy(data))
    work = "256 MiB of f32, bytes to NumPy"
    yield Row(work, ours, "array.copy()", best_of(array.copy), 1 / 1.5)
    yield Row(work, ours, CLASSES, best_of(lambda: classes_to_numpy(data, array.dtype)), 4)
    ours = best_of(lambda: to_bytes(array))
    yield Row("256 MiB of f32, NumPy to bytes", ours, "array.tobytes()", best_of(array.tobytes), 1 / 1.5)

    by_column = Literal.from_numpy(array, "f32[8192,8192]{0,1}").to_bytes()
    ours = best_of(lambda: to_numpy(by_column), 2)
    yield Row(f"{work}, layout {{0,1}}", ours, "array.T.copy()", best_of(array.T.copy, 2))

    path = scratch / "literal.pb"
    programs = {
        "Literal.from_bytes": "tfless.xla.Literal.from_bytes(open(sys.argv[1], 'rb').read()).to_numpy()",
        "tfless.load": "tfless.load(sys.argv[1])",
    }
    for layout in ("{1,0}", "{0,1}"):
        path.write_bytes(Literal.from_numpy(array, "f32[8192,8192]" + layout).to_bytes())
        allowed = (path.stat().st_size + array.nbytes) / 1e6 + 100
        for name, program in programs.items():
            seconds, peak = process([sys.executable, "-c", "import sys, tfless.xla; " + program, path], 2)
            note = f"peak {peak:.0f} MB; target {allowed:.0f} MB" + " **missed**" * (peak > allowed)
            yield Row(
                f"256 MiB of f32 from a file, layout {layout}, {name}, whole process", seconds, note=note
            )


def integers():
    count = 4 << 20
    arrays = {
        "pred": RNG.random(count) < 0.5,
        "s32 under 100": RNG.integers(0, 100, count, np.int32),
        "s32 token ids": RNG.integers(0, 50_000, count, np.int32),
        "s32 around zero": RNG.integers(-1000, 1000, count, np.int32),
        "s32 negative": RNG.integers(-1000, 0, count, np.int32),
        "u32 random bits": RNG.integers(0, 1 << 32, count, np.uint32),
        "s64 random bits": RNG.integers(-(1 << 63), 1 << 63, count, np.int64),
    }
    for name, array in arrays.items():
        yield from both_ways(f"4 Mi {name}", array, 1, target=1)


def both_ways(name, array, calls, target=None):
    def each(work, *args, repeat=5):
        return best_of(lambda: [work(*args) for _ in range(calls)], repeat) / calls

    data = to_bytes(array)
    assert data == classes_to_bytes(array) and np.array_equal(to_numpy(data), array)
    theirs = each(classes_to_numpy, data, array.dtype)
    yield Row(f"{name}, bytes to NumPy", each(to_numpy, data), CLASSES, theirs, target)
    theirs = each(classes_to_bytes, array, repeat=2)
    yield Row(f"{name}, NumPy to bytes", each(to_bytes, array, repeat=2), CLASSES, theirs, target)


def snapshot(scratch):
    """A training step's worth: many arguments, and a module that is mostly instructions with no tensor."""
    message = hlo_pb2.HloSnapshot()
    module = message.hlo.hlo_module
    module.name, module.entry_computation_name = "jit_step", "main"
    entry = module.computations.add(name="main", id=1, root_id=50_000)
    scalar = xla_data_pb2.LiteralProto.FromString(to_bytes(np.float32(1)))
    for number in range(50_001):
        step = entry.instructions.add(name=f"op.{number}", opcode="add", id=number, shape=scalar.shape)
        step.metadata.op_name = f"jit(step)/layer{number // 100}/add"
        if number < 400:
            step.opcode, step.parameter_number = "parameter", number
            message.arguments.add().ParseFromString(to_bytes(RNG.random((256, 512), np.float32)))
        elif number % 25 == 0:
            step.opcode = "constant"
            step.literal.CopyFrom(scalar)
    message.result.CopyFrom(scalar)
    path = scratch / "snapshot.pb"
    path.write_bytes(message.SerializeToString())

    def with_classes():
        parsed = hlo_pb2.HloSnapshot.FromString(path.read_bytes())
        steps = parsed.hlo.hlo_module.computations[0].instructions
        literals = [*parsed.arguments, parsed.result, *(s.literal for s in steps if s.opcode == "constant")]
        return [values_of(literal, np.float32) for literal in literals]

    assert len(with_classes()) == len(tfless.load(path))
    work = "a 200 MiB snapshot of 400 arguments and 50,000 instructions"
    yield Row(f"load {work}", best_of(lambda: tfless.load(path), 3), CLASSES, best_of(with_classes, 3))
    seconds, peak = process([TFLESS, "ls", path])
    yield Row("`tfless ls` on it, whole process", seconds, note=f"peak {peak:.0f} MB")


def run(scratch):
    yield from floats(scratch)
    yield from integers()
    yield from both_ways("f32[2,3]", RNG.random((2, 3), np.float32), 1000)
    yield from snapshot(scratch)
