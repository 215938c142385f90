"""Reading series from tables, text files and arrays."""
