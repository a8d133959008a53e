"""TF.js models: a JSON file that lists the weights, and shards beside it that hold their bytes."""

from __future__ import annotations

import codecs
import re
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from tfless.errors import Error
from tfless.formats.base import Found, Options, find_file
from tfless.formats.tfjs.manifest import MAX_JSON_BYTES, read_model
from tfless.storage.location import Location
from tfless.storage.source import Source

if TYPE_CHECKING:
    from tfless.tensors.stored import StoredFile

_HEAD_BYTES = 4096
_USUAL_NAME = "model.json"
_MODEL_KEY = re.compile(rb'"(?:weightsManifest|modelTopology)"\s*:|"format"\s*:\s*"(?:layers|graph)-model"')
_MANIFEST_START = re.compile(rb'\[\s*\{\s*"(?:paths"\s*:\s*\[|weights"\s*:\s*\[\s*[{\]])')


def recognise(source: Source) -> bool:
    """By its keys, so that a cut file is still known for what it was."""
    head = source.head(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    if not head.startswith(b"{"):
        return bool(_MANIFEST_START.match(head))
    if _MODEL_KEY.search(head):
        return True
    return source.size <= MAX_JSON_BYTES and bool(_MODEL_KEY.search(source.read(0, source.size)))


def find(location: Location) -> Found | None:
    if not location.is_file() and not location.children():  # A web server may not list its folders.
        location = location / _USUAL_NAME
    if find_file(location, recognise) is None:
        return None
    with suppress(Error), closing(location.open()) as source:  # `open` says what is wrong with it.
        groups = read_model(source, location).groups
        return Found(location, tuple(shard for group in groups for shard in group.shards))
    return Found(location)


def find_beside(location: Location) -> Found | None:
    """A shard stands for the model that lists it."""
    for name in location.parent.children():
        found = find(location.parent / name) if name.lower().endswith(".json") else None
        if found and location.canonical() in (shard.canonical() for shard in found.others):
            return found
    return None


def open(found: Found, options: Options) -> StoredFile:
    from tfless.formats.tfjs.file import TfjsFile

    return TfjsFile(found.main, options.verify)
