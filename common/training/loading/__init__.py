"""Loading each process's part of a batch."""
