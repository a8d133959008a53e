"""Op attributes, definitions and signatures, for every TensorFlow release. See docs/ops.md."""

from tfless.ops.attrs import Function, Placeholder, attr_from_python, attr_to_python
from tfless.ops.constraints import AttrProblem, check_attr
from tfless.ops.convert import AttrType, convert_attr
from tfless.ops.messages import AttrValue, NodeDef, OpDef, OpList, TensorProto
from tfless.ops.registries import Registry, registry, release_ranges, releases, releases_with
from tfless.ops.shape import TensorShape

__all__ = [
    "AttrProblem",
    "AttrType",
    "AttrValue",
    "Function",
    "NodeDef",
    "OpDef",
    "OpList",
    "Placeholder",
    "Registry",
    "TensorProto",
    "TensorShape",
    "attr_from_python",
    "attr_to_python",
    "check_attr",
    "convert_attr",
    "registry",
    "release_ranges",
    "releases",
    "releases_with",
]
