"""Following a graph to its layers, and laying those out."""

import tfless
from tfless import graph
from tfless.formats.graphdef.constants import Constants
from tfless.porting.graph_uses import find_uses
from tfless.storage.source import BytesSource

from targets import target


def _small_networks():
    import numpy as np

    def constant(*shape):
        return np.ones(shape, np.float32)

    seeds = []
    for has_convolution in (True, False):
        built = tfless.ops.Graph()
        x = built.add("Placeholder", dtype="float32")
        if has_convolution:
            x = built.add("Conv2D", x, constant(1, 1, 1, 2), strides=[1, 2, 2, 1], padding="SAME")
            built.add("FusedBatchNorm", built.add("BiasAdd", x, constant(2)), *[constant(2)] * 4)
        else:
            x = built.add("AddV2", built.add("MatMul", x, constant(2, 4)), constant(4))
            built.add("AddV2", built.add("Split", 1, x, num_split=4)[2], 1.0)
            built.add("Mul", built.add("Rsqrt", built.add("AddV2", constant(2), 0.5)), constant(2))
        seeds.append(built.as_graph_def().SerializeToString())
    return seeds


@target(seeds=_small_networks)
def graph_layers(data):
    shapes = {key: spec.shape for key, spec in Constants(BytesSource(data), True, True).specs().items()}
    for use in find_uses(graph.load(bytearray(data)), shapes, is_frozen=True):
        assert use.keys and set(use.keys.values()) <= shapes.keys()
