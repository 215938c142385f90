"""The run folder, and its copy in W&B."""
