"""From what the user typed to the place to read, which may be inside an archive, at any depth."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing

from tfless.errors import EmptyFolderError
from tfless.formats.checkpoint.files import V2_SUFFIX, in_folder
from tfless.formats.checkpoint.find import is_saved_model, list_choices
from tfless.formats.checkpoint.state import STATE_FILE
from tfless.locate.search import files_in
from tfless.storage.local_path import LocalPath
from tfless.storage.location import Location
from tfless.storage.paths import PathLike, StorageOptions, as_location

_ARCHIVE_SUFFIX = re.compile(r"\.(?:zip|tar|tgz|tar\.(?:gz|bz2|xz))\Z", re.IGNORECASE)
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0")
_TAR_MAGIC = slice(257, 263)
_MOST_NAMED = 8


def resolve(path: PathLike, storage_options: StorageOptions = None, *, graph: bool = False) -> Location:
    """Any path that is not an archive, or in one, is left as it is. With `graph`, weights are not sought."""
    location = as_location(path, storage_options)
    if not (split := _split_at_archive(location)):
        return location
    from tfless.storage.archive import enter

    archive, inner = split
    place = enter(archive) / inner
    if not place.is_dir() or (place.parent / f"{place.name}.index").is_file():
        return place
    found = list(_models(place, _graphs if graph else _checkpoints)) or list(_models(place, _single_files))
    if len(found) > 1:
        raise list_choices(place, "the archive holds several models", found)
    if found:
        return found[0]
    if not inner and not _ARCHIVE_SUFFIX.search(archive.name):
        return location  # Many other formats are zips, and opening it will say which this is.
    if graph and next(_models(place, _checkpoints), None):
        return place
    names = place.children()
    held = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED) or "nothing"
    raise EmptyFolderError(
        f"the archive holds no checkpoint, SavedModel or other file that tfless reads. It has: {held}",
        path=str(place),
    )


def _split_at_archive(location: Location) -> tuple[Location, str] | None:
    """The archive that a path leads to or through, and the rest of the path."""
    place, inner, name = location, "", location.name
    if name and (V2_SUFFIX.search(name) or (location.parent / f"{name}.index").is_file()):
        place, inner = location.parent, name
    while (place := place.named()).name:
        is_named = bool(_ARCHIVE_SUFFIX.search(place.name))
        # Each look at a remote path is a request, so there a path goes only through an archive's own suffix.
        if is_named or place is location or isinstance(place, LocalPath):
            if place.is_file():
                return (place, inner) if _is_archive(place, is_named) else None
            if isinstance(place, LocalPath) and place.is_dir():
                return None
        place, inner = place.parent, f"{place.name}/{inner}" if inner else place.name
    return None


def _is_archive(location: Location, is_named: bool) -> bool:
    """By content, as TF Hub's downloads have no suffix and a failed download has the wrong content."""
    with closing(location.open()) as source:
        head = source.head(4096)
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            from tfless.formats import npz

            return not location.name.lower().endswith(".npz") and not npz.recognise(source)
    if is_named and head.startswith(_COMPRESSED):
        return True
    if head.startswith(_COMPRESSED[0]):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, _TAR_MAGIC.stop)
        except zlib.error:
            return False
    return head[_TAR_MAGIC] in (b"ustar\0", b"ustar ")


def _models(top: Location, holds: Callable[[Location], list[Location]]) -> Iterator[Location]:
    """What `holds` finds in `top` and below it. A SavedModel or a state file speaks for all that is below."""
    folders = [top]
    for folder in folders:
        yield from (found := holds(folder))
        if not (found and (is_saved_model(folder) or (folder / STATE_FILE).is_file())):
            folders += [folder / name for name in folder.children() if (folder / name).is_dir()]


def _checkpoints(folder: Location) -> list[Location]:
    if is_saved_model(folder):
        return [folder] if in_folder(folder / "variables") or in_folder(folder) else []
    found = in_folder(folder)
    return [folder] if found and (folder / STATE_FILE).is_file() else [it.folder / it.name for it in found]


def _graphs(folder: Location) -> list[Location]:
    if is_saved_model(folder):
        return [folder]
    return [file for file in _single_files(folder) if file.name.endswith((".pb", ".pbtxt", ".meta"))]


def _single_files(folder: Location) -> list[Location]:
    return [folder] if is_saved_model(folder) else list(files_in(folder))
