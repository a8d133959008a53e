from itertools import accumulate

from tfless import dtypes
from tfless.formats.checkpoint.entry_writer import build_entries
from tfless.formats.checkpoint.table import mask, unmask
from tfless.tensors.pieces import make_spec

from builders import Entry


def test_entries_are_spelled_as_protobuf_spells_them():
    sizes = [0, 1, 127, 0, 128, (1 << 14) - 256, 1 << 21, 1 << 35, 1 << 56, 3]
    crcs = [0, unmask(0), unmask(1), unmask(1 << 24), 2**32 - 1, 5, 6, 7, 8, 9]
    specs = [make_spec(dtypes.BY_NAME["uint8"], [size]) for size in sizes]
    expected = [
        Entry(dtype=4, shape={"dim": [{"size": size}]}, shard_id=2, offset=at, size=size, crc32c=mask(crc))
        for size, at, crc in zip(sizes, accumulate([0, *sizes]), crcs, strict=False)
    ]
    assert build_entries(2, specs, sizes, crcs) == [entry.SerializeToString() for entry in expected]
    assert build_entries(0, [], [], []) == []
