"""The one place that has the version number."""

__version__ = "0.2.0"
