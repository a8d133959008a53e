"""Which slices a copy keeps: a partitioned variable's, and not the cuts that only made shards fit."""

import tfless
from tfless.formats.checkpoint.keys import GRAPH_KEY

from builders import CHECKPOINTS
from samples import assert_same


def stored_in_pieces(file):
    return [name for name in file if len(file.layout(name)[1]) > 1]


def test_a_shard_policys_cuts_are_joined(tmp_path):
    source = tfless.open(CHECKPOINTS / "shard-policy")
    assert GRAPH_KEY in source and stored_in_pieces(source)
    tfless.convert(source, tmp_path / "copy")
    copy = tfless.open(tmp_path / "copy")
    assert not stored_in_pieces(copy)
    assert_same(copy.load(), source.load())


def test_a_partitioned_variables_slices_are_kept(tmp_path):
    source = tfless.open(CHECKPOINTS / "v2-partitioned")
    tfless.convert(source, tmp_path / "copy")
    copy = tfless.open(tmp_path / "copy")
    assert stored_in_pieces(copy) == stored_in_pieces(source) != []
    for name in source:
        assert copy.stored_slices(name) == source.stored_slices(name)
