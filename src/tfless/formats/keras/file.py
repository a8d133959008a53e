"""A Keras file, open. Its keys are the datasets' paths, and what they mean is worked out only when asked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from tfless.errors import DataLossError, Error, MissingFileError
from tfless.formats.base import Found
from tfless.formats.foreign import identify
from tfless.formats.keras import containers
from tfless.formats.keras.hdf5 import is_hdf5, read_contents
from tfless.formats.keras.hdf5.contents import Contents
from tfless.storage.source import Source
from tfless.tensors.checksums import require_damage
from tfless.tensors.file import Description, Label
from tfless.tensors.layers import Layer
from tfless.tensors.pieces import BIG_ENDIAN_HOST, Piece, SimplePiece, Span, Spec
from tfless.tensors.roles import Roles
from tfless.tensors.stored import StoredFile

if TYPE_CHECKING:
    from tfless.formats.keras.meaning import Meaning


class KerasFile(StoredFile):
    holds_objects = False

    def __init__(self, found: Found, verify: bool) -> None:
        super().__init__(str(found.location), found.main.open(), verify)
        self.package: containers.Package | None = None
        self.contents: list[Contents] = []  # One for each HDF5 file.
        self.index: dict[str, list[str]] = {}
        self._specs: dict[str, Spec] = {}
        self._homes: dict[str, Contents] = {}
        self._crc: int | None = None
        self._span: Span | None = None
        self._unreadable: dict[str, Error] = {}
        try:
            self._open(found)
        except BaseException as error:
            self.close()
            if isinstance(error, Error):
                error.about(path=self.path)
            raise

    def _open(self, found: Found) -> None:
        main = self.sources[0]
        others = {file.name: self.add_source(file.open()) for file in found.others}
        if found.main.name == containers.WEIGHTS and others:
            self.format = "Keras folder"
            self.package = containers.Directory(found.main, main, others)
        elif others:
            self.format = "sharded Keras weights"
            self.index = containers.read_index(main)
            for shard in self.sources[1:]:
                self._add_shard(shard)
            self._check_index()
            return
        elif main.head(2) == b"PK" and not is_hdf5(main):
            self.format = "Keras archive"
            self.has_checksums = True
            self.package = containers.Archive(main)
            if self.package.crc is not None:
                self._crc, self._span = self.package.crc, Span(0, self.package.weights.size, is_zip=True)
        if self.package is None:
            self._add(read_contents(main))
            self.format = "Keras HDF5 file" if self._has_keras_marks() else "HDF5 file"
        else:
            self._add(read_contents(self._require_hdf5(self.package.weights, containers.WEIGHTS)))

    def _has_keras_marks(self) -> bool:
        contents = self.contents[0]
        if not {"vars", "layers", "model_weights"}.isdisjoint(contents.groups):
            return True
        return not {"layer_names", "layer_names0"}.isdisjoint(contents.attributes(""))

    def _require_hdf5(self, source: Source, title: str) -> Source:
        if not is_hdf5(source):
            reason = identify(source) or f"{title} is not an HDF5 file. Fetch the model again."
            raise DataLossError(reason, path=source.name)
        return source

    def _add_shard(self, source: Source) -> None:
        try:
            contents = read_contents(self._require_hdf5(source, "this shard"))
        except MissingFileError:
            reason = "this shard of the model is missing. Copy or download it into the same folder."
            raise MissingFileError(reason, path=source.name) from None
        for key in sorted(self._specs.keys() & contents.specs.keys()):
            reason = "another shard has it too, so they are from different saves. Fetch them all again."
            raise DataLossError(reason, path=source.name, tensor=key)
        self._add(contents)

    def _add(self, contents: Contents) -> None:
        self.contents.append(contents)
        self._specs |= contents.specs
        self._unreadable |= contents.unreadable
        self._homes |= dict.fromkeys(contents.specs, contents)

    def _check_index(self) -> None:
        """Keras's index lists groups. transformers' lists variables, whose first step the shards drop."""
        keys = self._specs.keys() | self._unreadable.keys()
        held = keys | {key.rpartition("/")[0] for key in keys}
        for name in self.index:
            if name not in held and name.partition("/")[2] not in held:
                reason = f"the index lists {name!r}, which no shard has, so they are from different saves."
                raise DataLossError(f"{reason} Fetch all the model's files again.")

    # Tensors.

    def _names(self) -> Iterable[str]:
        return [*self._specs, *self._unreadable]

    def _find(self, name: str) -> Spec | None:
        if name in self._unreadable:
            error = self._unreadable[name]
            raise type(error)(error.reason, path=self.path, tensor=name)
        return self._specs.get(name)

    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        home = self._homes[name]
        if name in home.offsets:
            return (Piece(home.source, home.offsets[name], spec.nbytes, self._crc, self._span),)
        return (home.pieces[name]._replace(crc=self._crc, span=self._span),)

    def simple_piece(self, name: str) -> SimplePiece | None:
        home = self._homes.get(name)
        if home is None or name not in home.offsets or self._span or BIG_ENDIAN_HOST:
            return None
        return home.source, home.offsets[name], None, self._specs[name]

    def release(self) -> None:
        for contents in self.contents:
            contents.release()
        super().release()

    # What they mean.

    @cached_property
    def meaning(self) -> Meaning:
        from tfless.formats.keras.meaning import Meaning

        try:
            return Meaning(self.contents, self._specs, self.package, self.index)
        except Error as error:
            raise error.about(path=self.path) from None
        finally:
            if self.closed:
                self.release()

    @cached_property
    def roles(self) -> Roles:
        if not self._problems_of_meaning:
            return self.meaning.roles
        state = [key for key in self.names if key.startswith(("optimizer/vars/", "optimizer_weights/"))]
        roles = Roles(dict.fromkeys(state, "optimizer"))
        roles.damage = self._problems_of_meaning[0]
        return roles

    def labels(self) -> Mapping[str, Label]:
        return {} if self._problems_of_meaning else self.meaning.labels

    def require_labels(self) -> None:
        self.meaning  # noqa: B018

    def layers(self) -> Sequence[Layer]:
        return self.meaning.layers

    def describe(self) -> Description:
        from tfless.formats.keras.summary import summarise

        return summarise(self, self.meaning.layers)

    def intact_specs(self) -> tuple[Mapping[str, Spec], list[Error]]:
        specs, problems = super().intact_specs()
        return specs, problems or list(self._problems_of_meaning)

    def survey(self) -> tuple[Iterable[str], list[Error]]:
        problems = list(self._problems_of_meaning)
        try:
            for _, content in self.package.others() if self.package and not problems else ():
                for _ in content:
                    pass
        except DataLossError as error:
            problems.append(error.about(path=self.path))
        return self.names, problems

    @cached_property
    def _problems_of_meaning(self) -> Sequence[Error]:
        """The values can be listed and read whatever has become of the config."""
        try:
            self.meaning  # noqa: B018
        except Error as error:
            return [require_damage(error)]
        return []
