"""Reviewing data: which labels are wrong, and what is worth labelling next."""
