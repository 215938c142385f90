"""What every other part may import: settings, batches, random numbers, errors and files."""
