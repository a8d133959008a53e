"""The engine and its files: several of them, shared checksums, refusals and few descriptors."""

import os
import pickle
import zlib
from functools import partial

import numpy as np
import pytest

import tfless
from tfless import dtypes, errors
from tfless.formats.checkpoint.files import CheckpointFiles
from tfless.formats.checkpoint.opening import open_checkpoint
from tfless.locate import find_variables, resolve
from tfless.storage.local import LocalFile
from tfless.tensors.pieces import Piece, Span, make_spec
from tfless.tensors.stored import StoredFile

from builders import bundle, copy_fixture, patch
from samples import assert_same, same, sample
from support import run_python

BYTES = dtypes.BY_NAME["uint8"]


class Shards(StoredFile):
    """A tensor of eight bytes in each file of a folder."""

    def __init__(self, folder):
        first, *rest = (LocalFile(str(path), path.name) for path in sorted(folder.iterdir()))
        super().__init__(str(folder), first, True)
        self.homes = {source.name: source for source in [first, *map(self.add_source, rest)]}
        self.reopen = partial(Shards, folder)

    def _names(self):
        return self.homes

    def _find(self, name):
        return make_spec(BYTES, [8])

    def _pieces(self, name, spec):
        return [Piece(self.homes[name], 0, 8)]


class OneSpan(StoredFile):
    """Tensors of 256 bytes, 300 apart, under one CRC-32."""

    has_checksums = True

    def __init__(self, path, data):
        super().__init__(str(path), LocalFile(str(path), path.name), True)
        self.crc, self.span = zlib.crc32(data), Span(0, len(data), is_zip=True)

    def _names(self):
        return map(str, range(self.span.size // 300))

    def _find(self, name):
        return make_spec(BYTES, [256])

    def _pieces(self, name, spec):
        return [Piece(self.sources[0], 300 * int(name), 256, self.crc, self.span)]


@pytest.fixture
def shards(tmp_path):
    for number in range(40):
        (tmp_path / f"{number:02}").write_bytes(bytes([number] * 8))
        os.utime(tmp_path / f"{number:02}", (0, 0))
    return tmp_path


@pytest.mark.parametrize("name", ["00", "05", "39"])
def test_any_file_that_changes_is_noticed(shards, name):
    with Shards(shards) as file:
        pickled = pickle.dumps(file)
        assert pickle.loads(pickled)["39"].tolist() == [39] * 8
        patch(shards / name, 0, 1)
        with pytest.raises(errors.DataLossError, match=f"{name}.*changed after it was opened"):
            file[name]
    with pytest.raises(errors.DataLossError, match="changed after it was opened"):
        pickle.loads(pickled)


@pytest.mark.parametrize("count", [1000, 3600])
def test_a_shared_checksum_is_checked_once(tmp_path, fetched, count):
    path, data = tmp_path / "one.data-span", sample("uint8", (count, 300))
    path.write_bytes(data)
    expected = {str(number): row[:256] for number, row in enumerate(data)}
    assert_same(OneSpan(path, data.tobytes()).load(), expected)
    assert len(fetched) < 6 and sum(fetched) <= data.nbytes
    fetched.clear()
    file = OneSpan(path, data.tobytes())
    assert all(same(file[name], expected[name]) for name in file)
    assert sum(fetched) < 2.1 * data.nbytes
    patch(path, 299, 1)
    for read in (OneSpan.load, lambda file: file["7"], tfless.stats):
        with pytest.raises(errors.ChecksumError):
            read(OneSpan(path, data.tobytes()))


@pytest.mark.parametrize("size", [10, 20_000, 150_000, 300_001, 5_000_001])
def test_damage_is_pinned_on_its_tensor_at_every_size(tmp_path, size):
    tensors = {name: sample("int32", (size,)) + number for number, name in enumerate("abc")}
    tfless.save(tmp_path / "m", tensors)
    patch(tmp_path / "m.data-00000-of-00001", 8 * size - 1, 1)
    with tfless.open(tmp_path / "m") as file:
        assert same(file["a"], tensors["a"]) and same(file["c"], tensors["c"])
        for read in (lambda: file["b"], file.load, partial(file.load, mmap=True)):
            with pytest.raises(errors.ChecksumError, match="'b'"):
                read()
        assert [problem.tensor for problem in tfless.verify(file).problems] == ["b"]


@pytest.mark.parametrize("refusal", [errors.PermissionDeniedError, errors.UnavailableError])
@pytest.mark.parametrize("fixture", ["v1-partitioned", "v2-partitioned", "plain"])
def test_a_refusal_at_any_read_is_not_damage(tmp_path, monkeypatch, fixture, refusal):
    if fixture == "plain":
        tensors = {"tiny": np.ones(3), "large": np.ones(9000), "words": np.array([b"a", b"bc"], object)}
        prefix = bundle(tmp_path / "m", tensors)
    else:
        prefix = copy_fixture(fixture, tmp_path)
    files = CheckpointFiles.of(find_variables(resolve(prefix, None)))
    read_into, reads, refused = LocalFile.read_into, [], 0

    def refusing(self, offset, buffer):
        reads.append(offset)
        if 0 < refused <= len(reads):
            raise refusal("no.", path=self.name)
        read_into(self, offset, buffer)

    monkeypatch.setattr(LocalFile, "read_into", refusing)
    assert tfless.verify(open_checkpoint(files)).ok
    for refused in range(1, len(reads) + 1):  # noqa: B007
        reads.clear()
        with pytest.raises(refusal):
            tfless.verify(open_checkpoint(files))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such limit")
def test_few_descriptors(tmp_path):
    tfless.save(tmp_path / "m", {f"t{number}": np.int32([number]) for number in range(150)}, max_shard_size=1)
    script = """
import os, resource, sys, tfless
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
mapped, file = tfless.load(sys.argv[1], mmap=True), tfless.open(sys.argv[1])
file.load()
spare = [os.open(os.devnull, os.O_RDONLY) for _ in range(32)]
print(sum(array[0] for array in mapped.values()), sum(file[name][0] for name in file))
"""
    assert run_python("-c", script, tmp_path / "m").stdout.split() == ["11175", "11175"]
