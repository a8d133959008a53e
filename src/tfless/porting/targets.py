"""A PyTorch or Flax model as a list of layers to fill."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfless import dtypes
from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.porting.layers import RECURRENT, Parameter, Rule, Target
from tfless.porting.rules import PLAIN, rule_for
from tfless.tensors.frameworks import from_framework
from tfless.tensors.pieces import Array, Shape

# One PyTorch module holds every level and direction of a recurrent network.
_LEVEL = re.compile(r"((?:weight|bias)_(?:ih|hh|hr))_l(\d+)(_reverse)?")
_FLAX_CELL = re.compile(r"(.*?)(?:(?:^|\.)(forward|backward)_rnn)?(?:(?:^|\.)cell)?")
_STATISTICS = ("running_mean", "running_var")


class TorchParameter:
    def __init__(self, name: str, tensor: Any) -> None:
        if tensor.is_meta or sys.modules["torch"].nn.parameter.is_lazy(tensor):
            raise InvalidArgumentError(
                f"the model's {name!r} has no memory yet. Call model.to_empty(device='cpu') on a model of "
                "the meta device; run a model with lazy layers once."
            )
        self.name = name
        self.shape: Shape = tuple(tensor.shape)
        self.identity = id(tensor)
        self.dtype = str(tensor.dtype).removeprefix("torch.")
        self._tensor = tensor

    def read(self) -> Array:
        return np.asarray(from_framework(self._tensor))

    def write(self, array: Array) -> None:
        torch = sys.modules["torch"]
        array = np.require(array, requirements=["C", "W"])
        bits = torch.from_numpy(array.reshape(-1).view(np.uint8))  # NumPy's bfloat16 is foreign to PyTorch.
        with torch.inference_mode(self._tensor.is_inference()):
            self._tensor.detach().copy_(bits.view(self._tensor.dtype).reshape(self.shape))

    def memory(self) -> Array | None:
        torch = sys.modules["torch"]
        if not self._tensor.is_cpu or type(self._tensor) not in (torch.Tensor, torch.nn.Parameter):
            return None
        if not self._tensor.is_inference():
            torch.autograd.graph.increment_version(self._tensor)  # Autograd cannot see NumPy write.
        return self.read()


class FlaxParameter:
    def __init__(self, name: str, variable: Any) -> None:
        self.name = name
        self.shape: Shape = tuple(variable.shape)
        self.identity = id(variable)
        self.dtype = str(variable.dtype)
        self._variable = variable

    def read(self) -> Array:
        return np.asarray(self._variable.get_value())

    def write(self, array: Array) -> None:
        old = self._variable.get_value()
        sharding = old.sharding if getattr(old, "committed", False) else None
        self._variable.set_value(sys.modules["jax"].device_put(np.require(array, requirements="C"), sharding))

    def memory(self) -> None:
        return None


class _Module(NamedTuple):
    path: str
    module: Any
    parameters: dict[str, Parameter]  # Its own, not its children's.
    optional: set[str]  # Those that a model computes for itself, such as a mask.


def framework_of(model: object) -> str:
    torch, nnx = sys.modules.get("torch"), sys.modules.get("flax.nnx")
    if torch and isinstance(model, torch.nn.Module):
        return "torch"
    if nnx and isinstance(model, nnx.Module):
        return "flax"
    raise InvalidTypeError(
        f"the model must be a torch.nn.Module or a flax.nnx.Module, not {type(model).__name__}. "
        "The calls are port(source, model) and port_back(model, source). Without a model, use "
        "edit(source, layout=...)."
    )


def list_targets(model: Any) -> list[Target]:
    """The layers that have parameters, in the order in which the model defines them."""
    found = _torch_modules(model) if framework_of(model) == "torch" else _flax_modules(model, "", set())
    modules = {module.path: module for module in found}
    targets: list[Target] = []
    for path, module, parameters, optional in modules.values():
        rule = rule_for(type(module))
        if rule is not None:
            taken = {name: parameters.pop(name) for name in list(parameters) if name not in optional}
            for child in rule.children:
                if inner := modules.get(_join(path, child)):
                    taken |= {f"{child}.{name}": parameter for name, parameter in inner.parameters.items()}
                    inner.parameters.clear()
            if taken:
                targets += _split_levels(path, rule, module, taken)
        for name, parameter in parameters.items():
            targets.append(Target(parameter.name, PLAIN, module, {"value": parameter}, "", name in optional))
    return targets


def _join(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def _torch_modules(model: Any) -> Iterator[_Module]:
    for path, module in model.named_modules():
        buffers = dict(module.named_buffers(recurse=False))
        buffers.pop("num_batches_tracked", None)
        tensors = dict(module.named_parameters(recurse=False)) | buffers
        parameters: dict[str, Parameter] = {
            name: TorchParameter(_join(path, name), tensor) for name, tensor in tensors.items()
        }
        yield _Module(path, module, parameters, buffers.keys() - _STATISTICS)


def _flax_modules(node: Any, path: str, seen: set[int]) -> Iterator[_Module]:
    """Flax's own walks sort by name, which would lose the order that `by_order` needs."""
    nnx = sys.modules["flax.nnx"]
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, nnx.Module):
        members = vars(node)
    elif isinstance(node, dict):
        members = node
    else:
        members = dict(enumerate(node))
    parameters: dict[str, Parameter] = {}
    optional = set()
    for name, member in members.items():
        if isinstance(member, nnx.Variable) and not isinstance(member, nnx.RngState):
            if str(getattr(member, "dtype", "")) in dtypes.BY_NAME:
                parameters[str(name)] = FlaxParameter(_join(path, name), member)
            if not isinstance(member, nnx.Param | nnx.BatchStat):
                optional.add(str(name))
    yield _Module(path, node, parameters, optional)
    for name, member in members.items():
        if isinstance(member, nnx.Module | dict | list | tuple):
            yield from _flax_modules(member, _join(path, name), seen)


def _split_levels(path: str, rule: Rule, module: Any, parameters: dict[str, Parameter]) -> list[Target]:
    """A Target for each level and direction, named as the source's are: `rnn.l1.backward`."""
    if not any(kind in RECURRENT for kind in rule.converters):
        return [Target(path, rule, module, parameters)]
    levels: dict[tuple[int, bool], dict[str, Parameter]] = defaultdict(dict)
    for name, parameter in parameters.items():
        match = _LEVEL.fullmatch(name)
        if match is None:
            cell = _FLAX_CELL.fullmatch(path)
            assert cell
            direction = cell[2] or ""
            return [Target(_join(cell[1], direction).rstrip("."), rule, module, parameters, direction)]
        levels[int(match[2]), bool(match[3])][match[1]] = parameter
    targets = []
    for (level, is_reverse), own in levels.items():
        name = _join(path, f"l{level}") if module.num_layers > 1 else path
        direction = ""
        if module.bidirectional:
            direction = "backward" if is_reverse else "forward"
            name = _join(name, direction)
        targets.append(Target(name, rule, module, own, direction))
    return targets
