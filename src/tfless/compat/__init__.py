"""`tf.compat.v1` and `tf.compat.v2`. For reading checkpoints the two are alike."""

from tfless.compat import v1
from tfless.compat import v1 as v2
from tfless.errors import not_offered

__all__ = ["v1", "v2"]


def __getattr__(name: str) -> object:
    raise not_offered(__name__, name, __all__)
