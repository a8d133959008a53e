"""`tfless.port`: TensorFlow's weights into a PyTorch or Flax model."""

from __future__ import annotations

from typing import Any

from tfless import api
from tfless.porting.plan import Choices, make_plan
from tfless.porting.report import Report
from tfless.porting.targets import framework_of
from tfless.porting.transfer import Fill, transfer
from tfless.storage.paths import StorageOptions
from tfless.tensors.quantization import dequantized
from tfless.tools.edit import edit
from tfless.tools.naming import Patterns, Renames


def port(
    source: api.Openable,
    model: Any,
    *,
    rename: Renames = (),
    exclude: Patterns = (),
    by_order: bool = False,
    strict: bool = True,
    use_ema: bool = False,
    forget_bias: float | None = None,
    storage_options: StorageOptions = None,
) -> Report:
    """Fill a `torch.nn.Module` or `flax.nnx.Module` in place. On an error, the model is left as it was.

    Args:
        source: Anything that `open` takes or returns.
        model: Its layers' classes choose the rules; `porting.add_rule` adds to them.
        rename: The source's names for layers, or regular expressions, and what the model calls them.
        exclude: Leave out the source's weights in whose names one of these regular expressions is found.
        by_order: Where several layers fit by kind and shape, pair them in order.
        strict: Refuse unless every parameter is filled, every weight is used and every recorded setting
            agrees. Without it, those are the report's `problems`.
        use_ema: Take each weight's moving average, where it has one.
        forget_bias: That of TF1's LSTM cells, where no graph records it. TensorFlow's default is 1.
        storage_options: For a URL, as for `open`.
    """
    framework_of(model)
    with api.opened(source, storage_options=storage_options) as stored:
        file = dequantized(stored)
        plan = make_plan(file, model, Choices(rename, exclude, by_order, strict, use_ema, forget_bias))
        fills = [
            Fill(parameter, pair.fit.values[name])
            for pair in plan.pairs
            for name, parameter in pair.target.parameters.items()
        ]
        transfer(edit(file, use_ema=True) if use_ema else file, fills)
    return plan.report
