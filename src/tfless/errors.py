"""Every failure that a file or an argument can cause.

Each class is a `tfless.Error` and, where one fits, the built-in that Python code would catch.
The classes that TensorFlow has in `tf.errors` keep their names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Error(Exception):
    """The root of all tfless errors. `path` and `tensor` say where, and lead the text when they are known."""

    def __init__(self, message: str, *, path: str | None = None, tensor: str | None = None) -> None:
        super().__init__(message)
        self.reason = message
        self.path = path
        self.tensor = tensor

    def about(self, *, path: str | None = None, tensor: str | None = None) -> Error:
        """Fill in what the layer that raised the error could not know."""
        self.path = self.path or path
        self.tensor = self.tensor or tensor
        return self

    @property
    def message(self) -> str:
        return str(self)

    def __str__(self) -> str:
        tensor = self.tensor and f"tensor {self.tensor!r}"
        return printable(": ".join(filter(None, (self.path, tensor, self.reason))), keep="\n")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason,), self.__dict__


class OpError(Error):
    """The root of the classes named after TensorFlow's."""

    def __init__(self, *args: Any, path: str | None = None, tensor: str | None = None) -> None:
        # Scripts raise these themselves as TensorFlow has it: (node_def, op, message).
        super().__init__(args[2] if len(args) > 2 else args[0], path=path, tensor=tensor)


class NotFoundError(OpError):
    """A file, tensor or op does not exist."""


class TensorNotFoundError(NotFoundError, KeyError):
    """The file has no tensor of that name. The text offers the nearest of the `known` names."""

    known: Iterable[str] = ()

    def __str__(self) -> str:
        # Not before it is shown: scripts probe for thousands of names and discard the errors.
        if self.known:
            self.reason += did_you_mean(self.tensor or "", self.known) or " `tfless ls` lists the names."
            self.known = ()
        return super().__str__()


class OpNotFoundError(NotFoundError, KeyError):
    """The release has no op of that name."""


class MissingFileError(NotFoundError, FileNotFoundError):
    """A file is missing. Never a KeyError, or `.get` would hide a lost shard."""


class EmptyFolderError(MissingFileError, ValueError):
    """A folder holds nothing to open. TensorFlow raises ValueError for this."""


class DataLossError(OpError):
    """A file is damaged, or is not a model at all.

    Not a ValueError: scripts catch that to mean "no checkpoint yet" and start training from scratch.
    """


class TruncatedError(DataLossError):
    """A file ends before the bytes that it should hold."""


class ChecksumError(DataLossError):
    """Bytes do not match the checksum that was stored with them."""


class InvalidArgumentError(OpError, ValueError):
    """An argument has a value that cannot be used."""


class AmbiguousPathError(InvalidArgumentError):
    """A path fits several checkpoints or dumps; the message lists them."""

    files: Sequence[str] = ()  # All of them, where they are separate files in the folder that was given.


class InvalidTypeError(OpError, TypeError):
    """An argument has a type that cannot be used."""


class InvalidIndexError(OpError, IndexError):
    """An index does not fit a tensor."""


class UnimplementedError(OpError, NotImplementedError):
    """A file is valid but uses something that tfless does not support."""


class ForeignFolderError(EmptyFolderError, UnimplementedError):
    """A folder holds only a model of a kind that tfless does not read."""


class ResourceExhaustedError(OpError):
    """The input is past a stated limit, or does not fit in memory."""


class AlreadyExistsError(OpError, FileExistsError):
    """The destination exists and overwriting was not asked for."""


class StorageError(OpError, OSError):
    """The file system or object store failed: a full disk, say."""


class PermissionDeniedError(StorageError, PermissionError):
    """The file system or object store refused access."""


class UnavailableError(StorageError, ConnectionError):
    """A server could not be reached."""


class MissingPackageError(Error, ImportError):
    """An optional package is needed; the message has the install command."""


def letting_go(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """An Error that leaves `function` does not keep alive the variables of the calls that it came through.

    Those hold open files and maps, and Windows cannot delete such a file while the error is being handled.
    """

    @wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except Error as error:
            import traceback

            cause: BaseException | None = error
            while cause is not None:
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            raise

    return guarded


def not_offered(module: str, name: str, offered: Iterable[str]) -> AttributeError:
    """For a script that was written for TensorFlow and wants more than tfless has."""
    return AttributeError(
        f"{module} has no {name!r}. tfless reads TensorFlow's files but does not build or run models; "
        f"{module} offers {', '.join(offered)}."
    )


if not TYPE_CHECKING:

    def __getattr__(name):
        raise not_offered(__name__, name, sorted(key for key in globals() if key.endswith("Error")))


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, so that text from a file cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else repr(char)[1:-1] for char in text)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known names; empty if none is near."""
    import difflib
    import heapq

    wanted = name.lower()[:256]
    trigrams = {wanted[i : i + 3] for i in range(0, max(len(wanted) - 2, 1), 1 + len(wanted) // 24)}

    def shared_trigrams(other: str) -> tuple[int, int]:
        return sum(map(other.lower().__contains__, trigrams)), -abs(len(other) - len(name))

    def likeness(other: str) -> float:
        ratio = difflib.SequenceMatcher(None, wanted, other.lower()[:256], autojunk=False).ratio()
        return max(ratio, 0.6 + ratio / 10) if wanted and wanted in other.lower() else ratio

    # difflib takes about 0.1 ms a name, so a cheap measure picks its candidates.
    candidates = heapq.nlargest(100, known, key=shared_trigrams)
    near = [other for other in heapq.nlargest(3, candidates, key=likeness) if likeness(other) >= 0.6]
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
