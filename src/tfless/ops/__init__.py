"""Op attributes, definitions and signatures, for every TensorFlow release. See docs/ops.md."""

from tfless.ops.api_info import ApiInfo
from tfless.ops.attrs import Function, Placeholder, attr_from_python, attr_to_python
from tfless.ops.call import BoundCall
from tfless.ops.constraints import AttrProblem, check_attr
from tfless.ops.convert import AttrType, convert_attr
from tfless.ops.describe import Change, history
from tfless.ops.graph import Graph
from tfless.ops.messages import AttrValue, NodeDef, OpDef, OpList, TensorProto
from tfless.ops.operands import TensorRef
from tfless.ops.registries import Registry, registry, release_ranges, releases, releases_with
from tfless.ops.shape import TensorShape
from tfless.ops.specs import define_op

__all__ = [
    "ApiInfo",
    "AttrProblem",
    "AttrType",
    "AttrValue",
    "BoundCall",
    "Change",
    "Function",
    "Graph",
    "NodeDef",
    "OpDef",
    "OpList",
    "Placeholder",
    "Registry",
    "TensorProto",
    "TensorRef",
    "TensorShape",
    "attr_from_python",
    "attr_to_python",
    "check_attr",
    "convert_attr",
    "define_op",
    "history",
    "registry",
    "release_ranges",
    "releases",
    "releases_with",
]
