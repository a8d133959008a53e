"""TensorFile: the read-only, lazy mapping that everything opens as."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tfless.dtypes import DType
from tfless.errors import Error, InvalidArgumentError, InvalidTypeError, TensorNotFoundError, letting_go
from tfless.storage.source import LOCAL
from tfless.tensors.checksums import PendingChecks, require_damage
from tfless.tensors.pieces import Array, Region, Shape, Spec
from tfless.tensors.pieces import Part as Part
from tfless.tensors.roles import Role, Roles

if TYPE_CHECKING:
    from tfless.storage.location import Location
    from tfless.tensors.layers import Layer
    from tfless.tensors.lazy import LazyTensor
    from tfless.tensors.scales import Quantization


class Label(NamedTuple):
    """What a tensor is called in the program that saved it, where the format records that."""

    path: tuple[str, ...]  # From the root object down.
    variable: str = ""


class Followup(NamedTuple):
    indexes: Mapping[str, bytes]  # New values of the `index_names` tensors.
    notes: list[str]  # What whoever restores the result should know.


class Provenance(NamedTuple):
    """The file that a view was edited from."""

    original: TensorFile
    keys: Mapping[str, str]  # Each tensor's name in `original`. One that was added has none.


class Description(NamedTuple):
    """What `tfless graph` says of a model that is not a TensorFlow graph."""

    facts: dict[str, Any]  # For --json.
    lines: list[str]


class TensorInfo:
    """What the index says of one tensor."""

    __slots__ = ("_file", "dtype", "name", "nbytes", "shape")
    dtype: DType
    shape: Shape
    nbytes: int

    def __init__(self, file: TensorFile, name: str, spec: Spec) -> None:
        self._file = file
        self.name = name
        self.dtype, self.shape, self.nbytes = spec

    @property
    def role(self) -> Role:
        """One of "weight", "optimizer", "ema" and "bookkeeping". In doubt, a weight."""
        return self._file.roles.of(self.name)

    @property
    def quantization(self) -> Quantization | None:
        """How the stored integers stand for real numbers, where the file records that."""
        return self._file.quantization(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"TensorInfo({self.name!r}, {self.dtype.name}, shape={self.shape}, nbytes={self.nbytes})"

    def _key(self) -> tuple[str, DType, Shape, int]:
        return self.name, self.dtype, self.shape, self.nbytes


class TensorFile(Mapping[str, "Array"]):
    """Tensors by name, in sorted order. Thread-safe. Each look-up reads a fresh, verified array.

    A subclass gives `_names`, `_find` and `_read`; formats get the last from `StoredFile`.
    """

    format = "tensors"  # For people: "V2 checkpoint", say.
    tuning = LOCAL
    location: Location | None = None  # What it was opened by. Unlike `path`, it keeps a URL's options.
    is_listed = False  # Whether `names` is at hand.
    holds_objects = True  # Whether the format can store strings and variants.

    def __init__(self, path: str) -> None:
        self.path = path
        self.closed = False
        self._listed_specs: Mapping[str, Spec] = {}
        self.metadata: Mapping[str, str] = {}  # Free text, as in a safetensors header.

    # For users.

    def __getitem__(self, name: str) -> Array:
        return self.read([(name, None)])[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._find(name) is not None

    def info(self, name: str) -> TensorInfo:
        return TensorInfo(self, name, self.spec(name))

    def lazy(self, name: str) -> LazyTensor:
        """A handle that reads only what is indexed."""
        from tfless.tensors.lazy import LazyTensor

        return LazyTensor(self, name)

    @letting_go
    def load(self, names: Iterable[str] | None = None, *, mmap: bool = False) -> dict[str, Array]:
        """Many tensors at once, on all cores. With `mmap`, read-only views of the file where possible."""
        self._require_open()
        names = self.chosen(names)
        if not mmap:
            return dict(zip(names, self.read([(name, None) for name in names]), strict=True))
        arrays = self._map(names)
        rest = [name for name in names if name not in arrays]
        for name, array in zip(rest, self.read([(name, None) for name in rest]), strict=True):
            array.flags.writeable = False
            arrays[name] = array
        return {name: arrays[name] for name in names}

    def close(self) -> None:
        self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return f"<TensorFile {self.path!r}: {self.format}{state}>"

    def _repr_html_(self) -> str:
        from tfless.tensors.html import notebook_table

        return notebook_table(self.path, self.format, self.specs(), self.roles.of)

    # Mapping's comparison would read every tensor.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    # For tools.

    @cached_property
    def names(self) -> Sequence[str]:
        names = sorted(self._names())
        self.is_listed = True
        return names

    def chosen(self, names: Iterable[str] | None) -> Sequence[str]:
        """A caller's `names=` as a list without repeats; None means all."""
        if names is None:
            return self.names
        try:
            chosen = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        except TypeError:
            raise InvalidTypeError("give names as a list of str.", path=self.path) from None
        for name in chosen:
            if not isinstance(name, str):
                raise self._not_found(name)
        return chosen

    def spec(self, name: str) -> Spec:
        if not isinstance(name, str):
            raise self._not_found(name)
        found = self._listed_specs.get(name) or self._find(name)
        if found is None:
            raise self._not_found(name)
        return found

    def specs(self) -> Mapping[str, Spec]:
        """Every tensor's Spec, sorted by name."""
        self._listed_specs = self._listed_specs or self._all_specs()
        return self._listed_specs

    def specs_of(self, names: Collection[str]) -> list[Spec]:
        """As `spec` of each, which is quicker if the file has been listed."""
        listed = self._listed_specs
        if len(names) == len(listed) and list(names) == list(listed):  # Far quicker than looking each up.
            return list(listed.values())
        return [listed.get(name) or self.spec(name) for name in names]

    def intact_specs(self) -> tuple[Mapping[str, Spec], list[Error]]:
        """The Specs that can be had from a damaged file, and what stands in the way of the rest."""
        try:
            return self.specs(), []
        except Error as error:
            require_damage(error)
        names, problems = self.survey()
        for problem in problems:
            require_damage(problem)
        specs = {}
        for name in names:
            try:
                specs[name] = self.spec(name)
            except Error as error:
                problems.append(require_damage(error))
        return specs, problems

    def release(self) -> None:
        """Let go of file handles. They are opened again when needed."""

    def read(self, parts: Sequence[Part], checks: PendingChecks | None = None) -> list[Array]:
        """An array for each part.

        With `checks`, the work stays on this thread and checks are left for the caller to settle.
        """
        self._require_open()
        if checks is not None:
            return self._read(parts, checks, threaded=False)
        checks = PendingChecks()
        arrays = self._read(parts, checks, threaded=True)
        if checks.has_accounts():
            checks.excuse_passed(is_partial=all(region is not None for _, region in parts))
            checks.settle()
        return arrays

    def is_splittable(self, name: str) -> bool:
        """Whether reading a region costs in proportion to the region, and not to the tensor."""
        return True

    def is_transposed(self, name: str) -> bool:
        """Whether a run of its rows is a narrow strip of every stored row, which takes a read for each."""
        return False

    # Hooks for what only a format knows.

    @property
    def index_names(self) -> Collection[str]:
        """The scalar string tensors that describe the others. No edit drops or renames them."""
        return ()

    @cached_property
    def roles(self) -> Roles:
        return Roles()

    def survey(self) -> tuple[Iterable[str], list[Error]]:
        """The names that can still be listed, and the problems that belong to no one tensor."""
        return self.names, []

    def gaps(self) -> Mapping[str, str]:
        """The tensors that were saved only in part, each with what it lacks, such as "[40:80, 0:4]"."""
        return {}

    def stored_slices(self, name: str) -> Sequence[Region]:
        """The slices that a partitioned tensor was saved in under this name; empty for any other tensor."""
        return ()

    def labels(self) -> Mapping[str, Label]:
        return {}

    def require_labels(self) -> None:
        """Raise if `labels` falls short because what records them is damaged."""

    def layers(self) -> Sequence[Layer]:
        """The model's layers in order; empty where the file does not record them."""
        return ()

    def quantization(self, name: str) -> Quantization | None:
        return None

    def is_widened_to_run(self, name: str) -> bool:
        """Whether it is a narrow float only to save space, so that `dequantize` gives it as float32."""
        return False

    def describe(self) -> Description | None:
        return None

    def provenance(self) -> Provenance:
        return Provenance(self, {name: name for name in self.names})

    def restorable(self) -> TensorFile:
        """These tensors as the program that saved them needs them, for a writer of that same kind of file."""
        return self

    def origin(self, name: str) -> str:
        """Where the tensor came from, such as an op and a source line; empty if unknown."""
        return ""

    def notes(self) -> list[str]:
        """What whoever saves these tensors should know; for `edit`, which may have surprises."""
        return []

    def restore_notes(self) -> list[str]:
        """The same, for when they are saved with their `index_names`."""
        return []

    def follow_edit(self, kept: Mapping[str, str], altered: Collection[str]) -> Followup:
        """How this file's bookkeeping follows an edit.

        `kept` maps the old name of each remaining tensor to its new one. `altered` has the old names of
        those whose dtype or shape changed.
        """
        return Followup({}, [])

    @abstractmethod
    def _names(self) -> Iterable[str]: ...

    @abstractmethod
    def _find(self, name: str) -> Spec | None: ...

    @abstractmethod
    def _read(self, parts: Sequence[Part], checks: PendingChecks, threaded: bool) -> list[Array]: ...

    def _all_specs(self) -> Mapping[str, Spec]:
        return {name: self.spec(name) for name in self.names}

    def _map(self, names: Sequence[str]) -> dict[str, Array]:
        return {}

    def _require_open(self) -> None:
        if self.closed:
            raise InvalidArgumentError("the file is closed. Read inside the `with` block.", path=self.path)

    def _not_found(self, name: Any) -> Error:
        if not isinstance(name, str):
            return _NameTypeError(f"a tensor's name is a str, not {type(name).__name__}.", path=self.path)
        if "://" in name:  # A second path where a name belongs.
            from tfless.storage.urls import redact

            name = redact(name)
        error = TensorNotFoundError(f"not found in this {self.format}.", path=self.path, tensor=name)
        try:
            error.known = self.names
        except Error:  # A damaged index elsewhere: no suggestions.
            return error
        return error


class _NameTypeError(InvalidTypeError, TensorNotFoundError):
    """A KeyError too, as from any mapping."""
