"""Port a Keras model's weights to PyTorch: python examples/keras_to_torch.py tests/data/checkpoints/keras

The model is Sequential([Dense(4, name="hidden"), BatchNormalization(name="norm")], name="net").
"""

import sys
from collections import OrderedDict

import numpy as np
import torch

import tfless


def port(checkpoint):
    weights = tfless.edit(
        checkpoint,
        names="variable",
        include="^net/",
        transform={"net/hidden/kernel": np.transpose},  # PyTorch stores a layer's outputs first.
        rename={
            "^net/": "",
            "/": ".",
            "kernel|gamma": "weight",
            "beta": "bias",
            "moving": "running",
            "variance": "var",
        },
    )
    layers = OrderedDict(hidden=torch.nn.Linear(3, 4), norm=torch.nn.BatchNorm1d(4, eps=1e-3))
    model = torch.nn.Sequential(layers)
    with weights:
        names = [name for name in weights if weights.info(name).role == "weight"]
        model.load_state_dict(tfless.load(weights, names, framework="torch"))
    return model.eval()


if __name__ == "__main__":
    print(port(sys.argv[1])(torch.tensor([[1.0, 2.0, 3.0]])).tolist())
