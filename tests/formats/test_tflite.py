import io
import pickle
import shutil
import struct
import zipfile

import numpy as np
import pytest

import tfless
from tfless import errors

import lite_models as lite
from lite_models import INT4, INT8, Number, holding, model, tensor
from servers import WebServer
from support import DATA, SHARED, needs_shared, run_python

MODELS = DATA / "lite"
PUBLIC = SHARED / "corpus-keras-lite"
PAIR = holding(np.float32([1, 2]))


@pytest.fixture
def saved(tmp_path):
    def save(data, name="model.tflite"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


def lists(path, **options):
    return {name: array.tolist() for name, array in tfless.load(path, **options).items()}


def test_every_type():
    arrays = tfless.load(MODELS / "types.tflite")
    assert arrays.pop("string").tolist() == [b"ab", b"", b"\xff\0c"]
    assert all(array.dtype.name == name for name, array in arrays.items())
    assert arrays.pop("int4").astype(int).tolist() == [[1, 2, 3], [4, -8, -1], [0, 7, -7]]
    assert arrays.pop("uint4").astype(int).tolist() == [1, 15, 8]
    assert arrays.pop("int2").astype(int).tolist() == [0, 1, -2, -1, -1]
    assert len(arrays) == 17
    for array in arrays.values():
        assert array.tobytes() == np.arange(6).astype(array.dtype).tobytes() and array.shape == (2, 3)


def test_slices_of_packed_tensors():
    with tfless.open(MODELS / "types.tflite") as file:
        for name, index in [
            ("int4", np.s_[1:, 1:]),
            ("int4", np.s_[::2, 1]),
            ("int2", np.s_[3:]),
            ("int2", np.s_[:0]),
        ]:
            assert file.lazy(name)[index].astype(int).tolist() == file[name][index].astype(int).tolist()


def test_a_pruned_kernel_is_dense():
    expected = np.arange(1, 129, dtype=np.float32).reshape(8, 16)
    expected[np.arange(128).reshape(8, 16) // 4 % 5 != 0] = 0
    with tfless.open(MODELS / "sparse.tflite") as file:
        key = file.layers()[0].weights["kernel"]
        assert np.array_equal(file[key], expected)
        assert np.array_equal(file.lazy(key)[1:6, ::3], expected[1:6, ::3])


def test_names_are_unique_and_stable(saved):
    tensors = [tensor("w", [2], 1), tensor("w", [1], 1), tensor("", [2], 1), tensor("w@0.1", [2], 2)]
    others = [[tensor("input", [2], 0), tensor("w", [2], 2)]]
    assert lists(saved(model(tensors, [PAIR, holding(np.float32([3, 4]))], others=others))) == {
        "w": [1, 2],
        "w@0.1_": [1],
        "tensor@0.2": [1, 2],
        "w@0.1": [3, 4],
        "w@1.1": [3, 4],
    }


def test_a_buffer_after_the_flatbuffer(saved):
    data = model([tensor("w", [2], 1)], [{1: Number("Q", 1000), 2: Number("Q", 8)}])
    data = data.ljust(1000, b"\0") + np.float32([5, 6]).tobytes()
    assert lists(saved(data)) == {"w": [5, 6]}
    with pytest.raises(errors.TruncatedError, match=r"'w'.*1,007 bytes.*1,008"):
        tfless.load(saved(data[:-1]))


@pytest.mark.parametrize("path", ["weights.bin", "../weights.bin", "/weights.bin", "file:///weights.bin"])
def test_a_buffer_in_another_file_of_the_folder(saved, path):
    saved(np.float32([0, 7, 8]).tobytes(), "weights.bin")
    external = {8: [{0: path}], 9: [{0: Number("I", 5), 2: Number("Q", 4), 3: Number("Q", 8)}]}
    file = saved(model([tensor("w", [2], 0, more={10: Number("I", 5)})], [], more=external))
    if path == "weights.bin":
        assert lists(file) == {"w": [7, 8]}
    else:
        with pytest.raises(errors.DataLossError, match="not in the model's folder"):
            tfless.load(file)


def test_it_is_known_by_content_wherever_it_is(tmp_path):
    source = MODELS / "cnn_int8.tflite"
    assert zipfile.is_zipfile(source)
    shutil.copy(source, tmp_path / "weights.bin")
    with zipfile.ZipFile(tmp_path / "download.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(source, "inner/model.tflite")
    with WebServer(tmp_path) as server:
        for path in (tmp_path / "weights.bin", tmp_path / "download.zip", f"{server.url}/weights.bin"):
            assert lists(path, dequantize=True) == lists(source, dequantize=True)


def test_the_models_of_a_task_bundle(saved):
    def bundle(members):
        stream = io.BytesIO(b"\0\0")  # Bundles are padded so that their members are aligned.
        with zipfile.ZipFile(stream, "a") as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        return stream.getvalue()

    first, second = MODELS / "cnn_int8.tflite", MODELS / "sparse.tflite"
    one = bundle({"detector.tflite": first.read_bytes(), "geometry.binarypb": b"\x08\x01"})
    assert lists(saved(one, "one.task")) == lists(first)
    two = saved(bundle({"a.tflite": first.read_bytes(), "b.tflite": second.read_bytes()}), "two.task")
    assert lists(two / "b.tflite") == lists(second)
    with pytest.raises(errors.AmbiguousPathError, match=r"(?s)a\.tflite.*b\.tflite"):
        tfless.open(two)
    nested = saved(bundle({"hands.task": one, "b.tflite": second.read_bytes()}), "nested.task")
    assert lists(nested / "hands.task/detector.tflite") == lists(first)


def test_listing_a_remote_model_leaves_its_weights_there(saved, tmp_path):
    tensors = [tensor(f"w{number}", [1 << 17], number + 1) for number in range(20)]
    size = (
        saved(model(tensors, [holding(np.full(1 << 17, it, np.float32)) for it in range(20)])).stat().st_size
    )
    with WebServer(tmp_path) as server, tfless.open(f"{server.url}/model.tflite") as file:
        assert len(file.specs()) == 20
        assert server.sent() < size / 10
        assert file.lazy("w7")[:2].tolist() == [7, 7]


def test_a_remote_models_structure_is_fetched_once():
    with WebServer(MODELS) as server, tfless.open(f"{server.url}/cnn_int8.tflite") as file:
        requests = len(server.log)
        assert sum(file.info(name).quantization is not None for name in file) == 8
        assert file.layers() and len(server.log) == requests


def test_listing_imports_no_numpy():
    script = "import sys; from tfless.cli import main; main(sys.argv[1:]); assert 'numpy' not in sys.modules"
    for path in (MODELS / "cnn_int8.tflite", DATA / "tfjs/manifest"):
        done = run_python("-c", script, "ls", path)
        assert done.returncode == 0, done.stderr


def test_a_compiled_model_says_why_it_has_no_weights(saved, cli):
    path = saved(model([tensor("input", [2], 0)], [], custom_op="edgetpu-custom-op"))
    with pytest.raises(errors.UnimplementedError, match=r"compiled for the Edge TPU.*compiled from"):
        tfless.load(path)
    assert "compiled from" in cli("ls", path).err
    assert "edgetpu-custom-op" in cli("graph", path).out
    assert tfless.verify(path).ok

    partly = saved(model([tensor("w", [2], 1)], [PAIR], custom_op="ethos-u"))
    assert lists(partly) == {"w": [1, 2]}
    assert "Ethos-U" in " ".join(tfless.convert(partly, partly.with_suffix(".npz")).notes)


@pytest.mark.parametrize("name", ["cnn", "cnn_float16", "cnn_int8"])
def test_layers_name_each_weight_by_its_op(name):
    with tfless.open(MODELS / f"{name}.tflite") as file:
        layers = {layer.kind: layer for layer in file.layers() if layer.weights}
        assert {kind: file.info(layer.weights["kernel"]).shape for kind, layer in layers.items()} == {
            "CONV_2D": (4, 3, 2, 2),
            "DEPTHWISE_CONV_2D": (1, 2, 3, 8),
            "TRANSPOSE_CONV": (3, 2, 3, 8),
            "FULLY_CONNECTED": (5, 108),
        }
        assert [file.info(layer.weights["bias"]).shape for layer in layers.values()] == [
            (4,),
            (8,),
            (3,),
            (5,),
        ]
        used = {key for layer in layers.values() for key in layer.weights.values()}
        assert used == {key for key in file if file.info(key).role == "weight"}
    settings = {"strides": (2, 1), "kernel_size": (3, 2), "padding": "valid", "activation": "relu"}
    assert layers["CONV_2D"].config.items() >= settings.items()
    assert layers["DEPTHWISE_CONV_2D"].config["depth_multiplier"] == 2
    assert layers["FULLY_CONNECTED"].config["flattened_from"] == (4, 9, 3)


def test_layers_that_the_converter_left_in_pieces():
    with tfless.open(MODELS / "unfused.tflite") as file:
        specs = file.specs()
    plane, line, *dense = (layer for layer in file.layers() if layer.weights)
    assert [specs[layer.weights["bias"]].shape for layer in dense] == [(4,), (3,)]
    assert (plane.config["dilation_rate"], line.config["dilation_rate"]) == ((2, 3), (1, 4))
    assert "padding" not in plane.config


@pytest.mark.parametrize(("outputs", "layer"), [((3,), "fully_connected"), ((3, 2), "add")])
def test_a_sum_is_a_bias_only_if_nothing_else_takes_the_product(saved, outputs, layer):
    tensors = [tensor("x", [1, 1], 0), tensor("w", [2, 1], 1), tensor("product", [1, 2], 0)]
    tensors += [tensor("sum", [1, 2], 0), tensor("b", [2], 1)]
    product = {1: lite.ints(0, 1, -1), 2: lite.ints(2)}
    total = {0: Number("I", 1), 1: lite.ints(2, 4), 2: lite.ints(3)}
    graph = {0: tensors, 2: lite.ints(*outputs), 3: [product, total]}
    with tfless.open(saved(model([], [PAIR], more={1: [{0: Number("b", 9)}, {}], 2: [graph]}))) as file:
        assert [it.name for it in file.layers() if "b" in it.weights.values()] == [layer]


def test_an_lstm_is_listed_by_gate_and_not_laid_out():
    with tfless.open(MODELS / "lstm.tflite") as file:
        weights = file.layers()[0].weights
        assert len(weights) == 12 and file[weights["forget_gate/bias"]].tolist() == [1, 1, 1]
        with pytest.raises(tfless.Error, match=r"lstm.*cannot be laid out"):
            tfless.edit(file, layout="torch")


def test_the_graph_command(cli):
    with tfless.open(MODELS / "signatures.tflite") as file:
        facts = file.describe().facts
    assert facts["signatures"].keys() == {"project", "error"}
    assert facts["signatures"]["project"]["inputs"]["x"]["shape"] == [None, 2]
    assert (facts["flex_ops"], facts["custom_ops"]) == (["FlexErf"], [])
    assert facts["ops"]["FULLY_CONNECTED"]["count"] == 1
    out = cli("graph", MODELS / "cnn_int8.tflite").out
    for expected in ("Least runtime version: 2.", "int8", "zero point", "TRANSPOSE_CONV", "labels.txt"):
        assert expected in out
    assert "FlexErf" in str(cli("graph", MODELS / "signatures.tflite", "--json").json)


def test_it_pickles():
    with tfless.open(MODELS / "cnn_int8.tflite", dequantize=True) as file:
        assert lists(pickle.loads(pickle.dumps(file))) == lists(file)


def strings(*numbers):
    return holding(struct.pack(f"<{len(numbers)}i", *numbers) + b"ab")


FAULTS = {
    "has 8 bytes, and its dtype and shape take 12": (tensor("bad", [3], 2), PAIR),
    "has 8 bytes, and its dtype and shape take 9": (tensor("bad", [17], 2, INT4), PAIR),
    "impossible": (tensor("bad", [-1], 2), PAIR),
    "type 99": (tensor("bad", [2], 2, 99), PAIR),
    "does not hold the 2 strings": (tensor("bad", [2], 2, lite.STRING), strings(1, 12, 14)),
    "outside its buffer": (tensor("bad", [1], 2, lite.STRING), strings(1, 12, 15)),
    "pattern": (tensor("bad", [2, 2], 2, more=lite.sparse_rows(2, [0, 1, 2], [0, 2])), PAIR),
    "needs 3 values": (tensor("bad", [2, 2], 2, more=lite.sparse_rows(2, [0, 2, 3], [0, 1, 1])), PAIR),
    "past the limit": (tensor("bad", [1, 1 << 30], 2, more=lite.sparse_rows(1, [0, 2], [0, 1])), PAIR),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_and_spares_the_other_tensors(saved, message):
    bad, buffer = FAULTS[message]
    path = saved(model([tensor("good", [2], 1), bad], [PAIR, buffer]))
    with tfless.open(path) as file:
        assert file["good"].tolist() == [1, 2]
        with pytest.raises(tfless.Error, match=rf"model\.tflite: tensor 'bad'.*{message}"):
            file["bad"]
    assert [problem.tensor for problem in tfless.verify(path).problems] == ["bad"]


def test_scales_that_do_not_fit_are_damage(saved):
    for more in (lite.scales([1, 2, 3], [0, 0, 0]), lite.scales([1, 2], [0, 0], 2), lite.blocks(7, -1, 2)):
        path = saved(model([tensor("w", [2, 4], 1, INT8, more)], [PAIR]))
        assert not tfless.verify(path).ok
        with pytest.raises(errors.DataLossError, match="'w'"):
            tfless.load(path, dequantize=True)


def test_shared_structure_cannot_multiply_the_work(saved):
    tensors = [tensor("w", [2], 1)] * 3000
    with pytest.raises(errors.DataLossError, match="times its size"):
        tfless.open(saved(model(tensors, [PAIR], others=[tensors] * 3000)))


def test_a_cut_file_is_an_error(saved):
    data = (MODELS / "cnn.tflite").read_bytes()
    for size in [*range(8, len(data) - 40, 97), *range(len(data) - 40, len(data))]:
        with pytest.raises(errors.DataLossError, match="truncated"):
            tfless.load(saved(data[:size]))


def test_cut_attachments_are_damage_that_spares_the_weights(saved):
    path = saved((MODELS / "cnn_int8.tflite").read_bytes()[:-90])
    assert "attached" in str(tfless.verify(path).problems[0])
    assert lists(path) == lists(MODELS / "cnn_int8.tflite")


@pytest.mark.parametrize("name", ["sparse", "cnn_int8"])
def test_a_flipped_bit_raises_nothing_but_our_errors(saved, name):
    data = (MODELS / f"{name}.tflite").read_bytes()
    refused = 0
    for position in range(8, len(data), len(data) // 150):
        flipped = bytearray(data)
        flipped[position] ^= 1 << position % 8
        try:
            with tfless.open(saved(flipped), dequantize=True) as file:
                file.load(), file.layers(), file.describe()
        except tfless.Error:
            refused += 1
    assert refused > 10


@needs_shared
def test_public_models_with_quirks():
    with tfless.open(PUBLIC / "tflite-toco-person-detect") as file:  # LiteRT refuses its biases' axis.
        biases = [layer.weights["bias"] for layer in file.layers() if layer.kind == "DEPTHWISE_CONV_2D"]
        assert [file.info(key).quantization.axis for key in biases] == [0] * 14
    with tfless.open(PUBLIC / "tflite-blockwise-int4") as file:  # It lists an NPU's op and does not use it.
        assert file.format == "TensorFlow Lite model"
        quantization = file.info(file.layers()[0].weights["kernel"]).quantization
        assert (quantization.axis, quantization.block_size, quantization.scale.shape) == (1, 32, (1024, 32))
    assert len(tfless.load(PUBLIC / "tflite-nameless-svdf")) == 31
