"""Which Keras wrote a file of the newer layout, and which of its layers Keras 3 would look for elsewhere.

A subclassed model's `layers` are numbered in one order by Keras 2, which puts a list's members where the list
was set, and in another by Keras 3, which puts each where it was appended. Keras 3 notices a mix-up only if
the shapes differ. A `.weights.h5` records neither its release nor whether its model is subclassed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tfless.formats.keras import classes
from tfless.formats.keras.hdf5.contents import Contents
from tfless.formats.keras.model import Node
from tfless.formats.keras.numbered import DEPENDENCIES, Folder
from tfless.tensors.pieces import Shape, Spec
from tfless.tensors.units import some

_SUBCLASSED = "is a subclassed model, whose attributes Keras 2 and Keras 3 visit in different orders"
_LISTED = 20


def shows_keras_2(files: Sequence[Contents]) -> bool:
    steps = {step for contents in files for group in contents.groups for step in group.split("/")}
    has_private_projections = "_query_dense" in steps and "query_dense" not in steps
    has_backslashes = any("\\" in step for step in steps)
    has_metrics = any("metrics/mean" in contents.groups for contents in files)  # A compiled model's loss.
    return has_private_projections or has_backslashes or has_metrics or DEPENDENCIES in steps


def shows_keras_3(root: Folder, optimizers: Iterable[Folder], specs: Mapping[str, Spec]) -> bool:
    """From 3.6 it stores names. Before that, its attention and its optimizers give it away."""
    if any(it.name or it.members.keys() >= classes.PROJECTIONS.keys() for it in root.walk()):
        return True
    # Keras 2 does not store the learning rate, so there a scalar after the step is a scalar weight's slot.
    seconds = [it.variables["1"] for folder in optimizers for it in folder.walk() if "1" in it.variables]
    return any(not specs[key].shape for key in seconds) and all(specs[key].shape for key in root.all_keys())


def doubt_keras_2(root: Node, folder: Folder, specs: Mapping[str, Spec]) -> None:
    doubt_like_layers(root, specs)
    if not root.is_ordered and folder.members.keys() - {"layers"}:
        root.doubt, root.may_be_graph = _SUBCLASSED, False


def doubt_like_layers(root: Node, specs: Mapping[str, Spec]) -> None:
    """Mark the models in which Keras 3 could take one of Keras 2's layers for another, and notice nothing."""
    for model in root.walk():
        is_graph = model.kind in classes.MODELS or (model.is_model and model.is_ordered and model.kind)
        if is_graph or model.is_graph:
            continue
        if like := _like_layers(model, specs):
            is_certain = model.kind or "/" in (model.step or "")  # A step in a list shows a class.
            model.may_be_graph = not is_certain
            model.doubt = (
                f"{'is' if is_certain else 'may be'} a subclassed model, in which Keras 3 could take Keras "
                f"2's like layers for one another: {some(like, _LISTED)}"
            )


def _like_layers(model: Node, specs: Mapping[str, Spec]) -> list[str]:
    """The members of `layers` that have the class and the shapes of another."""
    alike: dict[tuple[str, tuple[Shape, ...]], list[str]] = defaultdict(list)
    for child in model.children:
        if child.step and child.step.startswith("layers/") and (keys := child.all_keys()):
            shapes = tuple(specs[key].shape for key in keys)
            alike[classes.without_counter(child.step)[0], shapes].append(child.name)
    return [name for names in alike.values() if len(names) > 1 for name in names]
