"""TensorFlow writes what we read and reads what we write."""

import numpy as np
import pytest

import tfless

import samples
from builders import CHECKPOINTS, bundle, table, table_items
from samples import assert_same, sample
from support import ROOT, ask_judge

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
GPT = ROOT / "examples/tiny-gpt"
JUDGES = {"TF": samples.V2_DTYPES, "TF115": samples.TF115_DTYPES}
PRELUDE = """
import numpy as np, tensorflow as tf
v1 = tf.compat.v1
def plain(value):
    value = np.asarray(value, object if isinstance(value, bytes) else None)
    return value.shape, value.tolist() if value.dtype == object else value.tobytes()
def read(prefix):
    reader = tf.train.load_checkpoint(prefix)
    return {name: (dtype.name,) + plain(reader.get_tensor(name))
            for name, dtype in reader.get_variable_to_dtype_map().items()}
"""


def plain(file):
    return {
        name: (
            file.info(name).dtype.name,
            array.shape,
            array.tolist() if array.dtype == object else array.tobytes(),
        )
        for name, array in file.items()
    }


@pytest.mark.parametrize("judge", JUDGES)
def test_they_read_what_we_write(tmp_path, judge):
    include = f"^({'|'.join(JUDGES[judge])})/"
    tfless.convert(CHECKPOINTS / "v2-dtypes", tmp_path / "dtypes/é 1", include=include)
    tfless.convert(CHECKPOINTS / "v2-dtypes", tmp_path / "shards/m", include=include, max_shard_size=64)
    tfless.save(tmp_path / "joined/m", tfless.load(CHECKPOINTS / "v1-partitioned"))
    tfless.save(
        tmp_path / "large/m",
        {"x": sample("int32", (3, 900_000)).T.astype(">i4"), "s": sample("string", (5000,))},
    )
    tfless.save(tmp_path / "blocks/m", {f"{number:05d}" * 9: np.int16(number) for number in range(12_000)})
    tfless.save(tmp_path / "none/m", {})
    folders = sorted(map(str, tmp_path.iterdir()))
    theirs = ask_judge(judge, PRELUDE + "answer = [read(folder) for folder in given]", folders)
    assert theirs == [plain(tfless.open(folder)) for folder in folders]


def test_a_large_index_has_their_bytes(tmp_path):
    names = sorted(f"layer_{number}/{'kernel' * (number % 30)}" for number in range(20_000))
    script = """
values = [np.int8([1])] * 20000
tf.raw_ops.SaveV2(prefix=given[0], tensor_names=given[1], shape_and_slices=[''] * 20000, tensors=values)
"""
    ask_judge("TF", PRELUDE + script, (str(tmp_path / "theirs"), names))
    tfless.save(tmp_path / "ours", dict.fromkeys(names, np.int8([1])))
    assert (tmp_path / "ours.index").stat().st_size > 1 << 20
    assert (tmp_path / "ours.index").read_bytes() == (tmp_path / "theirs.index").read_bytes()


def test_they_confirm_the_built_fixtures(tmp_path):
    # TensorFlow refuses the newer one-byte types in a big-endian file.
    tensors = samples.every_dtype([name for name in samples.TF115_DTYPES if name[0] != "q"])
    paths = [
        bundle(tmp_path / f"{big}{snappy}", tensors, big, snappy=snappy, per_block=4, restart=3)
        for big in (False, True)
        for snappy in (False, True)
    ]
    (tmp_path / "v1").write_bytes(table(table_items(CHECKPOINTS / "v1-dtypes"), per_block=2, snappy=True))
    script = (
        "answer = [read(path) for path in given[1:]], plain(tf.train.load_variable(given[0], 'int64/matrix'))"
    )
    theirs, from_v1 = ask_judge("TF", PRELUDE + script, list(map(str, [tmp_path / "v1", *paths])))
    assert theirs == [plain(tfless.open(path)) for path in paths]
    assert from_v1 == ((3, 5), sample("int64", (3, 5)).tobytes())


@pytest.mark.parametrize("judge", JUDGES)
def test_we_read_what_their_savers_write(tmp_path, judge):
    values = {
        "rows": sample("float32", (300, 900)),
        "columns": sample("int64", (200, 500)),
        "half": sample("float16", (9, 4)),
        "plain": sample("float64", (400, 400)),
    }
    script = """
folder, values = given
for version in (1, 2):
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={'CPU': 2})) as session:
        for number, (name, (dtype, shape, data)) in enumerate(sorted(values.items())):
            value = np.frombuffer(data, dtype).reshape(shape)
            cut = None if name == 'plain' else v1.fixed_size_partitioner(3, axis=int(name == 'columns'))
            with tf.device('/cpu:%d' % (number % 2)):
                v1.get_variable(name, initializer=tf.constant(value), dtype=dtype, partitioner=cut)
        session.run(v1.global_variables_initializer())
        v1.train.Saver(sharded=True, write_version=version).save(session, '%s/v%d/é' % (folder, version), 5)
"""
    for version in ("v1", "v2"):
        (tmp_path / version).mkdir()
    given = {name: (array.dtype.name, array.shape, array.tobytes()) for name, array in values.items()}
    ask_judge(judge, PRELUDE + script, (str(tmp_path), given))
    assert len(list(tmp_path.glob("v?/*-of-00002"))) == 4
    for version in ("v1", "v2"):
        assert_same(tfless.load(tmp_path / version), values)
        assert samples.same(tfless.open(tmp_path / version).lazy("plain")[7:9], values["plain"][7:9])
        assert tfless.verify(tmp_path / version).ok


@pytest.mark.parametrize("judge", JUDGES)
def test_they_restore_edited_checkpoints(tmp_path, judge):
    tfless.convert(GPT, tmp_path / "gpt/m", drop_optimizer=True, use_ema=True, rename={"model/": "net/"})
    edits = {"rename": {"^net/": "body/"}, "transform": {f"net/kernel{VALUE}": np.transpose}}
    tfless.convert(
        CHECKPOINTS / "objects",
        tmp_path / "objects/m",
        drop_optimizer=True,
        exclude="layers/0|iterator",
        **edits,
    )
    script = """
v1.enable_eager_execution()
with tf.Graph().as_default(), v1.Session() as session:
    wte = v1.get_variable('net/wte', (32, 8), partitioner=v1.fixed_size_partitioner(2))
    v1.train.Saver().restore(session, tf.train.latest_checkpoint(given + '/gpt'))
    answer = [plain(session.run(tf.convert_to_tensor(wte)))]
net = tf.Module()
net.kernel, net.odd = tf.Variable(tf.zeros((2, 2))), {'a/b.c': tf.Variable(0.0)}
def restore():
    status = tf.train.Checkpoint(net=net).restore(given + '/objects/m')
    status.expect_partial().assert_existing_objects_matched()
restore()
answer += [net.kernel.numpy().round().tolist(), float(net.odd['a/b.c'].numpy())]
net.layers = [tf.Variable([0.0]), tf.Variable([0.0])]
try:
    restore()
except AssertionError:
    answer += ['the dropped variable is reported', float(net.layers[1][0])]
"""
    average = tfless.load(GPT)["model/wte/ExponentialMovingAverage"]
    assert ask_judge(judge, PRELUDE + script, str(tmp_path)) == [
        ((32, 8), average.tobytes()),
        [[1, 3], [2, 4]],
        7,
        "the dropped variable is reported",
        6,
    ]


def test_keras_iterators_and_saved_models(tmp_path):
    tfless.convert(CHECKPOINTS / "keras", tmp_path / "keras/m", drop_optimizer=True, use_ema=True)
    tfless.save(tmp_path / "objects/m", tfless.load(CHECKPOINTS / "objects"))
    tfless.convert(
        CHECKPOINTS / "model", tmp_path / "model", saved_model=True, transform={f"scale{VALUE}": np.negative}
    )
    script = """
import keras
layers = [keras.layers.Dense(4, name='hidden'), keras.layers.BatchNormalization(name='norm')]
model = keras.Sequential([keras.Input((3,)), *layers], name='net')
tf.train.Checkpoint(model=model).read(given + '/keras/m').assert_consumed()
iterator = iter(tf.data.Dataset.range(10))
status = tf.train.Checkpoint(iterator=iterator).read(given + '/objects/m')
status.expect_partial().assert_existing_objects_matched()
loaded = tf.saved_model.load(given + '/model')
answer = ({weight.path: plain(weight.numpy()) for weight in model.weights}, int(next(iterator)),
          loaded.apply(tf.ones(2)).numpy().tolist(), open(loaded.words.asset_path.numpy()).read())
"""
    weights, position, output, words = ask_judge("TF", PRELUDE + script, str(tmp_path))
    original = tfless.edit(CHECKPOINTS / "keras", names="variable")
    for name, (_, data) in weights.items():
        source = name if "moving" in name else f"adam/{name.replace('/', '_')}_average"
        assert data == original[source].tobytes()
    assert (len(weights), position, output, words) == (6, 1, [-2, -3], "one\ntwo\n")


READING_SCRIPT = """
folder, v2, v1, partitioned = given
def described(value):
    return type(value).__name__, repr(value)
def raised(call):
    try:
        call()
    except ValueError:
        return 'ValueError'
    except tf.errors.NotFoundError as error:
        return 'NotFoundError', type(error.message)
state = tf.train.get_checkpoint_state(folder)
reader = tf.compat.v1.train.NewCheckpointReader(v2)
answer = [
    tf.train.latest_checkpoint(folder), str(state), tf.train.latest_checkpoint(folder + '/absent'),
    tf.train.list_variables(folder), tf.train.list_variables(v1), tf.train.list_variables(partitioned),
    described(tf.train.load_variable(folder, 'global_step:0')),
    sorted(reader.get_variable_to_shape_map().items()),
    sorted((name, repr(dtype), str(dtype), dtype.name, dtype.as_datatype_enum, dtype.is_floating)
           for name, dtype in reader.get_variable_to_dtype_map().items()),
    [described(reader.get_tensor(name)) for name, _ in tf.train.list_variables(v2)],
    reader.debug_string(), tf.train.load_checkpoint(partitioned).debug_string(),
    sorted(tf.train.load_checkpoint(v1).debug_string().splitlines()),
    reader.has_tensor('bool/scalar'), reader.has_tensor(b'absent'),
    raised(lambda: reader.get_tensor('absent')), raised(lambda: tf.train.load_checkpoint(folder + '/absent')),
    raised(lambda: tf.train.load_checkpoint(folder + '/..')),
]
"""


def test_a_script_gives_the_same_answers_after_changing_its_import():
    given = [
        str(path)
        for path in (GPT, *(CHECKPOINTS / name for name in ("v2-dtypes", "v1-dtypes", "v2-partitioned")))
    ]
    # In one process, which also shows that the two packages can share it.
    script = f"""
import tensorflow, tfless
answer = []
for module in (tensorflow, tfless):
    scope = dict(tf=module, given=given)
    exec({READING_SCRIPT!r}, scope)
    answer.append(scope['answer'])
"""
    theirs, ours = ask_judge("TF", script, given)
    for ours_item, theirs_item in zip(ours, theirs, strict=True):
        assert ours_item == theirs_item


def test_inspect_checkpoint_prints_the_same(cli):
    calls = [
        [f"--file_name={path}", *flags]
        for path in (GPT / "model.ckpt-10", CHECKPOINTS / "v2-dtypes", CHECKPOINTS / "objects")
        for flags in (
            [],
            ["--all_tensors"],
            ["--all_tensor_names", "--count_exclude_pattern=Adam|int"],
            ["--all_tensors=1"],
        )
    ]
    calls.append([calls[0][0], "--tensor_name=model/wte", "--printoptions", "precision=2", "threshold=5"])
    script = """
import contextlib, io, runpy, sys
answer = []
for flags in given:
    sys.argv = ['inspect_checkpoint', *flags]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        runpy.run_module('tensorflow.python.tools.inspect_checkpoint', run_name='__main__')
    answer.append(out.getvalue())
"""
    for flags, theirs in zip(calls, ask_judge("TF", script, calls), strict=True):
        assert cli("inspect-checkpoint", *flags).out == theirs, flags


def test_a_partitioned_float16_saved_model_loads_after_an_edit(tmp_path):
    build = """
        import numpy as np, tensorflow as tf
        values = tf.constant_initializer(np.arange(9))
        w = tf.get_variable("w", [6, 3], tf.float16, values, partitioner=tf.fixed_size_partitioner(2))
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            tf.saved_model.simple_save(session, given, {"x": tf.constant(0)}, {"y": tf.identity(w, "y")})
    """
    load = """
        import tensorflow as tf
        with tf.Session() as session:
            tf.saved_model.load(session, ["serve"], given)
            answer = session.run("y:0").ravel().tolist()
    """
    ask_judge("TF115", build, str(tmp_path / "model"))
    tfless.convert(tmp_path / "model", tmp_path / "copy", saved_model=True, transform={"w": np.negative})
    assert ask_judge("TF115", load, str(tmp_path / "copy")) == [-value for value in range(9)] * 2
