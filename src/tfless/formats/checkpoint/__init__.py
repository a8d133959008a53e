"""TensorFlow's V1 and V2 checkpoints. docs/formats.md describes the bytes."""
