"""How stored integers stand for real numbers."""

from __future__ import annotations

from typing import NamedTuple

from tfless.tensors.pieces import Array


class Quantization(NamedTuple):
    """A value is `scale * (stored - zero_point)`.

    `scale` and `zero_point` have one shape: no axes for a whole tensor, one axis for a pair a channel, and in
    a blockwise scheme the tensor's own, with a block in place of each `block_size` elements.
    """

    scale: Array
    zero_point: Array
    axis: int | None = None  # The axis along which they vary; None if the tensor has one pair.
    block_size: int | None = None  # How many neighbours along `axis` share a pair, in a blockwise scheme.
    # `-scale * zero_point`, where the model's runtime adds this instead, and so rounds in another way.
    intercept: Array | None = None

    def aligned(self, values: Array, rank: int) -> Array:
        """`scale` or its like, with a channel's values on that axis of a tensor, so that they broadcast."""
        if self.axis is None or self.block_size is not None:
            return values
        shape = [1] * rank
        shape[self.axis] = -1
        return values.reshape(shape)
