"""Protobuf fields may be shuffled, repeated or unknown. Each short cut must then agree with a full parse."""

import random
from pathlib import Path

import numpy as np
import pytest

import tfless
from tfless import dtypes, errors
from tfless.proto.wire import Scanner
from tfless.storage.source import BytesSource

from builders import Entry, bundle, copy_fixture, table, table_items, varint
from samples import assert_same, same

TENSORS = {f"t{number:02}": np.int32([number, 1]) for number in range(20)}
UNKNOWN = [b"\x78\x05", b"\xf2\x01\x02\x08\x01", b"\xfd\x01abcd", b"\xf9\x01abcdefgh"]


@pytest.fixture(autouse=True, params=["small index", "large index"])
def index_size(request, monkeypatch):
    if request.param == "large index":
        monkeypatch.setattr("tfless.formats.checkpoint.table.MAX_REMEMBERED_BYTES", 0)
        monkeypatch.setattr("tfless.formats.checkpoint.entries._WORTH_NUMPY", 0)


def fields_of(message):
    ends = [field.end for field in Scanner(BytesSource(message)).fields()]
    return [message[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def nested(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def payload_of(field):
    (found,) = Scanner(BytesSource(field)).fields()
    return field[found.start :]


def outcome(read):
    try:
        array = read()
    except errors.Error:
        return None
    return array.dtype, array.shape, array.tobytes()


def every_way(prefix, name):
    def after_listing():
        with tfless.open(prefix) as file:
            file.intact_specs()
            return file[name]

    reads = (
        lambda: tfless.open(prefix)[name],
        lambda: tfless.open(prefix).lazy(name)[...],
        after_listing,
        lambda: tfless.load(prefix)[name],
        lambda: tfless.load(prefix, verify=False)[name],
        lambda: tfless.load(prefix, mmap=True)[name],
    )
    return {outcome(read) for read in reads}


def with_entry(tmp_path, change):
    def tamper(entries):
        entries[b"t10"] = change(entries[b"t10"].SerializeToString())

    return bundle(tmp_path / "m", TENSORS, tamper=tamper)


@pytest.mark.parametrize("seed", range(16))
def test_a_v2_entry_in_any_spelling(tmp_path, seed):
    chance = random.Random(seed)

    def respell(entry):
        fields = fields_of(entry) + chance.sample([*UNKNOWN, b"\x22\x01\x08", b"\x18\x00"], seed % 3)
        if seed % 2:
            chance.shuffle(fields)
        overridden = [b"\x08\x01", b"\x20\x04", b"\x28\x04", b"\x35abcd", b"\x12\x00"]
        respelled = b"".join(chance.sample(overridden, seed % 4) + fields)
        assert Entry.FromString(respelled).offset == 80
        return respelled

    prefix = with_entry(tmp_path, respell)
    assert every_way(prefix, "t10") == {outcome(lambda: TENSORS["t10"])}
    assert_same(tfless.load(prefix), TENSORS)
    assert tfless.verify(prefix).ok


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        (b"\x08\x01", TENSORS["t10"].view(np.float32)),
        (b"\x12\x04\x12\x02\x08\x01", TENSORS["t10"].reshape(2, 1)),
        (b"\x3a\x00", None),
        (b"\x28\x04", None),
        (b"\x18\x01", None),
    ],
    ids=["dtype", "shape", "slices", "size", "shard"],
)
def test_a_later_v2_field_changes_the_entry(tmp_path, extra, expected):
    prefix = with_entry(tmp_path, lambda entry: entry + extra)
    assert every_way(prefix, "t10") == {None if expected is None else outcome(lambda: expected)}
    assert tfless.verify(prefix).ok == (expected is not None)


def test_an_offset_of_zero_that_is_spelled_out(tmp_path):
    def tamper(entries):
        dtype, shape, *rest = fields_of(entries[b"t00"].SerializeToString())
        entries[b"t00"] = b"".join([dtype, shape, b"\x20\x80\x00", *rest])

    assert_same(tfless.load(bundle(tmp_path / "m", TENSORS, tamper=tamper)), TENSORS)


def test_an_index_that_is_replaced_is_not_remembered(tmp_path):
    for number in range(3):
        tensors = {"a": np.int32([number] * (number + 1))}
        assert_same(tfless.load(bundle(tmp_path / "m", tensors)), tensors)


def respelled_v1(tmp_path, respell):
    prefix = copy_fixture("v1-partitioned", tmp_path)
    expected = tfless.load(prefix)
    for path in filter(Path.is_file, tmp_path.iterdir()):
        items = [(key, respell(value) if key else value) for key, value in table_items(path)]
        path.write_bytes(table(items))
    return prefix, expected


@pytest.mark.parametrize("seed", range(8))
def test_v1_values_in_any_spelling(tmp_path, seed):
    chance = random.Random(seed)

    def mixed(fields):
        fields = [*fields, *chance.sample(UNKNOWN, chance.randrange(3))]
        chance.shuffle(fields)
        return fields

    def respell(value):
        name, extents, tensor = fields_of(payload_of(value))
        values = payload_of(tensor)
        tensor = nested(3, b"".join(chance.sample([values, chance.choice([b"", *UNKNOWN])], 2)))
        fields = mixed([name, extents, tensor, nested(3, b"") * (seed % 2)])
        cut = chance.randrange(len(fields)) if seed % 3 == 0 else 0
        halves = [nested(2, b"".join(half)) for half in (fields[:cut], fields[cut:]) if half]
        return b"".join(mixed(halves))

    prefix, expected = respelled_v1(tmp_path, respell)
    assert_same(tfless.load(prefix), expected)
    assert all(same(tfless.open(prefix).lazy(name)[1::2], expected[name][1::2]) for name in expected)
    assert tfless.verify(prefix).ok


def test_an_unknown_v1_field_that_ends_like_values_is_not_taken_for_them(tmp_path):
    def respell(value):
        *_, tensor = fields_of(payload_of(value))
        return value + nested(9, tensor[:-1] + bytes([tensor[-1] ^ 1]))

    prefix, expected = respelled_v1(tmp_path, respell)
    assert_same(tfless.load(prefix), expected)


def test_v1_values_that_are_given_twice_are_too_many(tmp_path):
    prefix, _ = respelled_v1(tmp_path, lambda value: value * 2)
    assert tfless.open(prefix).info("rows").dtype is dtypes.BY_NAME["float32"]
    assert every_way(prefix, "rows") == {None}
