"""Model.save, and the outline that lets it stream."""

import itertools
import random
import shutil
import tracemalloc

import numpy as np
import pytest
from graph.cases import GRAPHS
from storage.test_publish import full_disk, kill

import tfless
from tfless import errors, graph, ops
from tfless.graph import model as models
from tfless.proto import writing
from tfless.proto.schema import parse
from tfless.proto.wire import Scanner, bytes_header
from tfless.storage.source import BytesSource

FROZEN = GRAPHS / "frozen.pb"


@pytest.fixture(autouse=True)
def large_constants_stay_on_disk(monkeypatch):
    monkeypatch.setattr(models, "IN_MEMORY_BYTES", 0)


def whole(path):
    """The file's message, as protobuf alone reads it."""
    return graph.load(path.read_bytes()).file.message


def field(number, payload):
    return bytes_header(number, len(payload)) + payload


@pytest.mark.parametrize("name", ["copy.pb", "copy.pbtxt"])
@pytest.mark.parametrize("source", ["frozen.pb", "tf1/saved_model.pb", "tf2/saved_model.pb"])
def test_a_copy_is_equal(source, name, tmp_path):
    model = graph.load(GRAPHS / source)
    model.save(tmp_path / name)
    assert whole(tmp_path / name) == whole(GRAPHS / source) == model.to_message()


@pytest.mark.parametrize("text", [False, True])
def test_a_saved_model_is_copied_with_its_files(text, tmp_path):
    model = shutil.copytree(GRAPHS / "tf1", tmp_path / "model")
    graph.load(model).save(tmp_path / "copy", text=text)
    assert (tmp_path / "copy/saved_model.pbtxt").exists() == text
    assert graph.load(tmp_path / "copy").tag_sets == [("train",), ("serve",)]
    assert tfless.load(tmp_path / "copy").keys() == tfless.load(model).keys()

    (tmp_path / "copy/notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite"):
        graph.load(GRAPHS / "tf2").save(tmp_path / "copy")
    graph.load(GRAPHS / "tf2").save(tmp_path / "copy", overwrite=True)
    assert graph.load(tmp_path / "copy").kind == "TF2 SavedModel"
    assert (tmp_path / "copy/notes.txt").read_text() == "mine"


def test_an_edit_makes_a_new_model_and_moves_large_constants(tmp_path):
    def rename(meta):
        for node in meta.graph_def.node:
            node.name = "a/much/longer/" * 20 + node.name

    model = graph.load(FROZEN)
    model.edited(rename).save(tmp_path / "renamed.pb")
    assert model.to_message() == whole(FROZEN)
    renamed, original = tfless.load(tmp_path / "renamed.pb"), tfless.load(FROZEN)
    for name, values in original.items():
        np.testing.assert_array_equal(renamed["a/much/longer/" * 20 + name], values, strict=True)


def test_large_constants_stream_even_onto_their_source(tmp_path):
    built, path = ops.Graph(), tmp_path / "large.pb"
    built.constant(np.arange(1 << 22, dtype=np.float32))
    built.save(path)
    model = graph.load(path)
    tracemalloc.start()
    model.save(path, overwrite=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20
    assert whole(path) == built.as_graph_def()
    with pytest.raises(errors.DataLossError, match="changed"):
        model.save(tmp_path / "again.pb")
    assert not (tmp_path / "again.pb").exists()


def test_every_byte_survives_text(tmp_path):
    built = ops.Graph()
    built.constant(np.random.default_rng(0).integers(0, 256, 20_000, np.uint8))
    built.save(tmp_path / "bytes.pb")
    graph.load(tmp_path / "bytes.pb").save(tmp_path / "bytes.pbtxt")
    assert whole(tmp_path / "bytes.pbtxt") == built.as_graph_def()


@pytest.mark.parametrize("size", [1, 5000])
def test_unknown_fields_are_kept_in_binary_and_refused_in_text(size, tmp_path):
    (tmp_path / "newer.pb").write_bytes(FROZEN.read_bytes() + field(99, bytes(size)))
    model = graph.load(tmp_path / "newer.pb")
    model.save(tmp_path / "copy.pb")
    assert field(99, bytes(size)) in (tmp_path / "copy.pb").read_bytes()
    with pytest.raises(errors.UnimplementedError, match="binary form"):
        model.save(tmp_path / "copy.pbtxt")


def test_text_with_unknown_fields_is_read_but_not_saved(tmp_path):
    model = graph.load(b'node { name: "n" op: "NoOp" colour { red: 1 } }\n')
    with pytest.raises(errors.UnimplementedError, match=r"would lose: .?colour"):
        model.save(tmp_path / "copy.pb")


def test_a_graph_past_two_gibibytes_is_refused_before_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_PROTO_BYTES", FROZEN.stat().st_size - 1)
    with pytest.raises(errors.ResourceExhaustedError, match="2 GiB"):
        graph.load(FROZEN).save(tmp_path / "new/copy.pb")
    assert list(tmp_path.iterdir()) == []


def scrambled(data, descriptor, rng):
    """An equal message, with fields shuffled, given twice and cut in two, and unknown ones added."""
    by_number, start = {}, 0
    for found in Scanner(BytesSource(data)).fields():
        known, stored = descriptor.fields_by_number[found.number], data[start : found.end]
        start, payload = found.end, data[found.start : found.end]
        pieces = by_number.setdefault(found.number, [])
        if known.message_type is None:
            pieces += [bytes([8, 9]), stored] if known.name == "dtype" else [stored]
        elif known.name in ("tensor", "tensor_shape", "value") and payload and rng.random() < 0.3:
            cut = next(Scanner(BytesSource(payload)).fields()).end
            pieces += [field(found.number, payload[:cut]), field(found.number, payload[cut:])]
        else:
            pieces.append(field(found.number, scrambled(payload, known.message_type, rng)))
    if descriptor.name in ("TensorProto", "NodeDef") and rng.random() < 0.3:
        by_number[99] = [field(99, bytes(rng.choice([1, 2000])))]
    numbers = [number for number, pieces in by_number.items() for _ in pieces]
    rng.shuffle(numbers)
    return b"".join(by_number[number].pop(0) for number in numbers)


@pytest.mark.parametrize("seed", range(12))
def test_fields_may_come_in_any_order(seed, tmp_path):
    data = scrambled(FROZEN.read_bytes(), whole(FROZEN).DESCRIPTOR, random.Random(seed))
    (tmp_path / "g.pb").write_bytes(data)
    found, expected = tfless.load(tmp_path / "g.pb"), tfless.load(FROZEN)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, strict=True)
    assert graph.load(tmp_path / "g.pb").to_message() == parse("graph", "GraphDef", data)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("interrupt", [kill, full_disk])
@pytest.mark.parametrize("source", ["frozen.pb", "tf2"])
def test_an_interrupted_save_leaves_the_old_model_or_the_new(source, interrupt, tmp_path):
    def mark(meta):
        meta.graph_def.versions.min_consumer = 7

    seen = set()
    for step in itertools.count():
        target = tmp_path / str(step) / source
        graph.load(GRAPHS / source).save(target)
        edited = graph.load(target).edited(mark)
        if not interrupt(step, lambda edited=edited, target=target: edited.save(target, overwrite=True)):
            break
        # Between the two, the old model is whole under another name.
        is_between = target.is_dir() and not (target / "saved_model.pb").exists()
        for path in [target] if not is_between else target.glob("**/saved_model.pb"):
            seen.add(graph.load(path).min_consumer == 7)
        assert is_between or tfless.load(target).keys() == tfless.load(GRAPHS / source).keys()
        assert not is_between or list(target.glob("**/saved_model.pb"))
    assert seen == {False, True}
