"""Image retrieval by metric learning."""
