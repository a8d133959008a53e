"""What Keras 2 adds to a SavedModel: the class and config of each layer, by its node in the object graph.

keras_metadata.pb has, in field 1, each layer's node (2), identifier (4) and JSON (5). Up to TensorFlow 2.4
the same JSON is in saved_model.pb, in the object graph (7) of a MetaGraph (2).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import NamedTuple

from tfless.errors import DataLossError
from tfless.formats.keras.containers import require_config_size
from tfless.proto.schema import Message, parse
from tfless.proto.wire import Scanner
from tfless.storage.location import Location
from tfless.storage.source import BytesSource, Source

MODEL_MARKS = ("_tf_keras_model", "_tf_keras_network", "_tf_keras_sequential")
METRIC_MARK = "_tf_keras_metric"
_LAYER_MARKS = (*MODEL_MARKS, "_tf_keras_layer", "_tf_keras_rnn_layer", "_tf_keras_input_layer")


def is_saved_model(variables: Location) -> bool:
    return variables.name == "variables" and (variables.parent / "saved_model.pb").is_file()


class Record(NamedTuple):
    identifier: str
    metadata: bytes | str


class SavedModel:
    """What the files beside `variables` add. A bare checkpoint has none of it."""

    def __init__(self, variables: Location) -> None:
        self._folder = variables.parent if is_saved_model(variables) else None

    @cached_property
    def records(self) -> dict[int, Record]:
        """Keras's layers and metrics, by node."""
        if self._folder is None:
            return {}
        metadata = self._folder / "keras_metadata.pb"
        if metadata.is_file():
            with closing(metadata.open()) as source:
                require_config_size(source.size, metadata.name)
                records = dict(_records_in(BytesSource(source.read(0, source.size), source.name)))
            self._require_match(records, metadata)
        else:
            users = (node.user_object for node in self._objects)
            records = {number: Record(it.identifier, it.metadata) for number, it in enumerate(users)}
        marks = (*_LAYER_MARKS, METRIC_MARK)
        return {number: it for number, it in records.items() if it.identifier in marks and it.metadata}

    def _require_match(self, records: Mapping[int, Record], metadata: Location) -> None:
        """The file has no checksum or end mark, and tf.saved_model.save leaves an older one in place."""
        marks = {number: node.user_object.identifier for number, node in enumerate(self._objects)}
        lacks_layers = any(mark in _LAYER_MARKS and number not in records for number, mark in marks.items())
        if lacks_layers or any(marks.get(number) != it.identifier for number, it in records.items()):
            raise DataLossError(
                "its layers are not those of saved_model.pb. If it is cut short, fetch it again. If it is "
                "left from an earlier save to this folder, delete it.",
                path=str(metadata),
            )

    def is_trainable(self, number: int) -> bool:
        return number >= len(self._objects) or bool(self._objects[number].variable.trainable)

    @cached_property
    def _objects(self) -> Sequence[Message]:
        if self._folder is None:
            return []
        with closing((self._folder / "saved_model.pb").open()) as source:
            scanner = Scanner(source)
            for meta_graph in (field for field in scanner.fields() if field.number == 2):
                for field in scanner.fields(meta_graph.start, meta_graph.end):
                    if field.number == 7:
                        return list(
                            parse("graph", "SavedObjectGraph", scanner.read(field.start, field.end)).nodes
                        )
        return []


def _records_in(source: Source) -> Iterator[tuple[int, Record]]:
    scanner = Scanner(source)
    for record in (field for field in scanner.fields() if field.number == 1):
        fields = {field.number: field for field in scanner.fields(record.start, record.end)}
        if 4 in fields and 5 in fields:
            identifier, metadata = (scanner.read(fields[it].start, fields[it].end) for it in (4, 5))
            yield (
                fields[2].value if 2 in fields else 0,
                Record(identifier.decode(errors="replace"), metadata),
            )
