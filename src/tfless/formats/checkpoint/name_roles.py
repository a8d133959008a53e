"""Roles by TensorFlow's naming conventions, for checkpoints and for the files that are exported from them.

`--drop-optimizer` acts on this, so a tensor in doubt is a weight. A slot counts only when the variable that
it is named after is in the file too, with a fitting shape.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from functools import cached_property

from tfless.formats.checkpoint.keys import GRAPH_KEY, SLOT_MARK, VARIABLE_SUFFIX
from tfless.tensors.pieces import Shape, Spec
from tfless.tensors.roles import Roles

_SLOT = re.compile(
    r"(?:Adam|AdamW|AdaMax|Adamax|Nadam|AMSGrad|RAdam|LazyAdam|Momentum|MomentumW|LARSOptimizer|RMSProp"
    r"|Adagrad|AdagradDA|ProximalAdagrad|Adadelta|Ftrl|Adafactor|LAMB|Lion|AddSign|PowerSign"
    r"|AddSignOptimizer|PowerSignOptimizer|adam_[mv]|lamb_[mv])(?:_\d+)?"
)
# "generator_ema" is an average of the weight, but "grad_ema" is not.
_AVERAGE = re.compile(
    r"(?:(?:Exponential)?MovingAverage|moving_average|shadow|(?:(?!grad|sq|mom|var|norm|[mv]_)[a-z]+_)?ema)"
    r"(?:_\d+)?",
    re.IGNORECASE,
)
# The two helpers of an average that is corrected for starting at zero.
_DEBIASING = ("biased", "local_step")
# Mesh TensorFlow's Adafactor appends to the name. Factored slots have shapes of their own.
_FACTORED = re.compile(r"(.+)(?:_slot_|/adafactor_)(vr|vc|v|m)")
# Keras 2 optimizers in graph mode: training/Adam/dense/kernel/m.
_KERAS_SLOT = re.compile(
    r"(?:training(?:_\d+)?/)?(?:Adam|Adamax|Nadam|SGD|RMSprop|Adagrad|Adadelta|Ftrl)(?:_\d+)?/"
    r"(?:(.+)/(?:m|v|vhat|momentum|rms|mg|accumulator|accum_grad|accum_var|linear)"
    r"|iter|beta_1|beta_2|decay|learning_rate|momentum|rho)"
)
_POWER = re.compile(r"beta[12]_power(?:_\d+)?")
_GOOD_STEPS = re.compile(r"(.*/)?good_steps(_\d+)?")
_PART_TAIL = re.compile(r"[^0-9]*([0-9]+)")
_COUNTERS = ("global_step", "Global_Step", "save_counter")
_BOOKKEEPING = (GRAPH_KEY, "/OBJECT_CONFIG_JSON", "/.ATTRIBUTES/ITERATOR_STATE")
_SEED_NAMES = ("seed_generator_state", "_state_var")


def roles_from_names(specs: Mapping[str, Spec]) -> Roles:
    roles = Roles()
    variables = Variables(specs)
    for name, spec in specs.items():
        if spec.dtype.is_object and (name.endswith(_BOOKKEEPING) or spec.dtype == "variant"):
            roles.others[name] = "bookkeeping"
        elif name.endswith("-values"):
            _classify_table(name, specs, roles)
        elif name.endswith(VARIABLE_SUFFIX):
            _classify_object_key(name, specs, roles)
        else:
            _classify_variable(name, specs, variables, roles)
        if "good_steps" in name:
            _classify_loss_scale(name, specs, roles)
    _classify_optimizer_scalars(specs, roles)
    return roles


def is_average_name(last: str) -> bool:
    """Whether a variable called WEIGHT/`last` is a moving average of WEIGHT."""
    return _AVERAGE.fullmatch(last) is not None


def is_average_slot(name: str) -> bool:
    return name == "average" or is_average_name(name)


def is_seed_name(last: str) -> bool:
    return last in _SEED_NAMES


class Variables:
    """Finds the variable that another is named after, in time that is linear in the name's length."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def ending(self, text: str) -> str | None:
        """The longest name that `text` ends with, as an enclosing scope may stand before it."""
        if text in self._names:
            return text
        if text.rpartition("/")[2] not in self._last_steps:
            return None
        slash = text.find("/")
        while slash >= 0:
            if len(text) - slash - 1 in self._lengths and text[slash + 1 :] in self._names:
                return text[slash + 1 :]
            slash = text.find("/", slash + 1)
        return None

    def partitioned(self, text: str) -> str | None:
        """The variable of a slot that was made inside a scope for one of its parts.

        TensorFlow then miscounts, and leaves the end of "NAME/part_0" in the slot's name: NAME/t_0/Adagrad.
        """
        part = _PART_TAIL.fullmatch(text.rpartition("/")[2])
        if part is None:
            return None
        slash = text.find("/")
        while slash >= 0:
            is_variable = slash in self._lengths and text[:slash] in self._names
            if is_variable and f"{text[:slash]}/part_{part[1]}".endswith(text[slash + 1 :]):
                return text[:slash]
            slash = text.find("/", slash + 1)
        return None

    @cached_property
    def _lengths(self) -> set[int]:
        return set(map(len, self._names))

    @cached_property
    def _last_steps(self) -> set[str]:
        return {name.rpartition("/")[2] for name in self._names}


def _classify_table(name: str, specs: Mapping[str, Spec], roles: Roles) -> None:
    keys = name.removesuffix("-values") + "-keys"
    if keys in specs and specs[keys].shape and specs[keys].shape[:1] == specs[name].shape[:1]:
        roles.tables[name] = keys


def _classify_object_key(name: str, specs: Mapping[str, Spec], roles: Roles) -> None:
    path = name.removesuffix(VARIABLE_SUFFIX)
    variable, is_slot, slot = path.partition(SLOT_MARK)
    if is_slot:
        weight = variable + VARIABLE_SUFFIX if variable + VARIABLE_SUFFIX in specs else None
        if is_average_slot(slot.rpartition("/")[2]):
            roles.add_average(name, weight)
        else:
            roles.add_slot(name, weight)
    elif path in _COUNTERS and not specs[name].shape:
        roles.others[name] = "bookkeeping"
    elif "keras_api/metrics/" in path:
        roles.add_metric(name)
    elif path.endswith(_SEED_NAMES) and specs[name].dtype.is_integer:
        roles.add_seed(name)


def _classify_variable(name: str, specs: Mapping[str, Spec], variables: Variables, roles: Roles) -> None:
    spec = specs[name]
    scope, _, last = name.rpartition("/")
    if not spec.shape and last in _COUNTERS:
        roles.others[name] = "bookkeeping"
    elif not spec.shape and _POWER.fullmatch(last):
        roles.others[name] = "optimizer"
    elif is_seed_name(last) and spec.dtype.is_integer:
        roles.add_seed(name)
    elif "_" in last and (factored := _FACTORED.fullmatch(name)):
        weight, slot = factored.groups()
        if weight in specs and spec.shape in _slot_shapes(specs[weight].shape, slot):
            roles.add_slot(name, weight)
    elif keras := _KERAS_SLOT.fullmatch(name):
        weight = keras[1]
        if weight is None and not spec.shape:
            roles.others[name] = "optimizer"
        elif weight in specs and spec.shape == specs[weight].shape:
            roles.add_slot(name, weight)
    elif scope and last not in _DEBIASING:
        weight = variables.ending(scope)
        if weight is None and scope[-1].isdigit() and (_SLOT.fullmatch(last) or is_average_name(last)):
            weight = variables.partitioned(scope)
        if weight is not None:
            _classify_named_after(name, weight, specs, roles)


def _classify_named_after(name: str, weight: str, specs: Mapping[str, Spec], roles: Roles) -> None:
    last = name.rpartition("/")[2]
    fits = specs[name].shape == specs[weight].shape
    if _SLOT.fullmatch(last):
        # Adafactor's row and column slots are smaller than their variable.
        if fits or last.startswith("Adafactor"):
            roles.add_slot(name, weight)
        else:
            roles.lookalikes[name] = weight
    elif is_average_name(last):
        if fits:
            roles.add_average(name, weight)
        else:
            roles.lookalikes[name] = weight
    elif fits and specs[name].dtype.is_floating:
        roles.lookalikes[name] = weight


def _slot_shapes(shape: Shape, slot: str) -> list[Shape]:
    """A row or column slot lacks one of its variable's axes."""
    if slot in ("vr", "vc"):
        return [shape[:axis] + shape[axis + 1 :] for axis in range(len(shape))]
    return [shape]


def _classify_loss_scale(name: str, specs: Mapping[str, Spec], roles: Roles) -> None:
    """A dynamic loss scale is a scalar beside a count of good steps."""
    ending = VARIABLE_SUFFIX if name.endswith(VARIABLE_SUFFIX) else ""
    found = _GOOD_STEPS.fullmatch(name.removesuffix(ending))
    if found is None:
        return
    scope, number = found.groups("")
    names = [scope + last + number + ending for last in ("current_loss_scale", "loss_scale", "bad_steps")]
    scalars = [other for other in (name, *names) if other in specs and not specs[other].shape]
    if len(scalars) > 1:
        roles.others.update(dict.fromkeys(scalars, "optimizer"))


def _classify_optimizer_scalars(specs: Mapping[str, Spec], roles: Roles) -> None:
    """An optimizer's step count and learning rate sit directly under the path that its slots name."""
    slots = (name for name, role in roles.others.items() if role == "optimizer" and SLOT_MARK in name)
    optimizers = {_parent(name.partition(SLOT_MARK)[2]) for name in slots} - {""}
    if not optimizers:
        return
    for name, spec in specs.items():
        if not spec.shape and _parent(name) in optimizers:
            roles.others.setdefault(name, "optimizer")


def _parent(key: str) -> str:
    return key.removesuffix(VARIABLE_SUFFIX).rpartition("/")[0]
