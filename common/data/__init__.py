"""Finding and reading users' data, whatever kind it is."""
