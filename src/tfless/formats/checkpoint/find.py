from tfless.formats.checkpoint.opening import open_checkpoint
from tfless.formats.tensorflow import find_checkpoint

__all__ = ["find_checkpoint", "open_checkpoint"]
