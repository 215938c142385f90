"""Recordings with their speakers."""
