"""Writing shards from any kind of data."""
