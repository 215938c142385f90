"""Audio captioning."""
