"""A model's layers, as its file records them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Layer(NamedTuple):
    """One layer, with or without weights. The layers of a nested model stand in its place, as `outer/inner`.

    Weights have Keras 3's names within the layer, whichever Keras wrote them: `kernel`, `moving_mean`,
    `recurrent_kernel`; `forward/kernel` and `backward/kernel` in a Bidirectional; `query/kernel`,
    `key/kernel`, `value/kernel` and `attention_output/kernel` in attention.
    """

    name: str
    kind: str  # A Keras class, such as "Conv2D", or a TensorFlow Lite op, such as "CONV_2D".
    config: Mapping[str, Any]  # Its settings, under Keras's names. Empty if the file has none.
    weights: Mapping[str, str]  # Each weight's name, and its key in the file.
