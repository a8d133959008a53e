import contextlib
import random
import shutil
import tracemalloc

import numpy as np
import pytest
from google.protobuf import text_format
from graph.cases import GRAPHS, const, node, parsed, written

import tfless
from tfless import errors, graph, ops
from tfless.formats.graphdef import recognise
from tfless.formats.graphdef.constants import Constants
from tfless.proto.schema import parse
from tfless.proto.wire import bytes_header
from tfless.storage.source import BytesSource

from support import CORPUS, SHARED, needs_shared

FROZEN = (GRAPHS / "frozen.pb").read_bytes()
SAVED_MODEL = (GRAPHS / "tf1/saved_model.pb").read_bytes()
META_GRAPH = parse("graph", "SavedModel", SAVED_MODEL).meta_graphs[0].SerializeToString()
BINARY = pytest.mark.parametrize("data", [FROZEN, META_GRAPH, SAVED_MODEL], ids=["graph", "meta", "model"])
VALUES = {
    "dense/kernel": np.arange(6, dtype=np.float32).reshape(2, 3),
    "empty": np.zeros((0, 3), np.int64),
    "filled": np.full((3, 4), 0.5, np.float32),
    "flag": np.array(True),
    "large": np.arange(2048, dtype=np.float32).reshape(64, 32),
    "large_half": np.arange(-700, 700).astype(np.float16),
    "large_padded": np.array([*range(1000), 999], np.float32),
    "large_strings": np.array([b"word%d" % number for number in range(500)], object),
    "padded": np.array([1, 2, 2, 2, 2], np.int32),
    "strings": np.array([b"a", b"\xff\0"], object),
}


def constants(data, force=True):
    return Constants(BytesSource(data, "g.pb"), verify=True, force=force)


def as_text(data):
    return text_format.MessageToString(parse("graph", "GraphDef", data)).encode()


@pytest.mark.parametrize("data", [FROZEN, as_text(FROZEN)], ids=["binary", "text"])
def test_every_way_of_storing_a_constant(data, tmp_path):
    (tmp_path / "no-suffix").write_bytes(data)
    with tfless.open(tmp_path / "no-suffix") as file:
        assert list(file) == list(VALUES)
        for name, expected in VALUES.items():
            np.testing.assert_array_equal(file[name], expected, strict=True)
            assert file.info(name).shape == expected.shape
        np.testing.assert_array_equal(file.lazy("large")[3:5, 1], [97, 129])


def test_large_constants_are_read_in_place(tmp_path):
    values = np.arange(1 << 22, dtype=np.float32)
    message = parsed([const("content"), const("packed", shape=values.shape)])
    message.node[0].attr["value"].CopyFrom(ops.attr_from_python(values))
    message.node[1].attr["value"].tensor.MergeFromString(bytes_header(5, values.nbytes) + values.tobytes())
    path = written(tmp_path / "g.pb", message)
    tfless.open(GRAPHS / "frozen.pb").lazy("large")[:1]  # Imports are not counted.
    tracemalloc.start()
    with tfless.open(path) as file:
        ends = [file.lazy(name)[-2:].tolist() for name in file]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ends == [values[-2:].tolist()] * 2
    assert peak < values.nbytes / 8


def test_a_graph_of_many_parts():
    nodes = [
        const(f"c{n:04}", "DT_INT32", (300,), f"int_val: {[-n] * (1 if n % 7 else 300)}") for n in range(2100)
    ]
    arrays = constants(parsed(nodes).SerializeToString()).load()
    assert [-int(array[-1]) for array in arrays.values()] == list(range(2100))


def test_constants_in_functions_are_named_after_them():
    inner = const("c", "DT_INT32", (), "int_val: 2")
    library = f'library {{ function {{ signature {{ name: "f" }} node_def {{ {inner} }} }} }}'
    file = constants(parsed([const("c", "DT_INT32", (), "int_val: 1")], library).SerializeToString())
    assert {name: int(array) for name, array in file.items()} == {"c": 1, "c@f": 2}


def test_constants_never_pass_as_weights(tmp_path):
    model = shutil.copytree(GRAPHS / "tf1", tmp_path / "model", ignore=shutil.ignore_patterns("variables"))
    with pytest.raises(FileNotFoundError, match=r"(?s)variables/variables\.index.*--constants"):
        tfless.open(model)
    assert tfless.open(model, constants=True)["words"] == b"words.txt"
    assert tfless.open(GRAPHS / "tf1", constants=True)["words"] == b"words.txt"
    with pytest.raises(errors.InvalidArgumentError, match="checkpoint"):
        constants(META_GRAPH, force=False)
    with pytest.raises(errors.InvalidArgumentError, match="not its weights"):
        constants(parsed([node("read", "ReadVariableOp")]).SerializeToString(), force=False)


@pytest.mark.parametrize("dtype", ["DT_FLOAT", "DT_STRING"])
def test_a_huge_shape_from_one_value_is_listed_but_not_read(dtype):
    message = parsed([const("huge", dtype, (1 << 20, 1 << 20)), const("small")])
    file = constants(message.SerializeToString())
    assert file.info("huge").shape == (1 << 20, 1 << 20)
    assert file["small"] == 0
    with pytest.raises(errors.ResourceExhaustedError, match=r"'huge'.*limit"):
        file["huge"]
    with pytest.raises(errors.ResourceExhaustedError, match=r"'huge'.*limit"):
        graph.load(message).nodes[0].attrs["value"]


def test_many_filled_constants_share_one_limit():
    file = constants(parsed([const(f"c{n}", shape=(1 << 27,)) for n in range(100)]).SerializeToString())
    with pytest.raises(errors.ResourceExhaustedError, match="fewer at a time"):
        file.load()


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([const("c"), const("c")], "two constants"),
        ([node("c", "Const")], "no value"),
        ([const("c", shape=(-1,))], "negative"),
        ([const("c", shape=(500,), values=f'tensor_content: "{"x" * 1999}"')], "1,999 bytes"),
    ],
)
def test_a_damaged_constant(nodes, message):
    with pytest.raises(errors.DataLossError, match=f"^g.pb: tensor 'c': .*{message}"):
        constants(parsed(nodes).SerializeToString()).load()


@pytest.mark.parametrize("padding", [0, 2000])
def test_deep_nesting_is_refused(padding):
    def field(number, payload):
        return bytes_header(number, len(payload)) + payload

    value = field(2, bytes(padding))
    for _ in range(40 if padding == 0 else 2000):
        value = field(10, field(2, field(2, value)))  # AttrValue.func.attr[""]
    with pytest.raises(errors.Error, match="limit of 100"):
        constants(field(1, field(1, b"n") + field(2, b"NoOp") + field(5, field(2, value))))


@BINARY
@pytest.mark.parametrize("kept", [0.05, 0.5, 0.9])
def test_a_file_that_is_cut_off(data, kept, tmp_path):
    (tmp_path / "g.pb").write_bytes(data[: int(len(data) * kept)])
    for read in (tfless.open, graph.load):
        with pytest.raises(errors.TruncatedError, match=r"g\.pb: .*truncated"):
            read(tmp_path / "g.pb")


@BINARY
@pytest.mark.parametrize(
    ("mangle", "cause"),
    [
        (lambda data: data.replace(b"\n", b"\r\n"), "as text"),
        (lambda data: data.decode(errors="replace").encode(), "mangled.*UTF-8"),
        (lambda data: data.decode("latin-1").encode(), "as text"),
        (lambda data: as_text(FROZEN).decode().encode("utf-16"), "as text"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: b"", "empty"),
    ],
)
def test_a_mangled_file_says_how(data, mangle, cause, tmp_path):
    (tmp_path / "g.pb").write_bytes(mangle(data))
    for read in (tfless.open, graph.load):
        with pytest.raises(errors.DataLossError, match=cause):
            read(tmp_path / "g.pb")


def test_text_with_a_bom_and_crlf_reads_the_same():
    assert list(constants(b"\xef\xbb\xbf" + as_text(FROZEN).replace(b"\n", b"\r\n"))) == list(VALUES)


def test_other_programs_node_lists_are_refused():
    with pytest.raises(errors.DataLossError, match="not a TensorFlow graph"):
        constants(b'node { calculator: "PassThrough" }')


@BINARY
def test_random_damage_gives_only_our_errors(data):
    rng = random.Random(0)
    for _ in range(150):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        with contextlib.suppress(errors.Error):
            constants(bytes(damaged)).load()


@needs_shared
def test_exactly_the_graphs_are_recognised():
    files = [path for path in SHARED.rglob("*") if path.is_file()]
    graphs = {*CORPUS.glob("sm-*/saved_model.pb*"), *CORPUS.glob("[gm][dg]-*/*"), *CORPUS.glob("*/*.meta")}
    assert {path for path in files if recognise(BytesSource(path.read_bytes()))} == graphs
