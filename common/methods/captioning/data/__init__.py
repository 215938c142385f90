"""Recordings with their captions."""
