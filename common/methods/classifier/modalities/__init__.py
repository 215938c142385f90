"""Series, images and audio: how each is read, batched, encoded and shown."""
