import ml_dtypes
import numpy as np
import pytest

import tfless
from tfless import errors

from samples import assert_same, same


@pytest.mark.parametrize("target", [np.float16, ml_dtypes.bfloat16])
def test_rounding_is_the_librarys_to_the_bit(target):
    """Every value of the type, each midpoint between two, and the float32 values around those."""
    with np.errstate(invalid="ignore"):
        exact = np.arange(1 << 15, dtype=np.uint16).view(target).astype(np.float64)
    exact = exact[np.isfinite(exact)]
    points = np.concatenate([exact[:-1], (exact[:-1] + exact[1:]) / 2]).astype(np.float32)
    values = np.concatenate(
        [points, np.nextafter(points, np.float32(0)), np.nextafter(points, np.float32(np.inf))]
    )
    values = np.concatenate([values, -values, np.float32(exact[-1:])])
    assert same(tfless.edit({"w": values}, cast=target)["w"], values.astype(target))


def test_small_tensors_are_cast_together_but_told_apart(tmp_path):
    tensors = {f"t{size}": np.linspace(-1, 1, size * 2, dtype=">f4").reshape(2, size).T for size in range(9)}
    tensors["t5"][0] = 1e-20
    assert tfless.convert(tensors, tmp_path / "m", cast="float16").flushed == {"t5": 2}
    assert_same(tfless.load(tmp_path / "m"), {name: array.astype("e") for name, array in tensors.items()})
    tensors["t3"][0, 0] = 1e6
    with pytest.raises(errors.InvalidArgumentError, match="'t3'"):
        tfless.convert(tensors, tmp_path / "n", cast="float16")


def test_an_optimizers_scalars_are_widened_but_never_narrowed():
    model = {"beta2_power": np.float32(0.999), "temperature": np.float32(0.999)}
    view = tfless.edit(model, cast="bfloat16")
    assert [array.item() for array in view.values()] == [np.float32(0.999), 1.0]
    assert "beta2_power" in view.notes()[0]
    assert tfless.edit(model, cast="float64").info("beta2_power").dtype == "float64"
