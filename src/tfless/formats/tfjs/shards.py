"""Where a group's weights are. They follow one another through its shards, with no padding and no offsets.

A string is a uint32 length and the bytes. That the sizes add up is the only check of damage there is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

from tfless.errors import DataLossError, Error, MissingFileError, TruncatedError
from tfless.formats.foreign import identify
from tfless.formats.tfjs.manifest import Weight
from tfless.storage.block_cache import BlockCache
from tfless.storage.joined import Joined
from tfless.storage.source import Source
from tfless.tensors.units import some

_LENGTH_BYTES = 4
_ROUND_SIZE = 1024  # Writers cut shards at a multiple of this, unless they are told otherwise.


def weight_offsets(shards: Joined, weights: Sequence[Weight]) -> list[int]:
    """Where each weight starts, and then where the last one ends."""
    try:
        size = shards.size
    except MissingFileError as error:
        raise MissingFileError(
            "this shard of the model is missing. Copy or download it into the folder of the JSON file.",
            path=error.path,
        ) from None
    if not any(weight.spec.dtype.is_object for weight in weights):
        offsets = list(accumulate(map(_numbers_size, weights), initial=0))
    else:
        offsets = _offsets_with_strings(shards, weights)
    if offsets[-1] != size:
        raise _wrong_size(shards, offsets[-1] - size)
    return offsets


def _numbers_size(weight: Weight) -> int:
    if weight.encoding is None:
        return weight.spec.nbytes
    return math.prod(weight.spec.shape) * weight.encoding.dtype.size


def _offsets_with_strings(shards: Joined, weights: Sequence[Weight]) -> list[int]:
    reader, size = BlockCache(shards), shards.size
    offsets = [0]
    for weight in weights:
        end = offsets[-1]
        if not weight.spec.dtype.is_object:
            offsets.append(end + _numbers_size(weight))
            continue
        count = math.prod(weight.spec.shape)
        for left in range(count, 0, -1):
            if end + left * _LENGTH_BYTES > size:
                raise _wrong_size(shards, None)
            end += _LENGTH_BYTES + int.from_bytes(reader.read(end, _LENGTH_BYTES), "little")
        offsets.append(end)
    return offsets


def _wrong_size(shards: Joined, missing: int | None) -> Error:
    """`missing` is negative for a surplus, and None if there are too few bytes to tell."""
    if not shards.files:
        return DataLossError("the manifest lists weights with no shard to hold them.", path=shards.name)
    suspects = _suspects(shards.files, missing)
    if cause := identify(suspects[0]):
        return DataLossError(cause, path=suspects[0].name)
    subject, path = "this shard", suspects[0].name
    if len(suspects) > 1:
        subject, path = f"one of the shards {some([shard.name for shard in suspects])}", shards.name
    if missing is not None and missing < 0:
        return DataLossError(
            f"{subject} has {-missing:,} bytes more than the manifest accounts for, so the weights cannot be "
            "told apart. It is from another save, or was copied as text. Fetch the model's files again.",
            path=path,
        )
    amount = "" if missing is None else f" by {missing:,} bytes"
    return TruncatedError(
        f"{subject} is too short{amount}. It is truncated, or from another save; fetch it again.", path=path
    )


def _suspects(files: Sequence[Source], missing: int | None) -> Sequence[Source]:
    """The shards that may have the wrong size, given that a writer makes all but the last equally long."""
    sizes = [file.size for file in files]
    last = len(files) - 1
    if not last:
        return files
    if missing is not None:
        fitting = {}
        for index in sorted({sizes.index(min(sizes[:last])), sizes.index(max(sizes[:last])), last}):
            mended = sizes.copy()
            mended[index] += missing
            if len(set(mended[:last])) == 1 and 0 < mended[last] <= mended[0]:
                fitting[files[index]] = mended[0]
        if fitting:
            return [file for file, full in fitting.items() if full % _ROUND_SIZE == 0] or list(fitting)
    longest = max(sizes)
    short = [file for file in files[:last] if file.size < longest]
    if short and (missing is None or missing > 0):
        return short
    return files[last:] if missing is None and last > 1 else files
