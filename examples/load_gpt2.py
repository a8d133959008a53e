"""Load a GPT-2-style checkpoint into nested dicts: python examples/load_gpt2.py examples/tiny-gpt

This is a script for TensorFlow. Only its import was changed.
"""

import sys

import numpy as np

import tfless as tf  # Was: import tensorflow as tf


def load_parameters(model_dir):
    checkpoint = tf.train.latest_checkpoint(model_dir)
    parameters = {}
    for name, _ in tf.train.list_variables(checkpoint):
        *scopes, leaf = name.split("/")
        if scopes and leaf in ("wte", "wpe", "w", "b", "g"):
            level = parameters
            for scope in scopes[1:]:
                level = level.setdefault(scope, {})
            level[leaf] = np.squeeze(tf.train.load_variable(checkpoint, name))
    return parameters


if __name__ == "__main__":
    parameters = load_parameters(sys.argv[1])
    print(sorted(parameters))
    print(parameters["h0"]["attn"]["c_attn"]["w"].shape, parameters["wte"][0, :3])
