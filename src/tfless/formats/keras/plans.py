"""Where each weight of a model goes in a file for Keras 3's `load_weights`. Datasets are given as keys."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from tfless.errors import InvalidArgumentError
from tfless.formats.keras.hdf5.contents import Attribute, text_attribute
from tfless.formats.keras.hdf5.writing import Plan
from tfless.formats.keras.model import Model, Node
from tfless.formats.keras.named import OWN_WEIGHTS_GROUP
from tfless.formats.keras.numbered import VARIABLES
from tfless.tensors.units import some

_ATTRIBUTE_BYTES = 60_000  # HDF5 holds under 64 KiB in one.
_NAMELESS = "model"
_SAY_SEQUENTIAL = (
    "A Sequential or functional model has one order in both releases. If that is what each is, add "
    "--kind . sequential (kinds={'.': 'sequential'}); a narrower pattern than . picks among the names above."
)
_BARE = (
    "For a subclassed model, load the weights in Keras 2, and convert the SavedModel that model.save writes."
)
_RESAVE = "Load the model with the Keras that saved it, and save it whole, as a SavedModel or .keras file."

Patterns = Sequence[re.Pattern[str]]


def numbered_plan(model: Model, sequential: Patterns) -> Plan:
    """For `.weights.h5`, where a layer's path comes from its class.

    The user has said that the models whose names match `sequential` are not subclassed.
    """
    root = model.root
    lacks_classes = not root.kind and any(it.step is None and it.all_keys() for it in root.children)
    if lacks_classes and model.generation > 1:  # Keras 1's weights would be no better off in a .h5.
        names = [child.name for child in root.children if child.all_keys()]
        raise InvalidArgumentError(
            f"a .weights.h5 file finds each layer by its class, and the source does not record the classes "
            f"of {some(names)}. Write a .h5 file instead, such as new.h5: Keras 3's load_weights matches "
            "that by position."
        )
    plan = Plan(groups={VARIABLES})
    doubts: list[tuple[str, str]] = []
    may_be_graph = False
    placed: set[str] = set()
    pending = [(root, "", root.name or _NAMELESS)]
    while pending:
        node, path, title = pending.pop()
        if _is_in_doubt(node, title, sequential):
            doubts.append((title, node.doubt))
            may_be_graph |= node.may_be_graph
            continue
        plan.groups.add(path + VARIABLES)
        if node is root or (node.name and node.name != node.step):  # A name also shows Keras 3's order.
            plan.attributes[path + VARIABLES] = {"name": text_attribute(node.name or _NAMELESS)}
        # A layer that is reached twice is loaded where it is first.
        if not placed.issuperset(node.weights.values()):
            plan.datasets.update(
                (f"{path}{VARIABLES}/{at}", key) for at, key in enumerate(node.weights.values())
            )
            placed.update(node.weights.values())
        holders = [child for child in node.children if child.all_keys()]
        if any(child.step is None for child in holders):
            doubts.append(
                (title, "holds layers, and the source does not record the attributes that they are in")
            )
            continue
        prefix = "" if node is root else f"{title}/"
        pending += [
            (child, f"{path}{child.step}/", prefix + child.name) for child in _as_visited(holders)[::-1]
        ]
    if model.generation == 1:
        advice = "Load the model in Keras 2, which converts Keras 1's weights, and save it again."
    elif not root.kind:
        advice = _BARE
    elif _doubts_of_position(root):
        advice = "Load the model in Keras 2, and convert the SavedModel that model.save writes."
    else:
        advice = (
            "Write a .h5 file, which load_weights matches by position. Or, if the source is not the model's "
            "SavedModel, convert that."
        )
    _refuse(doubts, "in a .weights.h5 file", f"{_SAY_SEQUENTIAL}\n{advice}" if may_be_graph else advice)
    return plan


def require_keras_3_order(model: Model, sequential: Patterns) -> None:
    """For a file that is copied as Keras 3's, though it may not show that it is."""
    nodes = [it for it in model.root.walk() if _is_in_doubt(it, it.name or _NAMELESS, sequential)]
    advice = [
        "The source does not show which Keras saved it.",
        *([_SAY_SEQUENTIAL] if any(it.may_be_graph for it in nodes) else []),
        _BARE,
        "To stay with the Keras that saved it, convert to a .safetensors file, and that to a .weights.h5.",
    ]
    _refuse([(it.name or _NAMELESS, it.doubt) for it in nodes], "in a .weights.h5 file", "\n".join(advice))


def _is_in_doubt(node: Node, title: str, sequential: Patterns) -> bool:
    return bool(node.doubt) and not (node.may_be_graph and any(it.search(title) for it in sequential))


def _as_visited(children: list[Node]) -> list[Node]:
    """Attributes alphabetically, private ones last; the members of a list in its order."""
    return sorted(
        children, key=lambda it: ((it.step or "").startswith("_"), (it.step or "").partition("/")[0])
    )


def named_plan(model: Model) -> Plan:
    """For `.h5`, where layers and weights are matched by position, each layer's trainable weights first."""
    root = model.root
    layers = [child for child in root.children if child.all_keys()]
    has_paths = root.kind and all(
        it.step is not None and not it.doubt for it in root.children if it.all_keys()
    )
    advice = "Write a .weights.h5 file, which finds each layer by its path." if has_paths else _RESAVE
    _refuse(_doubts_of_position(root), "in a .h5 file", advice)
    plan = Plan()
    labels = model.labels()
    groups = _unique(layer.name.replace("/", "_") for layer in layers)
    for group, node in (
        *zip(groups, layers, strict=True),
        (OWN_WEIGHTS_GROUP, Node("", weights=root.weights)),
    ):
        weights = list(node.trained())
        if not node.is_frozen:
            weights.sort(key=lambda weight: not weight[2])
        keys = list(dict.fromkeys(owner.weights[name] for owner, name, _ in weights))
        names = [f"{name}:0" for name in _unique(labels[key].variable for key in keys)]
        plan.groups.add(group)
        plan.attributes[group] = dict(_list_attributes("weight_names", names))
        plan.datasets.update((f"{group}/{name}", key) for name, key in zip(names, keys, strict=True))
    plan.attributes[""] = {
        **dict(_list_attributes("layer_names", groups)),
        # Without a version, Keras 2 would convert the weights as if from Keras 1.
        "keras_version": Attribute("fixed", (), [b"3" if model.generation == 3 else b"2"]),
        "backend": Attribute("fixed", (), [b"tensorflow"]),
    }
    return plan


def _doubts_of_position(root: Node) -> list[tuple[str, str]]:
    layers = [child for child in root.children if child.all_keys()]
    doubts = [
        (layer.name, "has no recorded place in the model's order") for layer in layers if not root.is_ordered
    ]
    for layer in layers if root.is_ordered else ():
        for node in layer.walk():
            if node.order_doubt or (node.doubt and node.kind and not node.is_model):
                doubts.append((layer.name, node.order_doubt or node.doubt))
            elif not node.is_ordered:
                doubts.append((layer.name, "holds layers whose order the source does not record"))
    return doubts


def _unique(names: Iterable[str]) -> list[str]:
    taken = {"", ".", OWN_WEIGHTS_GROUP}
    chosen = []
    for place, name in enumerate(names):
        while name in taken:
            name = f"{name}_{place}"
        taken.add(name)
        chosen.append(name)
    return chosen


def _list_attributes(name: str, texts: Sequence[str]) -> Iterator[tuple[str, Attribute]]:
    values = [text.encode() for text in texts]
    step = max(1, _ATTRIBUTE_BYTES // max(map(len, values), default=1))
    if len(values) <= step:
        yield name, Attribute("fixed", (len(values),), values)
        return
    for part, start in enumerate(range(0, len(values), step)):
        chunk = values[start : start + step]
        yield f"{name}{part}", Attribute("fixed", (len(chunk),), chunk)


def _refuse(doubts: Sequence[tuple[str, str]], where: str, advice: str) -> None:
    by_reason: dict[str, dict[str, None]] = {}
    for name, reason in doubts:
        by_reason.setdefault(reason, {})[name] = None
    if by_reason:
        lines = [
            f"\n  {'each of ' if len(names) > 1 else ''}{some(names, 20)} {reason}."
            for reason, names in by_reason.items()
        ]
        raise InvalidArgumentError(
            f"it cannot be known where some weights belong {where}:{''.join(lines)}\n{advice}"
        )
