"""The classifier's examples: read, split and batched."""
