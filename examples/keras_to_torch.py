"""Port a Keras model's weights to PyTorch: python examples/keras_to_torch.py tests/data/checkpoints/keras

The model is Sequential([Dense(4, name="hidden"), BatchNormalization(name="norm")], name="net").
"""

import sys

import torch

import tfless

model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4, eps=1e-3)).eval()
tfless.port(sys.argv[1], model)
print(model(torch.tensor([[1.0, 2.0, 3.0]])).tolist())
