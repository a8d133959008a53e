"""Small files, cut at every length and with a bit flipped in every byte: the right values or an Error."""

import numpy as np
import pytest

import tfless
from tfless.proto.schema import parse

from builders import CHECKPOINTS, bundle, copy_fixture, table, table_items
from samples import same, sample

TENSORS = {dtype: sample(dtype, (2, 2)) for dtype in ("float32", "int64", "string", "bool")}
NUMBERS = {name: TENSORS[name] for name in ("float32", "bool")}


def v1(folder, fixture, names, **layout):
    """Some of the tensors of a V1 fixture, in one file."""
    items = [item for path in CHECKPOINTS.glob(f"{fixture}*") for item in table_items(path)]
    header = parse("checkpoint", "SavedTensorSlices", b"".join(value for key, value in items if not key))
    listed = [tensor for tensor in header.meta.tensor if tensor.name in names]
    stored = sorted(item for item in items if item[0][1:].partition(b"\0")[0] in names)
    header = type(header)(meta={"tensor": listed}).SerializeToString()
    (folder / "model").write_bytes(table([(b"", header), *stored], **layout))
    return folder / "model"


def npz(folder, save):
    save(folder / "model.npz", **NUMBERS)
    return folder / "model.npz"


V1_NAMES = (b"float32/matrix", b"int8/matrix", b"string/scalar", b"float64/empty")
MAKERS = {
    "v2": lambda folder: bundle(folder / "model", TENSORS, per_block=2),
    "v2, snappy and big-endian": lambda folder: bundle(folder / "model", TENSORS, True, snappy=True),
    "v2, sliced over shards": lambda folder: copy_fixture("shard-policy", folder),
    "v1": lambda folder: v1(folder, "v1-dtypes", V1_NAMES, per_block=2),
    "v1, snappy": lambda folder: v1(folder, "v1-dtypes", V1_NAMES, snappy=True),
    "v1, sliced": lambda folder: v1(folder, "v1-partitioned", (b"half", b"middle"), per_block=3),
    "npz": lambda folder: npz(folder, np.savez),
    "npz, compressed": lambda folder: npz(folder, np.savez_compressed),
}


def cuts(data):
    return ((size, data[:size]) for size in range(len(data)))


def flips(data):
    for at, bit in enumerate(np.random.default_rng(0).integers(8, size=len(data))):
        yield at, data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def outcomes(path, expected):
    """For each way of reading: True for the right values, False for wrong ones, None for an Error."""

    def attempt(read):
        try:
            return read()
        except tfless.Error as error:
            assert str(path.parent) in str(error)
            return None

    def all_of(found):
        return found.keys() == expected.keys() and all(same(found[name], expected[name]) for name in found)

    if (file := attempt(lambda: tfless.open(path))) is None:
        return [None]
    with file:
        # By name first, while the index is still searched and not listed. `get` must not hide damage.
        found = [attempt(lambda n=name: same(file.get(n), expected[n])) for name in expected]
        found += [attempt(lambda m=mmap: all_of(file.load(mmap=m))) for mmap in (False, True)]
        is_sound = tfless.verify(file).ok
    with tfless.open(path) as file:
        found += [
            attempt(lambda n=name: same(file.lazy(n)[1:], expected[n][1:]))
            for name in expected
            if expected[name].ndim
        ]
    return [*found, all(found) if is_sound else None]


@pytest.mark.parametrize("damage", [cuts, flips])
@pytest.mark.parametrize("kind", MAKERS)
def test_damage_anywhere(tmp_path, kind, damage):
    path = MAKERS[kind](tmp_path)
    expected = tfless.load(path)
    assert len(expected) > 1 and all(outcomes(path, expected))
    wrong, refused = [], 0
    for file in sorted(tmp_path.iterdir()):
        original = file.read_bytes()
        for where, data in [*damage(original), ("restored", original)]:
            file.unlink()  # Faster than truncating, which makes some file systems flush.
            file.write_bytes(data)
            found = outcomes(path, expected)
            wrong += [(file.name, where)] * (False in found)
            refused += None in found
    assert wrong == []
    assert refused > sum(file.stat().st_size for file in tmp_path.iterdir()) / 2
