"""Listing folders and archives, within limits on their size."""
