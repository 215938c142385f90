"""Writing captions for many clips, and scoring them."""
