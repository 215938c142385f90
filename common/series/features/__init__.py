"""Features of series that are computed once and never trained."""
