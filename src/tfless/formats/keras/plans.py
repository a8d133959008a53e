"""Where each weight of a model goes in a file for Keras 3's `load_weights`. Datasets are given as keys."""

from __future__ import annotations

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
_BARE = (
    "To move such a model from Keras 2, load the weights there, and convert the SavedModel that model.save "
    "writes. A sequential or functional model has one order in both releases. For that, or to stay with the "
    "Keras that saved the file, keep every path as it is: convert to a .safetensors file, with any edits, "
    "and convert that to a .weights.h5."
)
_RESAVE = "Load the model with the Keras that saved it, and save it whole, as a SavedModel or .keras file."


def numbered_plan(model: Model) -> Plan:
    """For `.weights.h5`, where a layer's path comes from its class."""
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
    placed: set[str] = set()
    pending = [(root, "", root.name or _NAMELESS)]
    while pending:
        node, path, title = pending.pop()
        if node.doubt:
            doubts.append((title, node.doubt))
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
    else:
        advice = (
            "Convert the model's SavedModel; or write a .h5 file, which load_weights matches by position."
        )
    _refuse(doubts, "in a .weights.h5 file", advice)
    return plan


def require_keras_3_order(model: Model) -> None:
    """For a file that is copied as Keras 3's, though it may not show that it is."""
    doubts = [(node.name or _NAMELESS, node.doubt) for node in model.root.walk() if node.doubt]
    _refuse(doubts, "in a .weights.h5 file", f"The source does not show which Keras saved it. {_BARE}")


def _as_visited(children: list[Node]) -> list[Node]:
    """Attributes alphabetically, private ones last; the members of a list in its order."""
    return sorted(
        children, key=lambda it: ((it.step or "").startswith("_"), (it.step or "").partition("/")[0])
    )


def named_plan(model: Model) -> Plan:
    """For `.h5`, where layers and weights are matched by position, each layer's trainable weights first."""
    root = model.root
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
    _refuse(doubts, "in a .h5 file", _RESAVE)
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
