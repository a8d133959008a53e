"""From what the user typed to a model's files."""

from tfless.locate.archives import resolve
from tfless.locate.graphs import find_graph
from tfless.locate.search import Options, open_location, require_checkpoint

__all__ = ["Options", "find_graph", "open_location", "require_checkpoint", "resolve"]
