"""Joined files, the block cache, the read-ahead loop and the zip reader."""

import io
import pickle
import random
import zipfile
import zlib

import pytest

from tfless import errors
from tfless.storage.block_cache import BlockCache
from tfless.storage.compressed import read_gzip
from tfless.storage.joined import Joined
from tfless.storage.paths import as_location
from tfless.storage.read_ahead import in_threads
from tfless.storage.source import BytesSource, Tuning
from tfless.storage.zip import Zip, starts_like_zip, unpacked

DATA = random.Random(0).randbytes(300_000)
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


@pytest.fixture
def joined(tmp_path):
    for name, part in {"a": DATA[:5], "b": b"", "c": DATA[5:6], "d": DATA[6:20], "e": b""}.items():
        (tmp_path / name).write_bytes(part)
    source = Joined([as_location(tmp_path / name).open() for name in "abcde"], "model")
    yield source
    source.close()


def test_every_range_of_joined_files(joined):
    for start in range(21):
        for size in range(21 - start):
            expected = DATA[start : start + size]
            assert joined.read(start, size) == joined.window(start, size).read(0, size) == expected
            assert b"".join(bytes(part) for part in joined.scan(start, size)) == expected
    assert joined.window(7, 3).map() == DATA[7:10]
    with pytest.raises(errors.TruncatedError):
        joined.read(19, 2)


def test_joined_files_pickle_and_are_all_watched(joined, tmp_path):
    copy = pickle.loads(pickle.dumps(joined))
    assert (copy.key, copy.read(0, 20)) == (joined.key, joined.read(0, 20))
    assert Joined(joined.files[:2], "model").key != joined.key
    copy.close()
    assert not joined.has_changed()
    (tmp_path / "d").write_bytes(b"short")
    assert joined.has_changed()
    joined.close()
    (tmp_path / "c").unlink()
    with pytest.raises(errors.MissingFileError) as caught:
        pickle.loads(pickle.dumps(joined)).read(0, 1)
    assert caught.value.path == str(tmp_path / "c")


class Distant(BytesSource):
    tuning = Tuning(gap=512 << 10, request=4 << 20, task=16 << 20, threads=4)

    def __init__(self, data):
        super().__init__(data)
        self.requests = []

    def read_into(self, offset, buffer):
        self.requests.append(len(buffer))
        super().read_into(offset, buffer)


def test_the_block_cache_gives_the_file_s_bytes():
    cache, rng = BlockCache(Distant(DATA)), random.Random(1)
    for _ in range(2000):
        start = rng.randrange(len(DATA) + 1)
        size = min(int(rng.expovariate(1 / 3000)), len(DATA) - start)
        if rng.random() < 0.1:
            cache.discard()
            cache.prefetch((rng.randrange(-9, 2 * len(DATA)), 5000) for _ in range(9))
        assert cache.read(start, size) == DATA[start : start + size]
    with pytest.raises(errors.TruncatedError):
        cache.read(len(DATA) - 1, 2)


def test_scattered_structure_takes_few_bytes_and_dense_structure_few_requests():
    def requests(step):
        source = Distant(bytes(40 << 20))
        cache = BlockCache(source)
        for start in range(0, source.size - 400, step):
            cache.read(start, 16)
            cache.read(start + 16, 300)
        return source.requests

    assert sum(requests(400_000)) < 0.015 * (40 << 20)
    assert len(requests(6000)) < 25


def test_prefetched_ranges_are_not_fetched_again():
    source = Distant(DATA)
    cache = BlockCache(source)
    cache.prefetch([(10, 5), (9000, 5), (200_000, 5)])
    assert [cache.read(start, 5) for start in (10, 200_000)] == [DATA[10:15], DATA[200_000:200_005]]
    assert sorted(source.requests) == [4096, 3 * 4096]


def test_reading_ahead_keeps_order_and_stays_close():
    taken = []

    def tasks():
        for number in range(100):
            taken.append(number)
            yield number

    for number, result in enumerate(in_threads(lambda task: 1 / (50 - task), tasks(), 3)):
        assert result == 1 / (50 - number)
        assert len(taken) <= number + 5
        if number == 20:
            break
    with pytest.raises(ZeroDivisionError):
        list(in_threads(lambda task: 1 / (50 - task), tasks(), 3))


def zipped(files, method=zipfile.ZIP_DEFLATED, before=b""):
    stream = io.BytesIO()
    stream.write(before)
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return stream.getvalue()


@pytest.mark.parametrize("method", METHODS)
def test_members_of_a_padded_zip(method):
    files = {"a\\b": DATA[:9000], "folder/": b"", "é": bytes(3 << 20), "none": b""}
    # Offsets may count from the start of the file, or from that of the zip.
    for data in (zipped(files, method, before=b"\0\0"), b"\0\0" + zipped(files, method)):
        archive = Zip(BytesSource(data))
        assert starts_like_zip(data)
        assert {member.name: archive.read(member) for member in archive.members} == {
            "a/b": DATA[:9000],
            "é": bytes(3 << 20),
            "none": b"",
        }
        assert archive.find("a/b").crc == zlib.crc32(DATA[:9000])


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_member_never_unpacks_past_its_stated_size(method):
    archive = Zip(BytesSource(zipped({"a": bytes(4 << 20)}, method)))
    member = archive.members[0]._replace(size=(1 << 20) + 1)
    sizes = []
    with pytest.raises(errors.ChecksumError):
        sizes.extend(len(part) for part in unpacked(member, archive.stored(member)))
    assert sizes == [1 << 20]


@pytest.mark.parametrize("method", METHODS)
def test_a_cut_or_flipped_zip_gives_the_right_bytes_or_an_error(method):
    files = {"a": b"abc" * 20, "b": b"x"}
    data = zipped(files, method)
    refused = 0
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]):
            try:
                archive = Zip(BytesSource(damaged))
                assert {member.name: archive.read(member) for member in archive.members} == files
            except errors.Error:
                refused += 1
    assert refused > len(data)


def test_gzip_in_memory_is_bounded():
    packed = zlib.compress(bytes(1 << 20), wbits=31)
    assert read_gzip(BytesSource(packed * 3), 3 << 20) == bytes(3 << 20)
    for bomb in (packed * 4, zlib.compress(bytes(4 << 20), wbits=31)):
        with pytest.raises(errors.ResourceExhaustedError):
            read_gzip(BytesSource(bomb), 3 << 20)
    with pytest.raises(errors.TruncatedError):
        read_gzip(BytesSource(zlib.compress(DATA, wbits=31)[:-9]), 3 << 20)
