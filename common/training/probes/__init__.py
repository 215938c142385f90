"""Passes and steps that are taken only to measure something."""
