"""An optimizer's state: which tensor is which weight's slot or moving average, and what to call it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tfless.formats.keras import classes
from tfless.formats.keras.classes import as_mapping, as_text
from tfless.formats.keras.model import Model
from tfless.formats.keras.named import Stored
from tfless.formats.keras.numbered import Folder
from tfless.tensors.file import Label
from tfless.tensors.pieces import Shape, Spec
from tfless.tensors.roles import Roles

AVERAGE = "average"
_MOST_SLOT_WORDS = 3  # As in accumulated_delta_var.
_MOST_SCOPES = 3  # Steps before a slot's own name.
_MOST_TENSORS_A_WEIGHT = 5  # An average, an accumulated gradient and three slots.


class _Round(NamedTuple):
    """Slots that are made together for each weight in turn, as Keras 3 and Keras 2 name them."""

    names: tuple[str, ...]
    older_names: tuple[str, ...]
    switch: str = ""


_ADAM = [_Round(("momentum", "velocity"), ("m", "v")), _Round(("velocity_hat",), ("vhat",), "amsgrad")]
_ADADELTA = ("accumulated_grad", "accumulated_delta_var")
_ROUNDS = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Adamax": [_Round(("momentum", "norm"), ("m", "u"))],
    "SGD": [_Round(("momentum",), ("m",))],
    "Lion": [_Round(("momentum",), ("m",))],
    "Adagrad": [_Round(("accumulator",), ("accumulator",))],
    "Adadelta": [_Round(_ADADELTA, _ADADELTA)],
    "RMSprop": [
        _Round(("velocity",), ("velocity",)),
        _Round(("momentum",), ("momentum",), "momentum"),
        _Round(("average_gradient",), ("average_gradient",), "centered"),
    ],
}


class State:
    """Adds an optimizer's tensors to a model's `roles` and `labels`."""

    def __init__(
        self, model: Model, specs: Mapping[str, Spec], roles: Roles, labels: dict[str, Label]
    ) -> None:
        self._model = model
        self._specs = specs
        self._roles = roles
        self._labels = labels

    def add_named(self, stored: Sequence[Stored], weights: Sequence[Stored]) -> None:
        """Slots have their weight's name in theirs: `Adam/m/dense/kernel`, `Adam/dense/kernel/m` or
        `adam/dense_kernel_momentum`. Those of Keras 2.0 do not.
        """
        by_path = {weight.path: weight.key for weight in reversed(weights)}
        flat = {path.replace("/", "_"): key for path, key in by_path.items()}
        for path, key in stored:
            self._labels[key] = Label(("optimizer", *path.split("/")), path)
            optimizer, _, rest = path.removeprefix("training/").partition("/")
            readings = [rest.partition("/")[::2], rest.rpartition("/")[::-2]]
            # Keras 2's optimizer has no scope if built outside `fit` or under a loss scale.
            steps = path.split("/")
            scopes = range(min(len(steps), _MOST_SCOPES + 1))
            readings += [(steps[at], "/".join(steps[at + 1 :])) for at in scopes]
            found = [(slot, by_path[name]) for slot, name in readings if name in by_path]
            for words in range(1, _MOST_SLOT_WORDS + 1):
                name, *slot_words = rest.rpartition("/")[2].rsplit("_", words)
                if name in flat and slot_words:
                    found.append(("_".join(slot_words), flat[name]))
            if found and self._specs[key].shape == self._specs[found[0][1]].shape:
                self._pair(key, *found[0], optimizer)
            elif AVERAGE in steps[: _MOST_SCOPES + 1] or rest.endswith(f"_{AVERAGE}"):
                self._roles.others[key] = "ema"

    def add_numbered(self, folder: Folder, entry: Mapping[str, Any]) -> None:
        """The step count, the learning rate if it is a variable, any averages, and then the slots."""
        folder = folder.members.get("inner_optimizer", folder)
        entry = as_mapping(as_mapping(entry.get("config")).get("inner_optimizer")) or entry
        config, keys = as_mapping(entry.get("config")), folder.numbered_keys()
        if not keys:
            return
        if not config:
            self._add_unmarked(keys[1:], folder.name)
            return
        optimizer = as_text(config.get("name"))
        scalars = ["iteration"]
        if self._model.generation == 3 and not isinstance(config.get("learning_rate"), dict):
            scalars.append("learning_rate")
        for name, key in zip(scalars, keys, strict=False):
            variable = f"{optimizer}/{name}" if self._model.generation == 3 else name
            self._labels[key] = Label(("optimizer", name), variable)
        self._add_slots(keys[len(scalars) :], as_text(entry.get("class_name")), config)

    def _add_unmarked(self, keys: list[str], name: str) -> None:
        """Without a config, only the number and the shapes of its tensors can rule averages out."""
        state = [shape for shape in self._shapes(keys) if shape]
        if not state:  # Scalar weights alone are trained, if any. The first may be the learning rate.
            self._roles.possible_averages.update(keys[1:] if self._model.generation == 3 else keys)
            return
        weights = Counter(self._shapes(self._model.root.all_keys()))
        if _may_start_with_averages(state, weights, _fewest_slots(name, self._model.generation)):
            self._roles.possible_averages.update(keys)

    def _add_slots(self, keys: list[str], kind: str, config: Mapping[str, Any]) -> None:
        optimizer = as_text(config.get("name"))
        rounds = self._rounds(kind, config)
        weights = self._trainable_in_order()
        width = sum(map(len, rounds))
        if weights is not None:
            expected = [(name, weight) for names in rounds for weight in weights for name in names]
            if kind not in _ROUNDS:  # The averages come first, but the slots cannot confirm their number.
                is_certain = all(it.kind in classes.SLOTS for it in self._model.root.walk() if it.weights)
                expected = expected[: len(weights)] if config.get("use_ema") and is_certain else []
            elif len(expected) != len(keys):
                expected = []
            if expected and self._shapes(keys[: len(expected)]) == self._shapes([it for _, it in expected]):
                for key, (slot, weight) in zip(keys, expected, strict=False):
                    self._pair(key, slot, weight, optimizer)
                return
        if config.get("use_ema") and kind in _ROUNDS and len(keys) % width == 0:
            self._pair_by_shape(keys[: len(keys) // width], optimizer)
        elif config.get("use_ema"):
            self._mark_averages(keys)

    def _rounds(self, kind: str, config: Mapping[str, Any]) -> list[tuple[str, ...]]:
        rounds: list[tuple[str, ...]] = [(AVERAGE,)] if config.get("use_ema") else []
        if config.get("gradient_accumulation_steps"):
            rounds.append(("gradient_accumulator",))
        if kind == "SGD" and self._model.generation == 3 and not config.get("momentum"):
            return rounds
        for names, older_names, switch in _ROUNDS.get(kind, ()):
            if not switch or config.get(switch):
                rounds.append(names if self._model.generation == 3 else older_names)
        return rounds

    def _trainable_in_order(self) -> list[str] | None:
        """None where the file does not give their order.

        A weight of the user's own class is taken for trainable. If it is not, the slots will not add up.
        """
        root = self._model.root
        if not all(node.is_ordered and not (node.is_model and node.weights) for node in root.walk()):
            return None
        keys = [node.weights[name] for node, name, is_trainable in root.trained() if is_trainable]
        return list(dict.fromkeys(keys))

    def _pair_by_shape(self, averages: list[str], optimizer: str) -> None:
        """An average whose shape is not one weight's alone stays unpaired, so that using it is refused."""
        by_shape: dict[Shape, set[str]] = defaultdict(set)
        for node, name, _ in self._model.root.trained():
            if name not in classes.STATISTICS:
                by_shape[self._specs[node.weights[name]].shape].add(node.weights[name])
        for key in averages:
            self._roles.others[key] = "ema"
            fitting = by_shape[self._specs[key].shape]
            if len(fitting) == 1:
                self._pair(key, AVERAGE, next(iter(fitting)), optimizer)

    def _mark_averages(self, keys: list[str]) -> None:
        """Their number is unknown too. They come first, and no shape more often than among the weights."""
        weights = self._model.root.trained()
        left = Counter(
            self._shapes([it.weights[name] for it, name, _ in weights if name not in classes.STATISTICS])
        )
        for key in keys:
            shape = self._specs[key].shape
            if left[shape]:
                left[shape] -= 1
                self._roles.others[key] = "ema"
            elif shape:
                return

    def _shapes(self, keys: Sequence[str]) -> list[Shape]:
        return [self._specs[key].shape for key in keys]

    def _pair(self, key: str, slot: str, weight: str, optimizer: str) -> None:
        if slot == AVERAGE:
            self._roles.others[key] = "ema"
            self._roles.averages[key] = weight
        else:
            self._roles.slots[key] = weight
        if weight in self._labels:
            path, variable = self._labels[weight]
            if self._model.generation == 3:
                name = f"{optimizer}/{variable.replace('/', '_')}_{slot}"
            elif optimizer == slot:  # It had no scope.
                name = f"{slot}/{variable}"
            else:
                name = f"{optimizer}/{slot}/{variable}"
            # Keras 2's older optimizers put the slot last, and their checkpoints have that name too.
            if key in self._labels and self._labels[key].variable.endswith(f"/{slot}"):
                name = self._labels[key].variable
            self._labels[key] = Label(("optimizer", *path, slot), name)


def _fewest_slots(name: str, generation: int) -> int:
    """For each weight, by the optimizer's default name. Keras 3's plain SGD has none; Keras 2's has one."""
    spelled = classes.without_counter(name)[0].replace("_", "").lower()  # Keras 3 may write rm_sprop.
    for kind, rounds in _ROUNDS.items():
        if kind != "SGD" and kind.lower() == spelled:
            return len(rounds[0].names)
    return 1 if generation == 2 else 0


def _may_start_with_averages(state: list[Shape], weights: Counter[Shape], fewest_slots: int) -> bool:
    """Averages are a first round of one tensor for each trained weight. Adam's first round has two."""
    readings = list(_readings(state, weights))
    return not readings or any(widths[0] == 1 and sum(widths[1:]) >= fewest_slots for widths in readings)


def _readings(state: list[Shape], weights: Counter[Shape]) -> Iterator[list[int]]:
    """Each way to see the state as rounds over some of the weights: how many tensors each gets in each."""
    for each in range(1, _MOST_TENSORS_A_WEIGHT + 1):
        count, rest = divmod(len(state), each)
        if rest:
            continue
        for trained in (state[:count], state[: 2 * count : 2]):
            if len(trained) == count and Counter(trained) <= weights and (widths := _widths(state, trained)):
                yield widths


def _widths(state: list[Shape], trained: list[Shape]) -> list[int]:
    """Empty unless the state is made of rounds over these weights, with one or two tensors for each."""
    twice = [shape for shape in trained for _ in range(2)]
    widths = []
    while state:
        if state[: len(trained)] == trained:
            widths.append(1)
        elif state[: len(twice)] == twice:
            widths.append(2)
        else:
            return []
        state = state[widths[-1] * len(trained) :]
    return widths
