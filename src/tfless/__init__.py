"""TensorFlow's files, without TensorFlow.

    with tfless.open("bert/") as weights:
        bias = weights["pooler/dense/bias"]

Names load on first use, so that the command starts quickly.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from tfless import dtypes, errors
from tfless.dtypes import DType, as_dtype
from tfless.errors import Error
from tfless.version import __version__ as __version__

__all__ = [
    "DType",
    "Error",
    "LazyTensor",
    "TensorFile",
    "TensorInfo",
    "TensorShape",
    "Variant",
    "as_dtype",
    "average",
    "compat",
    "convert",
    "derive",
    "diff",
    "dtypes",
    "edit",
    "errors",
    "graph",
    "install_as_tensorflow",
    "load",
    "open",
    "ops",
    "port",
    "port_back",
    "save",
    "stats",
    "train",
    "verify",
    "xla",
]

if TYPE_CHECKING:
    from tfless import compat, graph, ops, train, xla
    from tfless.api import load, open
    from tfless.compat.standin import install_as_tensorflow
    from tfless.ops import TensorShape
    from tfless.porting.backward import port_back
    from tfless.porting.forward import port
    from tfless.proto.variant import Variant
    from tfless.saving import save
    from tfless.tensors.file import TensorFile, TensorInfo
    from tfless.tensors.lazy import LazyTensor
    from tfless.tensors.views import derive
    from tfless.tools.average import average
    from tfless.tools.convert import convert
    from tfless.tools.diff import diff
    from tfless.tools.edit import edit
    from tfless.tools.stats import stats
    from tfless.tools.verify import verify

_HOMES = {
    "open": "api",
    "load": "api",
    "save": "saving",
    "TensorFile": "tensors.file",
    "TensorInfo": "tensors.file",
    "LazyTensor": "tensors.lazy",
    "TensorShape": "ops",
    "derive": "tensors.views",
    "port": "porting.forward",
    "port_back": "porting.backward",
    "install_as_tensorflow": "compat.standin",
    "Variant": "proto.variant",
} | {tool: f"tools.{tool}" for tool in ("average", "convert", "diff", "edit", "stats", "verify")}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return globals().setdefault(name, getattr(_import_module(f"tfless.{_HOMES[name]}"), name))
    if name in ("compat", "dask", "graph", "ops", "porting", "train", "xla"):
        return _import_module(f"tfless.{name}")
    if name in dtypes.BY_NAME or name in ("half", "double"):
        return as_dtype(name)
    raise errors.not_offered("tfless", name, [*__all__, "and dtypes such as float32"])


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
