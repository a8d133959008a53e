"""For scripts that start with `import tensorflow.compat.v1 as tf`: the same names as `tfless`."""

from importlib import import_module as _import_module


def __getattr__(name: str) -> object:
    if name.startswith("__") and name != "__version__":
        raise AttributeError(name)
    return getattr(_import_module("tfless"), name)
