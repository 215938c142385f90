"""The commands that train many runs: a search, and a cross-validation."""
