"""Which weight each moving average follows, where several weights share a name and a shape.

A format pairs these in the order in which it lists the weights. The averages may have been made in another:
a tf.Module sorts its attributes, Keras sorts a dict of layers, and a training loop may use any list.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from tfless.errors import InvalidArgumentError
from tfless.tensors.chunks import cut
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Array
from tfless.tensors.units import some

_SAMPLE = 4096  # Values of each tensor that show which weight an average follows.
_FEWEST_VALUES = 4  # Fewer may lie near another weight's by chance.
_MARGIN = 2  # How many times further every other weight must be, for the nearest to be plainly so.
_LISTED = 20

# For the path of each layer and block, where its first settled average comes in each series that has one.
_LayerOrders = dict[tuple[str, ...], dict[int, int]]


def true_pairs(file: TensorFile, wanted: Collection[str]) -> dict[str, str | None]:
    """The weight of each average and lookalike. It raises if those of the `wanted` ones are in doubt."""
    pairs = file.roles.lookalikes | file.roles.averages
    groups = [[key for key in group if pairs.get(key)] for group in file.roles.rivals]
    groups = [group for group in groups if len(group) > 1]
    wanted = set(wanted)
    if any(wanted.intersection(group) for group in groups):
        pairs.update(_Matcher(file, groups).run(wanted))
    return pairs


class _Matcher:
    def __init__(self, file: TensorFile, groups: list[list[str]]) -> None:
        self._file = file
        self._groups = groups
        listed = file.roles.lookalikes | file.roles.averages
        self._listed = {copy: weight for copy, weight in listed.items() if weight}
        self._layers = {key: label.path[:-1] for key, label in file.labels().items()}
        rivals = {copy for group in groups for copy in group}
        self._settled = {copy: weight for copy, weight in self._listed.items() if copy not in rivals}

    def run(self, wanted: set[str]) -> dict[str, str]:
        # Kernels start at random, so differ plainly. Biases all start at zero, so they follow their layers.
        kernels = [group for group in self._groups if self._rank(group) > 1]
        for group in kernels:
            distances = self._distances(group)
            weights = self._nearest(group, distances)
            if weights is None and not _bears_out_order(distances):
                raise self._doubt(group)
            self._settled.update(zip(group, weights or self._weights(group), strict=True))

        layer_orders = self._layer_orders()
        unsettled = []
        for group in self._groups:
            if self._rank(group) > 1:
                continue
            weights = self._by_layer(group, layer_orders) or self._nearest(group, self._distances(group))
            if weights is None:
                unsettled.append(group)
            else:
                self._settled.update(zip(group, weights, strict=True))

        is_reordered = any(self._listed[copy] != weight for copy, weight in self._settled.items())
        for group in filter(wanted.intersection, unsettled):
            is_trusted = bool(kernels) and self._file.roles.in_model_order.issuperset(group)
            if is_reordered or not (is_trusted or _bears_out_order(self._distances(group))):
                raise self._doubt(group)
        return self._settled

    def _rank(self, group: list[str]) -> int:
        return len(self._file.spec(group[0]).shape)

    def _weights(self, group: list[str]) -> list[str]:
        return [self._listed[copy] for copy in group]

    def _distances(self, group: list[str]) -> Array:
        """Squared, with a row for each average and a column for each weight."""
        copies, weights = _samples(self._file, group), _samples(self._file, self._weights(group))
        with np.errstate(all="ignore"):
            copies, weights = copies - weights[0], weights - weights[0]  # What they share costs precision.
            lengths = (copies**2).sum(axis=1)[:, None] + (weights**2).sum(axis=1)
            distances: Array = np.maximum(lengths - 2 * copies @ weights.T, 0)
        return distances

    def _nearest(self, group: list[str], distances: Array) -> list[str] | None:
        """Each average's weight, if every one is plainly nearest to a weight of its own."""
        if math.prod(self._file.spec(group[0]).shape) < _FEWEST_VALUES or not np.isfinite(distances).all():
            return None
        nearest = distances.argmin(axis=1)
        ranked = np.sort(distances, axis=1)
        if len(set(nearest)) < len(group) or not (ranked[:, 0] < ranked[:, 1] / _MARGIN**2).all():
            return None
        weights = self._weights(group)
        return [weights[column] for column in nearest]

    def _layer_orders(self) -> _LayerOrders:
        orders: _LayerOrders = defaultdict(dict)
        for number, series in enumerate(self._file.roles.series):
            for position, copy in enumerate(series):
                layer = self._layers.get(self._settled.get(copy, ""), ())
                for depth in range(1, len(layer) + 1):
                    orders[layer[:depth]].setdefault(number, position)
        return orders

    def _by_layer(self, group: list[str], layer_orders: _LayerOrders) -> list[str] | None:
        """The weights, in the order in which the other weights of their layers or blocks were averaged."""
        weights = self._weights(group)
        layers = [self._layers.get(weight, ()) for weight in weights]
        while all(layers):
            orders = [layer_orders.get(layer, {}) for layer in layers]
            for series in orders[0]:
                positions = [order[series] for order in orders if series in order]
                if len(set(positions)) == len(weights):
                    return [weight for _, weight in sorted(zip(positions, weights, strict=True))]
            if len(set(map(len, layers))) > 1:  # One block may then hold another.
                break
            layers = [layer[:-1] for layer in layers]
        return None

    def _doubt(self, group: list[str]) -> InvalidArgumentError:
        return InvalidArgumentError(
            "several weights have the same name, and neither the order nor the values of their moving "
            f"averages show which is whose: {described(self._file, group)}. Load it in its model and swap "
            "them there.",
            path=self._file.path,
        )


def _bears_out_order(distances: Array) -> bool:
    """Whether no two averages would be nearer to their weights if they changed places."""
    own = np.diag(distances)
    with np.errstate(all="ignore"):
        gain = own[:, None] + own[None, :] - distances - distances.T
        return bool((gain <= 1e-12 * distances.max()).all())


def _samples(file: TensorFile, keys: Sequence[str]) -> Array:
    shape = file.spec(keys[0]).shape
    region = next(cut(shape, _SAMPLE)) if math.prod(shape) > _SAMPLE else None
    arrays = file.read([(key, region) for key in keys])
    return np.stack([array.real.astype(np.float64).reshape(-1) for array in arrays])


def described(file: TensorFile, keys: Sequence[str]) -> str:
    """Keys, each with its variable's name where that says more."""
    labels = file.labels()
    names = []
    for key in keys:
        variable = labels[key].variable if key in labels else ""
        names.append(f"{key} ({variable})" if variable else key)
    return some(names, _LISTED)
