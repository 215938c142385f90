"""Summing gradients over micro-batches and processes."""
