"""Decoded files and computed features, kept on disk."""
