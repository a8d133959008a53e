"""TensorFlow's `inspect_checkpoint` tool: its function, and its output."""

from __future__ import annotations

import math
import re

from tfless import train
from tfless.errors import InvalidArgumentError, printable
from tfless.storage.paths import PathLike


def print_tensors_in_checkpoint_file(
    file_name: PathLike,
    tensor_name: str | None,
    all_tensors: bool,
    all_tensor_names: bool = False,
    count_exclude_pattern: str = "",
) -> None:
    try:
        excluded = re.compile(count_exclude_pattern)
    except re.error as error:
        raise InvalidArgumentError(f"count_exclude_pattern is not a regular expression ({error}).") from None
    reader = train.NewCheckpointReader(file_name)
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    if all_tensors or all_tensor_names:
        names = list(shapes)
    elif tensor_name:
        names = [tensor_name]
    else:
        names = []
        # The keys of slices are binary, and TensorFlow prints them so; here they are escaped.
        _say(reader.debug_string().decode(errors="ignore"))
    for name in names:
        value = reader.get_tensor(name) if all_tensors or not all_tensor_names else None
        _say(f"tensor: {printable(name)} ({dtypes[name].name}) {shapes[name]}")
        if value is not None:
            _say("<not convertible to a numpy dtype>" if dtypes[name] == "variant" else str(value))
    counts = {name: math.prod(shape) for name, shape in shapes.items()}
    if excluded.pattern:
        left_out = [counts.pop(name) for name in shapes if excluded.search(name)]
        amount = f"{len(left_out)} tensors ({sum(left_out)} params)"
        _say(f"# Excluding {amount} that match {excluded.pattern} when counting.")
    _say(f"# Total number of params: {sum(counts.values())}")


def _say(text: str) -> None:
    print(printable(text, keep="\n"))
