"""Reading shards from any store while the work goes on, within so much disk."""
