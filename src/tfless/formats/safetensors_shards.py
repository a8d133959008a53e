"""Sharded safetensors, as transformers lays them out.

model.safetensors.index.json      {"metadata": {"total_size": N}, "weight_map": {tensor: file name}}
model-00001-of-00003.safetensors  and so on, each a whole safetensors file
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial

from tfless.dtypes import DType
from tfless.errors import (
    DataLossError,
    Error,
    InvalidArgumentError,
    MissingFileError,
    ResourceExhaustedError,
    StorageError,
)
from tfless.formats import safetensors
from tfless.formats.base import Found, Job, Options, WriteOptions, Writer
from tfless.formats.checkpoint.name_roles import roles_from_names
from tfless.formats.foreign import identify
from tfless.formats.interrupted import interrupted_write
from tfless.formats.safetensors import MAX_HEADER_BYTES, SafetensorsFile
from tfless.storage.location import Location
from tfless.storage.publish import Publication, is_leftover, leftovers
from tfless.storage.source import Source
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Piece, SimplePiece, Spec
from tfless.tensors.roles import Roles
from tfless.tensors.stored import StoredFile
from tfless.tensors.threads import gather

FORMAT = "sharded safetensors"
_SUFFIX = ".safetensors"
_INDEX_SUFFIX = ".safetensors.index.json"
_SHARD = re.compile(r"(?s)(.*)-\d{5}-of-(\d{5})\.safetensors")


def find(location: Location) -> Found | None:
    """An index, or the name that the model would have as one file. A shard that is named opens alone."""
    if location.is_file():
        return _by_index(location)
    if not location.name.endswith((_SUFFIX, _INDEX_SUFFIX)):
        return None
    folder, stem = location.parent, _stem(location.name)
    index = folder / (stem + _INDEX_SUFFIX)
    # A leftover's index has the names that its shards would have had.
    found = _by_index(index) if index.is_file() and not is_leftover(stem) else _by_names(folder, stem)
    if found and (all(file.is_file() for file in (found.main, *found.others)) or not leftovers(folder, stem)):
        return found
    if error := interrupted_write(folder, stem, _SUFFIX, partial(_open_leftover, folder)):
        raise error
    return None


def find_all(location: Location) -> list[Found]:
    names = [name for name in location.children() if not name.startswith("._") and not is_leftover(name)]
    found = [_by_index(location / name) for name in names if name.endswith(".json") and _SUFFIX in name]
    claimed = {shard.name for model in found if model for shard in model.others}
    stems = {shard[1] for name in names if name not in claimed and (shard := _SHARD.fullmatch(name))}
    return list(filter(None, found + [_by_names(location, stem) for stem in sorted(stems)]))


def open(found: Found, options: Options) -> ShardedFile:
    return ShardedFile(found, options.verify)


def writer(target: Location, tensors: TensorFile, options: WriteOptions) -> SafetensorsWriter:
    return SafetensorsWriter(target, tensors, options)


def _stem(name: str) -> str:
    return re.sub(r"(?i)\.safetensors(?:\.index\.json)?\Z", "", name)


def _shard_suffix(number: int, count: int) -> str:
    return f"-{number + 1:05d}-of-{count:05d}{_SUFFIX}"


def _by_index(location: Location) -> Found | None:
    with closing(location.open()) as source:
        head = source.head(4096)
        is_index = b'"weight_map"' in head and _SUFFIX.encode() + b'"' in head
        if not head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{") or not (
            is_index or location.name.endswith(_INDEX_SUFFIX)
        ):
            return None
        names = sorted(set(_read_index(source).values()))
    return Found(location, tuple(location.parent / name for name in names))


def _by_names(folder: Location, stem: str) -> Found | None:
    """Shards that have lost their index. Their names tell how many there should be."""
    shards = filter(None, map(_SHARD.fullmatch, folder.children()))
    counts = {int(shard[2]) for shard in shards if shard[1] == stem} - {0}
    if len(counts) > 1:
        reason = "it has shards of several saves, and no index to choose by. Move the stale ones away."
        raise DataLossError(reason, path=str(folder / (stem + _SUFFIX)))
    if not counts:
        return None
    (count,) = counts
    first, *rest = (folder / (stem + _shard_suffix(number, count)) for number in range(count))
    return Found(first, tuple(rest), stem + _SUFFIX)


def _open_leftover(folder: Location, stem: str) -> StoredFile:
    found = _by_names(folder, stem)
    if found is None:
        return SafetensorsFile((folder / (stem + _SUFFIX)).open(), True)
    return ShardedFile(found, True)


def _read_index(source: Source) -> dict[str, str]:
    """Each tensor's file."""
    if source.size > MAX_HEADER_BYTES:
        raise ResourceExhaustedError(f"the index is over {MAX_HEADER_BYTES:,} bytes.", path=source.name)
    try:
        homes: dict[str, str] = json.loads(source.read(0, source.size))["weight_map"]
        for name in set(homes.values()):
            if re.search(r"\A[/\\]|[:\0]|(?:\A|[/\\])\.\.(?:[/\\]|\Z)", name):
                raise ValueError(f"the shard {name!r} is outside the model's folder")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        reason = f"the index of the shards is damaged ({error}). Fetch it again."
        raise DataLossError(reason, path=source.name) from error
    return homes


class ShardedFile(StoredFile):
    """A shard is opened when one of its tensors is wanted, so a lost one hurts no others."""

    format = FORMAT
    holds_objects = False

    def __init__(self, found: Found, verify: bool) -> None:
        main = found.main.open()
        super().__init__(str(found.location), main, verify)
        self._sources = {str(shard): self.add_source(shard.open()) for shard in found.others}
        self._shards: dict[str, SafetensorsFile] = {}
        self._homes: Mapping[str, str] = {}
        try:
            if found.name is None:
                index = _read_index(main)
                paths = {name: str(found.main.parent / name) for name in set(index.values())}
                self._homes = {tensor: paths[name] for tensor, name in index.items()}
            else:
                self._sources = {str(found.main): main} | self._sources
                self._homes = self._list_shards()
            for path in list(self._sources)[:1]:
                with suppress(MissingFileError, DataLossError):  # Reading its tensors will say so.
                    self.metadata = self._shard(path).metadata
        except BaseException:
            self.close()
            raise

    @cached_property
    def roles(self) -> Roles:
        return roles_from_names(self.intact_specs()[0])

    def survey(self) -> tuple[Iterable[str], list[Error]]:
        problems = []
        for shard in self._open_all(self._sources):
            problems += shard.survey()[1]
        return self.names, problems

    def simple_piece(self, name: str) -> SimplePiece | None:
        shard = self._shards.get(self._homes.get(name, ""))
        return None if shard is None else shard.simple_piece(name)

    def simple_pieces(self, names: Sequence[str]) -> list[SimplePiece | None]:
        self._open_all({self._homes[name] for name in names if name in self._homes})
        return list(map(self.simple_piece, names))

    def _names(self) -> Iterable[str]:
        return self._homes

    def _all_specs(self) -> Mapping[str, Spec]:
        self._open_all(self._sources)
        return super()._all_specs()

    def _find(self, name: str) -> Spec | None:
        if name not in self._homes:
            return None
        try:
            shard = self._shard(self._homes[name])
        except Error as error:
            raise error.about(tensor=name) from None
        if name not in shard:
            raise _mismatch("the index puts it in this shard, which lacks it", shard.path, name)
        return shard.spec(name)

    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        return self._shards[self._homes[name]].layout(name)[1]

    def _shard(self, path: str) -> SafetensorsFile:
        if path not in self._shards:
            try:
                shard = self._open_shard(self._sources[path])
            except MissingFileError:
                reason = "this shard of the model is missing. Copy or download it into the same folder."
                raise MissingFileError(reason, path=path) from None
            unlisted = [name for name in shard if name not in self._homes]
            if self._homes and unlisted:
                raise _mismatch("this shard holds it, but the index does not list it", path, unlisted[0])
            self._shards[path] = shard
        return self._shards[path]

    def _open_shard(self, source: Source) -> SafetensorsFile:
        if not safetensors.recognise(source):
            reason = identify(source) or "this shard is not a safetensors file. Fetch it again."
            raise DataLossError(reason, path=source.name)
        return SafetensorsFile(source, self.verifies)

    def _open_all(self, paths: Iterable[str]) -> list[SafetensorsFile]:
        """The shards that open, all at once where each costs a request."""

        def attempt(path: str) -> SafetensorsFile | None:
            try:
                return self._shard(path)
            except StorageError:
                raise
            except Error:  # Each of its tensors reports that.
                return None

        opened = gather(attempt, list(paths), self.tuning.threads or 1)
        return [shard for shard in opened if shard is not None]

    def _list_shards(self) -> dict[str, str]:
        homes: dict[str, str] = {}
        for path in self._sources:
            for name in self._shard(path):
                if homes.setdefault(name, path) != path:
                    raise _mismatch(f"both this shard and {homes[name]} hold it", path, name)
        return homes


def _mismatch(what: str, path: str, tensor: str) -> Error:
    reason = f"{what}, so they are from different saves. Fetch all the model's files again."
    return DataLossError(reason, path=path, tensor=tensor)


class SafetensorsWriter(Writer):
    """One file, or shards and an index where they are asked for and the tensors need more than one."""

    title = safetensors.FORMAT
    holds_metadata = True
    can_shard = True

    def __init__(self, target: Location, tensors: TensorFile, options: WriteOptions) -> None:
        super().__init__(target, tensors, options)
        self.prefix = _stem(target.name)
        self._single_suffix = self.main_suffix = target.name[len(self.prefix) :]
        most = options.max_shard_size
        sizes = [spec.nbytes for spec in tensors.specs().values() if self.holds(spec.dtype)] if most else []
        if self.main_suffix.lower() == _INDEX_SUFFIX or (most and len(sizes) > 1 and sum(sizes) > most):
            self.title, self.main_suffix, self._single_suffix = FORMAT, _INDEX_SUFFIX, _SUFFIX
        self.is_one_file = self.main_suffix != _INDEX_SUFFIX
        # transformers lists model.fp16-*.safetensors in model.safetensors.index.fp16.json.
        base, _, variant = self.prefix.partition(".")
        self._variant_index = self.folder / f"{base}.safetensors.index.{variant}.json" if variant else None
        if self._variant_index is not None and self._variant_index.is_file():
            raise InvalidArgumentError(
                f"{self._variant_index.name} lists the shards that this would replace, and transformers "
                "would go on reading it. Write to another folder.",
                path=str(target),
            )

    def notes(self) -> list[str]:
        if self.is_one_file or self._variant_index is None or not self.prefix.startswith("model."):
            return []
        index, wanted = self.prefix + _INDEX_SUFFIX, self._variant_index.name
        return [f"For transformers to load it as a variant, rename {index} to {wanted}."]

    def holds(self, dtype: DType) -> bool:
        return safetensors.holds(dtype)

    def accepts_name(self, name: str) -> bool:
        return safetensors.accepts_name(name)

    def existing(self) -> list[str]:
        """Both forms: transformers would load a stale single file in place of new shards."""
        mains = (self._single_suffix, _INDEX_SUFFIX)
        shards = filter(None, map(_SHARD.fullmatch, self.folder.children()))
        return [suffix for suffix in mains if (self.folder / (self.prefix + suffix)).is_file()] + [
            shard[0].removeprefix(self.prefix) for shard in shards if shard[1] == self.prefix
        ]

    def is_debris(self, suffix: str) -> bool:
        return _SHARD.fullmatch(suffix) is not None

    def stage(self, job: Job, publication: Publication) -> None:
        exclusive = not self.options.overwrite
        if self.is_one_file:
            with publication.stage(self.main_suffix).create(exclusive=exclusive) as sink:
                safetensors.write(job, sink)
                job.checks.settle()
            return
        shards = job.shards(self.options.max_shard_size)
        homes: dict[str, str] = {}
        for number, shard in enumerate(shards):
            suffix = _shard_suffix(number, len(shards))
            homes |= dict.fromkeys(shard.names, self.prefix + suffix)
            with publication.stage(suffix).create(exclusive=exclusive) as sink:
                safetensors.write(shard, sink)
                if shard is shards[-1]:  # With it, the set would open even without an index.
                    job.checks.settle()
        index = {"metadata": {"total_size": job.nbytes}, "weight_map": homes}
        with publication.stage(_INDEX_SUFFIX).create(exclusive=exclusive) as sink:
            sink.write(json.dumps(index, indent=2).encode() + b"\n")
