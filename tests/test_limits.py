"""Input past a limit is refused in little time and memory, and docs/limits.md has every limit."""

import gzip
import io
import os
import re
import struct
import sys
import tarfile
import textwrap
import zipfile
from importlib import import_module

import cramjam
import numpy as np
import pytest
from graph.cases import const, parsed

import tfless
from tfless import errors, xla
from tfless.formats.checkpoint import files, object_graph, saved_model, state, writer
from tfless.formats.safetensors import MAX_HEADER_BYTES
from tfless.proto import text
from tfless.proto.schema import message_class
from tfless.proto.wire import bytes_header

from builders import CHECKPOINTS, Entry, bundle, copy_fixture, masked, table, varint
from support import ROOT, run_python

needs_caps = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
HEADER = (b"", b"\x08\x01")
# Over the cap on memory. Gigabytes take seconds to unpack, so two limits are lowered to suit.
UNPACKED_BYTES = 320 << 20
LOAD = f"""
import tfless.formats.hlo.file, tfless.storage.members
tfless.formats.hlo.file.MAX_UNZIPPED_BYTES = {UNPACKED_BYTES}
tfless.storage.members.FREE_EXPANSION_BYTES = {UNPACKED_BYTES // 8}
tfless.load(sys.argv[1])
"""


def capped(code, *args):
    """The last line that `code` prints or raises, given 256 MiB more memory and 30 s of processor time."""
    prelude = """
        import resource, sys, numpy as np, tfless
        from tfless import ops, xla
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    """
    # Each thread's heap reserves 64 MiB, so keep to one.
    done = run_python(
        "-c", textwrap.dedent(prelude) + code, *args, env=os.environ | {"MALLOC_ARENA_MAX": "1"}
    )
    return (done.stdout + done.stderr).strip().rpartition("\n")[2]


def written(path, data, size=None):
    """With `size`, a sparse file that starts with `data`."""
    path.write_bytes(data)
    os.truncate(path, size or len(data))
    return path


def high_rank(folder):
    entry = Entry(dtype=1, shape={"dim": [{"size": 2}] * 100_000}).SerializeToString()
    return written(folder / "m.index", table([HEADER, (b"a", entry)]))


def long_shared_names(folder):
    """Each of 20,000 names repeats the megabyte before it: 20 GB in all."""
    block = b"\0\0\2\x08\x01" + b"\0" + varint(1 << 20) + b"\0" + b"a" * (1 << 20)
    block += b"".join(varint((1 << 20) + number) + b"\1\0a" for number in range(20_000))
    return one_block(folder, block + struct.pack("<IIB", 0, 1, 0))


def snappy_claim(folder):
    return one_block(folder, varint(2**32 - 1) + bytes(cramjam.snappy.compress_raw(bytes(99)))[1:] + b"\1")


def one_block(folder, stored):
    handle = b"\0" + varint(len(stored) - 1)
    index = b"\0\1" + varint(len(handle)) + b"z" + handle + struct.pack("<IIB", 0, 1, 0)
    footer = (handle + varint(len(stored) + 4) + varint(len(index) - 1)).ljust(40, b"\0") + table([HEADER])[
        -8:
    ]
    blocks = b"".join(block + struct.pack("<I", masked(block)) for block in (stored, index))
    return written(folder / "m.index", blocks + footer)


def large_state_file(folder):
    return written(folder / "checkpoint", b'model_checkpoint_path: "m"\n', 16 * state.MAX_STATE_BYTES)


def large_safetensors_header(folder):
    size = 10 * MAX_HEADER_BYTES
    return written(folder / "m.safetensors", struct.pack("<Q", size) + b"{", 8 + size)


def npz_with(folder, member, file_size=None):
    with zipfile.ZipFile(folder / "m.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", member)
        archive.infolist()[0].file_size = file_size or len(member)
    return folder / "m.npz"


def large_npy_header(folder):
    return npz_with(folder, b"\x93NUMPY\2\0" + struct.pack("<I", 2**32 - 1) + b" " * 100_000)


def deflate_claim(folder):
    header = {"descr": "|u1", "fortran_order": False, "shape": (1 << 30,)}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return npz_with(folder, stream.getvalue(), stream.tell() + (1 << 30))


def large_text(folder):
    return written(folder / "g.pbtxt", b'node { name: "a" op: "NoOp" }\n', text.MAX_TEXT_BYTES + 1)


def deep_text(folder):
    return written(folder / "g.pbtxt", b"node {" * 1_000_000)


def deep_binary(folder):
    value = bytes(2000)
    for _ in range(1000):  # AttrValue.func, NameAttrList.attr and the map entry's value.
        for number in (2, 2, 10):
            value = bytes_header(number, len(value)) + value
    for number, start in ((2, b"\n\1k"), (5, b"\n\1a\x12\4NoOp"), (1, b"")):
        value = start + bytes_header(number, len(value)) + value
    return written(folder / "g.pb", value)


def filled_constants(folder):
    graph = parsed([const(f"c{number}", shape=(1 << 27,)) for number in range(1000)])
    return written(folder / "g.pb", graph.SerializeToString())


def gzip_of_zeros(folder):
    head = gzip.compress(xla.Literal.from_numpy(np.arange(9)).to_bytes())
    return written(folder / "d.pb.gz", head + gzip.compress(bytes(1 << 24)) * (UNPACKED_BYTES >> 24))


def tar_of_zeros(folder):
    member = tarfile.TarInfo("m.safetensors")
    member.size = UNPACKED_BYTES
    zeros = gzip.compress(bytes(1 << 24)) * (1 + (member.size >> 24))
    return written(folder / "m.tar.gz", gzip.compress(member.tobuf()) + zeros)


@needs_caps
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (high_rank, "ResourceExhaustedError.*rank 100000"),
        (long_shared_names, "ResourceExhaustedError.*expand past 128"),
        (snappy_claim, "DataLossError.*cannot be decompressed"),
        (large_state_file, "too large to be a checkpoint state file"),
        (large_safetensors_header, "ResourceExhaustedError.*safetensors' limit"),
        (large_npy_header, "DataLossError.*valid .npy header"),
        (deflate_claim, "DataLossError.*not what the archive holds"),
        (large_text, "ResourceExhaustedError.*protobuf text is past the limit"),
        (deep_text, "ResourceExhaustedError.*nest deeper"),
        (deep_binary, "ResourceExhaustedError.*nest deeper"),
        (filled_constants, "ResourceExhaustedError.*repeating one stored value"),
        (gzip_of_zeros, "ResourceExhaustedError.*unpacks to over"),
        (tar_of_zeros, "ResourceExhaustedError.*expands past"),
    ],
)
def test_a_file_past_a_limit(tmp_path, make, message):
    assert re.match(rf"tfless\.errors\..*{message}", capped(LOAD, make(tmp_path)))


@needs_caps
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("str(xla.Literal.from_numpy(np.empty((1 << 40, 0))))", "ResourceExhaustedError.*empty rows"),
        ("xla.Shape.parse('(' * 10**6)", "ResourceExhaustedError.*64"),
        ("xla.Literal.from_numpy(np.broadcast_to(np.int8(1), 1 << 31)).to_bytes()", "Resource.*at most"),
        ("ops.attr_from_python(np.broadcast_to(np.int8(1), 1 << 31), 'tensor')", "ResourceExhausted.*2 GiB"),
        ("ops.ApiInfo.from_op('Split').bind(0, [1.0], 10**9).output_dtypes", "ResourceExhaustedError"),
    ],
)
def test_an_argument_past_a_limit(code, message):
    assert re.match(rf"tfless\.errors\.{message}", capped(code))


@needs_caps
def test_filled_constants_are_verified_without_being_filled(tmp_path):
    assert capped("print(tfless.verify(sys.argv[1]).ok)", filled_constants(tmp_path)) == "True"


@needs_caps
@pytest.mark.parametrize(("dtype", "shape"), [(4, [2**32 + 9]), (7, [])])
def test_a_tensor_larger_than_memory(tmp_path, dtype, shape):
    entry = Entry(dtype=dtype, shape={"dim": [{"size": size} for size in shape]}, size=2**32 + 9)
    model = bundle(tmp_path / "m", {}, tamper=lambda entries: entries.update({b"a": entry}))
    written(tmp_path / "m.data-00000-of-00001", varint(2**32), entry.size)
    refusal = capped("tfless.load(sys.argv[1])", model)
    assert re.match(r"tfless\.errors\.ResourceExhaustedError.*'a'.*fit in memory", refusal)


def test_offsets_past_4_gib(tmp_path):
    def tamper(entries):
        entries[b"a"] = Entry(dtype=4, shape={"dim": [{"size": 2**32 + 3}]}, size=2**32 + 3)
        entries[b"b"].offset = 2**32

    model = bundle(tmp_path / "m", {"b": np.uint8([7, 8, 9])}, tamper=tamper)
    with open(tmp_path / "m.data-00000-of-00001", "wb") as data:
        data.seek(2**32)
        data.write(b"\7\x08\x09")
    assert tfless.open(model)["b"].tolist() == [7, 8, 9]
    assert tfless.open(model, verify=False).lazy("a")[:: 2**31].tolist() == [0, 0, 7]


def test_a_deep_object_is_labelled_from_its_key():
    key, depth = "deep/.ATTRIBUTES/VARIABLE_VALUE", 100 * object_graph.MAX_PATH_LENGTH
    nodes = [{"children": [{"node_id": number + 1, "local_name": "x"}]} for number in range(depth)]
    nodes.append({"attributes": [{"checkpoint_key": key}]})
    data = message_class("checkpoint", "TrackableObjectGraph")(nodes=nodes).SerializeToString()
    assert object_graph.ObjectGraph(data, [key]).labels()[key].path == ("deep",)


def test_objects_that_all_claim_every_tensor():
    keys = [f"a/.ATTRIBUTES/{number}" for number in range(1000, 2000)]
    nodes = [{"attributes": [{"checkpoint_key": "a/.ATTRIBUTES/"}]}] * (object_graph.MAX_SHARING + 1)
    data = message_class("checkpoint", "TrackableObjectGraph")(nodes=nodes).SerializeToString()
    with pytest.raises(errors.DataLossError, match="very many objects"):
        object_graph.ObjectGraph(data, keys)


def test_empty_rows_are_not_spelled_out(tmp_path, cli):
    tfless.save(tmp_path / "m", {"a": np.empty((1 << 40, 0))})
    assert cli("show", tmp_path / "m", "a").status == 0
    assert "empty rows" in cli("show", tmp_path / "m", "a", "--json").err


def test_an_offset_of_thousands_of_digits(tmp_path):
    header = b'{"a":{"dtype":"I8","shape":[1],"data_offsets":[0,%b]}}' % (b"9" * 4300)
    with pytest.raises(errors.DataLossError, match="impossible"):
        tfless.load(written(tmp_path / "m.safetensors", struct.pack("<Q", len(header)) + header))


@needs_caps
def test_patterns_that_fit_nothing_are_cheap(tmp_path):
    tfless.save(tmp_path / ("a" * 99), {})
    # The last line of the error is the checkpoint beside it.
    assert capped("tfless.open(sys.argv[1])", tmp_path / ("*a" * 20 + "b")).strip() == str(
        tmp_path / ("a" * 99)
    )
    line = b'all_model_checkpoint_paths: "m-?????-of-99999"\n'
    written(tmp_path / "checkpoint", b'model_checkpoint_path: "m"\n' + line * 200)
    code = "print(len(tfless.train.get_checkpoint_state(sys.argv[1]).all_model_checkpoint_paths))"
    assert capped(code, tmp_path) == "200"


def test_a_pattern_finds_the_last_shard_of_many(tmp_path):
    written(tmp_path / "m-00099-of-00100", (CHECKPOINTS / "v1-dtypes").read_bytes())
    assert tfless.open(tmp_path / "m-?????-of-00100")["int8/matrix"].shape == (3, 5)


def test_the_last_shard_takes_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_SHARDS", 2)
    tfless.save(tmp_path / "m", dict.fromkeys("abc", np.int8(1)), max_shard_size=1)
    assert [path.stat().st_size for path in sorted(tmp_path.glob("*.data-*"))] == [1, 2]


def test_folders_that_nest_too_deeply_are_not_copied(tmp_path):
    model = copy_fixture("model", tmp_path)
    model.joinpath(*"d" * (saved_model.MAX_FOLDER_DEPTH + 1)).mkdir(parents=True)
    with pytest.raises(errors.InvalidArgumentError, match="nest too deeply"):
        tfless.save(tmp_path / "copy", tfless.open(model), saved_model=model)
    assert os.listdir(tmp_path) == ["model"]


def test_only_so_many_files_are_examined(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_SNIFFED_FILES", 1)
    written(tmp_path / "notes", b"?")
    path = copy_fixture("v1-dtypes", tmp_path)
    with pytest.raises(errors.EmptyFolderError):
        tfless.open(tmp_path)
    assert list(tfless.open(path)) == list(tfless.open(CHECKPOINTS / "v1-dtypes"))


def test_the_manual_has_every_limit_at_its_value():
    pytest.importorskip("aiohttp_retry", reason="one limit is in a module that needs the remote extra")
    rows = re.findall(r"\| ([^|]+) \| `([\w.]+)` \|", (ROOT / "docs/limits.md").read_text("utf-8"))
    for figure, constant in rows:
        module, _, name = constant.rpartition(".")
        is_under, number, power, unit = re.fullmatch(
            r"(under )?([\d,]+)(?:\*\*(\d+))?( .iB)?", figure
        ).groups()
        value = (
            int(number.replace(",", "")) ** int(power or 1)
            << {None: 0, " KiB": 10, " MiB": 20, " GiB": 30}[unit]
        )
        assert getattr(import_module(f"tfless.{module}"), name) == value - bool(is_under), constant
    package = ROOT / "src/tfless"
    in_source = {
        ".".join((*path.relative_to(package).with_suffix("").parts, name))
        for path in package.rglob("*.py")
        for name in re.findall(r"(?m)^(MAX_\w+) =", path.read_text("utf-8"))
    }
    not_on_input = ("MAX_VARINT_BYTES", "MAX_BINS", "MAX_GROUP", "MAX_SHOWN_VALUES", "MAX_SHOWN_BYTES")
    assert {name for name in in_source if not name.endswith(not_on_input)} <= {name for _, name in rows}
