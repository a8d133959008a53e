"""Everything that yields a TensorFile, with each format's reader and writer side by side."""
