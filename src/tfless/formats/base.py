"""What a format module is made of.

A module in the table gives:

    def find(location: Location) -> Found | None: ...      # The model that this path means, if it is ours.
    def open(found: Found, options: Options) -> StoredFile: ...
    def writer(target: Location, tensors: TensorFile, options: WriteOptions) -> Writer: ...  # If it writes.

Few need more. One whose models are not simply files may also give:

    def find_all(location) -> list[Found]: ...    # Each model in a folder, or that a pattern fits.
    def find_graph(location) -> Found | None: ... # In place of `find`, when the graph is what is wanted.
    def find_beside(location) -> Found | None: ...  # For a file that no format has recognised.
    def series(models) -> Series: ...             # A folder's models, as the runs of a program.
    def hint(location) -> str: ...                # A sentence about a path that leads to no model.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from tfless.dtypes import DType
from tfless.storage.location import Location
from tfless.storage.publish import Publication
from tfless.storage.source import Source
from tfless.tensors.file import TensorFile

if TYPE_CHECKING:
    from tfless.tensors.checksums import PendingChecks, Progress
    from tfless.tensors.stored import StoredFile
    from tfless.tensors.threads import Mapper


class Options(NamedTuple):
    """The options of `tfless.open`. Each format takes those that mean something to it."""

    verify: bool = True
    constants: bool = False
    padding: bool = False
    dequantize: bool = False


class Found(NamedTuple):
    """A model's files. A folder search does not offer one of the `others` as a model of its own."""

    main: Location
    others: tuple[Location, ...] = ()
    name: str | None = None  # What it goes by in its folder, if not by `main`: a checkpoint's prefix, say.

    @property
    def location(self) -> Location:
        """The one spelling of the model's path."""
        return self.main if self.name is None else self.main.parent / self.name


class Series(NamedTuple):
    """The records of a program's runs, earliest first."""

    models: Sequence[Found]
    is_ordered: bool  # False where the files have lost the evidence of their order.
    open: Callable[[Found, Options], StoredFile]  # The format's own, so that none is recognised twice.


def find_file(location: Location, recognise: Callable[[Source], bool]) -> Found | None:
    """`find`, for a model that is one file and is known by its content."""
    if not location.is_file():
        return None
    with closing(location.open()) as source:
        return Found(location) if recognise(source) else None


class WriteOptions(NamedTuple):
    max_shard_size: int | None = None
    mapper: Mapper | None = None
    overwrite: bool = False
    saved_model: Location | None = None


class Job(NamedTuple):
    """Write `names` of `file`. Reads enter `checks`, which must be settled before anything is published."""

    file: TensorFile
    names: Sequence[str]
    checks: PendingChecks
    progress: Progress | None = None

    @property
    def nbytes(self) -> int:
        specs = self.file.specs()
        return sum(specs[name].nbytes for name in self.names)

    def shards(self, max_size: int | None, most: int = 99_999) -> list[Job]:
        """A job for each file, in order. No tensor is cut, and the last of `most` files takes the rest."""
        if max_size is None:
            return [self]
        specs = self.file.specs()
        groups: list[list[str]] = [[]]
        starts = [0]
        total = 0
        for name in self.names:
            size = total - starts[-1]
            if size and size + specs[name].nbytes > max_size and len(groups) < most:
                groups.append([])
                starts.append(total)
            groups[-1].append(name)
            total += specs[name].nbytes
        return [
            self._replace(
                names=names, progress=self.progress and partial(_shifted, self.progress, start, total)
            )
            for names, start in zip(groups, starts, strict=True)
        ]


def _shifted(progress: Progress, start: int, total: int, done: int, _: int) -> None:
    progress(start + done, total)


class Writer(ABC):
    """One save. Making it writes nothing, and raises if the tensors cannot go to this format at all.

    Its files are in `folder`, and each is named `prefix` and a suffix. A format that has keys of its own sets
    `tensors` to a view with those keys.
    """

    title: str  # For people: "V2 checkpoint", say.
    main_suffix = ""  # That of the file without which the others are not a model.
    holds_metadata = False
    holds_quantized = False
    is_one_file = False  # Even a store that cannot rename replaces one file safely.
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

    def is_taken(self, existing: Sequence[str]) -> bool:
        """Whether writing needs `overwrite`."""
        return bool(existing)

    def is_debris(self, suffix: str) -> bool:
        """Whether this file means nothing without the main one, as after an interrupted upload."""
        return False

    @abstractmethod
    def stage(self, job: Job, publication: Publication) -> None:
        """Write each file at `publication.stage(suffix)`, the main one last, once the job's checks pass."""

    def finish(self) -> list[str]:
        """Anything left to do once the files are in place. Returns notes."""
        return []


class FileWriter(Writer):
    """A writer of one file."""

    is_one_file = True

    def existing(self) -> list[str]:
        return [""] if self.target.is_file() else []

    def stage(self, job: Job, publication: Publication) -> None:
        with publication.stage().create(exclusive=not self.options.overwrite) as sink:
            self.write(job, sink)
            job.checks.settle()

    @abstractmethod
    def write(self, job: Job, sink: BinaryIO) -> None:
        """`sink` cannot seek where it is an upload."""
