"""The op definitions of each TensorFlow release, read on demand from `registry.pb.gz`.

`scripts/build_op_registry.py` writes that file, an OpArchive message.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import cache
from itertools import compress, groupby
from typing import Any

from tfless.errors import Error, InvalidArgumentError, InvalidTypeError, OpNotFoundError, did_you_mean
from tfless.ops.messages import OpDef, OpList, from_text
from tfless.proto.schema import Message, adopt, is_message, parse

_GZIP = 16 + zlib.MAX_WBITS


class Registry(Mapping[str, Message]):
    """The ops of one release: a read-only mapping from name to OpDef, in sorted order.

    Releases that define an op alike give the same OpDef object, so copy one before changing it.
    """

    def __init__(self, stored: Message, custom: Mapping[str, Message] | None = None) -> None:
        self._stored = stored
        self._numbers = stored.definition
        self._custom = custom or {}
        self.version: str = stored.version
        self.release = self.version.rpartition(".")[0]
        self.graph_def_version: int = stored.graph_def_version
        # What others work out from these ops and keep for as long as the registry lives.
        self.derived: dict[Any, Any] = {}

    def with_ops(self, *sources: object, replace: bool = False) -> Registry:
        """A new registry that also has these ops.

        A source is an OpDef (see `define_op`), a list of them, or an OpList: a message, its bytes, its text
        or the `Path` of a file with either. Redefining an op is an error, unless `replace` is true.
        """
        from tfless.ops.validation import validate_op_def

        custom = dict(self._custom)
        for source in sources:
            for op_def in _op_list(source).op:
                validate_op_def(op_def)
                known = custom.get(op_def.name) or self.get(op_def.name)
                if known is not None and not replace and signature_only(known) != signature_only(op_def):
                    raise InvalidArgumentError(
                        f"op {op_def.name!r} has another definition; pass replace=True to override it"
                    )
                custom[op_def.name] = op_def
        return Registry(self._stored, custom)

    def get(self, name: str, default: Message = None) -> Message:
        if isinstance(name, str) and name in self._custom:
            return self._custom[name]
        number = self._number(name)
        return _definition(number) if number else default

    def __getitem__(self, name: str) -> Message:
        op_def = self.get(name)
        if op_def is None:
            raise self._not_found(name)
        return op_def

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (self._number(name) != 0 or name in self._custom)

    def __iter__(self) -> Iterator[str]:
        names = compress(_positions(), self._numbers)
        return iter(sorted({*names, *self._custom})) if self._custom else names

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _number(self, name: object) -> int:
        position = _positions().get(name) if isinstance(name, str) else None
        return 0 if position is None else int(self._numbers[position])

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
    if not isinstance(release, str):
        if isinstance(release, Registry):
            return release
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


def release_ranges(chosen: Iterable[str]) -> str:
    """Releases as text, with neighbours joined: "1.12 to 2.4, 2.7"."""
    runs = [list(run) for wanted, run in groupby(_registries(), release_set(chosen).__contains__) if wanted]
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)


def release_set(chosen: Iterable[str]) -> set[str]:
    """The minor releases that some names stand for."""
    if isinstance(chosen, str) or not isinstance(chosen, Iterable):
        raise InvalidTypeError(f"give the releases as a list such as ['2.4', '2.5'], not {chosen!r}")
    return {registry(release).release for release in chosen}


def signature_only(op_def: Message) -> bytes:
    """An OpDef, serialized without its prose."""
    op = OpDef.FromString(op_def.SerializeToString())
    op.ClearField("summary")
    for part in (op, *op.input_arg, *op.output_arg, *op.attr):
        part.ClearField("description")
    if op.HasField("deprecation"):
        op.deprecation.ClearField("explanation")
    return bytes(op.SerializeToString(deterministic=True))


def _op_list(source: object) -> Message:
    """An OpList of our own, which later changes to `source` do not reach."""
    from tfless.proto.text import first_field

    if isinstance(source, os.PathLike):
        from tfless.storage.paths import as_location

        with closing(as_location(source).open()) as file:
            try:
                return _op_list(bytes(file.read(0, file.size)))
            except Error as error:
                raise error.about(path=file.name) from None
    if isinstance(source, str) or (isinstance(source, bytes) and first_field(source) == "op"):
        return from_text("op", "OpList", source)
    if isinstance(source, list | tuple):
        return OpList(op=[adopt("op", "OpDef", op_def) for op_def in source])
    if is_message(source, "OpDef"):
        return OpList(op=[adopt("op", "OpDef", source)])
    return OpList(op=adopt("op", "OpList", source).op)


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
