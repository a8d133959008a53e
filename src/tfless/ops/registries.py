"""The op definitions of each TensorFlow release, read on demand from `registry.pb.gz`.

`scripts/build_op_registry.py` writes that file, an OpArchive message.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from functools import cache

from tfless.errors import InvalidArgumentError, InvalidTypeError, OpNotFoundError, did_you_mean
from tfless.ops.messages import OpDef
from tfless.proto.schema import Message, parse

_GZIP = 16 + zlib.MAX_WBITS


class Registry(Mapping[str, Message]):
    """The ops of one release: a read-only mapping from name to OpDef, in sorted order.

    Releases that define an op alike give the same OpDef object, so copy one before changing it.
    """

    def __init__(self, stored: Message) -> None:
        self._numbers = stored.definition
        self.version: str = stored.version
        self.release = self.version.rpartition(".")[0]
        self.graph_def_version: int = stored.graph_def_version

    def _number(self, name: object) -> int:
        position = _positions().get(name)  # type: ignore[call-overload]
        return 0 if position is None else int(self._numbers[position])

    def __getitem__(self, name: str) -> Message:
        if number := self._number(name):
            return _definition(number)
        raise self._not_found(name)

    def __contains__(self, name: object) -> bool:
        return self._number(name) != 0

    def get(self, name: str, default: Message = None) -> Message:
        number = self._number(name)
        return _definition(number) if number else default

    def __iter__(self) -> Iterator[str]:
        return (name for name, number in zip(_positions(), self._numbers, strict=True) if number)

    def __len__(self) -> int:
        return sum(map(bool, self._numbers))

    def __repr__(self) -> str:
        return f"<Registry of TensorFlow {self.version}: {len(self):,} ops>"

    def _not_found(self, name: str) -> OpNotFoundError:
        elsewhere = releases_with(name)
        hint = f" It is in {release_ranges(elsewhere)}." if elsewhere else did_you_mean(str(name), self)
        return OpNotFoundError(f"Op type not registered {name!r} in TensorFlow {self.release}.{hint}")


def releases() -> list[str]:
    """The minor releases whose ops are known, oldest first: "1.12", "1.13" and so on."""
    return list(_registries())


def registry(release: str | Registry | None = None) -> Registry:
    """The ops of a release, by default the newest. "2.13.0" counts as "2.13"."""
    known = _registries()
    if release is None:
        return next(reversed(known.values()))
    if isinstance(release, Registry):
        return release
    if not isinstance(release, str):
        raise InvalidTypeError(f"give the release as a string such as '2.10', not {release!r}")
    if release in known:
        return known[release]
    match = re.fullmatch(r"[vr]?(\d+\.\d+)(\.[\w.+*-]+)?", release.strip())
    if match and match[1] in known:
        return known[match[1]]
    raise InvalidArgumentError(
        f"unknown TensorFlow release {release!r}; known are {release_ranges(releases())}"
    )


def releases_with(name: str) -> list[str]:
    """The releases that have an op, oldest first."""
    return [release for release, ops in _registries().items() if name in ops]


def release_ranges(chosen: list[str]) -> str:
    """Releases as text, with neighbours joined: "1.12 to 2.4, 2.7"."""
    from itertools import groupby

    runs = [list(run) for wanted, run in groupby(_registries(), chosen.__contains__) if wanted]
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)


@cache
def _archive() -> Message:
    with open(os.path.join(os.path.dirname(__file__), "registry.pb.gz"), "rb") as file:
        return parse("op_archive", "OpArchive", zlib.decompress(file.read(), _GZIP))


@cache
def _registries() -> dict[str, Registry]:
    return {ops.release: ops for ops in map(Registry, _archive().release)}


@cache
def _positions() -> dict[str, int]:
    return {name: position for position, name in enumerate(_archive().name)}


@cache
def _definition(number: int) -> Message:
    return OpDef.FromString(_archive().definition[number])
