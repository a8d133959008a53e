import numpy as np
import pytest

from tfless.errors import DataLossError
from tfless.proto.varints import count_varints, encode_varints, iter_varints, read_varints
from tfless.proto.wire import varint
from tfless.storage.source import BytesSource, Window
from tfless.tensors.threads import gather


def numbers_of_every_length(dtype, count):
    rng = np.random.default_rng(0)
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, count, dtype, endpoint=True)
    return np.append(
        values >> rng.integers(0, limits.bits, count, dtype), np.array([limits.min, limits.max], dtype)
    )


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_both_ways_across_batches(dtype):
    values = numbers_of_every_length(dtype, 70_000)
    data = b"".join(map(varint, values.tolist()))
    assert encode_varints(values) == data
    assert count_varints(data) == len(values)
    decoded = read_varints(BytesSource(data), len(values), values.dtype)
    np.testing.assert_array_equal(decoded, values, strict=True)


@pytest.mark.parametrize("dtype", ["u4", "u8"])
@pytest.mark.parametrize("size", range(1, 11))
def test_numbers_of_one_length_and_of_that_length_on_average(size, dtype):
    middle = (1 << 7 * size - 7) | 0x123456789ABCDEF0 >> max(70 - 7 * size, 0)
    for numbers in ([middle, middle + 1, middle], [middle >> 7, middle << 7 & (1 << 64) - 1, middle]):
        decoded = read_varints(BytesSource(b"".join(map(varint, numbers))), 3, np.dtype(dtype))
        assert decoded.tolist() == [number & np.iinfo(dtype).max for number in numbers]


def test_a_long_run_from_a_file_on_threads():
    values = numbers_of_every_length("i8", 2_500_000)
    data = encode_varints(values)
    source = Window(BytesSource(b"?" + data), 1, len(data))
    np.testing.assert_array_equal(read_varints(source, len(values), values.dtype, gather), values)


def test_known_bytes():
    assert encode_varints(np.int32([1, 300, -1])) == b"\x01\xac\x02" + b"\xff" * 9 + b"\x01"
    assert encode_varints(np.array([True, False])) == b"\x01\x00"
    assert encode_varints(np.int32([])) == b""
    assert read_varints(BytesSource(b""), 0, np.dtype("i4")).shape == (0,)


def test_any_nonzero_number_is_true():
    data = b"\x00\x02" + varint(256) + varint(1 << 32)
    assert read_varints(BytesSource(data), 4, np.dtype(bool)).tobytes() == b"\0\1\1\1"


@pytest.mark.parametrize("count", [1, 5, 70_000])
@pytest.mark.parametrize("after", [b"", b"text", b"\xff" * 100_000])
def test_what_follows_the_last_number_is_left_alone(count, after):
    values = numbers_of_every_length("u8", count)
    data = encode_varints(values)
    batches, offsets = zip(*iter_varints(BytesSource(data + after), len(values)), strict=True)
    assert np.concatenate(batches).tolist() == values.tolist()
    assert offsets[-1] == len(data)


@pytest.mark.parametrize(
    ("data", "count", "message"),
    [
        (b"\1", 1 << 60, "cannot fit"),
        (b"\x81\1", 2, "fewer values"),
        (b"\1\x81", 2, "fewer values"),
        (b"\1\2\3", 2, "more values"),
        (b"\x81\1\x81\1", 1, "more values"),
        (b"\x80" * 10 + b"\1\1", 2, "too long"),
        (b"\x80" * 10 + b"\1", 1, "too long"),
        (b"\x80" * 30, 30, "too long"),
    ],
)
def test_damage(data, count, message):
    with pytest.raises(DataLossError, match=message):
        read_varints(BytesSource(data), count, np.dtype("i8"))
