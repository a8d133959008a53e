import numpy as np
import pytest
from graph.cases import node, parsed
from quantized_graph import NODES, codes

import tfless
from tfless import errors

import lite_models as lite
from lite_models import FLOAT16, INT4, INT8, holding, model, tensor
from support import DATA

STORED = np.int8([[-128, 0, 5, 127], [1, 2, 3, 4]])
VALUES = {
    "whole": 0.5 * (STORED + 3.0),
    "columns": [1, 2, 4, 8] * (STORED - np.array([0, 1, 0, -1])),
    "blocks": [[0.5, 1, 6, 8], [-32, -4, 0, 56]],
    "block_scales": [[0.5, 2], [4, 8]],
    "plain": STORED,
}


@pytest.fixture
def path(tmp_path):
    tensors = [
        tensor("whole", [2, 4], 1, INT8, lite.scales([0.5], [-3])),
        tensor("columns", [2, 4], 1, INT8, lite.scales([1, 2, 4, 8], [0, 1, 0, -1], axis=1)),
        tensor("blocks", [2, 4], 2, INT4, lite.blocks(3, -1, 2)),
        tensor("block_scales", [2, 2], 3, FLOAT16),
        tensor("plain", [2, 4], 1, INT8),
    ]
    buffers = [holding(STORED), holding(bytes.fromhex("2143f870")), holding(np.float16([0.5, 2, 4, 8]))]
    (tmp_path / "model.tflite").write_bytes(model(tensors, buffers))
    return tmp_path / "model.tflite"


def test_values_come_as_stored(path):
    with tfless.open(path) as file:
        assert file["whole"].dtype == np.int8 and np.array_equal(file["whole"], STORED)
        assert file.info("whole").quantization[:4] == (0.5, -3, None, None)
        assert file.info("columns").quantization.axis == 1
        assert file.info("blocks").quantization[2:4] == (1, 2)
        assert file.info("plain").quantization is None


def test_dequantize(path):
    with tfless.open(path, dequantize=True) as file:
        for name, values in VALUES.items():
            assert np.array_equal(file[name], values)
            assert np.array_equal(file.lazy(name)[1:, 1::2], np.array(values)[1:, 1::2])
            assert np.array_equal(file.lazy(name)[1], values[1])
            assert file.info(name).quantization is None
        assert [file.info(name).dtype for name in VALUES] == ["float32"] * 3 + ["float16", "int8"]
        assert file.info("block_scales").role == "bookkeeping"
    assert file.source.closed


def test_float16_weights_are_widened_where_the_model_widens_them():
    narrow = tfless.load(DATA / "lite/cnn_float16.tflite")
    wide = tfless.load(DATA / "lite/cnn_float16.tflite", dequantize=True)
    assert {array.dtype.name for array in narrow.values()} == {"float16", "int32"}
    assert {array.dtype.name for array in wide.values()} == {"float32", "int32"}
    assert all(np.array_equal(wide[name], narrow[name]) for name in narrow)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".ckpt"])
def test_a_plain_convert_keeps_the_scales(path, cli, suffix):
    outcome = cli(
        "convert",
        path,
        path.with_suffix(suffix),
        "--rename",
        "^",
        "m/",
        "--cast",
        "bfloat16" if suffix != ".npz" else "float16",
    )
    assert outcome.status == 0 and "--dequantize" in outcome.out + outcome.err
    saved = tfless.load(path.with_suffix(suffix))
    assert "m/plain.scale" not in saved
    for name in ("whole", "columns", "blocks"):
        stored, scale, zero_point = (saved[f"m/{name}{part}"] for part in ("", ".scale", ".zero_point"))
        assert scale.dtype == np.float32
        if name == "blocks":
            scale, zero_point = scale.repeat(2, axis=1), zero_point.repeat(2, axis=1)
        assert np.array_equal(scale * (stored.astype(int) - zero_point), VALUES[name])


def test_convert_with_dequantize_writes_no_scales(path, cli):
    assert cli("convert", path, path.with_suffix(".safetensors"), "--dequantize").status == 0
    saved = tfless.load(path.with_suffix(".safetensors"))
    assert saved.keys() == VALUES.keys()
    assert all(np.array_equal(saved[name], VALUES[name]) for name in saved)


def test_scales_never_replace_a_tensor(path):
    with pytest.raises(errors.InvalidArgumentError, match=r"'whole\.scale'"):
        tfless.convert(path, path.with_suffix(".npz"), rename={"^plain$": "whole.scale"})


def test_an_unknown_scheme_is_refused_and_can_be_left_out(tmp_path):
    tensors = [tensor("odd", [2, 4], 1, INT8, lite.blocks(1, -1, 2, scheme=3)), tensor("plain", [8], 1, INT8)]
    path = tmp_path / "model.tflite"
    path.write_bytes(model(tensors, [holding(STORED)]))
    assert np.array_equal(tfless.load(path)["odd"], STORED) and tfless.verify(path).ok
    for dequantize in (False, True):
        with pytest.raises(errors.UnimplementedError, match="'odd'"):
            tfless.convert(path, tmp_path / "all.npz", dequantize=dequantize)
        tfless.convert(path, tmp_path / "rest.npz", dequantize=dequantize, exclude="odd", overwrite=True)
        assert list(tfless.load(tmp_path / "rest.npz")) == ["plain"]


def test_a_quantized_type_with_no_range_is_not_passed_off_as_widened(tmp_path):
    tfless.save(tmp_path / "model.ckpt", {"q": np.zeros(2, [("qint8", "i1")])})
    with pytest.raises(errors.InvalidArgumentError, match=r"'q'.*what range"):
        tfless.load(tmp_path / "model.ckpt", dequantize=True)


def test_a_frozen_graphs_constants_are_widened_by_the_ops_that_use_them(tmp_path):
    path = tmp_path / "frozen.pb"
    path.write_bytes(parsed(NODES).SerializeToString())
    wide = tfless.load(path, dequantize=True)
    assert wide["combined"].tolist() == wide["kernel"].tolist() == [[-1, 0], [1, 254]]
    assert wide["columns"].tolist() == [[-128, 2], [2, 254]]


@pytest.mark.parametrize(
    ("users", "message"),
    [
        ([node("a", "Dequantize", "odd", "x", "x")], "what range"),
        ([node("a", "Dequantize", "odd", "lows", "highs")], "does not fit"),
        (
            [node("a", "Dequantize", "odd", "low", "high"), node("b", "Dequantize", "odd", "low", "low")],
            "different ranges",
        ),
    ],
)
def test_a_constant_with_no_one_range_is_refused(tmp_path, users, message):
    path = tmp_path / "frozen.pb"
    path.write_bytes(parsed([*NODES, codes("odd"), *users]).SerializeToString())
    with tfless.open(path, dequantize=True) as file:
        assert file["kernel"].dtype == np.float32
        with pytest.raises(tfless.Error, match=f"'odd'.*{message}"):
            file["odd"]
