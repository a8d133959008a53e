"""`tf.io.gfile`, on tfless's storage: local paths and URLs."""

from __future__ import annotations

import fnmatch
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import IO, Any, NamedTuple, Self

from tfless import errors
from tfless.storage.local_path import LocalPath
from tfless.storage.location import Location, os_errors
from tfless.storage.paths import PathLike, as_location
from tfless.storage.source import SourceIO

_MODES = ("r", "w", "a", "r+", "w+", "a+")
_BUFFER_BYTES = 1 << 20


class GFile:
    """A file. As in TensorFlow, text is UTF-8, line ends are kept, and `write` takes text or bytes."""

    def __init__(self, name: PathLike, mode: str = "r") -> None:
        access = mode.replace("b", "")
        if access not in _MODES:
            raise errors.InvalidArgumentError(f"the mode is one of {', '.join(_MODES)}, not {mode!r}.")
        self.name = name
        self.mode = mode
        self._location = as_location(name)
        with ExitStack() as stack:
            self._bytes = self._open(access, stack)
            self._stack = stack.pop_all()

    def _open(self, access: str, stack: ExitStack) -> IO[bytes]:
        location = self._location
        if isinstance(location, LocalPath):
            with os_errors(str(location)):
                return stack.enter_context(open(location.path, f"{access}b"))
        if access == "w":
            return stack.enter_context(location.create(exclusive=False))
        if access != "r":
            raise errors.UnimplementedError("a remote file is read or written whole.", path=str(location))
        source = stack.enter_context(closing(location.open()))
        source.require(0)
        return io.BufferedReader(SourceIO(source), _BUFFER_BYTES)

    def read(self, n: int = -1) -> Any:
        return self._as_mode(self._bytes.read(n))

    def readline(self) -> Any:
        return self._as_mode(self._bytes.readline().replace(b"\r", b""))  # TensorFlow drops them too.

    def readlines(self) -> list[Any]:
        return list(self)

    def write(self, file_content: str | bytes) -> int:
        return self._bytes.write(file_content.encode() if isinstance(file_content, str) else file_content)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._bytes.seek(offset, whence)

    def seekable(self) -> bool:
        return self._bytes.seekable()

    def tell(self) -> int:
        return self._bytes.tell()

    def size(self) -> int:
        return stat(self._location).length

    def flush(self) -> None:
        self._bytes.flush()

    def close(self) -> None:
        self._stack.close()

    def __del__(self) -> None:
        # Scripts rely on this: GFile(path, "w").write(text)
        if hasattr(self, "_stack"):
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        line = self.readline()
        if not line:
            raise StopIteration
        return line

    def _as_mode(self, data: bytes) -> str | bytes:
        return data if "b" in self.mode else data.decode()


class FileStatistics(NamedTuple):
    length: int
    mtime_nsec: int
    is_directory: bool


def exists(path: PathLike) -> bool:
    location = as_location(path)
    if location.is_file() or location.is_dir():
        return True
    location.require_access()
    return False


def isdir(path: PathLike) -> bool:
    return as_location(path).is_dir()


def listdir(path: PathLike) -> list[str]:
    folder = as_location(path)
    folder.require_listable()
    if not folder.is_dir():
        raise errors.MissingFileError("no such folder.", path=str(folder))
    return folder.children()


def stat(path: PathLike) -> FileStatistics:
    location = _existing(path)
    if location.is_dir():
        return FileStatistics(0, location.modified(), True)
    with closing(location.open()) as source:
        return FileStatistics(source.size, location.modified(), False)


def join(path: PathLike, *paths: PathLike) -> str:
    first, *rest = (os.fsdecode(part) for part in (path, *paths))  # type: ignore[arg-type]
    if "://" in first:
        return "/".join([first.removesuffix("/"), *rest])
    return os.path.join(first, *rest)


def glob(pattern: PathLike | list[PathLike]) -> list[str]:
    if isinstance(pattern, list | tuple):
        return [path for one in pattern for path in glob(one)]
    text = join(pattern)
    steps = (text if "://" in text else text.replace(os.sep, "/")).split("/")
    first = next((at for at, step in enumerate(steps) if any(mark in step for mark in "*?[")), None)
    if first is None:
        return [text] if exists(text) else []
    found = ["".join(f"{step}/" for step in steps[:first])]
    for step in steps[first:]:
        found = [
            f"{folder}{name}/"
            for folder in found
            for name in as_location(folder or os.curdir).children()
            if fnmatch.fnmatchcase(name, step)
        ]
    return [path.removesuffix("/") for path in found]


def walk(
    top: PathLike, topdown: bool = True, onerror: Any = None
) -> Iterator[tuple[str, list[str], list[str]]]:
    try:
        names = listdir(top)
    except errors.MissingFileError as error:
        if onerror:
            onerror(error)
        return
    folders = [name for name in names if isdir(join(top, name))]
    here = join(top), folders, sorted(set(names) - set(folders))
    if topdown:
        yield here
    for name in folders:
        yield from walk(join(top, name), topdown, onerror)
    if not topdown:
        yield here


def makedirs(path: PathLike) -> None:
    as_location(path).make_dir()


def remove(path: PathLike) -> None:
    location = _existing(path)
    if location.is_dir():
        raise errors.InvalidArgumentError("it is a folder; rmtree removes those.", path=str(location))
    location.remove()


def rmtree(path: PathLike) -> None:
    _existing(path).remove()


def copy(src: PathLike, dst: PathLike, overwrite: bool = False) -> None:
    source, target = _existing(src), _free(dst, overwrite)
    if source.canonical() != target.canonical():
        with GFile(source, "rb") as reader, GFile(target, "wb") as writer:
            shutil.copyfileobj(reader, writer, _BUFFER_BYTES)


def rename(src: PathLike, dst: PathLike, overwrite: bool = False) -> None:
    source, target = _existing(src), _free(dst, overwrite)
    if isinstance(source, LocalPath) and isinstance(target, LocalPath):
        source.rename(target, replace=overwrite)
    elif source.canonical() != target.canonical():
        copy(source, target, overwrite)
        remove(source)


def _existing(path: PathLike) -> Location:
    location = as_location(path)
    if not exists(location):
        raise errors.MissingFileError("no such file or folder.", path=str(location))
    return location


def _free(path: PathLike, overwrite: bool) -> Location:
    location = as_location(path)
    if not overwrite and exists(location):
        raise errors.AlreadyExistsError("it exists. Pass overwrite=True to replace it.", path=str(location))
    return location
