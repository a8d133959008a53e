"""What a format module is made of.

A module in the table gives:

    def find(location: Location) -> Found | None: ...      # The model that this path means, if it is ours.
    def open(found: Found, options: Options) -> StoredFile: ...
    def writer(target: Location, tensors: TensorFile, options: WriteOptions) -> Writer: ...  # If it writes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from tfless.dtypes import DType
from tfless.storage.location import Location
from tfless.storage.publish import Publication
from tfless.storage.source import Source
from tfless.tensors.file import TensorFile

if TYPE_CHECKING:
    from tfless.tensors.checksums import PendingChecks, Progress
    from tfless.tensors.threads import Mapper


class Options(NamedTuple):
    """The options of `tfless.open`. Each format takes those that mean something to it."""

    verify: bool = True
    constants: bool = False
    padding: bool = False


class Found(NamedTuple):
    """A model's files. A folder search does not offer one of the `others` as a model of its own."""

    main: Location
    others: tuple[Location, ...] = ()


def find_file(location: Location, recognise: Callable[[Source], bool]) -> Found | None:
    """`find`, for a model that is one file and is known by its content."""
    if not location.is_file():
        return None
    with closing(location.open()) as source:
        return Found(location) if recognise(source) else None


class WriteOptions(NamedTuple):
    max_shard_size: int | None = None
    mapper: Mapper | None = None


class Job(NamedTuple):
    """Write `names` of `file`. Reads enter `checks`, which must be settled before anything is published."""

    file: TensorFile
    names: Sequence[str]
    checks: PendingChecks
    progress: Progress | None = None


class Writer(ABC):
    """One save. Making it writes nothing, and raises if the tensors cannot go to this format at all.

    Its files are in `folder`, and each is named `prefix` and a suffix. A format that has keys of its own sets
    `tensors` to a view with those keys.
    """

    title: str  # For people: "V2 checkpoint", say.
    can_shard = False
    can_use_cluster = False

    def __init__(self, target: Location, tensors: TensorFile, options: WriteOptions) -> None:
        self.target = target
        self.folder = target.parent
        self.prefix = target.name
        self.tensors = tensors
        self.options = options

    @abstractmethod
    def holds(self, dtype: DType) -> bool: ...

    def accepts_name(self, name: str) -> bool:
        return True

    def notes(self) -> list[str]:
        """What whoever asked for this save should know, in a dry run too."""
        return []

    @abstractmethod
    def existing(self) -> list[str]:
        """The suffixes of the files that this save would replace, the main file first."""

    @abstractmethod
    def stage(self, job: Job, publication: Publication) -> None:
        """Write each file at `publication.stage(suffix)`, the main one last, once the job's checks pass."""

    def finish(self) -> list[str]:
        """Anything left to do once the files are in place. Returns notes."""
        return []


class FileWriter(Writer):
    """A writer of one file."""

    def existing(self) -> list[str]:
        return [""] if self.target.is_file() else []

    def stage(self, job: Job, publication: Publication) -> None:
        with publication.stage().create() as sink:
            self.write(job, sink)
            job.checks.settle()

    @abstractmethod
    def write(self, job: Job, sink: BinaryIO) -> None:
        """`sink` cannot seek where it is an upload."""
