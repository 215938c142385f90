"""Data sets for a recipe of one's own."""
