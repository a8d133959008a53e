"""Whether a dense kernel is [in, out], as TensorFlow's layers have it, where no config or graph says.

Code that computes `W @ x`, and a sampled softmax, store [out, in]. Only the bias can show that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tfless.porting.inventory import Weight
from tfless.porting.vocabulary import LEAVES
from tfless.tensors.pieces import Shape

IN_DOUBT = (
    "its kernel is square, and as the file's other kernels are [out, in], it could be either way round. Put "
    "the checkpoint's .meta file beside it, or make them all [in, out] with tfless.edit(transform=)"
)


def with_matrix_axes(weights: Sequence[Weight]) -> list[Weight]:
    """Sets `outputs_first` in a kernel's config where its bias shows that, or else `axes_in_doubt`."""
    biases = {it.scopes[0]: it.spec.shape for it in weights if LEAVES.get(it.leaf) == "bias"}
    cells = {_layer_of(it) for it in weights if it.leaf.endswith("recurrent_kernel")}
    kernels = [it for it in weights if _is_bare_matrix(it) and _layer_of(it) not in cells]
    shown = {it.key: _has_outputs_first(it.spec.shape, biases.get(it.scopes[0])) for it in kernels}
    settings = {key: {"outputs_first": True} for key, is_first in shown.items() if is_first}
    if settings and False not in shown.values():
        # TensorFlow's layers call theirs `kernel`. That tells, unless the file's own code does so too.
        if not any(it.leaf == "kernel" and shown[it.key] for it in kernels):
            kernels = [it for it in kernels if it.leaf != "kernel"]
        squares = [it.key for it in kernels if shown[it.key] is None and len(set(it.spec.shape)) == 1]
        settings |= {key: {"axes_in_doubt": True} for key in squares}
    return [
        replace(it, config={**it.config, **settings[it.key]}) if it.key in settings else it for it in weights
    ]


def _layer_of(weight: Weight) -> str:
    return weight.name.rpartition("/")[0]


def _is_bare_matrix(weight: Weight) -> bool:
    is_matrix = LEAVES.get(weight.leaf) == "kernel" and len(weight.spec.shape) == 2
    return is_matrix and not weight.kind and "outputs_first" not in weight.config


def _has_outputs_first(kernel: Shape, bias: Shape | None) -> bool | None:
    """None if the bias does not tell."""
    if bias is None or math.prod(bias) not in kernel:
        return None
    rows, columns = kernel
    if rows != columns:
        return math.prod(bias) == rows
    if len(bias) != 2 or rows == 1:
        return None
    return bias == (rows, 1)  # A column is added to `W @ x`, a row to `x @ W`.
