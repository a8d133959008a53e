"""What V1 and V2 headers and entries have in common: versions, dtypes, shapes and names."""

from __future__ import annotations

from tfless import dtypes
from tfless.errors import UnimplementedError
from tfless.proto.schema import Message
from tfless.tensors.pieces import Spec, make_spec

VERSION = 1


def check_version(version: Message, path: str | None = None) -> None:
    if version.producer < 0 or version.min_consumer > VERSION or VERSION in version.bad_consumers:
        raise UnimplementedError(
            f"the checkpoint (producer {version.producer}, min_consumer {version.min_consumer}) excludes "
            f"readers of format version {VERSION}, as tfless and TensorFlow 2.22 are. Try a newer tfless.",
            path=path,
        )


def read_spec(enum: int, shape: Message, stored_size: int) -> Spec:
    dtype = dtypes.BY_ENUM.get(enum)
    if dtype is None or dtype.is_ref or dtype.name == "resource":
        raise UnimplementedError(
            f"its dtype is number {enum}, which no checkpoint of TensorFlow 2.22 or earlier can hold. "
            "Try a newer tfless."
        )
    return make_spec(dtype, [dim.size for dim in shape.dim], stored_size)


# Names are bytes in the file. Those that are not UTF-8 survive as surrogates, like file names.


def to_name(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


def to_key(name: str) -> bytes:
    try:
        return name.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return b""  # No tensor has this name.
