"""One function for each parser. Any exception but a `tfless.Error` is a finding.

Targets run in an empty scratch folder.
"""

import json
import math
import struct
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

import tfless
from tfless import Error, ops, xla
from tfless.formats.checkpoint.table import Table
from tfless.proto.tensor import from_array, to_array
from tfless.proto.text import parse_text
from tfless.proto.varints import count_varints, read_varints
from tfless.proto.wire import Scanner, read_varint
from tfless.storage.source import BytesSource

from repair import SEPARATOR, sealed_entry, sealed_table, table_of, zip_of
from samples import same

TARGETS = {}
LARGEST_READ = 1 << 20  # A graph may validly fill a far larger constant from one value.


def target(function=None, *, seeds=None):
    """Register a target. `seeds` gives its first inputs; by default, its namesake in seeds.py does."""
    if function is None:
        return partial(target, seeds=seeds)
    function.seeds = seeds or getattr(import_module("seeds"), function.__name__)
    TARGETS[function.__name__] = function
    return function


def exercise(path, data=None, **options):
    """Read a file in every way. The ways must agree with each other, with the index and with `verify`."""
    if data is not None:
        Path(path).write_bytes(data)
    with tfless.open(path, **options) as file:
        is_sound = tfless.verify(file).ok
        file.labels()
        for name in list(file.intact_specs()[0])[:4]:
            info = file.info(name)
            with suppress(Error):
                info.role, file.origin(name)
            if math.prod(info.shape) > LARGEST_READ and "graph" in file.format:
                continue
            try:
                array = file[name]
            except Error as error:
                assert not is_sound, "verify passed a tensor that cannot be read"
                assert "fit in memory" not in error.reason, "a false size was believed"
                continue
            assert (array.dtype, array.shape) == (info.dtype.numpy, info.shape)
            assert same(file.load([name], mmap=True)[name], array)
            if array.ndim:
                assert same(file.lazy(name)[..., 1::2], array[..., 1::2])
            tfless.stats(file, [name])


@target
def table(data):
    opened = Table(BytesSource(sealed_table(data)))
    for block in opened.blocks:
        with suppress(Error):
            opened.values_in_place(block)
        keys, values = opened.entries(block)
        source, ranges, *_ = opened.values_in_place(block)
        assert (keys, values) == (list(ranges), [source.read(at.start, len(at)) for at in ranges.values()])
        for key in keys[:4]:
            opened.get(key)


@target
def bundle(data):
    stored, *parts = data.split(SEPARATOR)
    parts[3::2] = [sealed_entry(value, stored) for value in parts[3::2]]
    Path("m.data-00000-of-00001").write_bytes(stored)
    exercise("m.index", table_of(parts))
    tfless.train.load_checkpoint("m").debug_string()


@target
def v1(data):
    exercise("m", table_of(data.split(SEPARATOR)))


@target
def wire(data):
    """The scanner against protobuf's parser, and the array decoder of varints against the plain one."""
    with suppress(Error):
        found = read_varints(BytesSource(data), count_varints(data), np.dtype(np.uint64)).tolist()
        position = 0
        for number in found:
            expected, position = read_varint(data, position)
            assert number == expected
    fields = list(Scanner(BytesSource(data), buffer_size=16).fields())
    assert (fields[-1].end if fields else 0) == len(data)
    with suppress(DecodeError):
        theirs = UnknownFieldSet(Empty.FromString(data))
        assert [field[:2] for field in fields] == [(field.field_number, field.wire_type) for field in theirs]


@target
def tensor(data):
    array = to_array(data, max_expansion=LARGEST_READ)
    assert to_array(from_array(array)).shape == array.shape


@target
def text(data):
    parse_text("graph", "GraphDef", data)


@target
def graph(data):
    with suppress(Error):
        exercise("graph.pb", data, constants=True)
    model = tfless.graph.load("graph.pb")
    with suppress(Error):
        json.dumps(tfless.graph.summarize(model))
    with suppress(Error):
        list(tfless.graph.format_nodes(model.nodes))
    list(map(str, tfless.graph.check(model, release="2.4")))


@target
def specs(data):
    attrs, _, inputs = data.decode("utf-8", "surrogateescape").partition(";")
    api = ops.ApiInfo.from_op_def(ops.define_op("Op", attrs=attrs.splitlines(), inputs=inputs.splitlines()))
    str(api.signature), api.debug_info()


@target
def xla_shape(data):
    shape = xla.Shape.parse(data.decode("latin-1"))
    printed, stored = str(shape), shape.to_bytes()
    try:
        assert str(xla.Shape.parse(printed)) == str(xla.Shape.from_bytes(stored)) == printed
    except Error as error:
        raise AssertionError("a shape cannot be read back") from error


@target
def xla_literal(data):
    literal = xla.Literal.from_bytes(data)
    literal.to_numpy(), literal.to_bytes(), repr(literal)


@target
def xla_dump(data):
    exercise("dump.pb", data, padding=len(data) % 2 == 0)


TARGETS["xla_text"] = TARGETS["xla_framed"] = xla_dump


@target
def state(data):
    if not Path("model.ckpt-10.index").exists():
        tfless.save("model.ckpt-10", {"a": np.int8(1)})
    with suppress(Error):
        fields = parse_text("checkpoint", "CheckpointState", data)
        paths = [fields.model_checkpoint_path, *fields.all_model_checkpoint_paths]
        if any(path.startswith(("/", "\\")) or ".." in path for path in paths):
            return  # It would lead out of the scratch folder.
    Path("checkpoint").write_bytes(data)
    for read in (tfless.train.get_checkpoint_state, tfless.train.latest_checkpoint):
        with suppress(Error):
            read(".")
    with suppress(Error), tfless.open(".") as file:
        list(file)


@target
def safetensors(data):
    exercise("m.safetensors", struct.pack("<Q", data.rfind(b"}") + 1) + data)


@target
def npy(data):
    """The members of an npz file, in a sound archive."""
    exercise("m.npz", zip_of(data.split(SEPARATOR), compressed=len(data) % 2))


@target
def npz(data):
    exercise("m.npz", data)


def _shard_index_seeds():
    tfless.save("m.safetensors", {"a": np.ones(2), "b": np.ones(3)}, max_shard_size=16, overwrite=True)
    yield Path("m.safetensors.index.json").read_bytes()


@target(seeds=_shard_index_seeds)
def shard_index(data):
    exercise("m.safetensors.index.json", data)
