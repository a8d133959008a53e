"""Paths that lead to an archive, or through one, at any depth."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing

from tfless.errors import EmptyFolderError
from tfless.formats.choices import list_choices
from tfless.formats.table import FORMATS, Format
from tfless.locate.hints import foreign_folder
from tfless.locate.search import Quest, is_model_folder, latest_version, matches_in
from tfless.storage.local_path import LocalPath
from tfless.storage.location import Location
from tfless.tensors.units import some

_ARCHIVE_SUFFIXES = (".zip", ".task", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_BUNDLE = ".task"
_GZIP = b"\x1f\x8b"
_TAR_MAGIC = slice(257, 263)
_OLD_TAR = re.compile(rb"(?s).{100}[0-7 \0]{48}[0-7]{6}\0 ")  # No magic: a name, numbers and a checksum.


def enter_archives(location: Location) -> Location | None:
    """The place inside the archive that a path leads to or through; None if there is no archive."""
    place, inner = location, ""
    while (place := place.named()).name:
        is_named = place.name.lower().endswith(_ARCHIVE_SUFFIXES)
        # Each look at a remote path is a request, so there a path goes only through an archive's own suffix.
        is_local = isinstance(place, LocalPath)
        if is_local and place is not location and place.is_dir():
            return None
        if (is_named or is_local or place is location) and place.is_file():
            break
        place, inner = place.parent, f"{place.name}/{inner}" if inner else place.name
    if not place.name or not _is_archive(place, is_named):
        return None
    from tfless.storage.archive import enter

    root = enter(place)
    steps = inner.split("/")
    for count, step in enumerate(steps, 1):
        if step.lower().endswith(_BUNDLE) and (bundle := _inner_bundle(root / "/".join(steps[:count]))):
            return bundle / "/".join(steps[count:])
    return root / inner


def _inner_bundle(member: Location) -> Location | None:
    """MediaPipe's bundles hold bundles. No other archive within an archive is entered."""
    if not (member.name.lower().endswith(_BUNDLE) and member.is_file() and _is_archive(member, True)):
        return None
    from tfless.storage.archive import enter

    return enter(member)


def only_model_in(place: Location, typed: Location, quest: Quest) -> Location:
    """Unlike a folder on disk, one in an archive is searched to the bottom: its listing is at hand."""
    if not place.is_dir() or (place.name and _is_prefix(place)):
        return place
    variables = [row for row in quest.formats if row.is_variables]
    models = list(_models(place, variables)) or list(_models(place, quest.formats))
    models = models or list(_models(place, FORMATS))  # The search will say what those are.
    if found := latest_version(models):
        return found
    if models:
        raise list_choices(place, "the archive holds several models", models)
    if not place.name and not typed.named().name.lower().endswith(_ARCHIVE_SUFFIXES):
        return typed  # Many other formats are zips, and opening it will say which this is.
    raise foreign_folder(place) or EmptyFolderError(
        "the archive holds no checkpoint, SavedModel or other file that tfless reads. It has: "
        f"{some(place.children(), 8) or 'nothing'}",
        path=str(place),
    )


def _is_prefix(place: Location) -> bool:
    """Whether a checkpoint has the same name as this folder."""
    return any(row.module.find_beside(place) for row in FORMATS if row.is_variables)


def _is_archive(location: Location, is_named: bool) -> bool:
    """By content, as TF Hub's downloads have no suffix and a failed download has the wrong content."""
    with closing(location.open()) as source:
        head = source.head(4096)
    if head.startswith(b"PK") or (is_named and head.startswith(b"\0")):
        from tfless.storage.zip import starts_like_zip

        return starts_like_zip(head) and not _is_zipped_model(location)
    if is_named:
        from tfless.storage.compressed import is_compressed

        if is_compressed(head) or _OLD_TAR.match(head):
            return True
    if head.startswith(_GZIP):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, _TAR_MAGIC.stop)
        except zlib.error:
            return False
    return head[_TAR_MAGIC] in (b"ustar\0", b"ustar ")


def _is_zipped_model(location: Location) -> bool:
    zips = [row for row in FORMATS if row.may_be_zip]
    return any(location.name.lower().endswith(row.suffixes) or row.module.find(location) for row in zips)


def _models(top: Location, formats: Sequence[Format], is_inner: bool = False) -> Iterator[Location]:
    """The models in `top` and below it. One that is a whole folder speaks for all that is below."""
    folders = [top]
    for folder in folders:
        matches = matches_in(folder, formats)
        if matches and is_model_folder(folder):
            yield folder
            continue
        yield from (match.found.location for match in matches)
        folders += [folder / name for name in folder.children() if (folder / name).is_dir()]
        if not is_inner:
            for bundle in filter(None, (_inner_bundle(folder / name) for name in folder.children())):
                yield from _models(bundle, formats, is_inner=True)
