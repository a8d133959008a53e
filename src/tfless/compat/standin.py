"""`import tensorflow`, answered by tfless."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from tfless.compat.namespace import BORROWED, MODULES, why_not
from tfless.errors import InvalidArgumentError

_ROOT = "tensorflow"
_VERSIONED = re.compile(r"^(?:compat\.v[12](?:\.|$))+")


def install_as_tensorflow() -> None:
    """Make `import tensorflow` give a module that reads checkpoints and files. See docs/drop-in.md.

    Call it before the import. It holds for this process, even if the real TensorFlow is installed.
    """
    if _FINDER in sys.meta_path:
        return
    if sys.modules.get(_ROOT) is not None:
        raise InvalidArgumentError(
            "tensorflow has been imported already. Call install_as_tensorflow() first."
        )
    sys.modules.pop(_ROOT, None)
    if find_spec(_ROOT):
        # transformers would see the real one's package metadata, and build its TensorFlow models on ours.
        os.environ.setdefault("USE_TF", "0")
    sys.meta_path.insert(0, _FINDER)


def _path_below_root(name: str) -> str:
    """`tensorflow.compat.v1.train` is `train`."""
    return _VERSIONED.sub("", name.partition(".")[2])


class _Module(ModuleType):
    """Its submodules need no import of their own, as in TensorFlow."""

    def __getattr__(self, name: str) -> object:
        full_name = f"{self.__name__}.{name}"
        path = _path_below_root(full_name)
        if name.isidentifier() and path in MODULES:
            return import_module(full_name)
        if path in BORROWED and find_spec("absl"):
            return import_module(BORROWED[path])
        if name.startswith("__"):
            raise AttributeError(name)
        raise AttributeError(why_not(full_name))


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] != _ROOT:
            return None
        if _path_below_root(fullname) not in MODULES:
            raise ModuleNotFoundError(why_not(fullname))
        return ModuleSpec(fullname, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name, "tfless, standing in for TensorFlow.")

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(MODULES[_path_below_root(module.__name__)])


_FINDER = _Finder()
