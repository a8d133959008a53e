"""`tfless.port_back`: a model's weights, in the names and axes of the file that they came from."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfless import api
from tfless.porting.matching import Pair
from tfless.porting.plan import Choices, make_plan
from tfless.porting.report import PortError
from tfless.porting.targets import framework_of
from tfless.porting.transfer import convert
from tfless.porting.values import Misfit
from tfless.storage.paths import StorageOptions
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Array
from tfless.tools.edit import edit
from tfless.tools.naming import Patterns, Renames


def port_back(
    model: Any,
    source: api.Openable,
    *,
    rename: Renames = (),
    exclude: Patterns = (),
    by_order: bool = False,
    strict: bool = True,
    use_ema: bool = False,
    forget_bias: float | None = None,
    drop_optimizer: bool = False,
    storage_options: StorageOptions = None,
) -> TensorFile:
    """A view of `source` with a copy of the model's values, to give to `save`.

    Pass the arguments that `port` took. A weight's moving average gets the model's value too, with or without
    `use_ema`. Every other tensor stays as it is, but for the optimizer's state under `drop_optimizer`.
    """
    framework_of(model)
    with api.opened(source, storage_options=storage_options) as file:
        if quantized := next((key for key in file if file.quantization(key)), None):
            reason = (
                "it is quantized, and tfless does not quantize. Port back into the model's float original."
            )
            raise PortError(reason, path=file.path, tensor=quantized)
        plan = make_plan(file, model, Choices(rename, exclude, by_order, strict, use_ema, forget_bias))
        values: dict[str, Array] = {}
        for pair in plan.pairs:
            for key, array in _stored_values(pair, file).items():
                if not np.array_equal(values.setdefault(key, array), array, equal_nan=True):
                    reason = "several layers share it, but the model has different values for them."
                    raise PortError(reason, path=file.path, tensor=key)
    return edit(source, drop_optimizer=drop_optimizer, replace=values, storage_options=storage_options)


def _stored_values(pair: Pair, file: TensorFile) -> dict[str, Array]:
    totals: dict[str, Array] = {}
    for name, parameter in pair.target.parameters.items():
        array = parameter.read()
        if array.dtype.itemsize < 4 and array.dtype.kind not in "biu":
            array = array.astype(np.float32)  # Biases may be summed.
        try:
            for key, share in pair.fit.values[name].undo(array):
                totals[key] = np.asarray(totals[key] + share) if key in totals else np.array(share, order="C")
        except Misfit as misfit:
            raise PortError(f"{parameter.name} has changed, but {misfit.reason}.", path=file.path) from None
    return {key: convert(total, file.spec(key).dtype.name, file.path, key) for key, total in totals.items()}
