"""The classifier for series, images and sounds."""
