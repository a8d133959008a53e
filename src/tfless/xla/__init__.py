"""XLA's element types, shapes, literals and op metadata, to and from Python and NumPy."""

from tfless.xla.layout import Layout
from tfless.xla.literal import Literal
from tfless.xla.metadata import OpMetadata
from tfless.xla.shape import MAX_NESTING, Shape
from tfless.xla.types import PrimitiveType, is_valid_numpy_type, to_numpy_dtype, to_primitive_type

__all__ = [
    "MAX_NESTING",
    "Layout",
    "Literal",
    "OpMetadata",
    "PrimitiveType",
    "Shape",
    "is_valid_numpy_type",
    "to_numpy_dtype",
    "to_primitive_type",
]
