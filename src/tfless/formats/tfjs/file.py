"""A TF.js model's weights as a TensorFile."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from tfless.errors import Error
from tfless.formats.tfjs.manifest import Weight, read_model
from tfless.formats.tfjs.shards import weight_offsets
from tfless.storage.joined import Joined
from tfless.storage.location import Location
from tfless.tensors.file import Description, Label
from tfless.tensors.pieces import Piece, Spec
from tfless.tensors.roles import Roles
from tfless.tensors.stored import StoredFile

if TYPE_CHECKING:
    from tfless.formats.keras.model import Layers
    from tfless.tensors.layers import Layer


class _Entry(NamedTuple):
    weight: Weight
    group: int
    number: int  # Among the group's weights.


class TfjsFile(StoredFile):
    def __init__(self, location: Location, verify: bool) -> None:
        source = location.open()
        super().__init__(source.name, source, verify)
        try:
            self._model = read_model(source, location)
            self._shards = [
                Joined([self.add_source(shard.open()) for shard in group.shards], self.path)
                for group in self._model.groups
            ]
        except BaseException:
            self.close()
            raise
        self.format = "TF.js model" if "modelTopology" in self._model.document else "TF.js weights manifest"
        self._known_offsets: dict[int, list[int] | Error] = {}
        self._entries: dict[str, _Entry] = {}
        for index, group in enumerate(self._model.groups):
            for number, weight in enumerate(group.weights):
                key = weight.name
                while not key or key in self._entries:
                    key += f"@{index}.{number}"
                self._entries[key] = _Entry(weight, index, number)

    @cached_property
    def roles(self) -> Roles:
        state = (key for key, entry in self._entries.items() if entry.weight.is_optimizer_state)
        return Roles(dict.fromkeys(state, "optimizer"), {})

    def origin(self, name: str) -> str:
        encoding = self._entries[name].weight.encoding
        return f"stored as {encoding.dtype.name}" if encoding else ""

    def layers(self) -> Sequence[Layer]:
        return () if self._layers is None else self._layers

    def labels(self) -> Mapping[str, Label]:
        try:
            return {} if self._layers is None else self._layers.model.labels()
        except Error:  # The values can be listed whatever has become of the config.
            return {}

    def require_labels(self) -> None:
        self.layers()

    @cached_property
    def _layers(self) -> Layers | None:
        from tfless.formats.tfjs.topology import read_layers

        specs = {key: it.weight.spec for key, it in self._entries.items() if not it.weight.is_optimizer_state}
        try:
            return read_layers(self._model.document, specs)
        except Error as error:
            raise error.about(path=self.path) from None

    def describe(self) -> Description:
        from tfless.formats.tfjs.topology import describe

        return describe(self._model, self.layers())

    def intact_specs(self) -> tuple[Mapping[str, Spec], list[Error]]:
        """The manifest lists the weights even when a shard is lost, but a listing should say so."""
        names, problems = self.survey()
        specs = {}
        for name in names:
            entry = self._entries[name]
            if not (
                entry.weight.spec.dtype.is_object and isinstance(self._known_offsets[entry.group], Error)
            ):
                specs[name] = self.spec(name)
        return specs, problems

    def survey(self) -> tuple[Iterable[str], list[Error]]:
        problems = []
        for group in range(len(self._shards)):
            try:
                self._offsets(group)
            except Error as error:
                problems.append(error)
        return self.names, problems

    def _names(self) -> Iterable[str]:
        return self._entries

    def _find(self, name: str) -> Spec | None:
        entry = self._entries.get(name)
        if entry is None:
            return None
        spec = entry.weight.spec
        if not spec.dtype.is_object:
            return spec
        offsets = self._offsets(entry.group)
        return spec._replace(nbytes=offsets[entry.number + 1] - offsets[entry.number])

    def _pieces(self, name: str, spec: Spec) -> Sequence[Piece]:
        weight, group, number = self._entries[name]
        start, end = self._offsets(group)[number : number + 2]
        shards = self._shards[group]
        # Weights that share a source are read together, and a lone shard can be mapped.
        source = shards.files[0] if len(shards.files) == 1 else shards
        if weight.encoding is None and not spec.dtype.is_object:
            return (Piece(source, start, end - start),)
        from tfless.formats.tfjs.decoders import Quantized, Strings

        decoder = Strings() if weight.encoding is None else Quantized(weight.encoding)
        return (Piece(source, start, end - start, decoder=decoder),)

    def _offsets(self, group: int) -> list[int]:
        if group not in self._known_offsets:
            try:
                self._known_offsets[group] = weight_offsets(
                    self._shards[group], self._model.groups[group].weights
                )
            except Error as error:
                # Kept, or each of the group's weights would cost another search for the cause.
                self._known_offsets[group] = type(error)(error.reason, path=error.path)
            finally:
                if self.closed:
                    self.close()
        found = self._known_offsets[group]
        if isinstance(found, Error):
            raise type(found)(found.reason, path=found.path)
        return found
