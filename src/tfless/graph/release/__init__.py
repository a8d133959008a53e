"""What each release's loaders object to in a model. `checker` runs the other modules over one."""
