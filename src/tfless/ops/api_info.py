"""An op as a Python function: its parameters, and the attributes that follow from its inputs."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tfless.errors import InvalidTypeError
from tfless.ops.attrs import attr_to_python
from tfless.ops.layout import Layout, debug_text, for_last_parameters
from tfless.ops.messages import OpDef
from tfless.ops.registries import Registry, registry
from tfless.proto.schema import Message, adopt

if TYPE_CHECKING:
    import inspect

    from tfless.ops.binder import Binder
    from tfless.ops.call import BoundCall


class ApiInfo(Layout):
    """What TensorFlow's `PythonAPIInfo` works out, plus a signature and `bind`.

    Make one with a `from_` method. The attributes, inputs and input groups are the fields of `Layout`.
    """

    def __init__(self, op_def: Message, param_names: Iterable[str], defaults: Sequence[Any] | None) -> None:
        """With `defaults=None`, the defaults are the op's own."""
        super().__init__(op_def, tuple(param_names))
        self._given_defaults = defaults

    @classmethod
    def from_op(cls, name: str, release: str | Registry | None = None) -> ApiInfo:
        """A registered op of a release (by default the newest), or of a registry with custom ops."""
        ops = registry(release)
        if not isinstance(name, str):
            raise InvalidTypeError(
                f"give an op's name, not {type(name).__name__}; from_op_def takes an OpDef"
            )
        api: ApiInfo | None = ops.derived.get((cls, name))
        if api is None:
            api = ops.derived[cls, name] = cls.from_op_def(ops[name])
        return api

    @classmethod
    def from_op_def(cls, op_def: object) -> ApiInfo:
        """Any OpDef. The parameters are its inputs, required attributes, optional ones, and `name`."""
        op = OpDef()
        op.CopyFrom(adopt("op", "OpDef", op_def))
        inferred = {
            name for arg in op.input_arg for name in (arg.type_attr, arg.type_list_attr, arg.number_attr)
        }
        explicit = [attr for attr in op.attr if attr.name not in inferred]
        explicit.sort(key=lambda attr: attr.HasField("default_value"))
        return cls(op, [*(part.name for part in (*op.input_arg, *explicit)), "name"], None)

    @classmethod
    def from_specs(
        cls,
        name: str,
        inputs: Mapping[str, str] | None = None,
        attrs: Mapping[str, str] | None = None,
        param_names: Iterable[str] = (),
        defaults: Sequence[Any] = (),
        *,
        outputs: Mapping[str, str] | None = None,
    ) -> ApiInfo:
        """A function described by specs, such as `inputs={"x": "N*T"}, attrs={"N": "int", "T": "type"}`.

        Attributes that are not in `param_names` are inferred. `defaults` belong to the last parameters.
        As in TensorFlow, inputs and attributes are taken in order of name.
        """
        from tfless.ops.specs import parse_specs, spec_lines

        def by_name(specs: Mapping[str, str] | None) -> list[str]:
            return sorted(spec_lines(specs or ()), key=lambda line: line.partition(":")[0])

        is_list = isinstance(param_names, Iterable) and not isinstance(param_names, str)
        names = list(param_names) if is_list else []
        are_names = is_list and all(isinstance(each, str) for each in names)
        if not are_names or not isinstance(defaults, list | tuple):
            raise InvalidTypeError(f"{name}: give param_names as a list of names, and defaults as a tuple")
        op_def = parse_specs(
            name, inputs=by_name(inputs), outputs=outputs or (), attrs=by_name(attrs), allow_any=True
        )
        return cls(op_def, names, defaults)

    @property
    def param_names(self) -> list[str]:
        return list(self.params)

    @property
    def python_names(self) -> list[str]:
        """The names in `signature`. One that is a Python keyword gets a trailing underscore: `lambda_`."""
        names: list[str] = []
        for param in self.params:
            name = re.sub(r"\W|^(?=\d)|^$", "_", param, flags=re.ASCII)
            while keyword.iskeyword(name) or name in names or (name != param and name in self.params):
                name += "_"
            names.append(name)
        return names

    @property
    def defaults(self) -> Sequence[Any]:
        """The default values of the last parameters. That of an op's `name` is the op's name."""
        if self._given_defaults is not None:
            return self._given_defaults
        # Made anew each time: this object is shared, and a caller may change a list.
        return (*map(attr_to_python, self._op_defaults()), self.name)

    @property
    def signature(self) -> inspect.Signature:
        from inspect import Parameter, Signature

        names = self.python_names
        defaults = for_last_parameters(self.defaults, len(names), Parameter.empty)
        kind = Parameter.POSITIONAL_OR_KEYWORD
        return Signature([Parameter(name, kind, default=d) for name, d in zip(names, defaults, strict=True)])

    def debug_info(self) -> str:
        """The text of TensorFlow's `PythonAPIInfo.DebugInfo`."""
        return debug_text(self, self.defaults)

    def bind(self, /, *args: Any, **kwargs: Any) -> BoundCall:
        """Check a call, convert its arguments and infer the remaining attributes.

        An input is an array, a Python value or a `TensorRef`. None selects an attribute's default. A value
        that conversion would change is a TypeError.
        """
        return self._binder.bind(args, kwargs)

    @cached_property
    def _binder(self) -> Binder:
        from tfless.ops.binder import Binder

        defaults = self._given_defaults
        if defaults is None:
            defaults = [None] * (len(self._op_defaults()) + 1)
        return Binder(self, self.python_names, defaults)

    def _op_defaults(self) -> list[Message]:
        explicit = (attr for attr in self.op_def.attr if attr.name in self.params)
        return [attr.default_value for attr in explicit if attr.HasField("default_value")]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.op_def.SerializeToString(), self.params, self._given_defaults)

    def __repr__(self) -> str:
        return f"<ApiInfo {self.name}({', '.join(self.params)})>"


def _restore(op_def: bytes, params: tuple[str, ...], defaults: Sequence[Any] | None) -> ApiInfo:
    return ApiInfo(OpDef.FromString(op_def), params, defaults)
