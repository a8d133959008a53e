"""The table of rules: for each class of layer, how it takes TensorFlow's weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.porting import conversions, flax_rules, torch_rules
from tfless.porting.layers import KINDS, Convert, Rule

BUILT_IN: Mapping[str, Mapping[str, Rule]] = {"torch": torch_rules.RULES, "flax": flax_rules.RULES}
# For a parameter of a module that has no rule.
PLAIN = Rule({"plain": conversions.as_it_is("value", "value")})

_added: dict[type, Rule] = {}


def add_rule(
    layer_class: type,
    kind: str,
    convert: Convert,
    *,
    settings: Mapping[str, str] | None = None,
    children: Sequence[str] = (),
) -> None:
    """Teach `port` and `port_back` a class of layer, and its subclasses.

    Args:
        layer_class: A PyTorch or Flax module's class.
        kind: The kind of source layer that it takes, such as "dense". Call again to add another.
        convert: A function of the weights, under Keras's names, and the target, whose `.module` is the layer.
            It returns a value for each parameter, by name. Values have `shape`, `T`, `transpose`, `reshape`,
            `flip`, `part` and `split`, and `tfless.porting.concatenate` joins them.
        settings: Keras's name for a setting, and the attribute that must agree with it: `{"epsilon": "eps"}`.
        children: The sub-modules whose parameters `convert` fills too, as "child.weight".
    """
    if not isinstance(layer_class, type) or not callable(convert):
        raise InvalidTypeError("add_rule takes a class, a kind and a function.")
    require_kind(kind)
    before = _added.get(layer_class, Rule({}))
    _added[layer_class] = Rule(
        {**before.converters, kind: convert},
        {**before.settings, **(settings or {})},
        [*before.children, *children],
    )


def require_kind(kind: str) -> None:
    if kind not in KINDS:
        raise InvalidArgumentError(f"{kind!r} is not a kind of layer. The kinds are {', '.join(KINDS)}.")


def rule_for(layer_class: type) -> Rule | None:
    for base in layer_class.__mro__:
        if base in _added:
            return _added[base]
        framework = base.__module__.partition(".")[0]
        if rule := BUILT_IN.get(framework, {}).get(base.__name__):
            return rule
    return None
