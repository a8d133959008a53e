"""What the stand-in for `tensorflow` holds. TensorFlow 1's spellings and 2's are all in one tree."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from importlib import import_module
from typing import Any, NoReturn

from tfless import dtypes, errors, train
from tfless.compat import gfile, inspect_checkpoint
from tfless.ops import TensorShape

VERSION = "2.22.0"  # The release whose readers tfless is held to.

# TensorFlow's flags are Abseil's, so they work where that is installed.
BORROWED = {"flags": "absl.flags", "app.flags": "absl.flags"}

Members = dict[str, Any]


def why_not(name: str) -> str:
    return (
        f"{name} is not available: this `tensorflow` is tfless, which reads checkpoints and files but "
        "does not build or run models. Use the real TensorFlow for that, or tfless.port to move weights."
    )


def _do_nothing(*arguments: object, **options: object) -> None:
    """It would configure a runtime, and there is none."""


def _no_devices(device_type: str | None = None) -> list[object]:
    return []


def _any_scope(*arguments: object, **options: object) -> nullcontext[None]:
    return nullcontext()


def _without_instances(name: str) -> type:
    """A class for `isinstance` and annotations, which libraries use to tell whose array they were given."""

    def refuse(cls: type, *arguments: object, **options: object) -> NoReturn:
        raise errors.UnimplementedError(why_not(f"tf.{name}"))

    return type(name, (), {"__new__": refuse, "__module__": "tensorflow"})


def _as_text(bytes_or_text: str | bytes, encoding: str = "utf-8") -> str:
    return bytes_or_text if isinstance(bytes_or_text, str) else str(bytes_or_text, encoding)


def _as_bytes(bytes_or_text: str | bytes, encoding: str = "utf-8") -> bytes:
    return (
        bytes_or_text.encode(encoding) if isinstance(bytes_or_text, str) else bytes(memoryview(bytes_or_text))
    )


def _as_str_any(value: object, encoding: str = "utf-8") -> str:
    return value.decode(encoding) if isinstance(value, bytes) else str(value)


def _path_to_str(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _logger() -> logging.Logger:
    logger = logging.getLogger("tensorflow")
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
        logger.addHandler(handler)
    return logger


def _logging() -> Members:
    def forward(method: str) -> Any:
        return lambda *arguments, **options: getattr(_logger(), method)(*arguments, **options)

    methods = {name: name for name in ("debug", "info", "warning", "error", "log")}
    methods |= {"warn": "warning", "fatal": "critical"}
    methods |= {"set_verbosity": "setLevel", "get_verbosity": "getEffectiveLevel"}
    levels = {name: getattr(logging, name) for name in ("DEBUG", "INFO", "WARN", "ERROR", "FATAL")}
    return levels | {name: forward(method) for name, method in methods.items()}


def _errors() -> Members:
    members: Members = {name: value for name, value in vars(errors).items() if name.endswith("Error")}
    # tfless raises none of these, but scripts name them in `except`.
    names = "Aborted Cancelled DeadlineExceeded FailedPrecondition Internal OutOfRange Unauthenticated"
    for name in (*names.split(), "Unknown"):
        members.setdefault(f"{name}Error", type(f"{name}Error", (errors.OpError,), {}))
    return members


def _files() -> tuple[Members, Members]:
    """`tf.io.gfile`, and `tf.gfile`, which has the same functions under TensorFlow 1's names."""
    older_names = {
        "GFile": "GFile",
        "copy": "Copy",
        "exists": "Exists",
        "glob": "Glob",
        "isdir": "IsDirectory",
        "listdir": "ListDirectory",
        "makedirs": "MakeDirs",
        "remove": "Remove",
        "rename": "Rename",
        "rmtree": "DeleteRecursively",
        "stat": "Stat",
        "walk": "Walk",
    }
    newer = {name: getattr(gfile, name) for name in (*older_names, "join")} | {"mkdir": gfile.makedirs}
    older = {old: newer[name] for name, old in older_names.items()}
    return newer, older | {"Open": gfile.GFile, "FastGFile": gfile.GFile, "MkDir": gfile.makedirs}


def _run_app(main: Any = None, argv: list[str] | None = None) -> None:
    import_module("absl.app").run(main or sys.modules["__main__"].main, argv)


def _nothing(names: str) -> Members:
    return dict.fromkeys(names.split(), _do_nothing)


def _modules() -> Mapping[str, Members]:
    types: Members = {name: dtypes.as_dtype(name) for name in (*dtypes.BY_NAME, "half", "double")}
    types |= {"DType": dtypes.DType, "as_dtype": dtypes.as_dtype}
    readers = {name: getattr(train, name) for name in train.__all__}
    text: Members = {"as_str": _as_text, "as_text": _as_text, "as_bytes": _as_bytes}
    text |= {"as_str_any": _as_str_any, "path_to_str": _path_to_str}
    devices = dict.fromkeys(
        ("list_physical_devices", "list_logical_devices", "get_visible_devices"), _no_devices
    )
    devices |= _nothing("set_visible_devices set_soft_device_placement run_functions_eagerly")
    newer_files, older_files = _files()
    exceptions, log = _errors(), _logging()
    classes = "Tensor Variable RaggedTensor SparseTensor IndexedSlices"
    top = {
        **types,
        **{name: _without_instances(name) for name in classes.split()},
        **_nothing(
            "disable_v2_behavior enable_v2_behavior disable_eager_execution enable_eager_execution "
            "disable_resource_variables enable_resource_variables reset_default_graph set_random_seed"
        ),
        "__version__": VERSION,
        "VERSION": VERSION,
        "OpError": errors.OpError,
        "TensorShape": TensorShape,
        "device": _any_scope,
        "executing_eagerly": lambda: True,
        "get_logger": _logger,
        "is_tensor": lambda x: False,
    }
    return {
        "": top,
        "app": {"run": _run_app},
        "autograph": _nothing("set_verbosity"),
        "compat": text,
        "config": devices,
        "config.experimental": devices | _nothing("set_memory_growth enable_tensor_float_32_execution"),
        "config.threading": _nothing("set_inter_op_parallelism_threads set_intra_op_parallelism_threads"),
        "contrib": {},
        "contrib.framework": readers,
        "dtypes": types,
        "errors": exceptions,
        "gfile": older_files,
        "io": {},
        "io.gfile": newer_files,
        "logging": log,
        "python": {},
        "python.checkpoint": {},
        "python.checkpoint.checkpoint_management": readers,
        "python.framework": {},
        "python.framework.dtypes": types,
        "python.framework.errors": exceptions,
        "python.framework.errors_impl": exceptions,
        "python.platform": {},
        "python.platform.gfile": older_files,
        "python.platform.tf_logging": log,
        "python.pywrap_tensorflow": readers,
        "python.tools": {},
        "python.tools.inspect_checkpoint": {
            "print_tensors_in_checkpoint_file": inspect_checkpoint.print_tensors_in_checkpoint_file
        },
        "python.training": {},
        "python.training.checkpoint_management": readers,
        "python.training.checkpoint_utils": readers,
        "python.training.py_checkpoint_reader": readers,
        "python.util": {},
        "python.util._pywrap_checkpoint_reader": readers,
        "python.util.compat": text,
        "pywrap_tensorflow": readers,
        "random": _nothing("set_seed set_random_seed"),
        "train": readers,
        "version": {"VERSION": VERSION},
    }


# Each module's members, by its name below `tensorflow`.
MODULES = _modules()
