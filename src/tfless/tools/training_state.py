"""Two edits that end a training run: dropping the optimizer, and using the moving averages."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from tfless.errors import InvalidArgumentError
from tfless.tensors.derived import borrowed
from tfless.tensors.file import TensorFile
from tfless.tensors.units import counted, some
from tfless.tools.edited import Draft
from tfless.tools.namesakes import described, true_pairs

_LISTED = 20


def drop_training_state(draft: Draft) -> None:
    roles = draft.source.roles
    state = [key for key in draft.names if roles.of(key) == "optimizer"]
    if not state:
        draft.notes.append("No optimizer state was recognised, so none was dropped.")
    if averages := [key for key in draft.names if roles.of(key) == "ema"]:
        draft.notes.append(
            f"The source also has {counted(len(averages), 'moving average')} of weights. --use-ema puts them "
            "in their weights' place, and --exclude drops them."
        )
    if doubtful := [name for key, name in draft.names.items() if key in roles.lookalikes]:
        draft.notes.append(
            f"Kept {counted(len(doubtful), 'tensor')} named like slots, as nothing in the file shows that "
            f"they are: {some(doubtful, _LISTED)}. If so, drop them with --exclude."
        )
    if doubtful := [name for key, name in draft.names.items() if key in roles.possible_metrics]:
        draft.notes.append(
            f"Kept what may be a metric's counters, or may be the model's own: {some(doubtful, _LISTED)}. "
            "If they are a metric's, drop them with --exclude."
        )
    # A model has its generators before it is compiled, so a restore looks for them.
    draft.needed_to_restore |= {key: draft.tensors[key] for key in roles.seeds if key in draft.names}
    draft.drop([*state, *roles.metrics, *roles.seeds])


def use_averages(draft: Draft, ema_names: Sequence[str], filtered_out: Collection[str]) -> None:
    """Give each averaged weight its average's value, or raise. `ema_names` settle which are averages."""
    file = draft.source
    named = _named(file, ema_names)
    averages_and_named = [*file.roles.averages, *sorted(named)]
    shapes = {tensor.spec.shape for tensor in draft.tensors.values()}
    weights = true_pairs(file, [key for key in averages_and_named if file.spec(key).shape in shapes])
    pairs = {key: weight for key in averages_and_named if (weight := weights.get(key))}
    copies = defaultdict(list)
    for average, weight in pairs.items():
        if weight in draft.names:
            copies[weight].append(average)
    _require_all_paired(draft, pairs, named)
    if not copies:
        raise InvalidArgumentError("no weight has a moving-average (EMA) copy to use.", path=file.path)

    for weight, averages in copies.items():
        chosen = _choose(file, weight, averages, named, filtered_out)
        if file.spec(chosen[0]).shape != file.spec(weight).shape:
            reason = f"its moving average {chosen[0]!r} has another shape."
            raise InvalidArgumentError(reason, path=file.path, tensor=weight)
        draft.tensors[weight] = borrowed(file, chosen[0])
        draft.how[weight].append(f"values of {chosen[0]}")
        draft.used_averages.update(dict.fromkeys(chosen, weight))
    draft.drop(draft.used_averages)


def use_any_averages(draft: Draft, ema_names: Sequence[str]) -> None:
    """The same for a file that need not have any, nor know all the names."""
    endings = _endings(draft.source)
    known = [name for name in ema_names if any(map(_numbered(name).fullmatch, endings.values()))]
    roles = draft.source.roles
    if "ema" in roles.others.values() or roles.possible_averages or known or (endings and not ema_names):
        use_averages(draft, known, ())


def _numbered(name: str) -> re.Pattern[str]:
    return re.compile(re.escape(name) + r"(?:_\d+)?")


def _endings(file: TensorFile) -> dict[str, str]:
    """The last part of the name of each average and lookalike."""
    labels = file.labels()
    candidates = [*file.roles.lookalikes, *(key for key, role in file.roles.others.items() if role == "ema")]
    endings = {}
    for key in candidates:
        label = labels.get(key)
        name = (label.variable or "/".join(label.path)) if label else key
        endings[key] = name.rpartition("/")[2]
    return endings


def _named(file: TensorFile, ema_names: Sequence[str]) -> set[str]:
    """The averages and lookalikes whose names end with one of these, numbered or not."""
    endings = _endings(file) if ema_names else {}
    named = set()
    for wanted in ema_names:
        pattern = _numbered(wanted)
        found = [key for key, ending in endings.items() if pattern.fullmatch(ending)]
        if not found:
            known = f" The file has {some(sorted(set(endings.values())))}." if endings else ""
            raise InvalidArgumentError(f"no copy of a weight is called {wanted!r}.{known}", path=file.path)
        # Where a weight has both EMA and EMA_1, the name means the one that it spells.
        weights = file.roles.lookalikes | file.roles.averages
        settled = {weights.get(key) for key in found if endings[key] == wanted} - {None}
        named |= {key for key in found if endings[key] == wanted or weights.get(key) not in settled}
    return named


def _require_all_paired(draft: Draft, pairs: dict[str, str], named: set[str]) -> None:
    """Refuse if a weight that would keep its raw value may have an average, filtered out or not."""
    file, roles = draft.source, draft.source.roles
    raw = {key for key in draft.names.keys() - pairs.values() if roles.of(key) == "weight"} - named
    raw_shapes = {file.spec(key).shape for key in raw if file.spec(key).dtype.is_floating}
    averages = named | {key for key, role in roles.others.items() if role == "ema"}
    unpaired = [
        key
        for key in sorted(averages - pairs.keys())
        if key in draft.names or file.spec(key).shape in raw_shapes
    ]
    if unpaired:
        raise InvalidArgumentError(
            "the file does not show which weights these moving averages follow: "
            f"{described(file, unpaired)}. Swap them in the model itself; or export them with --include, "
            "--rename them after their weights, and give them to --values-from.",
            path=file.path,
        )
    if unmarked := [key for key in sorted(roles.possible_averages) if file.spec(key).shape in raw_shapes]:
        raise InvalidArgumentError(
            f"the file does not say what these are for: {some(unmarked)}. If the optimizer had use_ema=True, "
            "load the file in Keras and call optimizer.finalize_variable_values(model.trainable_variables).",
            path=file.path,
        )
    if named:
        return
    doubtful = [
        key
        for key, weight in roles.lookalikes.items()
        if weight in raw or (weight is None and file.spec(key).shape in raw_shapes)
    ]
    if doubtful:
        raise InvalidArgumentError(
            f"these are named after weights, but nothing shows whether they are moving averages or an "
            f"optimizer's slots: {described(file, doubtful)}. Say what the averages are called, as in "
            "--ema-name ExponentialMovingAverage (ema_name=), or put the checkpoint's .meta file beside it.",
            path=file.path,
        )


def _choose(
    file: TensorFile, weight: str, averages: list[str], named: set[str], filtered_out: Collection[str]
) -> list[str]:
    """A weight's one average. It is under several keys if each part of a partitioned one has its own."""
    fitting = [key for key in averages if key in named] or averages
    if len(fitting) > 1:
        fitting = [key for key in fitting if key not in filtered_out] or fitting
    is_one = len({key.rpartition("/")[2] for key in fitting}) == 1
    if len(fitting) > 1 and not (is_one and _are_parts(file, weight, fitting)):
        reason = (
            f"it has several moving averages: {some(fitting)}. Choose with --ema-name, or exclude the rest."
        )
        raise InvalidArgumentError(reason, path=file.path, tensor=weight)
    return fitting


def _are_parts(file: TensorFile, weight: str, keys: Sequence[str]) -> bool:
    """Whether these store one tensor's worth of values between them."""
    regions = [file.stored_slices(key) for key in keys]
    count = sum(math.prod(map(len, region)) for own in regions for region in own)
    return all(regions) and count == math.prod(file.spec(weight).shape)
