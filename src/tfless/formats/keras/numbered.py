"""The newer layout, of `.keras` and `.weights.h5`: an object's variables are `PATH/vars/0`, `1`, ...

A step of PATH is a Python attribute or, in a list, the member's class and a counter. An object that is
reached twice is stored once. From Keras 3.6, each `vars` group has the object's `name`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tfless.formats.keras import classes
from tfless.formats.keras.config import name_inner_layers, objects_in, skeleton
from tfless.formats.keras.hdf5.contents import Contents
from tfless.formats.keras.model import Model, Node, require_depth
from tfless.tensors.pieces import Spec

VARIABLES = "vars"
# Keras 2's spellings. Keras 2.12 and 2.13 have the first.
DEPENDENCIES = "_layer_checkpoint_dependencies"
_OLDER_STEPS = {DEPENDENCIES: "layers"} | {f"_{it}": it for it in classes.PROJECTIONS}
_OPTIMIZER_NAMES = ("ada", "sgd", "rmsprop", "nadam", "ftrl", "lion", "lamb", "muon", "loss_scale_optimizer")


@dataclass(eq=False)
class Folder:
    """An object or a list in the file, with the shards' groups merged and Windows's backslashes undone."""

    members: dict[str, Folder] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # From "0", "1", ... to keys.
    places: list[tuple[Contents, str]] = field(default_factory=list)  # Its `vars` groups. A list has none.
    is_of_graph: bool = False  # Known to be the layers of a sequential or functional model.

    @property
    def name(self) -> str:
        attributes = (contents.attributes(group) for contents, group in self.places)
        return next((it["name"].text for it in attributes if "name" in it), "")

    def numbered_keys(self) -> list[str] | None:
        """Its variables in order; None unless they are numbered from 0 without a gap."""
        keys = [self.variables.get(str(number), "") for number in range(len(self.variables))]
        return keys if all(keys) else None

    def walk(self) -> Iterator[Folder]:
        folders = [self]
        for folder in folders:
            yield folder
            folders += folder.members.values()

    def all_keys(self) -> list[str]:
        return [key for folder in self.walk() for key in folder.variables.values()]


def steps_of(path: str) -> list[str]:
    return path.replace("\\", "/").split("/")


def is_numbered(contents: Contents) -> bool:
    return any(steps_of(group)[-1] == VARIABLES for group in contents.groups)


def folders_of(files: Iterable[Contents], generation: int) -> Folder:
    root = Folder()
    older = _OLDER_STEPS if generation == 2 else {}
    counted_twice = set()
    for contents in files:
        by_group = {}
        for group in contents.groups:
            *steps, last = steps_of(group)
            if last == VARIABLES:
                require_depth(len(steps) // 2)
                folder = root
                for step in steps:
                    current = older.get(step, step)
                    if current not in folder.members:
                        folder.members[current] = Folder()
                    folder = folder.members[current]
                    if step == DEPENDENCIES:
                        counted_twice.add(folder)
                folder.places.append((contents, group))
                by_group[group] = folder
        for key in contents.specs:
            group, _, number = key.rpartition("/")
            if group in by_group:
                by_group[group].variables[number] = key
    for folder in counted_twice:
        _count_once(folder)
    return root


def _count_once(layers: Folder) -> None:
    """Keras 2.13 uses up two numbers for a layer with weights. A gap is one that is stored elsewhere."""
    members = {}
    following: dict[str, tuple[int, int]] = {}  # Each class's next number, in Keras 2.13 and in Keras 3.
    for step in sorted(layers.members, key=classes.without_counter):
        member = layers.members[step]
        kind, stored = classes.without_counter(step)
        expected, number = following.get(kind, (0, 0))
        number += max(0, stored - expected) // 2
        members[f"{kind}_{number}" if number else kind] = member
        following[kind] = (stored + (2 if member.all_keys() else 1), number + 1)
    layers.members = members
    layers.is_of_graph = True


def take_optimizers(root: Folder, specs: Mapping[str, Spec]) -> dict[str, Folder]:
    """Remove the model's optimizers from the tree. Each is named as one, and starts with a step count."""
    optimizers = {}
    for step, folder in list(root.members.items()):
        first = specs.get(folder.variables.get("0", ""))
        counts_steps = first is not None and not first.shape and first.dtype.is_integer
        if (
            step == "optimizer"
            and (counts_steps or "inner_optimizer" in folder.members or not folder.all_keys())
        ) or (counts_steps and ("optimizer" in step or folder.name.lower().startswith(_OPTIMIZER_NAMES))):
            optimizers[step] = root.members.pop(step)
    return optimizers


def take_metrics(root: Folder) -> list[str]:
    """Remove the metrics from the tree, and return their keys. No layer can be called `metrics`."""
    taken = [root.members.pop(step, Folder()) for step in ("metrics", "_metrics", "_compile_metrics")]
    return [key for folder in taken for key in folder.all_keys()]


def read_model(root: Folder, config: Mapping[str, Any], specs: Mapping[str, Spec], generation: int) -> Model:
    node = skeleton(config, generation)
    node.is_ordered = node.is_model
    node.is_model = True
    node.name = node.name or root.name
    _Reader(specs, generation, config).fill(node, root, "")
    return Model(node, generation)


class _Reader:
    def __init__(self, specs: Mapping[str, Spec], generation: int, config: Mapping[str, Any]) -> None:
        self._specs = specs
        self._generation = generation
        self._config = config
        self._filled: dict[tuple[str, str], Node] = {}

    def fill(self, node: Node, folder: Folder, path: str) -> None:
        layers = folder.members.get("layers")
        node.is_graph = layers is not None and (layers.is_of_graph or "input_layer" in layers.members)
        keys = folder.numbered_keys()
        if keys is None:
            node.weights = dict(sorted(folder.variables.items(), key=lambda item: (len(item[0]), item[0])))
        else:
            names = classes.weight_names(node.kind, node.config, [self._specs[key] for key in keys])
            node.weights = dict(zip(names, keys, strict=True))
        found = self._folders_of_children(node, folder)
        for child in node.children:
            if child in found:
                if not child.config and found[child].name:
                    self._rename(child, found[child])
                self.fill(child, found[child], f"{path}{child.step}/")
                self._filled.setdefault((child.name, child.kind), child)
            elif "name" in child.config:
                self._share(child)
        known = len(node.children)
        taken = set(found.values())
        for step, member in _held_by(folder, ""):
            if member not in taken and member.all_keys():
                node.children.append(self._discover(step, member, node, path))
        if len(node.children) > known:
            # A sequential or functional model's layers are all in its config.
            node.is_ordered = node.is_ordered and len(node.children) == 1
            name_inner_layers(node, self._generation)

    def _share(self, node: Node) -> None:
        """A layer with no group of its own was stored where another model or wrapper has it."""
        twin = self._filled.get((node.name, node.kind))
        if twin and not any(it.is_model for it in twin.walk()):
            node.weights, node.children = twin.weights, twin.children
            return
        for child in node.children:
            if "name" in child.config:
                self._share(child)

    def _folders_of_children(self, node: Node, folder: Folder) -> dict[Node, Folder]:
        if not node.children:
            return {}
        objects = dict(_held_by(folder, ""))
        if node.is_model and self._generation == 2:
            return self._match_by_class(node, objects)
        if node.is_model:
            by_name = {member.name: step for step, member in objects.items()}
            if by_name.keys() <= {child.name for child in node.children}:
                for child in node.children:
                    child.step = by_name.get(child.name)
        return {child: objects[child.step] for child in node.children if child.step in objects}

    def _match_by_class(self, model: Node, objects: Mapping[str, Folder]) -> dict[Node, Folder]:
        """Keras 2's counters vary with the release, and may skip a shared layer; only their order holds."""
        stored: dict[str, list[tuple[int, Folder]]] = defaultdict(list)
        for step, folder in objects.items():
            kind, number = classes.without_counter(step)
            stored[kind].append((number, folder))
        listed: dict[str, list[Node]] = defaultdict(list)
        for child in model.children:
            listed[classes.without_counter(child.step or "")[0]].append(child)
        seen = set(self._filled)
        repeated = set()
        for child in model.children:
            if (child.name, child.kind) in seen:
                repeated.add(child)
            seen.update((it.name, it.kind) for it in child.walk())
        found: dict[Node, Folder] = {}
        for kind, children in listed.items():
            folders = [folder for _, folder in sorted(stored[kind], key=lambda item: item[0])]
            if len(folders) < len(children):
                children = [child for child in children if child not in repeated]
            if len(folders) == len(children):
                found.update(zip(children, folders, strict=True))
        return found

    def _discover(self, step: str, folder: Folder, parent: Node, path: str) -> Node:
        """An object that no config lists."""
        attribute, _, member = step.rpartition("/")
        name = folder.name
        entry = self._entries.get(name) if name else None
        if entry is None:
            kind = classes.class_named(member) if attribute else self._class_of(folder)
            entry = {"class_name": kind}
        node = skeleton(entry, self._generation)
        node.step = step
        node.is_frozen |= parent.is_frozen
        node.is_ordered = not node.is_model or bool(node.children)
        node.name = name or step
        if not name:  # `dense_1` is the second Dense, and may well be another layer's name.
            node.scope = step if not parent.is_model or parent.scope or not path else path + step
        if parent.is_model and parent.is_ordered and self._generation == 2:
            node.doubt = "is not in the model's config"
        self.fill(node, folder, f"{path}{step}/")
        return node

    def _class_of(self, folder: Folder) -> str:
        """An attribute says nothing of its class. Keras's default name does, if the weights fit."""
        if folder.members.keys() >= classes.PROJECTIONS.keys():
            return classes.ATTENTIONS[0]
        if folder.members.keys() >= {"forward_layer", "backward_layer"}:
            return "Bidirectional"
        kind = classes.class_named(folder.name)
        specs = [self._specs[key] for key in folder.numbered_keys() or ()]
        return kind if classes.fits(kind, specs) else ""

    def _rename(self, node: Node, folder: Folder) -> None:
        """Of an inner layer that a class implies, the file may know more."""
        node.name = folder.name
        if node.kind in ("", "RNNCell"):
            node.kind = self._class_of(folder) or (node.kind if folder.variables else "")

    @cached_property
    def _entries(self) -> dict[str, Mapping[str, Any] | None]:
        """Layers that were passed to a class of the user's own, and so are in its config, by name."""
        entries: dict[str, Mapping[str, Any] | None] = {}
        for entry in objects_in(self._config.get("config")):
            config = classes.as_mapping(entry.get("config"))
            name = classes.as_text(config.get("name"))
            if "trainable" in config and entries.setdefault(name, entry) != entry:
                entries[name] = None  # Two layers have that name.
        return entries


def _held_by(folder: Folder, prefix: str) -> Iterator[tuple[str, Folder]]:
    """The objects that a folder holds, itself or in lists, with their steps. Numbers sort as numbers."""
    for step in sorted(folder.members, key=classes.without_counter):
        member = folder.members[step]
        if member.places or (prefix and classes.without_counter(step)[0] != "container"):
            yield prefix + step, member
        else:
            yield from _held_by(member, f"{prefix}{step}/")
