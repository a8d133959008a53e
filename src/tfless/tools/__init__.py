"""Jobs on any TensorFile. None of them knows a format."""
