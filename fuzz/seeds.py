"""Each target's first inputs, cut small from the fixtures in tests/data."""

import gzip
import io
import tempfile
from pathlib import Path

import numpy as np
from google.protobuf import text_format

import tfless
from tfless import xla
from tfless.proto.schema import message_class, parse
from tfless.proto.tensor import from_array

import builders
import samples
from builders import CHECKPOINTS, Entry, table_items
from repair import SEPARATOR
from support import DATA, ROOT

ARRAYS = {dtype: samples.sample(dtype, (2, 3)) for dtype in samples.V2_DTYPES}


def table():
    items = table_items(CHECKPOINTS / "objects.index")[:6]
    for snappy in (False, True):
        yield builders.table(items, per_block=3, restart=2, snappy=snappy)
    yield (CHECKPOINTS / "model/variables/variables.index").read_bytes()


def bundle():
    """A data file, then keys and values: one tensor, with its slices if it has any."""
    for prefix in ("v2-dtypes", "v2-partitioned", "objects"):
        shards = [path.read_bytes() for path in sorted(CHECKPOINTS.glob(f"{prefix}.data-*"))]
        items = table_items(CHECKPOINTS / f"{prefix}.index")[1:]
        for name in (key for key, _ in items if key[0] and key != b"long"):
            data, parts = b"", [b"", b"\x08\x01"]
            for key, value in items:
                if key == name or key.startswith(b"\0" + name + b"\0"):
                    entry = Entry.FromString(value)
                    stored = shards[entry.shard_id][entry.offset :][: entry.size]
                    entry.shard_id, entry.offset, entry.crc32c = 0, len(data), 0
                    data += stored
                    parts += [key, entry.SerializeToString()]
            yield SEPARATOR.join([data, *parts])


def v1():
    """Keys and values: one tensor with its slices."""
    for pattern in ("v1-dtypes", "v1-partitioned-*"):
        items = [item for path in sorted(CHECKPOINTS.glob(pattern)) for item in table_items(path)]
        whole = parse("checkpoint", "SavedTensorSlices", b"".join(value for key, value in items if not key))
        for name in sorted({tensor.name for tensor in whole.meta.tensor} - {b"long"}):
            header = type(whole)(meta={"tensor": [one for one in whole.meta.tensor if one.name == name]})
            stored = [part for item in items if item[0].startswith(b"\0" + name + b"\0") for part in item]
            yield SEPARATOR.join([b"", header.SerializeToString(), *stored])


def slices():
    return [value for key, value in table_items(CHECKPOINTS / "v2-partitioned.index") if key >= b"\1"]


def wire():
    return [value for _, value in table_items(CHECKPOINTS / "v1-dtypes")[1:]]


def tensor():
    for array in ARRAYS.values():
        yield from_array(array).SerializeToString()
        yield from_array(array[:1, :1]).SerializeToString()


def _small_graphs():
    frozen = parse("graph", "GraphDef", (DATA / "graphs/frozen.pb").read_bytes())
    for node in frozen.node:
        yield type(frozen)(node=[node], versions=frozen.versions)


def text():
    lines = (text_format.MessageToBytes(graph, as_one_line=True) for graph in _small_graphs())
    yield from (line for line in lines if len(line) < 4000)
    yield rb"""node <name: 'a' "\x41\u00e9\U0001F600\101" input: ["b", "c"]; attr {value {f: -inf}}> # end"""


def graph():
    for graph in _small_graphs():
        yield graph.SerializeToString()
        yield message_class("graph", "MetaGraphDef")(graph_def=graph).SerializeToString()
    for model in ("new-attribute", "ragged", "extension-type"):
        yield (DATA / f"graphs/{model}/saved_model.pb").read_bytes()


def specs():
    yield b"T: {float, numbertype} = DT_FLOAT\nN: int >= 2\n;x: N*T\ny: Ref(int32)"
    yield b"s: {'a', \"b\\n\"} = 'a'\nl: list(int) >= 1 = [1, 2]\nf: float = 1e-3\nb: bool = true;"
    yield b"L: list(type) = [DT_HALF]\ns: shape = { dim { size: 2 } }\ng: func;x: L"
    yield b"t: tensor = { dtype: DT_INT32 tensor_shape { dim { size: 2 } } int_val: 5 };r: resource"


def xla_shape():
    yield from (b"f32[2,3]{0,1}", b"(s4[<=3,?]{1,0:T(2,128)(2,1)E(4)S(1)}, token[], /*index=5*/ (pred[]))")


def xla_literal():
    for dtype, array in ARRAYS.items():
        if dtype != "string":
            yield xla.Literal.from_numpy((array, (array[0],))).to_bytes()


def xla_dump():
    yield from (xla.Literal.from_numpy(ARRAYS[name]).to_bytes() for name in ("int4", "int64", "float32"))
    yield from ((DATA / "xla" / name).read_bytes() for name in ("snapshot.pb", "unoptimized.pb"))
    yield (DATA / "xla/module.hlo.pb.gz").read_bytes()
    yield gzip.decompress((DATA / "xla/module.hlo.pb.gz").read_bytes())


def xla_text():
    yield b" ".join((DATA / "xla/unoptimized.txt").read_bytes().split())
    for literal in xla_literal():
        yield text_format.MessageToBytes(parse("xla", "LiteralProto", literal), as_one_line=True)


def xla_framed():
    yield (DATA / "xla/framed.pb").read_bytes()


def state():
    yield (ROOT / "examples/tiny-gpt/checkpoint").read_bytes()
    yield b'model_checkpoint_path: "C:\\\\run\\\\m-?????-of-00002"\nlast_preserved_timestamp: 1.5e9\n'


def safetensors():
    with tempfile.TemporaryDirectory() as folder:
        for dtype in ("float32", "bool", "bfloat16", "complex64"):
            path = Path(folder, f"{dtype}.safetensors")
            tfless.save(path, {"a": ARRAYS[dtype], "b": np.int8(1)})
            yield path.read_bytes()[8:]


def npy():
    plain = [ARRAYS[name] for name in ("bool", "float16", "complex64")]
    for array in (*plain, ARRAYS["int32"].T.astype(">i4"), np.array(["é", "ab"]), np.array(b"a")):
        np.save(stream := io.BytesIO(), array)
        yield stream.getvalue()


def npz():
    for save in (np.savez, np.savez_compressed):
        save(stream := io.BytesIO(), a=ARRAYS["int16"], b=np.float32(1))
        yield stream.getvalue()
