"""Byte ranges from wherever files live, and safe writes. Nothing here knows a tensor format."""
