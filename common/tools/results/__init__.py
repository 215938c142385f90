"""The commands that show runs: as a table, a picture, a page or a dashboard."""
