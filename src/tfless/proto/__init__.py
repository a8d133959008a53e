"""Protocol buffers: our own minimal schemas, and wire-level access for fields too large to copy."""
