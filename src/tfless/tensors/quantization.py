"""Integers that stand for real numbers."""

from __future__ import annotations

from typing import NamedTuple

from tfless.tensors.pieces import Array


class Quantization(NamedTuple):
    """A value is `scale * (stored - zero_point)`."""

    scale: Array
    zero_point: Array
    axis: int | None = None  # The axis along which they vary; None if the tensor has one pair.
    block_size: int | None = None  # How many neighbours along `axis` share a pair, in a blockwise scheme.
