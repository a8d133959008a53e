"""Protobuf lets fields come in any order, repeat, and be unknown. No sniffer or short cut may care."""

import random

import pytest
from google.protobuf.descriptor import FieldDescriptor

import tfless
from tfless import graph, locate
from tfless.proto.schema import message_class
from tfless.proto.wire import BYTES, Scanner, bytes_header
from tfless.storage.source import BytesSource

from samples import assert_same
from support import DATA

UNKNOWN = [bytes_header(900, 40_000) + bytes(40_000), b"\xf8\x3e\x01", b"\xf5\x3e" + bytes(4)]


def rewritten(data, descriptor, rng, depth=5):
    """The same message. Fields of one number keep their order, as a list's items must."""
    queues, start = {}, 0
    for field in Scanner(BytesSource(data)).fields():
        known = descriptor.fields_by_number.get(field.number)
        parts = [data[start : field.end]]
        start = field.end
        if depth and known and known.type == FieldDescriptor.TYPE_MESSAGE and field.wire_type == BYTES:
            payload = data[field.start : field.end]
            if not known.message_type.GetOptions().map_entry:
                payload = rewritten(payload, known.message_type, rng, depth - 1)
            halves = [payload]
            if not is_repeated(known) and rng.random() < 0.5:
                cut = rng.choice([0, *(inner.end for inner in Scanner(BytesSource(payload)).fields())])
                halves = [payload[:cut], payload[cut:]]
            parts = [bytes_header(field.number, len(half)) + half for half in halves]
        queues.setdefault(field.number, []).extend(parts)
    if rng.random() < (1 if depth == 5 else 0.1):
        queues[0] = [rng.choice(UNKNOWN if depth > 3 else UNKNOWN[1:])]
    turns = [number for number, parts in queues.items() for _ in parts]
    rng.shuffle(turns)
    return b"".join(queues[number].pop(0) for number in turns)


def is_repeated(field):
    return field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED


def meta_graph():
    return graph.load(DATA / "graphs/tf1").meta_graph.SerializeToString()


@pytest.mark.parametrize(
    ("schema", "name", "read"),
    [
        ("graph", "GraphDef", (DATA / "graphs/frozen.pb").read_bytes),
        ("graph", "MetaGraphDef", meta_graph),
        ("graph", "SavedModel", (DATA / "graphs/tf2/saved_model.pb").read_bytes),
        ("xla", "HloSnapshot", (DATA / "xla/snapshot.pb").read_bytes),
        ("xla", "HloUnoptimizedSnapshot", (DATA / "xla/unoptimized.pb").read_bytes),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_order_reads_the_same(tmp_path, monkeypatch, schema, name, read):
    path = tmp_path / "file.pb"
    path.write_bytes(data := read())
    row, expected = locate.find(path).format, tfless.load(path, constants=True)
    for seed in range(25):
        if seed == 12:  # From here on, as if the module and its constants were large.
            monkeypatch.setattr("tfless.formats.hlo.module._SMALL_MODULE", 0)
            monkeypatch.setattr("tfless.formats.hlo.module._SMALL_INSTRUCTION", 0)
        path.write_bytes(rewritten(data, message_class(schema, name).DESCRIPTOR, random.Random(seed)))
        assert locate.find(path).format is row, seed
        assert_same(tfless.load(path, constants=True), expected)
        if schema == "graph":
            assert graph.load(path).file.kind == name


def test_text_may_start_with_any_field(tmp_path):
    (tmp_path / "graph.pbtxt").write_text(
        'saver_def { version: V2 } graph_def { node { name: "a" op: "NoOp" } }'
    )
    assert [node.name for node in graph.load(tmp_path / "graph.pbtxt").nodes] == ["a"]
