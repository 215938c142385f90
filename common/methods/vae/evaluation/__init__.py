"""Measuring how well a model converts."""
